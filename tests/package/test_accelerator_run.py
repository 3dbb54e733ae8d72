""".ci/accelerator: its file of results, its failures, and that its training can fail."""

import os
import subprocess
import sys
import warnings

import pytest
from helpers import ROOT, plain

import safecheckpoint
from benchmarks import accelerator, training


def test_it_goes_on_after_a_part_that_fails_or_hangs(tmp_path, monkeypatch):
    parts = {
        "fails": "-c 1/0",
        "hangs": "-c 'import signal; signal.pause()'",
        "ok": "-c print(6*7)",
    }
    monkeypatch.setattr(accelerator, "PARTS", {name: (line, "") for name, line in parts.items()})
    monkeypatch.setattr(accelerator, "DESCRIBE", "")
    run = accelerator.run
    monkeypatch.setattr(
        accelerator, "run", lambda line, seconds: run(line, 1 if "pause" in line[1] else seconds)
    )
    results = tmp_path / "results.md"
    assert accelerator.main(["--results", str(results)]) == 1
    for expected in (
        "ZeroDivisionError",
        "hangs: FAILED to end",
        "\n42\n",
        "Failed: fails, hangs.",
    ):
        assert expected in results.read_text()
    assert accelerator.main(["ok", "--results", str(results), "--overwrite"]) == 0
    assert "fails" not in results.read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "--overwrite"), (["lama"], "no part 'lama'"), (["--results=no/file"], "cannot write")],
)
def test_it_refuses_before_it_runs_or_overwrites_anything(arguments, message, tmp_path):
    (mine := tmp_path / "accelerator-results.md").write_text("mine")
    done = subprocess.run(
        ["bash", ROOT / ".ci" / "accelerator", *arguments],
        cwd=tmp_path,
        env={**os.environ, "PYTHON": sys.executable},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 2 and message in done.stderr and mine.read_text() == "mine"


def alarming(function, h):
    warnings.warn("something differs", safecheckpoint.CheckpointWarning, stacklevel=1)
    return function(h)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ckpt", "fault"),
    [
        (alarming, "false alarm"),
        (plain, "not recomputed"),
        (lambda function, h: function(h) * 1.5, "not that of plain autograd"),
        (lambda function, h: [function(h), function(h)][0], "each token once"),
    ],
)
def test_the_training_notices(ckpt, fault, monkeypatch, capsys):
    monkeypatch.setattr(safecheckpoint, "checkpoint", ckpt)
    assert training.main(["experts", "--steps=4"]) == 1
    assert fault in capsys.readouterr().out


@pytest.mark.slow
def test_the_short_form_passes(tmp_path):
    """The script for a GPU must keep working, also where there is none."""
    done = subprocess.run(
        ["bash", ROOT / ".ci" / "accelerator", "--short"],
        cwd=tmp_path,
        env={**os.environ, "PYTHON": sys.executable},
        capture_output=True,
        text=True,
        timeout=900,
        check=False,
    )
    assert done.returncode == 0 and "Every part that ran has passed" in done.stdout, done.stdout
