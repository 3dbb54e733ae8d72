"""A block's parameters: their flags, the numbers that hang on them, and writes.

Parameters are too large to copy for each call, so their values are never rewound. A region that
updates one keeps its activations, and a write between the passes makes the check strict.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from itertools import compress
from operator import ne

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
        # Whether it wrote a parameter. It is then replayed only if that was a load, or it must be.
        self._is_written = False

    def seal(self, forward: Forward) -> Obstacle | None:
        reading, changed = self._reading, self._changed_values()
        if written := dict.fromkeys((*self._bumped(), *changed)):
            self._versions, self._is_written = list(map(version_of, reading.parameters)), True
        names = {parameter: reading.name_of(parameter) for parameter in written}
        if updated := [p for p in written if not forward.is_load(names[p], p)]:
            sampled = {reading.parameters[position] for position, _ in reading.tests}
            return Obstacle(
                f"it changed {names[updated[0]]} in place",
                "update the parameter outside the region, or make it a buffer",
                can_repeat=True,
                is_unsure=forward.loads is None and not changed and sampled.issuperset(updated),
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
        if (written := self._bumped()) and not replay.streams_weights:
            replay.blame(
                f"{reading.name_of(written[0])} was modified by an inplace operation between the "
                "forward and the backward, such as optimizer.step()"
            )
        if self._is_written:  # Repeating the write must not look like a change after the forward.
            for parameter in reading.parameters:
                replay.undo(functools.partial(set_version, parameter, version_of(parameter)))
        flags = Change("requires_grad", Place(reading.flags_now, self._set_flags), reading.flags)
        for change in (flags, *self._counters):
            change.rewind(replay)

    def _bumped(self) -> list[Tensor]:
        parameters = self._reading.parameters
        return list(compress(parameters, map(ne, map(version_of, parameters), self._versions)))

    def _changed_values(self) -> list[Tensor]:
        """Only frozen parameters are sampled."""
        return [self._reading.parameters[n] for n, test in self._reading.tests if test()]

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
