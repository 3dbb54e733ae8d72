"""The tensors that a function's own code names, in its closure or its globals."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator
from types import FunctionType

from torch import Tensor

from ..._base.objects import is_a
from ..._state import tables
from ..._state.kinds import global_names


def variables_of(function: object) -> Iterator[tuple[object, Hashable, Tensor]]:
    """Yield each such tensor, with the table and key by which ``tables.write`` can replace it."""
    while type(function) is functools.partial:
        function = function.func
    if type(function) is not FunctionType:
        return
    found = [(c, *entry) for c in function.__closure__ or () for entry in tables.read(c).items()]
    namespace = function.__globals__
    named = [(namespace, name, namespace.get(name)) for name in global_names(function.__code__)]
    for table, key, value in (*found, *named):
        if is_a(value, Tensor):
            yield table, key, value
