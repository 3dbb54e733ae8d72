"""A block's parameters: their flags, the numbers that hang on them, and writes.

Parameters are too large to copy for each call, so their values are never rewound. A region that
writes to one keeps its activations, and a write between the passes makes the check strict.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from torch import Tensor

from ..._base.errors import Obstacle
from ..._torch.tensors import set_version, version_of
from .. import exempt
from ..blocks.reading import Reading
from ..change import Change, Place
from ..entries import MISSING
from ..forward import Forward
from ..replay import Replay
from .kind import State


class Parameters(State):
    def __init__(self, reading: Reading) -> None:
        self._reading, self._versions = reading, reading.versions
        self._counters: Sequence[Change] = ()  # those that the forward wrote
        # Whether it wrote a parameter. Only a region that cannot be kept is then replayed.
        self._is_written = False

    def seal(self, forward: Forward) -> Obstacle | None:
        reading, written = self._reading, self._first_written()
        if written is None:
            written = next((reading.parameters[n] for n, test in reading.tests if test()), None)
        if written is not None:
            self._versions, self._is_written = list(map(version_of, reading.parameters)), True
            return Obstacle(
                f"it changed {reading.name_of(written)} in place",
                "update the parameter outside the region, or make it a buffer",
                can_repeat=True,
            )
        before = {(position, key): value for position, key, value in reading.counters}
        for position, key, value in reading.counters_now():
            parameter, old = reading.parameters[position], before.get((position, key), MISSING)
            if old is not value and key not in exempt.attributes.get(id(parameter), ()):
                self._counters = [
                    *self._counters,
                    Change(key, _counter(parameter, key), old, value),
                ]
                forward.wrote(f"Parameter.{key}", is_flag=True)
        return None

    def rewind(self, replay: Replay) -> None:
        reading = self._reading
        if (written := self._first_written()) is not None:
            replay.blame(
                f"{reading.name_of(written)} was modified by an inplace operation between the "
                "forward and the backward, such as optimizer.step()"
            )
        if self._is_written:  # Repeating the write must not look like a change after the forward.
            for parameter in reading.parameters:
                replay.undo(functools.partial(set_version, parameter, version_of(parameter)))
        flags = Change("requires_grad", Place(reading.flags_now, self._set_flags), reading.flags)
        for change in (flags, *self._counters):
            change.rewind(replay)

    def _first_written(self) -> Tensor | None:
        parameters = self._reading.parameters
        if (versions := list(map(version_of, parameters))) == self._versions:
            return None
        return next(
            p
            for p, now, then in zip(parameters, versions, self._versions, strict=True)
            if now != then
        )

    def _set_flags(self, flags: bytes) -> None:
        for parameter, flag in zip(self._reading.parameters, flags, strict=True):
            if parameter.requires_grad != flag:
                parameter.requires_grad = bool(flag)


def _counter(parameter: Tensor, key: str) -> Place:
    def write(value: object) -> None:
        if value is MISSING:
            vars(parameter).pop(key, None)
        else:
            vars(parameter)[key] = value

    return Place(functools.partial(vars(parameter).get, key, MISSING), write)
