"""Make one run of the program, show its progress, and leave nothing of it behind.

A launcher such as torchrun puts its workers in process groups of their own, so killing the group
that we started is not enough. The start-up module has each Python process lock a file named after
its group. A lock that is still held shows that the group is alive, and that its id has not been
reused. The groups get SIGKILL, because many training programs answer SIGTERM by saving a
checkpoint.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..._verify.records import Run, Way
from .. import program
from .folder import VARIABLE, Folder
from .workspace import Workspace, is_locked

_POLL_SECONDS = 0.05
_WAIT_AFTER_CTRL_C_SECONDS = 2
_WAIT_FOR_DEATH_SECONDS = 10
_ERROR_BYTES, _ERROR_LINES = 2**16, 80
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Launcher:
    """Runs one command again and again."""

    def __init__(self, command: list[str], steps: int, workspace: Workspace) -> None:
        self._command, self._steps, self._workspace = command, steps, workspace
        self._ways: list[Way] = []

    def run(self, way: Way, is_strict: bool) -> Run:
        _show(f"run {len(self._ways) + 1}, {way.value}{' again' if way in self._ways else ''}:")
        self._ways.append(way)
        try:
            with (
                _interruptions() as received,
                # The folder holds data loaders' Unix sockets, so its path must be short.
                tempfile.TemporaryDirectory() as path,
            ):
                folder = Folder(path)
                folder.write_task(way, self._steps, is_strict)
                with self._workspace.protected(folder):
                    process = self._start(folder)
                    try:
                        status = self._follow(process, folder, received)
                    finally:
                        _kill_all(process, folder)
                return Run(folder.recordings(), _error(folder, status) if status else None)
        finally:
            _show("\n")

    def _start(self, folder: Folder) -> subprocess.Popen[bytes]:
        environment = {
            "PYTHONHASHSEED": "0",  # The order of a set of strings must be the same in every run.
            "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # cuBLAS needs it to be deterministic.
            "PYTHONUNBUFFERED": "1",  # An error must come after the output that led to it.
            # torch and torchrun make these folders, and never remove them.
            "TORCHINDUCTOR_CACHE_DIR": str(folder.path / "compiled"),
            "PET_LOG_DIR": str(folder.path / "logs"),
            **program.patched_environment({VARIABLE: str(folder.path)}),
        }
        try:
            with open(folder.output, "wb") as output:
                return subprocess.Popen(
                    self._command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env=environment,
                    start_new_session=True,
                )
        except OSError as error:
            message = f"cannot start {self._command[0]!r}: {error.strerror}"
            raise program.ProgramError(message) from None

    def _follow(self, process: subprocess.Popen[bytes], folder: Folder, received: list[int]) -> int:
        """Wait until the program has ended or made its steps. Return its exit status, or 0."""
        shown = 0
        while not received:
            status = process.poll()
            for step in range(shown + 1, len(folder.marked("step")) + 1):
                _show(f" {step}" if shown else " step 1")
                shown = step
            if 0 < len(folder.marked("ended")) == len(folder.marked("stopped")):
                return 0
            if status is not None:
                return status
            time.sleep(_POLL_SECONDS)
        # The program has its own session, so it misses Ctrl-C. Pass that on, so it can clean up.
        _signal_group(process.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_WAIT_AFTER_CTRL_C_SECONDS)
        return 0


@contextmanager
def _interruptions() -> Iterator[list[int]]:
    """Defer SIGINT, SIGTERM and SIGHUP until the block ends. Yields the signals received so far."""
    received: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in _STOP_SIGNALS
        # Under nohup SIGHUP is ignored, and must stay ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if received:
        raise KeyboardInterrupt


def _kill_all(process: subprocess.Popen[bytes], folder: Folder) -> None:
    _signal_group(process.pid, signal.SIGKILL)
    process.wait()
    # A process that starts late finds task.json missing, and exits.
    (folder.path / "task.json").unlink()
    deadline = time.monotonic() + _WAIT_FOR_DEATH_SECONDS
    # Waiting matters: the next run needs the memory and the ports that these processes hold.
    while (
        alive := list(filter(is_locked, folder.marked("group")))
    ) and time.monotonic() < deadline:
        for path in alive:
            _signal_group(int(path.stem), signal.SIGKILL)
        time.sleep(_POLL_SECONDS)


def _signal_group(group: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS raises PermissionError for zombies.
        os.killpg(group, number)


def _error(folder: Folder, status: int) -> str:
    """The end of the program's output, from its first traceback on if it has one there."""
    with open(folder.output, "rb") as output:
        output.seek(max(0, folder.output.stat().st_size - _ERROR_BYTES))
        lines = output.read().decode(errors="replace").splitlines()
    # A launcher's own traceback comes last, and says less than that of the worker which failed.
    starts = [index for index, line in enumerate(lines) if "Traceback (most recent call" in line]
    lines = lines[starts[0] if starts else -_ERROR_LINES // 4 :]
    if len(lines) > _ERROR_LINES:
        # Frames are indented. Without them, what is left of a traceback is its message.
        early = [line for line in lines[: -_ERROR_LINES // 2] if "  " not in line[:12]]
        lines = [*early[: _ERROR_LINES // 2], "...", *lines[-_ERROR_LINES // 2 :]]
    ending = f"exit code {status}" if status > 0 else f"killed by {signal.Signals(-status).name}"
    return "\n".join([*lines, f"({ending})"])


def _show(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)
