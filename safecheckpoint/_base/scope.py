"""A setting that a ``with`` block gives to its own thread or task, over a process-wide default.

``budget``, ``options`` and ``report`` work this way. The command line sets the defaults. A block
also reaches the threads on which autograd runs a backward that was called inside it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from .._torch.engine import callers_context

T = TypeVar("T")


# It is not frozen, so that a recompute takes it for mutable and does not rewind it.
@dataclass(eq=False, slots=True)
class _Blocks:
    values: Sequence[Any]  # of the open blocks, the outermost first
    # What the variable held before. It lacks the blocks of a backward's caller, which must not
    # stay behind on a device's thread.
    before: _Blocks | None


_NO_BLOCKS = _Blocks((), None)
_scopes: list[Scope[Any]] = []


class Scope(Generic[T]):
    def __init__(self, name: str) -> None:
        self._blocks = ContextVar(name, default=_NO_BLOCKS)
        self.default: T | None = None
        _scopes.append(self)

    def enter(self, value: T) -> None:
        self._push([*self._open(), value])

    def leave(self) -> None:
        self._blocks.set(self._blocks.get().before or _NO_BLOCKS)

    def innermost(self) -> T | None:
        values = self._open()
        return values[-1] if values else self.default

    def all(self) -> Sequence[T]:
        values = self._open()
        return values if self.default is None else [self.default, *values]

    def _push(self, values: Sequence[T]) -> None:
        self._blocks.set(_Blocks(values, self._blocks.get()))

    def _open(self) -> Sequence[T]:
        blocks = self._blocks.get()
        if blocks is _NO_BLOCKS and (context := callers_context()) is not None:
            blocks = context.get(self._blocks, _NO_BLOCKS)
        return blocks.values


def carry_scopes(function: Callable[[], T]) -> Callable[[], T]:
    """Make a function that is to run on a new thread see the blocks that are open here."""
    carried = [(scope, values) for scope in _scopes if (values := scope._open())]

    def run() -> T:
        for scope, values in carried:
            scope._push(values)
        try:
            return function()
        finally:
            for scope, _ in carried:
                scope.leave()

    return run
