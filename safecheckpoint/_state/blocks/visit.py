"""One call's look at one model."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch

from ..entries import same_items
from .block import Member
from .model import Model, Restructured
from .reading import Reading
from .step import Step


@dataclass(eq=False, slots=True)
class Seen:
    """One block, as a call found it."""

    reading: Reading
    # Its deep values: as they were, until the forward ends, and as the walk has frozen them. Both
    # are None if the block was out of focus, and those values are then left alone.
    live: Sequence[object] | None = None
    frozen: Sequence[object] | None = None

    def has_changed(self) -> bool:
        if self.live and not same_items(self.reading.deep_values(), self.live):
            return True
        return not self.reading.is_current()


class Visit:
    __slots__ = ("blocks", "call", "habit", "is_called", "model", "step")

    def __init__(self, model: Model, site: Hashable | None, is_called: bool) -> None:
        """With no site, every block is in focus. ``is_called`` if the root is the function."""
        self.model, self.is_called = model, is_called
        self.step: Step | None = None  # None for a model that is one block
        if len(model.blocks) == 1:
            self.blocks = {0: Seen(model.read(0))}  # those in focus, by number
            return
        while not (step := Step.of(model)).refresh(focus := self._focus(step, site)):
            step.end()
        self.step, self.call, self.habit = step, step.calls, step.habit_of(site)
        self.blocks = {number: Seen(step.readings[number]) for number in focus}

    @classmethod
    def of(cls, roots: Sequence[Member], site: Hashable | None, is_called: bool) -> Visit:
        while True:
            try:
                return cls(Model.of(roots), site, is_called)
            except Restructured:
                continue

    def _focus(self, step: Step, site: Hashable | None) -> Sequence[int]:
        if site is None:
            return range(len(step.readings))
        return sorted(step.expected(site).union(step.stateful() if self.is_called else ()))

    def readings(self) -> Sequence[Reading]:
        """Of all the blocks, in focus or not."""
        return [self.blocks[0].reading] if self.step is None else self.step.readings

    def devices(self) -> set[torch.device]:
        if self.step is not None:
            return self.step.devices
        return {weight.device for weight in self.blocks[0].reading.weights()}

    def find_used(self, weights_used: Callable[[], set[int] | None]) -> tuple[set[int], set[int]]:
        """When the forward has ended: the blocks that it used, and those of them that have changed.

        Any that was out of focus is added to ``blocks``.
        """
        step, blocks = self.step, self.blocks
        assert step is not None
        weights = weights_used()
        used = set(blocks) if weights is None else {0, *step.blocks_of(weights)}
        for number in used.difference(blocks):
            blocks[number] = Seen(step.readings[number])
        changed = {number for number, seen in blocks.items() if seen.has_changed()}
        step.note_call(self.habit[0], self.habit, used | changed)
        if self.is_called:  # A module is likely to use all of itself, whatever its graph shows.
            used.update(number for number, seen in blocks.items() if seen.reading.copies)
        return used | changed, changed
