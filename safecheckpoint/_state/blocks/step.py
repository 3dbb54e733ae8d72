"""Which blocks of a large model a call reads.

Reading every block for every call would cost the square of the model's depth. So the calls of a
step share one ``Step``, which reads every block once. Each call then reads again only the blocks
that it is expected to use, which are its *focus*: those that followed the previous call's blocks in
earlier steps, or at first the next ones in order.

After the forward, its graph shows which blocks it did use. For one that was out of focus, the
step's last reading stands in. That is exact unless the caller has changed the block since, so such
a call is put on trial.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, ref

import torch

from ..digest import digest
from .model import Model, Restructured
from .reading import Reading

# Deep values are frozen only in focus. Up to this many blocks that have any are always in focus.
_FEW_DEEP_BLOCKS = 16


@dataclass(eq=False)
class Habits:
    """What the earlier steps of a model have shown. It only chooses the focus."""

    # The blocks that a call has used, by its site and the last block that the call before it used.
    successors: dict[tuple[Hashable, int], set[int]] = field(default_factory=dict)
    changing: set[int] = field(default_factory=set)  # the blocks that a forward has written
    always: set[int] = field(default_factory=set)  # those that are in every call's focus
    changed_outside: set[int] = field(default_factory=set)  # see ``Step.unexplained``
    step: ref[Step] | None = None  # the running one


_habits: WeakKeyDictionary[Model, Habits] = WeakKeyDictionary()


class Step:
    """It lasts until a recompute begins, or for as long as one of its calls does."""

    def __init__(self, model: Model, habits: Habits) -> None:
        self.model, self.habits, self.calls = model, habits, 0
        self.readings = [model.read(number) for number in range(len(model.blocks))]  # the latest
        self._earlier: dict[int, list[tuple[int, Reading]]] = {}  # each with its last call's number
        self._previous: dict[Hashable, Sequence[int]] = {}  # the blocks of each site's last call
        self.used: set[int] = set()  # by any call so far
        self.unexplained: set[int] = (
            set()
        )  # the blocks that have changed with no call known to use them
        self.others: object = (
            None  # what the recomputes of a backward share; see ``kinds/others.py``
        )
        deep = [number for number, block in enumerate(model.blocks) if block.deep or block.scripted]
        self._always = {0, *habits.always, *(deep if len(deep) <= _FEW_DEEP_BLOCKS else ())}
        self.digests = {n: self.digest_of(n) for n in deep if n not in self._always}
        self.block_of: dict[int, int] = {}  # by the id of each parameter and buffer
        for number, reading in enumerate(self.readings):
            self._index(number, reading)

    @classmethod
    def of(cls, model: Model) -> Step:
        habits = _habits.get(model) or _habits.setdefault(model, Habits())
        if habits.step is None or (step := habits.step()) is None:
            habits.step = ref(step := cls(model, habits))
        return step

    def end(self) -> None:
        if self.habits.step is not None and self.habits.step() is self:
            self.habits.step = None

    @functools.cached_property
    def devices(self) -> set[torch.device]:
        return {weight.device for reading in self.readings for weight in reading.weights()}

    def stateful(self) -> list[int]:
        """The blocks whose forward is likely to write something."""
        return [
            number
            for number, reading in enumerate(self.readings)
            if reading.copies or reading.tests or reading.block.deep or reading.block.scripted
        ]

    def habit_of(self, site: Hashable) -> tuple[Hashable, int]:
        """The key in ``Habits.successors`` of the site's next call."""
        return site, max(self._previous.get(site, ()), default=0)

    def expected(self, site: Hashable) -> set[int]:
        if (known := self.habits.successors.get(self.habit_of(site))) is not None:
            return self._always | known
        if not (previous := self._previous.get(site)):
            return self._always.union(self.stateful())
        ahead, count = len(previous) + 1, len(self.readings)
        return self._always.union(*(range(n, min(n + ahead, count)) for n in previous))

    def refresh(self, numbers: Iterable[int]) -> bool:
        """Read some blocks for a new call. False if their weights show that the step is over."""
        self.calls += 1
        for number in numbers if self.calls > 1 else ():
            last = self.readings[number]
            if not last.has_same_versions():
                return False
            if number and not (last.has_same_entries() and last.has_same_buffers()):
                self.unexplained.add(number)
            self._replace(number, self.model.read(number), self.calls - 1)
        return True

    def blocks_of(self, weights: Iterable[int]) -> set[int]:
        return {self.block_of[key] for key in weights if key in self.block_of}

    def note_call(self, site: Hashable, habit: tuple[Hashable, int], used: set[int]) -> None:
        successors = self.habits.successors
        # A block that no forward writes needs no focus, so a random choice of those is forgotten.
        successors[habit] = used | (successors.get(habit, set()) & self.habits.changing)
        self._previous[site] = sorted(used - {0})
        self.used |= used

    def note_written(self, number: int) -> None:
        """The forward of the newest call has written a block."""
        self.habits.changing.add(number)
        try:
            self._replace(number, self.model.read(number), self.calls)
        except Restructured:
            self.end()

    def reading_at(self, number: int, call: int) -> Reading:
        """The last reading of a block from before a call."""
        earlier = (reading for last, reading in self._earlier.get(number, ()) if last >= call)
        return next(earlier, self.readings[number])

    def digest_of(self, number: int) -> int:
        values = self.readings[number].deep_values()
        return hash(tuple([digest(value, reads_tensors=True) for value in values]))

    def _replace(self, number: int, reading: Reading, last_call: int) -> None:
        if reading is not (old := self.readings[number]):
            self._earlier.setdefault(number, []).append((last_call, old))
            self.readings[number] = reading
            self._index(number, reading)

    def _index(self, number: int, reading: Reading) -> None:
        self.block_of.update(dict.fromkeys(map(id, reading.weights()), number))
