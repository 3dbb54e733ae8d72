"""See whether a block prints, writes to a file or uses a queue, which no rewind could take back.

That takes a profile function, which is too slow for every call. So a block is watched in its first
call and after its hooks have changed. It is watched in all calls if the user's code in it names a
way to write, or once it has been seen to do so.
"""

from __future__ import annotations

import functools
import io
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from types import FrameType

from .._base.errors import Obstacle
from .._call import Call
from .._state.kinds import is_foreign
from .._torch.compiler import never_compiled
from .._torch.modules import forward_hooks, forward_pre_hooks, global_hook_tables

_WRITES = frozenset({"print", "write", "writelines", "writerow", "writerows", "send", "sendall"})
_QUEUES = frozenset({"put", "put_nowait", "get", "get_nowait"})
_QUEUE_MODULES = ("queue", "_queue", "multiprocessing.queues")
_NAMES = _WRITES | _QUEUES
_BLOCKS_CALLER = "safecheckpoint._apply.region"
# These modules write caches and warnings, but only on first use.
_ONCE_ONLY = ("importlib", "warnings", "torch._dynamo", "torch._inductor", "torch.utils.cpp_ext")


class OutputWatch:
    """Watches one block's calls for output."""

    def __init__(self) -> None:
        self._hooks: object = None  # the block's hooks at its last call
        self._has_written = False

    def watching(self, call: Call) -> AbstractContextManager[None]:
        modules = call.stored.record.modules()
        tables = chain(map(forward_hooks, modules), map(forward_pre_hooks, modules))
        # Hooks that are registered anew for each step have new ids, but the same code.
        hooks = [_code_of(h) for t in chain(tables, global_hook_tables()) if t for h in t.values()]
        is_known, self._hooks = hooks == self._hooks, hooks
        may_write = any(part.notes.may_write for part in call.stored.record.parts)
        if (is_known and not (may_write or self._has_written)) or sys.getprofile() is not None:
            return nullcontext()
        return self._profiling(call)

    @contextmanager
    def _profiling(self, call: Call) -> Iterator[None]:
        try:
            sys.setprofile(functools.partial(self._on_event, call))
            yield
        finally:
            sys.setprofile(None)

    @never_compiled
    def _on_event(self, call: Call, frame: FrameType, event: str, function: object) -> None:
        if event == "c_call" and (name := function.__name__) in _NAMES:  # type: ignore[attr-defined]
            owner = getattr(function, "__self__", None)
            if name in _WRITES:
                what = None if _is_warning(owner, frame) else "prints or writes to a file"
            else:
                what = "uses a queue" if type(owner).__module__ in _QUEUE_MODULES else None
        elif event == "call" and frame.f_code.co_name in _QUEUES:
            what = "uses a queue" if frame.f_globals.get("__name__") in _QUEUE_MODULES else None
        else:
            return
        if what is not None and call.one_pass is not None and not _is_once_only(frame):
            file, line = _line_of_the_cause(frame)
            self._has_written = True
            call.one_pass.obstacle = call.one_pass.obstacle or Obstacle(
                f"it {what}, at {file}:{line}, and a recompute would do so again",
                "do that outside the block",
            )


def _code_of(hook: object) -> int:
    function = getattr(hook, "func", hook) if isinstance(hook, functools.partial) else hook
    return id(getattr(function, "__code__", type(function)))


def _frames_in_the_block(frame: FrameType | None) -> Iterator[tuple[str, FrameType]]:
    """From the innermost outwards, each with the name of its module."""
    while frame is not None and (name := str(frame.f_globals.get("__name__"))) != _BLOCKS_CALLER:
        yield name, frame
        frame = frame.f_back


def _is_warning(stream: object, frame: FrameType) -> bool:
    """A library's warning on stderr is no result of the program."""
    is_stderr = isinstance(stream, io.IOBase) and stream in (sys.stderr, sys.__stderr__)
    callers = ((name, each.f_code.co_name) for name, each in _frames_in_the_block(frame))
    return is_stderr and ("logging", "warning") in callers


def _is_once_only(frame: FrameType) -> bool:
    """Whether the write comes from an import, a warning or a compiler that the block set off."""
    return any(name.startswith(_ONCE_ONLY) for name, _ in _frames_in_the_block(frame))


def _line_of_the_cause(frame: FrameType) -> tuple[str, int]:
    users = (each for name, each in _frames_in_the_block(frame) if not is_foreign(name))
    found = next(users, frame)
    return found.f_code.co_filename, found.f_lineno
