"""A record of the attributes of some modules.

Most attributes are numbers, flags, parameters and small buffers, and in most steps none of them is
rebound. So the record is *flat*: parallel lists that are compared by identity, with no Python loop.
The other values are *deep*: they can change from within, as a list can, or must not be held, as a
tensor with a graph must not. The record only says where they are, and each call freezes them.
"""

from __future__ import annotations

import enum
import functools
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, compress, count, repeat
from operator import is_, is_not, itemgetter, ne, not_
from types import BuiltinFunctionType, FunctionType
from typing import NamedTuple

from torch import Tensor, nn

from ..._base.objects import is_a
from ..._base.tensors import has_graph
from ..._torch.modules import MODULE_INTERNALS, MODULE_KEYS, module_tables
from .. import exempt
from ..entries import MISSING, Entries, Selection
from ..limits import ATOMS, is_small
from .names import Names

# The tables of a module, in the order in which they are recorded. Each is the live dict.
ATTRIBUTES, PARAMETERS, _BUFFERS, CHILDREN = range(4)
_HOOK_KEYS, _TABLE_KEYS = MODULE_INTERNALS - MODULE_KEYS, MODULE_KEYS - {"training"}
_module, _names = itemgetter(0), itemgetter(1)


@dataclass(eq=False, slots=True)
class Flat:
    """Entries and the values that they had."""

    tables: list[Entries] = field(default_factory=list)  # every table, to see a new key
    sizes: list[int] = field(default_factory=list)  # their lengths
    homes: list[Entries] = field(default_factory=list)  # for each entry, its table
    keys: list[str] = field(default_factory=list)  # for each entry, its key
    values: list[object] = field(default_factory=list)  # for each entry, its value

    def is_current(self) -> bool:
        if list(map(len, self.tables)) != self.sizes:
            return False
        now = map(dict.get, self.homes, self.keys, repeat(MISSING))
        return all(map(is_, now, self.values))


class _Layout(NamedTuple):
    """Which entries a tree records. A model's repeated blocks share one."""

    numbers: list[int]  # for each entry, its table's
    keys: list[str]  # for each entry, its key
    open_entries: list[int]  # those that can hold anything, unlike a child or one of the tables

    @classmethod
    def of(cls, places: Iterable[tuple[int, str]]) -> _Layout:
        layout = cls([], [], [])
        for entry, (number, key) in enumerate(places):
            layout.numbers.append(number)
            layout.keys.append(key)
            if number % 4 != CHILDREN and key not in _TABLE_KEYS:
                layout.open_entries.append(entry)
        return layout

    def selected(self, selections: Sequence[Selection]) -> _Layout:
        """Without the entries that the selection for their module leaves out."""
        return self.of(
            (number, key)
            for number, key in zip(self.numbers, self.keys, strict=True)
            if (selects := selections[number // 4]) is None or key in _TABLE_KEYS or selects(key)
        )


@functools.lru_cache(maxsize=256)
def _layout_of(keys: tuple[str, ...], sizes: tuple[int, ...]) -> _Layout:
    """Given the keys of all the tables, one table after another. Hooks are left out."""
    numbers = chain.from_iterable(map(repeat, count(), sizes))
    places = zip(numbers, keys, strict=True)
    return _Layout.of(place for place in places if place[1] not in _HOOK_KEYS)


@dataclass(eq=False, slots=True)
class Tree:
    """The record of some modules that are used together, such as the parts of one block."""

    # The modules, each with the attributes that are recorded of it.
    members: Sequence[tuple[nn.Module, Names]]
    # Its tables are four for each module. A table's number is its place in that list.
    flat: Flat = field(default_factory=Flat)
    numbers: list[int] = field(default_factory=list)  # for each flat entry, its table's
    deep: Sequence[tuple[int, str]] = ()  # table numbers and keys
    deep_names: Sequence[str] = ()  # of the same, for messages
    modules: list[nn.Module] = field(default_factory=list)  # those of ``members``
    parameters: list[Tensor] = field(default_factory=list)  # those without a graph
    lazy: list[Tensor] = field(default_factory=list)  # parameters and buffers with no shape yet
    # The small tensors that need no gradient, each with its module and its name.
    buffers: list[tuple[Tensor, nn.Module, str]] = field(default_factory=list)
    # The tensors of TorchScript modules, whose tables are not dicts.
    unlisted: list[Tensor] = field(default_factory=list)

    def __post_init__(self) -> None:
        # This runs for every block in every step, so only unusual values get a Python loop.
        flat, modules = self.flat, list(map(_module, self.members))
        tables = list(chain.from_iterable(map(module_tables, modules)))
        if not all(map(isinstance, tables, repeat(dict))):
            self._leave_out_torchscript(tables, modules)
        self.modules, flat.tables, flat.sizes = modules, tables, list(map(len, tables))
        layout = _layout_of(tuple(chain.from_iterable(tables)), tuple(flat.sizes))
        if exempt.attributes or any(map(is_not, map(_names, self.members), repeat(None))):
            layout = layout.selected([selection(*member) for member in self.members])
        flat.keys, self.numbers = layout.keys, layout.numbers
        flat.homes = list(map(tables.__getitem__, self.numbers))
        flat.values = list(map(dict.__getitem__, flat.homes, flat.keys))
        self._sort_values(layout.open_entries)

    def _leave_out_torchscript(self, tables: list[Entries], modules: list[nn.Module]) -> None:
        for start, module in zip(range(0, len(tables), 4), modules, strict=True):
            if not isinstance(tables[start + PARAMETERS], dict):
                tables[start + 1 : start + 4] = {}, {}, {}
                self.unlisted += [*module.parameters(False), *module.buffers(False)]

    def _sort_values(self, entries: Sequence[int]) -> None:
        """Note the parameters and the buffers, and take the deep values out of the flat lists."""
        flat, deep = self.flat, []
        is_atom = map(ATOMS.__contains__, map(type, map(flat.values.__getitem__, entries)))
        for entry in compress(entries, map(not_, is_atom)):
            number, value = self.numbers[entry], flat.values[entry]
            if number % 4 == PARAMETERS and issubclass(type(value), Tensor):
                is_flat = self._add_parameter(value)  # type: ignore[arg-type]
            else:
                is_flat = self._add_value(value, self.modules[number // 4], flat.keys[entry])
            if not is_flat:
                deep.append(entry)
        if not deep:
            return
        self.deep = [(self.numbers[entry], flat.keys[entry]) for entry in deep]
        self.deep_names = [self.name(*place) for place in self.deep]
        flat.keys, self.numbers = flat.keys.copy(), self.numbers.copy()  # Other trees share them.
        for entry in reversed(deep):
            del flat.homes[entry], flat.keys[entry], flat.values[entry], self.numbers[entry]

    def _add_value(self, value: object, module: nn.Module, key: str) -> bool:
        """Return whether an attribute or a buffer can be recorded flat."""
        if type(value) is tuple:
            return ATOMS.issuperset(map(type, value))
        if value is None or id(value) in exempt.whole or is_a(value, enum.Enum):
            return True
        if type(value) is FunctionType:
            return is_torchs(value) and not value.__closure__
        if type(value) is BuiltinFunctionType:
            return not is_a(value.__self__, Tensor)
        if not is_a(value, Tensor) or value.requires_grad:
            return False
        if nn.parameter.is_lazy(value):
            self.lazy.append(value)
        elif not is_small(value) or is_a(value, nn.Parameter):
            return False
        elif not value.is_inference():
            self.buffers.append((value, module, f"{type(module).__name__}.{key}"))
        return True

    def _add_parameter(self, value: Tensor) -> bool:
        """Return False for a tensor with a graph, such as ``functional_call`` puts in its place."""
        if type(value) is not nn.Parameter:
            if has_graph(value):
                return False
            if nn.parameter.is_lazy(value):
                self.lazy.append(value)
                return True
        # An inference tensor has no version counter, and cannot change.
        if not value.is_inference() and id(value) not in exempt.whole:
            self.parameters.append(value)
        return True

    def deep_values(self) -> list[object]:
        tables = self.flat.tables
        return [dict.get(tables[number], key, MISSING) for number, key in self.deep]

    def differing_tables(self, deep_values: Sequence[object]) -> set[int]:
        """The numbers of the tables that no longer hold the record and these deep values."""
        flat, found = self.flat, set()
        if deep_values:
            places = compress(self.deep, map(is_not, self.deep_values(), deep_values))
            found = {number for number, _ in places}
        if not flat.is_current():
            found.update(compress(count(), map(ne, map(len, flat.tables), flat.sizes)))
            now = map(dict.get, flat.homes, flat.keys, repeat(MISSING))
            entries = compress(count(), map(is_not, now, flat.values))
            found.update(map(self.numbers.__getitem__, entries))
        return found

    def recorded(self, number: int, deep_values: Sequence[object]) -> Entries:
        """What a table held, given the tree's deep values."""
        span = slice(bisect_left(self.numbers, number), bisect_left(self.numbers, number + 1))
        entries: Entries = dict(zip(self.flat.keys[span], self.flat.values[span], strict=True))
        for (home, key), value in zip(self.deep, deep_values, strict=True):
            if home == number and value is not MISSING:
                entries[key] = value
        if number % 4 == CHILDREN:  # Their order is state, as in a Sequential.
            return entries
        # Otherwise today's order is used, so that no entry need move.
        return {
            key: entries[key] for key in (*self.flat.tables[number], *entries) if key in entries
        }

    def place(self, number: int) -> tuple[Entries, Selection]:
        """A live table, and which of its keys are recorded. Hooks are not."""
        table, selects = self.flat.tables[number], selection(*self.members[number // 4])
        if number % 4 != ATTRIBUTES:
            return table, selects
        if selects is None:
            return table, lambda key: key not in _HOOK_KEYS
        return table, lambda key: key in _TABLE_KEYS or (key not in _HOOK_KEYS and selects(key))

    def parameters_beside(self, number: int) -> Entries:
        """The parameter table of the module that has this table."""
        return self.flat.tables[number - number % 4 + PARAMETERS]

    def name(self, number: int, key: object) -> str:
        return f"{type(self.members[number // 4][0]).__name__}.{key}"


def selection(owner: object, names: Names) -> Selection:
    """The attributes among ``names`` that the user has not asked to have left alone."""
    if (left := exempt.attributes.get(id(owner))) is None:
        return None if names is None else names.__contains__
    return (lambda key: key not in left) if names is None else (names - left).__contains__


def is_torchs(function: FunctionType) -> bool:
    return str(function.__globals__.get("__name__")).partition(".")[0] == "torch"
