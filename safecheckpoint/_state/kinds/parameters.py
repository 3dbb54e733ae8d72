"""The parameters of the modules in reach: their flags, counters that hang on them, and writes.

Parameters are too large to copy for each call, so their values are never rewound. A region that
writes to one keeps its activations, and a write between the passes makes the check strict.

A write through ``.data`` moves no version. A frozen parameter is often a buffer in disguise, so
those are sampled. The others are looked after by ``guard.py``.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from operator import attrgetter, ne
from typing import NamedTuple, cast

from torch import Tensor

from ..._base.errors import Obstacle
from ..._torch.tensors import set_version, version_of
from ..copies import watch_values
from ..entries import Attributes, Entries, Written, rewind_entries, same_items, written_entries
from ..interface import Forward, Replay, State
from ..walk import Reach
from ..walk.forest import Forest
from ..walk.tree import PARAMETERS, selection

_requires_grad = attrgetter("requires_grad")
_attributes = attrgetter("__dict__")
# Tests for a write through .data, by the id of a frozen parameter.
_Tests = dict[int, Callable[[], bool] | None]


@dataclass(eq=False)
class Parameters(State):
    """The parameters of one forest."""

    forest: Forest
    parameters: Sequence[Tensor]  # those in focus; after the forward, those that it used
    versions: list[int]  # of the same, before the forward
    flags: bytes  # their ``requires_grad``
    # A frozen parameter is often a buffer in disguise, such as a codebook updated through .data.
    tests: _Tests
    start: _AtStepStart | None  # for a large forest, until the forward ends
    attributes: Sequence[Entries]  # each parameter's own, if any has some; until the forward ends
    # The numbers among those that the forward changed, as they were before it.
    counters: Sequence[tuple[Attributes, Entries, Written]] = ()
    is_written: bool = False  # by the forward; only a region that cannot be kept is then replayed

    @classmethod
    def capture(cls, reach: Reach, forward: Forward) -> Iterable[State]:
        states = []
        for found in reach.forests:
            if parameters := found.parameters():
                flags, attributes = bytes(map(_requires_grad, parameters)), []
                if any(map(_attributes, parameters)):
                    attributes = list(map(dict.copy, map(_attributes, parameters)))
                start = _AtStepStart.of(found.forest) if len(found.forest.trees) > 1 else None
                tests = start.tests if start else _tests(parameters) if 0 in flags else {}
                # With no focus, each call would sample a whole model.
                if tests and (len(found.forest.trees) == 1 or found.focus.trees is not None):
                    frozen = (p for p in parameters if not (p.requires_grad or p.is_cpu))
                    forward.uncopied += [("a frozen parameter", parameter) for parameter in frozen]
                versions = list(map(version_of, parameters))
                states.append(
                    cls(found.forest, parameters, versions, flags, tests, start, attributes)
                )
        return states

    def _narrow(self, forward: Forward) -> None:
        """Go on with the parameters of the trees that were used, in focus or not."""
        trees = map(self.forest.trees.__getitem__, forward.used_trees(self.forest))
        used = [parameter for tree in trees for parameter in tree.parameters]
        if same_items(used, self.parameters):
            return
        indices = {id(parameter): index for index, parameter in enumerate(self.parameters)}
        pairs = [(parameter, indices.get(id(parameter))) for parameter in used]
        at_start = self.start.versions if self.start else {}
        self.versions = [
            at_start.get(id(p), version_of(p)) if i is None else self.versions[i] for p, i in pairs
        ]
        self.flags = bytes([p.requires_grad if i is None else self.flags[i] for p, i in pairs])
        if attributes := self.attributes:
            self.attributes = [vars(p) if i is None else attributes[i] for p, i in pairs]
        self.parameters = used

    def seal(self, forward: Forward) -> Obstacle | None:
        written, forest = self._first_written(), self.forest
        if len(forest.trees) > 1:
            self._narrow(forward)
            written = self._first_written() if written is None else written
        attributes = self.attributes
        if self.tests and written is None:
            tests = ((p, self.tests.get(id(p))) for p in self.parameters)
            written = next((parameter for parameter, test in tests if test and test()), None)
        self.tests, self.start, self.attributes = {}, None, ()
        if written is not None:
            forest.shared.pop(Parameters, None)
            self.versions, self.is_written = list(map(version_of, self.parameters)), True
            return Obstacle(
                f"it changed the parameter {self._name(written)} in place",
                "update the parameter outside the region, or make it a buffer",
                can_repeat=True,
            )
        if attributes or any(map(_attributes, self.parameters)):
            self._note_counters(attributes or [{}] * len(self.parameters), forward)
        return None

    def _note_counters(self, attributes: Sequence[Entries], forward: Forward) -> None:
        """Only numbers are rewound. Sharding keeps its own state on parameters too."""
        for parameter, before in zip(self.parameters, attributes, strict=True):
            selects = selection(parameter, None) or bool
            keys = [
                key
                for key, value in vars(parameter).items()
                if type(value) in (int, float) and before.get(key) is not value and selects(key)
            ]
            if keys:
                place = Attributes(parameter, keys.__contains__)
                then = {key: before[key] for key in keys if key in before}
                self.counters = [*self.counters, (place, then, written_entries(then, place.read()))]
                forward.wrote(f"Parameter.{keys[0]}", is_flag=True)

    def rewind(self, replay: Replay) -> None:
        self.forest.shared.pop(Parameters, None)
        if (written := self._first_written()) is not None:
            replay.blame(
                f"the parameter {self._name(written)} was modified by an inplace operation "
                "between the forward and the backward, such as optimizer.step()"
            )
        if self.is_written:  # Repeating the write must not look like a change after the forward.
            for parameter in self.parameters:
                replay.undo(functools.partial(set_version, parameter, version_of(parameter)))
        if (today := bytes(map(_requires_grad, self.parameters))) == self.flags:
            replay.watch(self._has_other_flags, functools.partial(self._set_flags, today))
        else:
            replay.undo(functools.partial(self._set_flags, today))
            replay.changed("requires_grad")
            self._set_flags(self.flags)
        for place, then, counted in self.counters:
            replay.note(*map(str, rewind_entries(place, place.read(), then, counted, replay)))
        replay.weights.append((self.parameters, lambda each: f"the parameter {self._name(each)}"))

    def _first_written(self) -> Tensor | None:
        if (versions := list(map(version_of, self.parameters))) == self.versions:
            return None
        return next(compress(self.parameters, map(ne, versions, self.versions)))

    def _has_other_flags(self) -> bool:
        return bytes(map(_requires_grad, self.parameters)) != self.flags

    def _set_flags(self, flags: bytes) -> None:
        for parameter, flag in zip(self.parameters, flags, strict=True):
            if parameter.requires_grad != flag:
                parameter.requires_grad = bool(flag)

    def _name(self, parameter: Tensor) -> str:
        for tree in self.forest.trees:
            for number in range(PARAMETERS, len(tree.flat.tables), 4):
                for key, value in dict.items(tree.flat.tables[number]):
                    if value is parameter:
                        return tree.name(number, key)
        return f"of shape {tuple(parameter.shape)}"


def _tests(parameters: Sequence[Tensor]) -> _Tests:
    return {id(p): watch_values(p) for p in parameters if not p.requires_grad}


class _AtStepStart(NamedTuple):
    """All the parameters of a large forest. The calls of a step share this, until a backward."""

    versions: dict[int, int]  # by id
    tests: _Tests

    @classmethod
    def of(cls, forest: Forest) -> _AtStepStart:
        if Parameters not in forest.shared:
            parameters = forest.parameters
            versions = dict(zip(map(id, parameters), map(version_of, parameters), strict=True))
            forest.shared[Parameters] = cls(versions, _tests(parameters))
        return cast(_AtStepStart, forest.shared[Parameters])
