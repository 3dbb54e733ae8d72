"""A setting that a ``with`` block gives to its own thread or task, over a process-wide default.

``budget`` and ``options`` work this way. The command line sets the defaults.
"""

from __future__ import annotations

from contextvars import ContextVar
from typing import Generic, TypeVar

T = TypeVar("T")


class Scope(Generic[T]):
    def __init__(self, name: str) -> None:
        # A list, so that a recompute takes it for mutable and does not rewind it.
        self._stack: ContextVar[list[T] | None] = ContextVar(name, default=None)
        self.default: T | None = None

    def enter(self, value: T) -> None:
        self._stack.set([*(self._stack.get() or ()), value])

    def leave(self) -> None:
        self._stack.set((self._stack.get() or [])[:-1])

    def innermost(self) -> T | None:
        stack = self._stack.get()
        return stack[-1] if stack else self.default

    def all(self) -> list[T]:
        stack = self._stack.get() or []
        return stack if self.default is None else [self.default, *stack]
