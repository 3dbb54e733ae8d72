"""A record of the attributes of a module and of everything under it.

Most attributes are numbers, flags and parameters, and in most steps none of them changes. So the
record is flat, and is compared by identity without a Python loop. The regions of a step share it
for as long as it still matches.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from operator import getitem, is_, is_not
from typing import Any

import torch
from torch import Tensor, nn

from .._base.tensors import has_graph
from .._torch.modules import MODULE_INTERNALS, MODULE_KEYS, module_tables

MAX_MODULES = 50_000
ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, slice, type, type(torch), type(len),
     torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format}
)  # fmt: skip

# A module's attributes, parameters, buffers or children: the live dict.
Table = dict[str, Any]

_ABSENT = object()
_recorded: weakref.WeakValueDictionary[int, ModuleTree] = weakref.WeakValueDictionary()


class TooManyModules(Exception):
    pass


class ModuleTree:
    __slots__ = (
        "__weakref__", "deep", "homes", "keys", "lazy", "modules", "parameter_counts",
        "parameter_tables", "parameters", "sizes", "tables", "unlisted", "values",
    )  # fmt: skip

    @classmethod
    def of(cls, root: nn.Module) -> ModuleTree:
        tree = _recorded.get(id(root))
        if tree is None or not tree.is_current():
            tree = _recorded[id(root)] = cls(root)
        return tree

    def __init__(self, root: nn.Module) -> None:
        self.modules = [root]
        self.tables: list[Table] = []  # four for each module
        # The entries that are recorded here: the table of each, and its key.
        self.homes: list[Table] = []
        self.keys: list[str] = []
        # (table number, key) of the others: values that can change from within, or that must not
        # be held. Each region freezes those for itself.
        self.deep: list[tuple[int, str]] = []
        self.parameters: list[Tensor] = []
        self.lazy: list[Tensor] = []
        # Tensors of TorchScript modules, whose tables are not dicts.
        self.unlisted: list[Tensor] = []

        seen = {id(root), id(None)}
        for module in self.modules:
            for child in self._add(module):
                if id(child) not in seen:
                    seen.add(id(child))
                    self.modules.append(child)
            if len(seen) > MAX_MODULES + 1:
                raise TooManyModules
        self.sizes = list(map(len, self.tables))
        self.values = list(map(getitem, self.homes, self.keys))
        self.parameter_tables = list(filter(None, self.tables[1::4]))
        self.parameter_counts = list(map(len, self.parameter_tables))

    def _add(self, module: nn.Module) -> Any:
        """Record one module, and return its children."""
        attributes, parameters, buffers, children = tables = module_tables(module)
        # Wrappers such as torch.compile's turn some of these into properties.
        number, keys = len(self.tables), list(attributes.keys() & MODULE_KEYS)
        for key in attributes.keys() - MODULE_INTERNALS:
            kind = type(attributes[key])
            if kind in ATOMS or (kind is tuple and ATOMS.issuperset(map(type, attributes[key]))):
                keys.append(key)
            else:
                self.deep.append((number, key))
        self.homes += [attributes] * len(keys)
        self.keys += keys
        if not isinstance(parameters, dict):
            self.tables += attributes, {}, {}, {}
            self.unlisted += [*module.parameters(False), *module.buffers(False)]
            return module.children()
        self.tables += tables
        for key, value in parameters.items():
            if value is not None and not self._add_parameter(value):
                self.deep.append((number + 1, key))
            else:
                self.homes.append(parameters)
                self.keys.append(key)
        if buffers:
            self.deep += [(number + 2, key) for key in buffers]
        if children:
            self.homes += [children] * len(children)
            self.keys += children
        return children.values()

    def _add_parameter(self, value: Tensor) -> bool:
        """False for a tensor with a graph, such as ``functional_call`` puts in its place."""
        if type(value) is not nn.Parameter:
            if has_graph(value):
                return False
            if nn.parameter.is_lazy(value):
                self.lazy.append(value)
                return True
        if not value.is_inference():
            self.parameters.append(value)
        return True

    def is_current(self) -> bool:
        """Whether everything but the deep values is as recorded."""
        if list(map(len, self.tables)) != self.sizes:
            return False
        try:
            if not all(map(is_, map(getitem, self.homes, self.keys), self.values)):
                return False
        except KeyError:
            return False
        return all(key in self.tables[number] for number, key in self.deep)

    def recorded_tables(self, deep_values: Sequence[Any]) -> list[Table]:
        """What the tables held. Hooks are not recorded, so those are today's."""
        by_id: dict[int, Table] = {}
        for number, table in enumerate(self.tables):
            # In today's order, so that no entry need move; but the order of children is state.
            today = {} if number % 4 == 3 else table
            by_id[id(table)] = {
                key: value if key in MODULE_INTERNALS else _ABSENT for key, value in today.items()
            }
        for home, key, value in zip(self.homes, self.keys, self.values, strict=True):
            by_id[id(home)][key] = value
        for (number, key), value in zip(self.deep, deep_values, strict=True):
            by_id[id(self.tables[number])][key] = value
        return [
            {key: value for key, value in by_id[id(table)].items() if value is not _ABSENT}
            for table in self.tables
        ]

    def name(self, number: int, key: str) -> str:
        return f"{type(self.modules[number // 4]).__name__}.{key}"

    def parameters_beside(self, number: int) -> Table:
        """The parameter table of the module that has this table."""
        return self.tables[number - number % 4 + 1]

    def bindings(self) -> list[Any]:
        return list(chain.from_iterable(map(dict.values, self.parameter_tables)))

    def rebound_tables(self, bindings: Sequence[Any]) -> Iterator[int]:
        """The ids of the parameter tables that no longer hold these bindings."""
        recorded = iter(bindings)
        for table, size in zip(self.parameter_tables, self.parameter_counts, strict=True):
            then = list(islice(recorded, size))
            if len(table) != size or any(map(is_not, table.values(), then)):
                yield id(table)

    def has_more_tables_of_parameters(self) -> bool:
        return sum(map(bool, self.tables[1::4])) > len(self.parameter_tables)
