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
from ..copies import restore_after_load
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
        self._loaded: Sequence[Tensor] = ()

    def seal(self, forward: Forward) -> Obstacle | None:
        if (obstacle := self._seal_values(forward)) is not None:
            return obstacle
        reading = self._reading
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

    def _seal_values(self, forward: Forward) -> Obstacle | None:
        reading = self._reading
        # Only frozen parameters are sampled.
        looks_same = {reading.parameters[n]: not has_changed() for n, has_changed in reading.tests}
        written = dict.fromkeys([*self._bumped(), *(p for p in looks_same if not looks_same[p])])
        if written:
            self._versions, self._is_written = list(map(version_of, reading.parameters)), True
        updated = [
            each
            for each in written
            if not forward.is_load(reading.name_of(each), each, False, looks_same.get(each, False))
        ]
        if not updated:
            self._loaded = [each for each in written if not looks_same.get(each)]
            return None
        return Obstacle(
            f"it changed {reading.name_of(updated[0])} in place",
            "update the parameter outside the region, or make it a buffer",
            can_repeat=True,
            is_unsure=forward.loads is None and all(map(looks_same.get, updated)),
        )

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
        for parameter in self._loaded:
            restore_after_load(parameter, replay)
        flags = Change("requires_grad", Place(reading.flags_now, self._set_flags), reading.flags)
        for change in (flags, *self._counters):
            change.rewind(replay)

    def _bumped(self) -> list[Tensor]:
        parameters = self._reading.parameters
        return list(compress(parameters, map(ne, map(version_of, parameters), self._versions)))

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
