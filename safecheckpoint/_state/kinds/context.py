"""Context variables that hold immutable values.

A mutable value is usually a collector of outputs. Bringing it back would fill it twice, and
holding it would close a cycle through the autograd graph.
"""

from __future__ import annotations

import contextvars
import enum
from collections.abc import Iterable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from ..._base.objects import is_a
from ..entries import MISSING
from ..forward import Forward
from ..limits import ATOMS
from ..reach import Reach
from ..replay import Replay
from .kind import State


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


@dataclass(eq=False)
class ContextVariables(State):
    is_data = False

    # The variables that were set. Those with a mutable value have MISSING, and keep today's.
    values: dict[contextvars.ContextVar[object], object]

    @classmethod
    def capture(cls, reach: Reach, forward: Forward) -> Iterable[State]:
        if not (context := contextvars.copy_context()):
            return (_NONE_SET,)
        return (cls({k: v if _is_immutable(v) else MISSING for k, v in context.items()}),)

    def rewind(self, replay: Replay) -> None:
        # The recompute runs in a context of its own, so there is nothing to restore.
        context = contextvars.copy_context()
        if context or self.values:
            context = self._rewound(context, replay)
        replay.run_inside(context.run)

    def _rewound(self, today: contextvars.Context, replay: Replay) -> contextvars.Context:
        context = contextvars.Context()
        for variable, value in today.items():
            if self.values.get(variable, MISSING) is value or self._keeps_todays(variable, value):
                context.run(variable.set, value)
        for variable, value in self.values.items():
            if value is not MISSING and context.get(variable, MISSING) is not value:
                context.run(variable.set, value)
                replay.note(f"context variable {variable.name!r}")
        return context

    def _keeps_todays(self, variable: contextvars.ContextVar[object], value: object) -> bool:
        return (
            self.values[variable] is MISSING
            if variable in self.values
            else not _is_immutable(value)
        )


_NONE_SET = ContextVariables({})
