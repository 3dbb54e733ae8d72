"""The state of one block at one moment, in flat lists that are compared in one go.

In most calls nothing in a block changes, and this is all that is done about it. The kinds of state
decode a reading only if it differs. That is where a tiny region's time is won, so the code here
runs its loops inside ``map``: ``map(dict.get, homes, keys)`` reads every entry, for example.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from itertools import compress, count, repeat
from operator import attrgetter, is_, is_not, ne

from torch import Tensor, nn

from ..._base.objects import dereference
from ..._base.tensors import has_graph
from ..._torch.tensors import version_of
from ..copies import Copy, copies_of
from ..entries import MISSING, Entries
from ..limits import ATOMS
from ..watch import watch_weight
from .block import Block, Kind, is_buffer

_requires_grad = attrgetter("requires_grad")
_attributes = attrgetter("__dict__")
_ONLY_PARAMETERS = frozenset({nn.Parameter})

# A number that hangs on a parameter: the parameter's position, the name and the value.
Counter = tuple[int, str, float]


class OutOfDate(Exception):
    """The modules no longer have the entries that their block lists."""


class Reading:
    # The slots keep it small, as a graph holds one for each region.
    __slots__ = (
        "__weakref__", "block", "copies", "counters", "flags", "homes", "modules", "parameters",
        "tables", "tests", "values", "versions",
    )  # fmt: skip

    def __init__(self, block: Block) -> None:
        """Raises ``OutOfDate``."""
        self.block = block
        self.modules: list[nn.Module] = list(map(dereference, block.modules))  # type: ignore[arg-type]
        try:
            self.tables = block.live_tables(self.modules)
        except AttributeError:  # One of the modules has been freed.
            raise OutOfDate from None
        self.homes = list(map(self.tables.__getitem__, block.homes))  # each flat entry's table
        self.values = values = list(map(dict.get, self.homes, block.keys, repeat(MISSING)))
        buffers: list[Tensor] = values[block.first_buffer : block.first_parameter]  # type: ignore[assignment]
        self.parameters: list[Tensor] = values[block.first_parameter : block.first_other]  # type: ignore[assignment]
        if not (self._fits_block() and all(map(is_buffer, buffers))):
            raise OutOfDate
        self.versions = list(map(version_of, self.parameters))
        self.flags = self.flags_now()
        self.counters = self.counters_now()
        self.copies: Sequence[Copy | None] = copies_of(buffers) if buffers else ()
        # A frozen parameter is often a buffer in disguise, such as a codebook that is updated
        # through .data. Each of these tests one, which is known by its position.
        self.tests: Sequence[tuple[int, Callable[[], bool]]] = ()
        if 0 in self.flags:
            frozen = [(n, p) for n, p in enumerate(self.parameters) if not p.requires_grad]
            self.tests = [(n, test) for n, p in frozen if (test := watch_weight(p))]

    def _fits_block(self) -> bool:
        block, values, parameters = self.block, self.values, self.parameters
        return (
            list(map(len, self.tables)) == block.sizes
            and ATOMS.issuperset(map(type, values[: block.first_buffer]))
            and list(map(id, values[block.first_parameter :])) == block.ids
            # A computed tensor may have taken the id of one that ``functional_call`` was given.
            and (
                _ONLY_PARAMETERS.issuperset(map(type, parameters))
                or not any(map(_is_computed, parameters))
            )
            and not (block.deep and any(map(is_, self.deep_values(), repeat(MISSING))))
        )

    def deep_values(self) -> list[object]:
        """As they are now. The reading does not hold them."""
        return [dict.get(self.tables[number], key, MISSING) for number, key in self.block.deep]

    def flags_now(self) -> bytes:
        return bytes(map(_requires_grad, self.parameters))

    def counters_now(self) -> Sequence[Counter]:
        """Only numbers count. Sharding keeps its own state on parameters too."""
        if not any(map(_attributes, self.parameters)):
            return ()
        found = [
            (position, key, value)
            for position, parameter in enumerate(self.parameters)
            for key, value in vars(parameter).items()
            if type(value) is int or type(value) is float
        ]
        return found or ()

    def has_same_entries(self) -> bool:
        now = map(dict.get, self.homes, self.block.keys, repeat(MISSING))
        return list(map(len, self.tables)) == self.block.sizes and all(map(is_, now, self.values))

    def has_same_buffers(self) -> bool:
        """On an accelerator that goes by their versions alone."""
        return not (self.copies and any(map(Copy.has_changed, filter(None, self.copies))))

    def has_same_versions(self) -> bool:
        return list(map(version_of, self.parameters)) == self.versions

    def is_in_place(self) -> bool:
        """Whether all that could be put back is as it was."""
        if not self.has_same_entries() or bytes(map(_requires_grad, self.parameters)) != self.flags:
            return False
        return not self.copies or self.has_same_buffers()

    def has_strayed(self) -> bool:
        return not self.is_in_place()

    def is_current(self) -> bool:
        """Whether no change of any kind can be seen."""
        return (
            self.is_in_place()
            and self.has_same_versions()
            and self.counters_now() == self.counters
            and not (self.tests and any(test() for _, test in self.tests))
        )

    def is_certain(self) -> bool:
        """Whether a change could be seen. A buffer on an accelerator may change with no sign."""
        return not self.copies or all(copy.data.is_cpu for copy in self.copies if copy)

    def differing_tables(self) -> set[int]:
        """Those whose size or flat entries have changed."""
        if self.has_same_entries():
            return set()
        block = self.block
        resized = compress(count(), map(ne, map(len, self.tables), block.sizes))
        now = map(dict.get, self.homes, block.keys, repeat(MISSING))
        return {*resized, *compress(block.homes, map(is_not, now, self.values))}

    def recorded(self, number: int, deep: Sequence[object]) -> Entries:
        """What a table held, given the deep values."""
        block = self.block
        entries = {block.keys[entry]: self.values[entry] for entry in block.entries.get(number, ())}
        for (home, key), value in zip(block.deep, deep, strict=True):
            if home == number and value is not MISSING:
                entries[key] = value
        if block.tables[number].kind is Kind.CHILDREN:  # Their order is state, as in a Sequential.
            return entries
        # Otherwise today's order is used, so that no entry need move.
        return {key: entries[key] for key in (*self.tables[number], *entries) if key in entries}

    def weights(self) -> list[Tensor]:
        """Its parameters and its small buffers."""
        return self.values[self.block.first_buffer : self.block.first_other]  # type: ignore[return-value]

    def parameter_tables(self) -> list[Entries]:
        """The live ones that are not empty."""
        return list(filter(None, self.tables[self.block.table_of(0, Kind.PARAMETERS) :: len(Kind)]))

    def name_of(self, parameter: Tensor) -> str:
        entry = next(n for n, value in enumerate(self.values) if value is parameter)
        return f"the parameter {self.block.name_of(entry)}"


def _is_computed(parameter: Tensor) -> bool:
    return type(parameter) is not nn.Parameter and has_graph(parameter)


def reading_of(block: Block, last: weakref.ref[Reading] | None) -> Reading:
    """The last reading if a graph still holds it and it is still right, and else a new one."""
    reading = None if last is None else last()
    if reading is not None and reading.block is block and reading.is_certain():
        has_deep_keys = not (block.deep and any(map(is_, reading.deep_values(), repeat(MISSING))))
        if has_deep_keys and reading.is_current():
            return reading
    return Reading(block)
