"""``safecheckpoint selftest``: check this torch and this device, with no clone and no pytest.

It runs the scripts of ``repro/``, which the wheel carries, each in a process of its own because
some faults hang or crash. The scripts use only torch's API, so the same ones test the patch and,
with ``--stock``, torch itself.
"""

from __future__ import annotations

import argparse
import ast
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from .. import __version__
from . import program

SUMMARY = "run the regression suite on this torch and this device"

_PACKAGE = Path(__file__).absolute().parent.parent
_PARITY, _HELPER = "parity.py", "second_device.py"
_SKIPPED = 77  # the exit code of a script that cannot run here
_TIMEOUT_SECONDS = 300


@dataclass(frozen=True, slots=True)
class _Result:
    """One row of the table."""

    # The script, or the parity case and its device.
    name: str
    # True if the behaviour is right, and None if the case cannot run here.
    holds: bool | None
    # What went wrong, or why it was skipped.
    detail: str = ""


def describe(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Run the reproductions of known faults, and compare checkpointed calls with\n"
        "plain ones, on the CPU and on the accelerator if there is one. It takes a\n"
        "minute or two, and exits with 0 if every case holds."
    )
    parser.add_argument(
        "--stock", action="store_true", help="leave torch unpatched, to see which faults it has"
    )


def main(arguments: argparse.Namespace) -> int:
    heading, devices = _machine()
    print(f"{heading}\nTesting {'stock torch' if arguments.stock else 'the patch'}.", flush=True)
    jobs = [[str(_scripts() / _PARITY), device] for device in devices]
    jobs += [[str(p)] for p in sorted(_scripts().glob("*.py")) if p.name not in (_PARITY, _HELPER)]
    environment = dict(os.environ) if arguments.stock else program.patched_environment({})
    results: list[_Result] = []
    with tempfile.TemporaryDirectory(prefix="selftest-") as folder:
        # The temporary folder also collects torch's temporary files, and the core dump of a crash.
        environment.update(TMPDIR=folder, OMP_NUM_THREADS="1")
        with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
            for rows in pool.map(lambda job: _run(job, environment, folder), jobs):
                print(".", end="", file=sys.stderr, flush=True)
                results += rows
    print(file=sys.stderr, flush=True)
    print(*_table(results, "FAULT" if arguments.stock else "FAILED"), sep="\n")
    return int(any(result.holds is False for result in results))


def _scripts() -> Path:
    """The scripts' folder: ``_repro`` in an installed wheel, or ``repro`` in a checkout."""
    installed = _PACKAGE / "_repro"
    return installed if installed.is_dir() else _PACKAGE.parent / "repro"


def _machine() -> tuple[str, list[str]]:
    """A line with the versions and the device, and the devices to test on."""
    import torch

    from .._torch.devices import accelerator_module, accelerator_type

    devices, name, module = ["cpu"], "cpu", accelerator_module()
    if module is not None and module.is_available():
        devices.append(name := str(accelerator_type()))
        if hasattr(module, "get_device_name"):
            name += f" ({module.get_device_name()})"
    return (
        f"safecheckpoint {__version__}, torch {torch.__version__}, "
        f"Python {platform.python_version()}, {platform.system()}, device: {name}"
    ), devices


def _run(job: list[str], environment: dict[str, str], folder: str) -> list[_Result]:
    script = Path(job[0])
    name = " on ".join([script.stem, *job[1:]])
    try:
        done = subprocess.run(
            [sys.executable, *job],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=environment,
            cwd=folder,
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return [_Result(name, False, f"did not end within {_TIMEOUT_SECONDS} seconds")]
    if done.returncode == _SKIPPED:
        return [_Result(name, None, done.stdout.strip().removeprefix("skipped: "))]
    if script.name != _PARITY:
        fault = (ast.get_docstring(ast.parse(script.read_text())) or "").partition("\n")[0]
        return [_Result(name, True) if done.returncode == 0 else _Result(name, False, fault)]
    cases = [line.split("\t") for line in done.stdout.splitlines() if line.count("\t") == 1]
    results = [_Result(f"{case} on {job[1]}", not problem, problem) for case, problem in cases]
    # If the exit code does not match the printed cases, the script has ended early.
    if done.returncode != int(not all(result.holds for result in results)):
        last_words = done.stderr.strip().rpartition("\n")[2]
        results.append(_Result(name, False, f"exit code {done.returncode}: {last_words}"))
    return results


def _table(results: list[_Result], failure: str) -> Iterator[str]:
    words = {True: "ok", None: "skipped", False: failure}
    width = max(len(result.name) for result in results)
    yield f"{'case':{width}}  result"
    for result in results:
        yield f"{result.name:{width}}  {words[result.holds]:7}  {result.detail}".rstrip()
    held, skipped = (sum(result.holds is value for result in results) for value in (True, None))
    yield f"\n{held} of {len(results) - skipped} cases hold" + f", {skipped} skipped" * bool(
        skipped
    )
