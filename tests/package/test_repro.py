"""Each script in repro/, in a fresh interpreter."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import ROOT, python

from safecheckpoint import _torch

SKIPPED = 77
HAS_GPU = torch.cuda.is_available() or torch.xpu.is_available()
USUAL_EXIT = {"PYTHONPATH": str(ROOT)}  # without tests/sitecustomize.py
FORBIDDEN = "torch forbids a backward in the child"
RESULTS = {
    "abort_after_worker_failure": ["reported: this branch fails"],
    "context_at_depth": ["intact at 200 of 200 levels"],
    "deadlock": ["gradients 3.0 3.0"],
    "deadlock_second_device": ["gradients 3.0 3.0"],
    "deep_reentrancy": ["depth 2000"],
    "hang_at_exit": ["reported: True"],
    "low_recursion_limit": [
        f"limit {limit}, {helpers} helper frames: depth 300"
        for limit, helpers in ((150, 0), (150, 40), (1000, 40))
    ],
    "many_siblings": ["same gradients True"],
    "missing_gradients": [
        f"{choice}: 8 of 8 gradients"
        for choice in ("none", "all", "all but the first", "all but the last", "neither end")
    ],
    "priority": ["plain ran after 10 nested calls"],
    "recursion_limit": ["siblings 400", "siblings 150", "siblings 100"],
    "threads_and_fork": [FORBIDDEN if HAS_GPU else "child's status 0", "threads left 0"],
    "two_devices": ["gradients 16.0 12.0"],
}
# What stock torch 2.13 prints, where it fails every time.
FAULTS = {
    "context_at_depth": "AssertionError",
    "deadlock_second_device": "Timeout",
    "low_recursion_limit": "RecursionError",
    "missing_gradients": "all: 0 of 8",
    "recursion_limit": "RecursionError",
    "threads_and_fork": "threads left 8",
}


def run(name, *launcher):
    done = python(*launcher, ROOT / "repro" / f"{name}.py", check=False, env=USUAL_EXIT)
    if done.returncode == SKIPPED:
        pytest.skip(done.stdout)
    return done


def assert_right(name):
    done = run(name, "-m", "safecheckpoint", "run")
    assert (done.returncode, done.stdout.splitlines()) == (0, RESULTS[name]), done.stderr


def test_every_script_is_listed():
    scripts = {path.stem for path in (ROOT / "repro").glob("*.py")} - {"second_device", "parity"}
    table = (ROOT / "repro" / "README.md").read_text()
    assert scripts == set(RESULTS) and all(f"`{name}.py`" in table for name in scripts)


@pytest.mark.slow
@pytest.mark.parametrize("name", RESULTS)
def test_right_under_the_patch(name):
    assert_right(name)


@pytest.mark.slow
def test_the_fork_on_a_machine_with_a_device():
    script = str(ROOT / "repro" / "threads_and_fork.py")
    code = f"import runpy, second_device; second_device.movers(); runpy.run_path({script!r})"
    done = python("-m", "safecheckpoint", "run", "-c", code, check=False)
    if done.returncode == SKIPPED:
        pytest.skip(done.stdout)
    assert (done.returncode, done.stdout.splitlines()) == (0, [FORBIDDEN, "threads left 0"])


@pytest.mark.slow
@pytest.mark.skipif(_torch.RELEASE != (2, 13), reason="the faults are recorded for torch 2.13")
@pytest.mark.parametrize("name", FAULTS)
def test_the_script_detects_its_fault(name):
    done = run(name)
    assert done.returncode != 0 and FAULTS[name] in done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "runs"),
    [("abort_after_worker_failure", 10), ("deep_reentrancy", 3), ("two_devices", 3)],
)
def test_the_exit_is_clean_every_time(name, runs):
    """On stock torch the first script aborts in most runs, and the others only rarely."""
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(assert_right, [name] * runs))
