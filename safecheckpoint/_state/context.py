"""Context variables that hold immutable values.

A mutable value is usually a collector of outputs. Bringing it back would fill it twice, and
holding it would close a cycle through the autograd graph.
"""

from __future__ import annotations

import contextvars
import enum
import functools
from collections.abc import Iterable
from types import FunctionType
from typing import Any

from .base import Replay, State
from .frozen import MISSING
from .reach import Reach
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


class ContextVariables(State):
    __slots__ = ("values",)

    def __init__(self, context: contextvars.Context) -> None:
        self.values = {
            variable: value if _is_immutable(value) else MISSING
            for variable, value in context.items()
        }

    @classmethod
    def capture(cls, reach: Reach) -> Iterable[State]:
        context = contextvars.copy_context()
        return (cls(context) if context else _NONE_SET,)

    def rewind(self, replay: Replay) -> None:
        # The recompute runs in a context of its own, so there is nothing to restore.
        context = contextvars.copy_context()
        if context or self.values:
            context = self._rewound(context, replay)
        run: Any = context.run
        replay.run = functools.partial(run, replay.run)

    def _rewound(self, today: contextvars.Context, replay: Replay) -> contextvars.Context:
        context = contextvars.Context()
        for variable, value in today.items():
            if self.values.get(variable, MISSING) is value or self._keeps_todays(variable, value):
                context.run(variable.set, value)
        for variable, value in self.values.items():
            if value is not MISSING and context.get(variable, MISSING) is not value:
                context.run(variable.set, value)
                replay.rewound.append(f"context variable {variable.name!r}")
        return context

    def _keeps_todays(self, variable: contextvars.ContextVar[Any], value: Any) -> bool:
        return (
            self.values[variable] is MISSING
            if variable in self.values
            else not _is_immutable(value)
        )


_NONE_SET = ContextVariables(contextvars.Context())
