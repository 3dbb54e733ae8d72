"""Context variables that hold immutable values.

A mutable value is usually a collector of outputs. Bringing it back would fill it twice, and
holding it would close a cycle through the autograd graph.
"""

from __future__ import annotations

import contextvars
import enum
import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from .base import Replay, State
from .frozen import MISSING
from .tree import ATOMS


def _is_immutable(value: Any, level: int = 0) -> bool:
    if type(value) in ATOMS or isinstance(value, (enum.Enum, FunctionType, type)):
        return True
    if isinstance(value, (tuple, frozenset)):
        parts = value
    elif getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False):
        parts = tuple(getattr(value, name) for name in value.__dataclass_fields__)
    else:
        return False
    return level < 4 and len(parts) <= 64 and all(_is_immutable(p, level + 1) for p in parts)


def _run_in(context: contextvars.Context, run: Callable[[Replay], Any], replay: Replay) -> Any:
    return context.run(run, replay)


class ContextVariables(State):
    __slots__ = ("values",)

    def __init__(self) -> None:
        self.values = {
            variable: value if _is_immutable(value) else MISSING
            for variable, value in contextvars.copy_context().items()
        }

    def rewind(self, replay: Replay) -> None:
        # The recompute runs in a context of its own, so there is nothing to restore.
        today, context = contextvars.copy_context(), contextvars.Context()
        for variable, value in today.items():
            if variable in self.values or not _is_immutable(value):
                context.run(variable.set, value)
        for variable, value in self.values.items():
            if value is not MISSING and context.get(variable, MISSING) is not value:
                context.run(variable.set, value)
                replay.rewound.append(f"context variable {variable.name!r}")
        replay.run = functools.partial(_run_in, context, replay.run)
