"""Work that waits for the end of a backward call.

Reading a value from an accelerator makes the CPU wait until the device has caught up. So the
verdicts of all the regions are judged together when the backward ends, with one wait.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence

from .._torch.engine import at_end_of_backward, current_backward_id
from .._torch.modes import unobserved
from .samples import Samples, move_to_cpu


class _Ending:
    """Owned by the engine's callback, so it goes away with the backward call, also a failed one."""

    def __init__(self) -> None:
        # Each check, with the samples that must be on the CPU for it.
        self.checks: list[tuple[Sequence[Samples], Callable[[], None]]] = []
        self.cleanups: list[Callable[[], object]] = []

    def __call__(self) -> None:
        self._clean_up()
        if self.checks:
            checks, self.checks = self.checks, []
            with unobserved():
                move_to_cpu(samples for needed, _ in checks for samples in needed)
                for _, check in checks:
                    check()

    def _clean_up(self) -> None:
        while self.cleanups:
            self.cleanups.pop()()

    __del__ = _clean_up


_endings: weakref.WeakValueDictionary[int, _Ending] = weakref.WeakValueDictionary()


def _ending() -> _Ending:
    key = current_backward_id()
    ending = _endings.get(key)
    if ending is None:
        ending = _endings[key] = _Ending()
        at_end_of_backward(ending)
    return ending


def check_at_end(samples: Sequence[Samples], check: Callable[[], None]) -> None:
    """Call this when the running backward ends well, with those samples on the CPU."""
    _ending().checks.append((samples, check))


def clean_up_at_end(cleanup: Callable[[], object]) -> None:
    """Call this when the running backward ends, also if it fails."""
    _ending().cleanups.append(cleanup)
