"""What one walk has found: the objects themselves, and notes on them that hold none."""

from __future__ import annotations

from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from .change import Role


class Reach(NamedTuple):
    tables: list[Any]
    keyed: list[dict[Hashable, object]]  # the program's own non-empty dicts among ``tables``
    owners: list[object]  # the objects whose ``__dict__`` is among ``tables``
    namespaces: list[dict[str, object]]  # the globals of its code, which follow the tables
    tensors: list[Tensor]
    modules: list[nn.Module]
    members: list[nn.Module]  # of long lists, of which only the own attributes are recorded
    generators: list[object]  # of random numbers
    # The containers that are too long to record. In a wide walk also native, writable memory.
    unrecorded: list[object]
    # In a wide walk: context variables, thread-local objects and cached functions. What they hold
    # is in no table, and is looked up for each call.
    indirect: list[object]


class Notes(NamedTuple):
    """Objects are given by their ids."""

    roles: Mapping[int, Role]  # of the tables that are not OWNED
    ignored: Mapping[int, Container[Hashable]]  # the keys that are left alone in a table
    globals: Mapping[int, Sequence[str]]  # the names that count in a namespace
    variables: Mapping[int, str]  # the name of each closure variable's cell
    links: Sequence[tuple[int, int]]  # each value with what holds it, in the order of the walk
    tensor_roles: Sequence[Role]
    limits: Sequence[int]  # how much of each tensor is read: see ``tensors.limits_for``
    constants: set[int]  # the tensors that are neither parameters nor have a graph
    computed: set[int]  # the tensors that have a graph
    statistics: set[int]  # BatchNorm's buffers
    is_own: bool  # whether the walk was one call's own, and left modules and objects to others
    has_compiled_code: bool  # in which no hook sees a module being called
    has_lazy_tensors: bool
    has_recurrent_layers: bool
    iterator: int | None = None  # the id of an iterator that the code may advance (wide walks only)
    may_write: bool = False  # whether a wide walk met user code that may print, log or write
    names_data: bool = False  # whether a wide walk met code that may use a tensor's ``.data``
