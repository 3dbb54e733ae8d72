"""Errors and warnings, and the place in the user's code that they point to.

A recompute fails in the middle of ``backward()``, far from the call that it belongs to. So each
call notes its ``Site``, and every message opens with that, and goes on to a cause and a fix.
"""

from __future__ import annotations

import functools
import os
import sys
import warnings
from types import FrameType, TracebackType
from typing import NamedTuple

import torch
import torch.utils.checkpoint
from torch import nn

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_LIBRARY_FOLDERS = (_PACKAGE + os.sep, os.path.dirname(torch.__file__) + os.sep)
_LONGEST_TRACEBACK = 60

USE_EXECUTOR = (
    "use safecheckpoint.reentrant.checkpoint, or, for code that passes use_reentrant=True, "
    'safecheckpoint.patch(reentrant="executor")'
)


class CheckpointError(torch.utils.checkpoint.CheckpointError):
    """A checkpointed call cannot give the result of the plain call."""


class CheckpointWarning(UserWarning):
    """A checkpointed call goes on, but not as asked: it may save no memory, for example."""


class ReentrantDepthError(RuntimeError):
    """Backward calls are nested deeper than ``reentrant.limits`` allows."""


class Obstacle(NamedTuple):
    """Why a region cannot be replayed, and what its author can do about it."""

    cause: str  # completes "it keeps its activations because ..."
    fix: str  # completes "to save the memory, ..."
    # Whether a recompute would only repeat a write, as torch's does, and could still be checked.
    can_repeat: bool = False
    # Whether the obstacle holds only if a recompute turns out not to be exact. See rule 6.
    is_provisional: bool = False


BACKWARD_INSIDE = Obstacle(
    "backward() ran inside it, and a recompute would add those gradients again",
    "use torch.autograd.grad there, or move that backward out of the region",
)


class Site(NamedTuple):
    """Where a checkpointed call was made, and what it called."""

    file: str  # of the innermost frame that is neither ours nor torch's
    line: int  # in that file
    name: str  # of the function, or of the module's class

    @classmethod
    def of_call(cls, function: object) -> Site:
        return _site(*user_line(), _name_of(function))

    def __str__(self) -> str:
        return f"{self.name}, checkpointed at {self.file}:{self.line}"

    def refusal(self, problem: str, obstacle: Obstacle) -> CheckpointError:
        return self.error(problem, obstacle.cause, obstacle.fix)

    def error(self, problem: str, cause: str, fix: str, details: str = "") -> CheckpointError:
        lines = [f"{self}: {problem}.", f"Likely cause: {cause}.", f"What to do: {fix}.", details]
        return CheckpointError("\n".join(filter(None, lines)))


class ChosenSite(Site):
    """The site of a block that ``--fit`` chose. Its user never asked for a checkpoint."""

    __slots__ = ()

    def __str__(self) -> str:
        return f"{self.name}, which --fit checkpoints at {self.file}:{self.line}"

    def __eq__(self, other: object) -> bool:
        return type(other) is ChosenSite and tuple.__eq__(self, other)

    __hash__ = tuple.__hash__

    @property
    def way_out(self) -> str:
        return (
            f"leave that block out of --fit: call safecheckpoint.leave_alone(block) on each "
            f"{self.name} before it runs. The other blocks are still checkpointed"
        )

    def error(self, problem: str, cause: str, fix: str, details: str = "") -> CheckpointError:
        return Site.error(self, problem, cause, self.way_out)


_site = functools.lru_cache(maxsize=1024)(Site)


def user_line() -> tuple[str, int]:
    """The innermost line on the stack that is neither ours nor torch's."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def _name_of(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    owner = getattr(function, "__self__", None) if not isinstance(function, nn.Module) else function
    if owner is function or (owner is not None and getattr(function, "__name__", "") == "__call__"):
        return type(owner).__name__
    return getattr(function, "__qualname__", type(function).__name__)


_warned: set[tuple[Site, str]] = set()


def warn_once(site: Site, cause: str, message: str) -> None:
    """Warn once for each call site and cause. All of a library's models share one line."""
    if (site, cause) not in _warned:
        warnings.warn_explicit(message, CheckpointWarning, site.file, site.line)
        _warned.add((site, cause))


def add_note(error: BaseException, note: str) -> None:
    if sys.version_info >= (3, 11) and note not in getattr(error, "__notes__", ()):
        error.add_note(note)


def shorten_traceback(error: BaseException) -> None:
    """Keep the innermost frames of an error that is on its way up through many nested levels."""
    entries: list[TracebackType] = []
    entry = error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    if len(entries) > _LONGEST_TRACEBACK:
        error.__traceback__ = entries[-_LONGEST_TRACEBACK // 2]
        add_note(error, "safecheckpoint left out the frames of some nested backward calls.")
