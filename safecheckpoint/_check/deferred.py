"""Work that waits for the end of a backward call."""

from __future__ import annotations

import weakref
from typing import Protocol

from torch import Tensor

from .._torch.engine import at_end_of_backward, current_backward_id
from .._torch.modes import unobserved
from .choose import Verdict
from .samples import move_to_cpu


class Recomputed(Protocol):
    recomputed: dict[object, dict[int, Tensor]]


class _Ending:
    """Owned by the engine's callback, so it goes away with the backward call, also a failed one."""

    def __init__(self, key: int) -> None:
        self.key = key
        self.verdicts: list[Verdict] = []
        self.regions: list[weakref.ref[Recomputed]] = []

    def __call__(self) -> None:
        self._drop_unused()
        verdicts, self.verdicts = self.verdicts, []
        if verdicts:
            _enforce(verdicts)

    def _drop_unused(self) -> None:
        for reference in self.regions:
            if (region := reference()) is not None:
                region.recomputed.pop(self.key, None)
        self.regions = []

    __del__ = _drop_unused


_endings: weakref.WeakValueDictionary[int, _Ending] = weakref.WeakValueDictionary()


def _ending() -> _Ending:
    key = current_backward_id()
    ending = _endings.get(key)
    if ending is None:
        ending = _endings[key] = _Ending(key)
        at_end_of_backward(ending)
    return ending


def _enforce(verdicts: list[Verdict]) -> None:
    with unobserved():
        move_to_cpu([samples for verdict in verdicts for samples in verdict.samples])
        for verdict in verdicts:
            verdict.enforce()


def enforce(verdict: Verdict) -> None:
    """Judge now on the CPU. On an accelerator, judge all regions together, with one wait."""
    if verdict.is_on_cpu:
        verdict.enforce()
    elif current_backward_id() == -1:
        _enforce([verdict])
    else:
        _ending().verdicts.append(verdict)


def drop_unused_at_end(region: Recomputed) -> None:
    """A backward for only some inputs leaves recomputed tensors that no node will ask for."""
    _ending().regions.append(weakref.ref(region))
