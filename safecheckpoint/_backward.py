"""Work that waits for the end of a backward call, or for the end of one graph node."""

from __future__ import annotations

import weakref
from typing import Any

from . import _torch
from ._check import Verdict
from ._samples import move_to_cpu
from ._slot import Slot


class _Ending:
    """Owned by the engine's callback, so it goes away with the backward call, also a failed one."""

    def __init__(self, key: int) -> None:
        self.key = key
        self.verdicts: list[Verdict] = []
        self.slots: list[weakref.ref[Slot]] = []

    def __call__(self) -> None:
        self._drop_unused()
        verdicts, self.verdicts = self.verdicts, []
        if verdicts:
            _enforce(verdicts)

    def _drop_unused(self) -> None:
        for reference in self.slots:
            if (slot := reference()) is not None:
                slot.recomputed.pop(self.key, None)
        self.slots = []

    __del__ = _drop_unused


_endings: weakref.WeakValueDictionary[int, _Ending] = weakref.WeakValueDictionary()


def _ending() -> _Ending:
    key = _torch.current_backward_id()
    ending = _endings.get(key)
    if ending is None:
        ending = _endings[key] = _Ending(key)
        _torch.at_end_of_backward(ending)
    return ending


def _enforce(verdicts: list[Verdict]) -> None:
    with _torch.unobserved():
        move_to_cpu([samples for verdict in verdicts for samples in verdict.samples()])
        for verdict in verdicts:
            verdict.enforce()


def enforce(verdict: Verdict) -> None:
    """Judge now on the CPU. On an accelerator, judge all regions together, with one wait."""
    if all(samples.is_on_cpu() for samples in verdict.samples()):
        verdict.enforce()
    elif _torch.current_backward_id() == -1:
        _enforce([verdict])
    else:
        _ending().verdicts.append(verdict)


def drop_unused_at_end(slots: list[weakref.ref[Slot]]) -> None:
    """A backward for only some inputs leaves recomputed tensors that no node will ask for."""
    _ending().slots += slots


def drop_after_node(node: Any, slot: Slot, key: object) -> None:
    reference = weakref.ref(slot)

    def drop(*_gradients: Any) -> None:
        if (slot := reference()) is not None:
            slot.recomputed.pop(key, None)

    node.register_hook(drop)
