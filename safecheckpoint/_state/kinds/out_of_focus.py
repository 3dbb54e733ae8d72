"""The buffers of the blocks that a call was not expected to use.

Their versions are watched in every call, but a write through ``.data`` moves none. So the calls of
a step share one record of all the values, and each backward compares them once. A buffer that has
changed with no other sign may have been written by any of those calls, so they all look after it.
"""

from __future__ import annotations

import functools
from typing import cast

from ..._base.deferred import clean_up_at_end
from ..._base.errors import Site, warn_once
from ..._base.tensors import is_capturing
from ..._torch.engine import current_backward_id
from ..._torch.tensors import version_of
from ..copies import Copy, Values, rewind_values
from ..interface import Replay
from ..walk.focus import Focus
from ..walk.forest import Forest
from ..watch import Watch


class StepStart:
    """A forest's buffers as the first call of a step found them."""

    def __init__(self, forest: Forest) -> None:
        self._trees = [tree.buffers for tree in forest.trees]
        self._versions = [sum(version_of(each[0]) for each in tree) for tree in self._trees]
        self._copies = {id(tensor): Copy.of(tensor) for tensor in forest.buffers if tensor.is_cpu}
        self._unexplained: list[tuple[int, Values]] = []  # each with the number of its tree
        self._backward: int | None = None  # the one that those were found in

    @classmethod
    def of(cls, forest: Forest) -> StepStart:
        if cls not in forest.shared:
            forest.shared[cls] = cls(forest)
        return cast(StepStart, forest.shared[cls])

    def look_after(self, focus: Focus, replay: Replay) -> None:
        if self._backward != (backward := current_backward_id()):
            self._backward = backward
            self._compare(focus, replay.site)
        others = [
            values for number, values in self._unexplained if number not in (focus.trees or ())
        ]
        if replay.attempt.everything:
            rewind_values(others, replay)
            return
        # Code outside the regions may have written them, so today's values are the better guess.
        for values in others:
            if (today := values.before.now()) is not None:
                replay.undo(functools.partial(_take_back, today, focus))
                replay.changed()

    def _compare(self, focus: Focus, site: Site) -> None:
        self._unexplained, on_accelerator = [], []
        for number, tree in enumerate(self._trees):
            if sum(version_of(each[0]) for each in tree) != self._versions[number]:
                continue  # The call that used this block has seen that.
            for tensor, _, name in tree:
                if not tensor.is_cpu:
                    on_accelerator.append((name, tensor))
                elif (copy := self._copies.get(id(tensor))) and not copy.is_current():
                    self._unexplained.append((number, Values(name, copy)))
        if on_accelerator and self._backward != -1 and not is_capturing():
            # Comparing would mean a wait. But a repeated write shows as a change in the backward.
            names, tensors = zip(*on_accelerator, strict=True)
            clean_up_at_end((watch := Watch(tensors)).end)
            watch.report_after_backward(functools.partial(_warn, site, focus, names))


def _take_back(today: Copy, focus: Focus) -> None:
    if not today.is_current():
        focus.give_up()
        today.put_back()


def _warn(site: Site, focus: Focus, names: tuple[str, ...], changed: list[int]) -> None:
    if changed:
        focus.give_up()
        message = (
            f"{site}: {names[changed[0]]} was changed through .data during the backward. If this "
            "call has begun to use that block, its recompute has repeated the write. Later calls "
            "will copy the buffers of every block."
        )
        warn_once(site, "unseen write out of focus", message)
