"""safecheckpoint selftest. tests/package/test_package.py runs it from an installed wheel."""

import pytest
from helpers import python

from safecheckpoint._cli import selftest


@pytest.mark.slow
def test_stock_torch_shows_its_faults():
    done = python("-m", "safecheckpoint", "selftest", "--stock", check=False, timeout=900)
    results = {line.split("  ")[0]: line for line in done.stdout.splitlines()}
    assert done.returncode == 1 and results["dropout on cpu"].endswith("ok")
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
