"""A record of the attributes of a module and of everything under it.

Most attributes are numbers, flags and parameters, and in most steps none of them changes. So the
record is one flat list that is compared by identity without a Python loop, and the regions of a
step share it for as long as it still matches.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from itertools import chain, compress, count, islice
from operator import is_not
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch

MAX_MODULES = 50_000
ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, slice, type, type(torch), type(len),
     torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format}
)  # fmt: skip

# Stands in the record for a value that can change from within, or that must not be held.
DEEP: Any = object()

_recorded: weakref.WeakValueDictionary[int, ModuleTree] = weakref.WeakValueDictionary()


class TooManyModules(Exception):
    pass


class ModuleTree:
    __slots__ = (
        "__weakref__", "deep", "deep_positions", "entries", "lazy", "modules", "owners",
        "parameter_counts", "parameter_tables", "parameters", "sizes", "tables", "unlisted",
    )  # fmt: skip

    @classmethod
    def of(cls, root: nn.Module) -> ModuleTree:
        tree = _recorded.get(id(root))
        if tree is None or not tree.is_current():
            tree = _recorded[id(root)] = cls(root)
        return tree

    def __init__(self, root: nn.Module) -> None:
        self.modules = [root]
        # The live dicts of attributes, parameters, buffers and children, and whose each is.
        self.tables: list[dict[str, Any]] = []
        self.owners: list[nn.Module] = []
        self.parameter_tables: list[dict[str, Any]] = []
        # (table number, key) of each value that the caller has to freeze for itself.
        self.deep: list[tuple[int, str]] = []
        self.parameters: list[Tensor] = []
        self.lazy: list[Tensor] = []
        # Tensors of TorchScript modules, whose tables are not dicts.
        self.unlisted: list[Tensor] = []

        seen = {id(root)}
        for module in self.modules:
            for child in self._add(module):
                if child is not None and id(child) not in seen:
                    seen.add(id(child))
                    self.modules.append(child)
            if len(self.modules) > MAX_MODULES:
                raise TooManyModules
        self.sizes = list(map(len, self.tables))
        self.parameter_counts = list(map(len, self.parameter_tables))
        self.entries = self._read()
        self.deep_positions: list[int] = []
        if self.deep:
            copies = list(map(dict.copy, self.tables))
            for number, key in self.deep:
                copies[number][key] = DEEP
            live, self.entries = self.entries, _flatten(copies)
            self.deep_positions = _differences(live, self.entries)

    def _add(self, module: nn.Module) -> Any:
        """Record one module, and return its children."""
        attributes, parameters, buffers, children = tables = _torch.module_tables(module)
        number = len(self.tables)
        for key in attributes.keys() - _torch.MODULE_INTERNALS:
            value = attributes[key]
            kind = type(value)
            if kind not in ATOMS and not (kind is tuple and ATOMS.issuperset(map(type, value))):
                self.deep.append((number, key))
        if not isinstance(parameters, dict):
            self.tables.append(attributes)
            self.owners.append(module)
            self.unlisted += [*module.parameters(False), *module.buffers(False)]
            return module.children()
        self.tables += tables
        self.owners += (module,) * 4
        self.parameter_tables.append(parameters)
        if parameters:
            for key, value in parameters.items():
                if value is None:
                    continue
                if value.grad_fn is not None:
                    self.deep.append((number + 1, key))
                elif type(value) is not nn.Parameter and nn.parameter.is_lazy(value):
                    self.lazy.append(value)
                elif not value.is_inference():
                    self.parameters.append(value)
        if buffers:
            self.deep += [(number + 2, key) for key, value in buffers.items() if value is not None]
        return children.values()

    def _read(self) -> list[Any]:
        return _flatten(self.tables)

    def is_current(self) -> bool:
        """Whether everything but the deep values is as recorded."""
        if list(map(len, self.tables)) != self.sizes:
            return False
        return _differences(self._read(), self.entries) == self.deep_positions

    def recorded_tables(self) -> list[dict[str, Any]]:
        keys, values = iter(self.entries), iter(self.entries[len(self.entries) // 2 :])
        return [{next(keys): next(values) for _ in range(size)} for size in self.sizes]

    def bindings(self) -> list[Any]:
        return list(chain.from_iterable(map(dict.values, self.parameter_tables)))

    def rebound_tables(self, bindings: list[Any]) -> Iterator[int]:
        """The ids of the parameter tables that no longer hold these bindings."""
        recorded = iter(bindings)
        for table, size in zip(self.parameter_tables, self.parameter_counts, strict=True):
            then = list(islice(recorded, size))
            if len(table) != size or any(map(is_not, table.values(), then)):
                yield id(table)


def _flatten(tables: list[dict[str, Any]]) -> list[Any]:
    """All keys, then all values."""
    return [*chain.from_iterable(tables), *chain.from_iterable(map(dict.values, tables))]


def _differences(first: list[Any], second: list[Any]) -> list[int]:
    return list(compress(count(), map(is_not, first, second)))
