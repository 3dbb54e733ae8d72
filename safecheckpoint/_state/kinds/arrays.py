"""Small numpy arrays among the arguments and the attributes of modules, such as counters."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..interface import Forward, Replay, State
from ..limits import SMALL_BYTES
from ..walk import Reach, Role


@dataclass(eq=False)
class Arrays(State):
    """One array. numpy is not a dependency, so it has no type here."""

    array: Any
    name: str  # for the report
    before: bytes  # its contents before the forward
    after: bytes | None = None  # and after it, if those differ

    @classmethod
    def capture(cls, reach: Reach, forward: Forward) -> Iterable[State]:
        if not reach.others or (numpy := sys.modules.get("numpy")) is None:
            return ()
        return [
            cls(value, name, value.tobytes())  # type: ignore[attr-defined]
            for value, name, role in reach.others
            if type(value) is numpy.ndarray and role is not Role.NAMED and _can_copy(value)
        ]

    def seal(self, forward: Forward) -> None:
        if (after := self.array.tobytes()) != self.before:
            self.after = after
            forward.wrote(self.name, is_flag=True)

    def rewind(self, replay: Replay) -> None:
        today = self.array.tobytes()
        if self.after is None and today == self.before:
            put_back = functools.partial(self._write, today)
            replay.watch(lambda: self.array.tobytes() != today, put_back)
            return
        replay.undo(functools.partial(self._write, today))
        replay.changed(self.name)
        replay.has_flags = True
        if not replay.attempt.keeps_changes:
            self._write(self.after if self.after and replay.attempt.keeps_writes else self.before)

    def _write(self, contents: bytes) -> None:
        array = self.array
        if array.nbytes == len(contents) and array.tobytes() != contents:
            array[...] = sys.modules["numpy"].frombuffer(contents, array.dtype).reshape(array.shape)


def _can_copy(array: Any) -> bool:
    """Not an array over foreign memory, which may be a closed file or another process's."""
    owner = array
    while type(owner.base) is type(array):
        owner = owner.base
    is_plain = owner.base is None and array.flags.writeable and not array.dtype.hasobject
    return is_plain and array.nbytes <= SMALL_BYTES
