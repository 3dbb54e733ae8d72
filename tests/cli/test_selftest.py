"""safecheckpoint selftest. tests/package/test_package.py runs it from an installed wheel."""

import shutil

import pytest
from helpers import ROOT

from safecheckpoint._cli import selftest
from safecheckpoint._cli.main import main


@pytest.mark.slow
def test_stock_torch_shows_its_faults(tmp_path, monkeypatch, capsys):
    """Two scripts are enough here: tests/package/test_repro.py has stock torch's other faults."""
    for name in ("parity.py", "missing_gradients.py"):
        shutil.copy(ROOT / "repro" / name, tmp_path)
    monkeypatch.setattr(selftest, "_scripts", lambda: tmp_path)
    monkeypatch.setattr("sys.argv", ["safecheckpoint", "selftest", "--stock"])
    status = main()
    results = {line.split("  ")[0]: line for line in capsys.readouterr().out.splitlines()}
    assert status == 1 and results["dropout on cpu"].endswith("ok")
    assert "FAULT" in results["batch_norm on cpu"] and "FAULT" in results["missing_gradients"]


@pytest.mark.parametrize(
    ("name", "code", "expected"),
    [
        ("a.py", "", [True]),
        ("a.py", "raise SystemExit(77)", [None]),
        ("a.py", "import os; os._exit(134)", [False]),
        ("parity.py", "print('one\\t'); print('two\\tdiffers'); exit(1)", [True, False]),
        ("parity.py", "print('one\\t'); raise KeyError", [True, False]),
    ],
)
def test_a_script_that_breaks_off_does_not_pass(name, code, expected, write, tmp_path):
    results = selftest._run([str(write(name, code)), "cpu"], {}, str(tmp_path))
    assert [result.holds for result in results] == expected
