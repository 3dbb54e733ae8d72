"""Where the state of some modules is. A block holds none of it, so it can last from step to step.

A module keeps its state in four tables. Most entries there are numbers, flags, parameters and small
buffers. Those are *flat*: they can be held as they are, and compared by identity. The others are
*deep*: they can change from within, as a list can, or must not be held, as a tensor with a graph
must not. Each call has the walk freeze those.
"""

from __future__ import annotations

import enum
import weakref
from collections.abc import Sequence
from itertools import chain
from types import BuiltinFunctionType, FunctionType
from typing import NamedTuple

from torch import Tensor, nn

from ..._base.objects import is_a
from ..._base.tensors import has_graph
from ..._torch.modules import HOOK_KEYS, TABLE_KEYS, module_tables
from .. import exempt
from ..entries import Entries, Selection
from ..limits import ATOMS, is_small
from ..names import Names, is_torchs

Member = tuple[nn.Module, Names]  # a module, with the attributes of it that count


class Kind(enum.Enum):
    """A module's tables, in the order of ``module_tables``."""

    ATTRIBUTES = enum.auto()
    PARAMETERS = enum.auto()
    BUFFERS = enum.auto()
    CHILDREN = enum.auto()


class Table(NamedTuple):
    kind: Kind
    member: int  # the position of its module in the block
    owner: str  # the name of that module's class, for messages
    selects: Selection  # which of its keys count

    def name(self, key: object) -> str:
        return f"{self.owner}.{key}"


class _Sort(enum.IntEnum):
    """What an entry holds. The flat entries are listed in this order."""

    ATOM = enum.auto()  # It may be any other atom by the next reading.
    BUFFER = enum.auto()  # It may be any other small tensor.
    PARAMETER = enum.auto()  # From here on, another object means that the block is out of date.
    OTHER = enum.auto()
    DEEP = enum.auto()


class Block:
    """A table is known by its position in ``tables``, and an entry by its position in ``keys``."""

    def __init__(self, members: Sequence[Member]) -> None:
        modules = [module for module, _ in members]
        self.modules = [weakref.ref(module) for module in modules]
        self.names = [names for _, names in members]
        # TorchScript's modules have tables that are not dicts.
        self.scripted = [n for n, m in enumerate(modules) if not is_a(module_tables(m)[-1], dict)]
        self.tables = [
            Table(kind, position, type(module).__name__, _selection(kind, module, names))
            for position, (module, names) in enumerate(members)
            for kind in Kind
        ]
        live = self.live_tables(modules)
        self.sizes = list(map(len, live))
        found: dict[_Sort, list[tuple[int, str, object]]] = {sort: [] for sort in _Sort}
        for number, (table, entries) in enumerate(zip(self.tables, live, strict=True)):
            for key, value in list(dict.items(entries)):
                if table.selects is None or table.selects(key):
                    found[_sort_of(table.kind, key, value)].append((number, key, value))
        self.deep = [(number, key) for number, key, _ in found.pop(_Sort.DEEP)]
        self.deep_names = [self.tables[number].name(key) for number, key in self.deep]
        flat = list(chain.from_iterable(found.values()))
        self.homes = [number for number, _, _ in flat]
        self.keys = [key for _, key, _ in flat]
        self.first_buffer = len(found[_Sort.ATOM])
        self.first_parameter = self.first_buffer + len(found[_Sort.BUFFER])
        self.first_other = self.first_parameter + len(found[_Sort.PARAMETER])
        self.buffer_names = list(map(self.name_of, range(self.first_buffer, self.first_parameter)))
        self.ids = [id(value) for _, _, value in flat[self.first_parameter :]]
        # These are held so that no other tuple can take one's id.
        self._tuples = [value for _, _, value in flat if type(value) is tuple]
        self.children = [
            id(v) for number, _, v in flat if self.tables[number].kind is Kind.CHILDREN
        ]
        self.lazy = [n for n, (_, _, value) in enumerate(flat) if _is_lazy(value)]
        self.entries: dict[int, list[int]] = {}  # the flat ones of each table that has any
        for position, number in enumerate(self.homes):
            self.entries.setdefault(number, []).append(position)

    def live_tables(self, modules: Sequence[nn.Module]) -> list[Entries]:
        tables = list(chain.from_iterable(map(module_tables, modules)))
        for member in self.scripted:
            start = member * len(Kind)
            tables[start + 1 : start + len(Kind)] = {}, {}, {}
        return tables

    def table_of(self, member: int, kind: Kind) -> int:
        return member * len(Kind) + kind.value - 1

    def name_of(self, entry: int) -> str:
        return self.tables[self.homes[entry]].name(self.keys[entry])


def is_buffer(value: object) -> bool:
    """Whether a value is a small tensor that needs no gradient, which every call copies."""
    if type(value) is not Tensor and (not is_a(value, Tensor) or is_a(value, nn.Parameter)):
        return False
    if value.requires_grad or _is_lazy(value):
        return False
    return is_small(value) and not value.is_inference()


def _is_lazy(value: object) -> bool:
    return type(value) is not Tensor and is_a(value, Tensor) and nn.parameter.is_lazy(value)


def _sort_of(kind: Kind, key: str, value: object) -> _Sort:
    if kind is Kind.CHILDREN or key in TABLE_KEYS or id(value) in exempt.whole:
        return _Sort.OTHER
    if type(value) in ATOMS:
        return _Sort.ATOM
    if not is_a(value, Tensor):
        return _Sort.OTHER if _is_constant(value) else _Sort.DEEP
    if _is_lazy(value) or value.is_inference():  # It has no values yet, or they cannot change.
        return _Sort.OTHER
    if kind is Kind.PARAMETERS:  # ``functional_call`` may have put a computed tensor there.
        return (
            _Sort.DEEP if type(value) is not nn.Parameter and has_graph(value) else _Sort.PARAMETER
        )
    return _Sort.BUFFER if is_buffer(value) else _Sort.DEEP


def _is_constant(value: object) -> bool:
    if type(value) is tuple:
        return ATOMS.issuperset(map(type, value))
    if type(value) is FunctionType:
        return is_torchs(value) and not value.__closure__
    if type(value) is BuiltinFunctionType:
        return not is_a(value.__self__, Tensor)
    return is_a(value, enum.Enum)


def _selection(kind: Kind, module: nn.Module, names: Names) -> Selection:
    """Hooks never count, and the tables themselves always do."""
    selects = exempt.selection(module, names)
    if kind is not Kind.ATTRIBUTES:
        return selects
    if selects is None:
        return _is_no_hook
    return lambda key: key in TABLE_KEYS or (_is_no_hook(key) and selects(key))


def _is_no_hook(key: str) -> bool:
    return key not in HOOK_KEYS
