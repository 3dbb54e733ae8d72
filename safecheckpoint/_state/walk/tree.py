"""A record of the attributes of some modules.

Most attributes are numbers, flags, parameters and small buffers, and in most steps none of them is
rebound. So the record is *flat*: parallel lists that are compared by identity, with no Python loop.
The other values are *deep*: they can change from within, as a list can, or must not be held, as a
tensor with a graph must not. The record only says where they are, and each call freezes them.
"""

from __future__ import annotations

import bisect
import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress, count, filterfalse, repeat
from operator import is_, is_not, ne, not_
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from ..._base.tensors import has_graph
from ..._torch.modules import MODULE_INTERNALS, MODULE_KEYS, module_tables
from .. import exempt
from ..entries import MISSING, Entries, Selection
from ..limits import ATOMS, is_small
from .names import Names

# The tables of a module, in the order in which they are recorded. Each is the live dict.
ATTRIBUTES, PARAMETERS, BUFFERS, CHILDREN = range(4)
_HOOK_KEYS, _TABLE_KEYS = MODULE_INTERNALS - MODULE_KEYS, MODULE_KEYS - {"training"}
_PLAIN_PARAMETERS = frozenset({nn.Parameter, type(None)})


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


@dataclass(eq=False, slots=True)
class Tree:
    """The record of some modules that are used together, such as the parts of one block."""

    # The modules, each with the attributes that are recorded of it.
    members: Sequence[tuple[nn.Module, Names]]
    # Its tables are four for each module. A table's number is its place in that list.
    flat: Flat = field(default_factory=Flat)
    # Where each table's entries begin in the flat lists, and where the last one's end.
    starts: list[int] = field(default_factory=list)
    deep: list[tuple[int, str]] = field(default_factory=list)  # table numbers and keys
    deep_names: list[str] = field(default_factory=list)  # of the same, for messages
    modules: list[nn.Module] = field(default_factory=list)  # those of ``members``
    parameters: list[Tensor] = field(default_factory=list)  # those without a graph
    lazy: list[Tensor] = field(default_factory=list)  # parameters and buffers with no shape yet
    # The small tensors that need no gradient, each with its module and its name.
    buffers: list[tuple[Tensor, nn.Module, str]] = field(default_factory=list)
    # The tensors of TorchScript modules, whose tables are not dicts.
    unlisted: list[Tensor] = field(default_factory=list)

    def __post_init__(self) -> None:
        flat, is_selective = self.flat, bool(exempt.attributes)
        for module, names in self.members:
            self._add(
                module, selection(module, names) if is_selective or names is not None else None
            )
        self.starts.append(len(flat.keys))
        flat.sizes = list(map(len, flat.tables))
        flat.values = list(map(dict.__getitem__, flat.homes, flat.keys))
        self.deep_names = [self.name(*place) for place in self.deep]

    def _add(self, module: nn.Module, selects: Selection) -> None:
        flat, number = self.flat, len(self.flat.tables)
        tables = module_tables(module)
        if not isinstance(tables[PARAMETERS], dict):
            tables = tables[ATTRIBUTES], {}, {}, {}
            self.unlisted += [*module.parameters(False), *module.buffers(False)]
        self.modules.append(module)
        flat.tables += tables
        for offset, table in enumerate(tables):
            self.starts.append(len(flat.keys))
            if not table:
                continue
            keys = list(filterfalse(_HOOK_KEYS.__contains__, table) if not offset else table)
            if selects is not None:
                keys = [key for key in keys if selects(key) or key in _TABLE_KEYS]
            # Most tables need no look at each value.
            values = list(map(dict.__getitem__, repeat(table), keys))
            if offset == PARAMETERS and _PLAIN_PARAMETERS.issuperset(map(type, values)):
                self.parameters += _recordable(values)
            elif offset != CHILDREN:
                unusual = map(not_, map(ATOMS.__contains__, map(type, values)))
                for key in list(compress(keys, unusual)):
                    if key not in _TABLE_KEYS and not self._add_any(offset, table, key, module):
                        keys.remove(key)
                        self.deep.append((number + offset, key))
            flat.homes += [table] * len(keys)
            flat.keys += keys

    def _add_any(self, offset: int, table: Entries, key: str, module: nn.Module) -> bool:
        """Return whether an entry can be recorded flat."""
        value = dict.__getitem__(table, key)
        if offset == PARAMETERS and isinstance(value, Tensor):
            return self._add_parameter(value)
        return self._add_value(value, module, key)

    def _add_value(self, value: object, module: nn.Module, key: str) -> bool:
        if type(value) is tuple:
            return ATOMS.issuperset(map(type, value))
        if value is None or id(value) in exempt.whole or isinstance(value, enum.Enum):
            return True
        if type(value) is FunctionType:
            return is_torchs(value) and not value.__closure__
        if not isinstance(value, Tensor) or value.requires_grad:
            return False
        if nn.parameter.is_lazy(value):
            self.lazy.append(value)
        elif not is_small(value) or isinstance(value, nn.Parameter):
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
        self.parameters += _recordable([value])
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
            found.update(bisect.bisect_right(self.starts, entry) - 1 for entry in entries)
        return found

    def recorded(self, number: int, deep_values: Sequence[object]) -> Entries:
        """What a table held, given the tree's deep values."""
        span = slice(self.starts[number], self.starts[number + 1])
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
        return table, lambda key: selects(key) or key in _TABLE_KEYS

    def parameters_beside(self, number: int) -> Entries:
        """The parameter table of the module that has this table."""
        return self.flat.tables[number - number % 4 + PARAMETERS]

    def name(self, number: int, key: object) -> str:
        return f"{type(self.members[number // 4][0]).__name__}.{key}"


def _recordable(parameters: list[Any]) -> list[Tensor]:
    """An inference tensor has no version counter, and cannot change."""
    return [
        p
        for p in parameters
        if p is not None and not p.is_inference() and id(p) not in exempt.whole
    ]


def selection(owner: object, names: Names) -> Selection:
    """The attributes among ``names`` that the user has not asked to have left alone."""
    if (left := exempt.attributes.get(id(owner))) is None:
        return None if names is None else names.__contains__
    return (lambda key: key not in left) if names is None else (names - left).__contains__


def is_torchs(function: FunctionType) -> bool:
    return str(function.__globals__.get("__name__")).partition(".")[0] == "torch"
