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
from itertools import compress, count, repeat
from operator import is_, is_not, ne
from types import FunctionType

from torch import Tensor, nn

from ..._base.tensors import has_graph
from ..._torch.modules import MODULE_INTERNALS, MODULE_KEYS, module_tables
from .. import exempt
from ..entries import MISSING, Entries, Selection
from ..limits import ATOMS, is_small
from .names import Names

# The tables of a module, in the order in which they are recorded. Each is the live dict.
ATTRIBUTES, PARAMETERS, BUFFERS, CHILDREN = range(4)
_HOOK_KEYS = MODULE_INTERNALS - MODULE_KEYS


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
    parameters: list[Tensor] = field(default_factory=list)  # those without a graph
    lazy: list[Tensor] = field(default_factory=list)  # parameters and buffers with no shape yet
    # The small tensors that need no gradient, each with its module and its name.
    buffers: list[tuple[Tensor, nn.Module, str]] = field(default_factory=list)
    # The tensors of TorchScript modules, whose tables are not dicts.
    unlisted: list[Tensor] = field(default_factory=list)

    def __post_init__(self) -> None:
        for module, names in self.members:
            self._add(module, selection(module, names))
        flat = self.flat
        self.starts.append(len(flat.keys))
        flat.sizes = list(map(len, flat.tables))
        flat.values = list(map(dict.__getitem__, flat.homes, flat.keys))

    def _add(self, module: nn.Module, selects: Selection) -> None:
        flat, number = self.flat, len(self.flat.tables)
        attributes, parameters, buffers, children = tables = module_tables(module)
        if not isinstance(parameters, dict):
            parameters, buffers, children = {}, {}, {}
            tables = attributes, parameters, buffers, children
            self.unlisted += [*module.parameters(False), *module.buffers(False)]
        flat.tables += tables
        # Wrappers such as torch.compile's turn some of the usual keys into properties.
        keys = list(attributes.keys() & MODULE_KEYS)
        for key in attributes.keys() - MODULE_INTERNALS:
            if selects is None or selects(key):
                value = attributes[key]
                if type(value) in ATOMS or self._add_value(value, module, key):
                    keys.append(key)
                else:
                    self.deep.append((number, key))
        if selects is not None and not selects("training"):
            keys.remove("training")
        self.starts.append(len(flat.keys))
        flat.homes += [attributes] * len(keys)
        flat.keys += keys
        for offset, table in ((PARAMETERS, parameters), (BUFFERS, buffers), (CHILDREN, children)):
            self.starts.append(len(flat.keys))
            for key, value in dict.items(table) if table else ():
                if selects is not None and not selects(key):
                    continue
                if offset == PARAMETERS and value is not None:
                    is_flat = self._add_parameter(value)
                else:
                    is_flat = offset != BUFFERS or self._add_value(value, module, key)
                if is_flat:
                    flat.homes.append(table)
                    flat.keys.append(key)
                else:
                    self.deep.append((number + offset, key))

    def _add_value(self, value: object, module: nn.Module, key: str) -> bool:
        """Return whether an attribute or a buffer can be recorded flat."""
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
        return table, lambda key: selects(key) or (key in MODULE_KEYS and key != "training")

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
