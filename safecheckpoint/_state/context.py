"""Context variables that hold immutable values.

A mutable value is usually a collector of outputs. Bringing it back would fill it twice, and
holding it would close a cycle through the autograd graph.
"""

from __future__ import annotations

import contextvars
import enum
from collections.abc import Mapping
from operator import is_
from types import FunctionType
from typing import Any

from .._base.objects import is_a
from .change import MISSING
from .kinds import ATOMS

# The variables that are set. Those with a mutable value have ``_MUTABLE``.
Variables = Mapping[contextvars.ContextVar[object], object]

_MUTABLE = object()
_NONE_SET: Variables = {}
_last = _NONE_SET


def context_variables() -> Variables:
    """The variables now set. ``torch.compile`` leaves hundreds, so each value is inspected once."""
    global _last
    if not (context := contextvars.copy_context()):
        return _NONE_SET
    _last = variables = {
        key: value if _last.get(key) is value or _is_immutable(value) else _MUTABLE
        for key, value in context.items()
    }
    return variables


def changed_variables(then: Variables | None) -> Variables:
    """The old value of each variable that has another now; ``MISSING`` for one that was not set."""
    if then is None or (now := context_variables()) is then:
        return _NONE_SET
    if then.keys() == now.keys() and all(map(is_, then.values(), map(now.get, then))):
        return _NONE_SET
    old = {variable: then.get(variable, MISSING) for variable in (*then, *now)}
    return {
        variable: value
        for variable, value in old.items()
        if value is not now.get(variable, MISSING)
        and value is not _MUTABLE
        and not (value is MISSING and now[variable] is _MUTABLE)
    }


def context_with(values: Variables | None) -> contextvars.Context:
    """A copy of the current context. What is set while it runs does not outlast it."""
    if not values:
        return contextvars.copy_context()
    context = contextvars.Context()
    for variable, value in {**contextvars.copy_context(), **values}.items():
        if value is not MISSING:
            context.run(variable.set, value)
    return context


def _is_immutable(value: Any, level: int = 0) -> bool:
    if type(value) in ATOMS or is_a(value, (enum.Enum, FunctionType, type)):
        return True
    if is_a(value, (tuple, frozenset)):
        parts = value
    elif getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False):
        parts = tuple(getattr(value, name) for name in value.__dataclass_fields__)
    else:
        return False
    return level < 4 and len(parts) <= 64 and all(_is_immutable(p, level + 1) for p in parts)
