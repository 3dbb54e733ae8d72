"""Small numpy arrays among the arguments and the attributes of modules, such as counters."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from .base import Replay, State
from .reach import Reach
from .values import MAX_COPY_BYTES


class Arrays(State):
    """One array."""

    __slots__ = ("array", "name", "values")

    def __init__(self, array: Any, name: str) -> None:
        self.array, self.name, self.values = array, name, array.copy()

    @classmethod
    def capture(cls, reach: Reach) -> Iterable[State]:
        return [
            cls(array, name)
            for array, name in reach.arrays
            if array.flags.writeable and array.nbytes <= MAX_COPY_BYTES
        ]

    def rewind(self, replay: Replay) -> None:
        replay.restores.append((functools.partial(_write, self.array), self.array.copy()))
        if _write(self.array, self.values):
            replay.changed(self.name)


def _write(array: Any, values: Any) -> bool:
    """Return whether the array had other values."""
    differs = array.shape == values.shape and array.tobytes() != values.tobytes()
    if differs:
        array[...] = values
    return differs
