"""Inside the program: seed it, record it, and stop it after its steps.

The stop is not an exception. The program could catch that and go on, or save a half-trained model
over a real one in a ``finally`` block. The process runs only its exit handlers, which remove its
temporary files, and then waits to be killed together with its launcher.
"""

from __future__ import annotations

import atexit
import fcntl
import functools
import itertools
import multiprocessing
import os
import random
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack

import torch
import torch.distributed as dist

from ..._fit import fit
from ..._patch.adapters.file_writers import NATIVE_WRITERS
from ..._patch.edits import assign
from ..._patch.imports import when_imported
from ..._torch.files import FILE_WRITERS
from ..._verify.observer import Observer
from ..._verify.recorder import Recorder
from ..._verify.records import Way
from .folder import VARIABLE, Folder

_WAIT_FOR_RANKS_SECONDS = 60
_WAIT_FOR_TWIN_SECONDS = 5
_WAIT_FOR_EXIT_HANDLERS_SECONDS = 5
_WAIT_TO_BE_KILLED_SECONDS = 120

# This stack is never closed, because the recording lasts as long as the process.
_watching = ExitStack()


def watch() -> None:
    folder = Folder(os.environ[VARIABLE])
    for owner, name in FILE_WRITERS:
        assign(_watching, owner, name, _announcing(getattr(owner, name)))
    for module, name in NATIVE_WRITERS:
        when_imported(_watching, module, functools.partial(_make_announce, module, name))
    way, steps, is_strict = folder.read_task()
    if way in (Way.FIT, Way.FIT_WITHOUT_TILES):
        fit()
    _seed(int(os.environ["RANK"]) if os.environ.get("RANK", "").isdigit() else 0)
    # A data loader's workers would each make a folder for a socket, and leave it when killed.
    multiprocessing.current_process()._config["tempdir"] = str(folder.path)  # type: ignore[attr-defined]
    watcher = _Watcher(folder, steps)
    _watching.enter_context(watcher.recorder.watching(way, is_strict))
    atexit.register(watcher.at_exit)


def _make_announce(module: str, name: str) -> None:
    if write := getattr(sys.modules[module], name, None):
        assign(_watching, sys.modules[module], name, _announcing(write))


def _announcing(write: Callable[..., object]) -> Callable[..., object]:
    """Tell the journal of a file that native code is about to write, as Python's ``open`` would."""

    def announced(owner: object, /, *args: object, **kwargs: object) -> object:
        if args and isinstance(args[0], (str, bytes, os.PathLike)):
            sys.audit("open", args[0], "w", os.O_WRONLY)
        return write(owner, *args, **kwargs)

    return announced


def _seed(seed: int) -> None:
    """Seed the global streams. A seed that the program sets later overrides this one.

    Each rank is given a different seed, as it would have in an unseeded run.
    """
    torch.manual_seed(seed)
    random.seed(seed)
    # Python gives each forked child a new seed from the system.
    forks = itertools.count()
    os.register_at_fork(
        after_in_parent=forks.__next__, after_in_child=lambda: random.seed(f"{seed} {next(forks)}")
    )
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
        # This is where default_rng() gets a seed when it is given none.
        numpy.random.bit_generator.randbits = random.Random(seed).getrandbits


class _Watcher:
    def __init__(self, folder: Folder, steps: int) -> None:
        self.recorder = Recorder(Observer(), self._after_observation)
        self._folder, self._steps = folder, steps
        self._names: dict[int, str] = {}  # by process id, because a fork copies this object

    def at_exit(self) -> None:
        self.recorder.finish({})
        if self.recorder.recording.rows:
            self._folder.hand_over(self._name(), self.recorder.recording)

    def _name(self) -> str:
        if os.getpid() not in self._names:
            rank = dist.get_rank() if _is_distributed() else os.environ.get("RANK", "")
            wanted = f"rank {rank}" if str(rank).isdigit() else "process"
            self._names[os.getpid()] = self._folder.claim(wanted)
            self._look_for_twin(wanted)
        return self._names[os.getpid()]

    def _look_for_twin(self, wanted: str) -> None:
        """Record whether another live process has asked for the same name.

        Such processes are numbered as they arrive. If they run at once, that order is random, so
        they cannot be matched between runs.
        """
        lock = os.open(self._folder.path / f"{wanted}.held", os.O_CREAT | os.O_RDWR)
        try:
            # The lock is held until this process ends.
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.recorder.recording.has_twin = True

    def _after_observation(self) -> None:
        self._folder.hand_over(self._name(), self.recorder.recording)
        if self.recorder.steps:
            self._folder.mark(str(self.recorder.steps), "step")
        if self.recorder.steps >= self._steps:
            self._stop()

    def _stop(self) -> None:
        folder, name = self._folder, self._name()
        folder.mark(name, "stopped")
        self._wait_for_others()
        # An exit handler may wait for a thread or a child that never ends.
        threading.Timer(_WAIT_FOR_EXIT_HANDLERS_SECONDS, folder.mark, (name, "ended")).start()
        atexit.unregister(self.at_exit)
        try:
            atexit._run_exitfuncs()
            folder.mark(name, "ended")
            time.sleep(_WAIT_TO_BE_KILLED_SECONDS)
        finally:  # Not even a signal handler's exception may lead back into the program.
            os._exit(0)

    def _wait_for_others(self) -> None:
        """Wait for slower ranks, which may still need their connections to this process."""
        world = dist.get_world_size() if _is_distributed() else 1
        expected, seconds = int(os.environ.get("LOCAL_WORLD_SIZE", world)), _WAIT_FOR_RANKS_SECONDS
        # A worker with no rank may be one of several that train at once. Give a slower one the time
        # to start, so that ``_look_for_twin`` detects it.
        if multiprocessing.parent_process() is not None and not self._name().startswith("rank"):
            expected, seconds = 2, _WAIT_FOR_TWIN_SECONDS
        deadline = time.monotonic() + seconds
        while len(self._folder.marked("stopped")) < expected and time.monotonic() < deadline:
            time.sleep(0.05)


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()
