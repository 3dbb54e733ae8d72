"""numpy arrays among the arguments and the attributes of modules, such as counters.

A large one is only sampled, and a region that is seen to write it keeps its activations.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..._base.elements import SAMPLE_SIZE
from ..._base.errors import Obstacle
from ..._base.sizes import format_size
from ..change import UNWRITTEN, Change, Place
from ..forward import Forward
from ..limits import COPIED_BYTES
from ..reach import Reach, Role
from ..replay import Replay
from .kind import State


@dataclass(eq=False)
class Arrays(State):
    """One array. numpy is not a dependency, so it has no type here."""

    array: Any
    name: str  # for the report
    before: bytes  # its contents before the forward
    after: object = UNWRITTEN  # and after it, if those differ

    @classmethod
    def capture(cls, reach: Reach, forward: Forward) -> Iterable[State]:
        if not reach.others or (numpy := sys.modules.get("numpy")) is None:
            return ()
        return [
            cls(value, name, _contents(value))
            for value, name, role in reach.others
            if type(value) is numpy.ndarray and role is not Role.NAMED and _can_read(value)
        ]

    def seal(self, forward: Forward) -> Obstacle | None:
        self.is_needed = self.array.nbytes <= COPIED_BYTES
        forward.has_lasting_writes |= not self.is_needed
        if (after := _contents(self.array)) == self.before:
            return None
        if not self.is_needed:
            return Obstacle(
                f"it changed {self.name} in place, an array of over {format_size(COPIED_BYTES)}",
                "make it a tensor, or update it outside the region",
                can_repeat=True,
            )
        self.after = after
        forward.wrote(self.name, is_flag=True)
        return None

    def rewind(self, replay: Replay) -> None:
        if self.array.nbytes <= COPIED_BYTES:
            place = Place(self.array.tobytes, self._write)
            Change(self.name, place, self.before, self.after).rewind(replay)

    def _write(self, contents: bytes) -> None:
        array = self.array
        if array.nbytes == len(contents) and array.tobytes() != contents:
            array[...] = sys.modules["numpy"].frombuffer(contents, array.dtype).reshape(array.shape)


def _can_read(array: Any) -> bool:
    """Not an array over foreign memory, which may be a closed file or another process's."""
    owner = array
    while type(owner.base) is type(array):
        owner = owner.base
    return owner.base is None and array.flags.writeable and not array.dtype.hasobject


def _contents(array: Any) -> bytes:
    is_small = array.nbytes <= COPIED_BYTES
    return (array if is_small else array.flat[:: array.size // SAMPLE_SIZE | 1]).tobytes()
