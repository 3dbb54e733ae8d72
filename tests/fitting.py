"""Run the programs of ``fitted_programs.py`` with ``--fit`` and without, and compare."""

import json
import re

import torch
from helpers import ROOT, python

PROGRAMS = ROOT / "tests" / "fitted_programs.py"
RUN = ("-m", "safecheckpoint", "run")


def count_notices(said, model, block, head):
    """Of those that say that two blocks were checkpointed, and the logits were in tiles."""
    opening = f"in the first step of {model}, --fit\\n  - checkpointed 2 {block}, .*\\n"
    return len(re.findall(f"{opening}(?:  - .*\\n)*  - computed the logits of {head} in", said))


def compare(folder, names, launcher=(), checkpointed=()):
    """Each program saves what it does without the flag, and runs each block once more."""
    for way in ("plain", "fitted"):
        (folder / way).mkdir()
    python(*launcher, PROGRAMS, folder / "plain", *names, timeout=300)
    report = ("--report-json", folder / "report.json")
    done = python(
        *RUN, "--fit", *report, *launcher, PROGRAMS, folder / "fitted", *names, timeout=300
    )
    paths = list((folder / "plain").glob("*.pt"))
    assert len(paths) == len(names) * (2 if launcher else 1)
    for path in paths:
        (expected, runs), (state, our_runs) = map(torch.load, (path, folder / "fitted" / path.name))
        assert list(state) == list(expected)
        torch.testing.assert_close(state, expected, msg=lambda text, path=path: f"{path}: {text}")
        is_checkpointed = path.name.split(".")[0] in checkpointed
        assert our_runs == runs * (1 if is_checkpointed else 2), path.name
    assert "CheckpointWarning" not in done.stderr
    reports = [json.loads(path.read_text()) for path in folder.glob("report*.json")]
    return done.stderr, {row["engine"] for report in reports for row in report["rows"]}
