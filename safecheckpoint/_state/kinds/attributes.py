"""The attributes of a block's modules: flags, counters, dicts, children and bound tensors.

FSDP and offloading swap a module's weights themselves, from hooks in the forward and in the
backward, and putting their old bindings back would crash. So a module's weights are left alone if
they were seen to be swapped while the forward ran. A weight is a parameter, or an attribute that is
a view of one.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from itertools import chain, compress, islice
from operator import is_not
from typing import cast

from torch import Tensor, nn

from ..._base.errors import Obstacle
from ..._base.objects import is_a
from ..._base.tensors import owner_of
from ..._torch.tensors import is_parameter
from ..blocks.block import Kind
from ..blocks.reading import Reading
from ..blocks.visit import Seen
from ..entries import (
    Entries,
    Items,
    Written,
    differing_keys,
    rewind_entries,
    same_items,
    written_entries,
)
from ..forward import Forward
from ..reach.frozen import thaw
from ..replay import Replay
from .kind import State

_LAZY = Obstacle(
    "a lazy module created its parameters inside it",
    "run one forward before checkpointing (later calls are recomputed as usual)",
)
# The bindings are looked at once in so many saves that each save pays for about this many.
_BINDINGS_A_SAVE = 64


class ModuleAttributes(State):
    def __init__(self, seen: Seen, swaps: SwapWatch | None = None) -> None:
        self._seen, self._reading, self._is_managed = seen, seen.reading, swaps is not None
        # The ids of the parameter tables of the modules whose weights something else manages.
        self._swapped = set() if swaps is None else swaps.swapped
        self._written: dict[int, Written] = {}  # by table

    def seal(self, forward: Forward) -> Obstacle | None:
        reading, deep = self._reading, self._seen.live or self._reading.deep_values()
        tables = sorted(self._differing(deep))
        added = sum([self._note_rebound_weights(number, deep) for number in tables])
        for number in tables:
            place, before = self._table(number, deep)
            if written := written_entries(before, after := place.read()):
                self._written[number] = written
            for key in written:
                forward.rebound(
                    reading.block.tables[number].name(key), before.get(key), after.get(key)
                )
        lazy = cast("list[Tensor]", [reading.values[entry] for entry in reading.block.lazy])
        return _LAZY if added > 0 or not all(map(nn.parameter.is_lazy, lazy)) else None

    def _note_rebound_weights(self, number: int, deep: Sequence[object]) -> int:
        """Return how many parameters the forward has added to a table."""
        table, before = self._reading.block.tables[number], self._reading.recorded(number, deep)
        after = Items(self._reading.tables[number], table.selects).read()
        for key in differing_keys(before, after):
            old, new = before.get(key), after.get(key)
            is_update = not self._is_managed and _are_alike(old, new)
            if (table.kind is Kind.PARAMETERS or _is_weight(old)) and not is_update:
                self._swapped.add(self._parameters_beside(number))
        if table.kind is not Kind.PARAMETERS:
            return 0
        return sum(map(_is_weight, after.values())) - sum(map(_is_weight, before.values()))

    def rewind(self, replay: Replay) -> None:
        block, frozen = self._reading.block, self._seen.frozen
        deep = self._reading.deep_values()
        if frozen:
            parts = zip(frozen, deep, block.deep_names, strict=True)
            deep = [thaw(value, today, replay, name) for value, today, name in parts]
        touched = self._differing(deep).union(self._written)
        for number in touched:
            place, then = self._table(number, deep)
            keys = rewind_entries(place, place.read(), then, self._written.get(number, {}), replay)
            replay.note(*map(block.tables[number].name, keys))
        strays = functools.partial(self._strays, deep, touched)
        replay.watch(strays, functools.partial(strays, put_back=True))

    def _strays(self, deep: Sequence[object], touched: set[int], put_back: bool = False) -> bool:
        """Whether any of the untouched tables differs from the reading."""
        found = False
        for number in self._differing(deep) - touched:
            place, entries = self._table(number, deep)
            if differing_keys(place.read(), entries):
                found = True
                if put_back:
                    place.write(entries)
        return found

    def _differing(self, deep: Sequence[object]) -> set[int]:
        """The tables that do not hold the reading and these deep values."""
        reading, tables = self._reading, self._reading.differing_tables()
        if deep:
            rebound = compress(reading.block.deep, map(is_not, reading.deep_values(), deep))
            tables.update(number for number, _ in rebound)
        return tables

    def _table(self, number: int, deep: Sequence[object]) -> tuple[Items, Entries]:
        """One table and what it held, without the weights that something else manages."""
        reading, table = self._reading, self._reading.block.tables[number]
        place, entries = (
            Items(reading.tables[number], table.selects),
            reading.recorded(number, deep),
        )
        may_have_weights = table.kind in (Kind.ATTRIBUTES, Kind.PARAMETERS)
        if may_have_weights and self._parameters_beside(number) in self._swapped:
            today = place.read()
            keys = () if table.kind is Kind.PARAMETERS else {**today, **entries}
            ours = {k for k in keys if not (_is_weight(today.get(k)) or _is_weight(entries.get(k)))}
            place.selects = ours.__contains__
            entries = {key: value for key, value in entries.items() if key in ours}
        return place, entries

    def _parameters_beside(self, number: int) -> int:
        block = self._reading.block
        return id(
            self._reading.tables[block.table_of(block.tables[number].member, Kind.PARAMETERS)]
        )


def _is_weight(value: object) -> bool:
    return is_a(value, Tensor) and is_parameter(owner_of(value))


def _are_alike(old: object, new: object) -> bool:
    """Whether one weight may be an update of another. Offloading changes its size or its device."""
    if not (is_a(old, Tensor) and is_a(new, Tensor)):
        return False
    return old.shape == new.shape and old.device == new.device


class SwapWatch:
    """Looks, while the forward runs, for weights that are swapped in and then out again."""

    def __init__(self, readings: Iterable[Reading]) -> None:
        self.swapped: set[int] = set()
        self._tables = [table for reading in readings for table in reading.parameter_tables()]
        self._sizes, self._bindings = list(map(len, self._tables)), self._read()
        self._known = set(map(id, self._bindings))
        self._interval, self._saves = 1 + len(self._bindings) // _BINDINGS_A_SAVE, -1

    def _read(self) -> list[object]:
        return list(chain.from_iterable(map(dict.values, self._tables)))

    def __call__(self, parameter: Tensor | None) -> None:
        self._saves += 1
        is_new = parameter is not None and id(parameter) not in self._known
        if (is_new or not self._saves % self._interval) and not same_items(
            now := self._read(), self._bindings
        ):
            recorded = iter(self._bindings)
            for table, size in zip(self._tables, self._sizes, strict=True):
                if not same_items(dict.values(table), list(islice(recorded, size))):
                    self.swapped.add(id(table))
            self._sizes, self._bindings = list(map(len, self._tables)), now
            self._known.update(map(id, now))
        self._known.add(id(parameter))

    def stop(self) -> None:
        """Let go of the weights that were swapped in."""
        self._bindings = []
