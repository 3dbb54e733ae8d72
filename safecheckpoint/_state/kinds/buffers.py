"""The values of the modules' small buffers, and of their other small tensors.

A call that runs one block of a large forest must not copy the buffers of all the others. If it has
a focus, it copies those in focus, and watches the rest through their version counters. Without one,
the calls of a step share one set of copies, and each renews only those that have gone stale. Either
way it rewinds the blocks that it has used, and the rest only if the recompute then disagrees.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import compress, count
from operator import is_not, ne
from typing import cast

import torch
from torch import Tensor

from ..._base.errors import Obstacle
from ..._base.raw import memory_of
from ..._torch.tensors import version_of
from ..copies import Copy, Values, copies_of, rewind_values
from ..entries import same_items
from ..interface import Forward, Replay, State
from ..walk import Reach
from ..walk.focus import Focus
from ..walk.forest import Forest
from .out_of_focus import StepStart
from .tensors import changed_in_place

_UNEXPECTED = Obstacle(
    "it used another block than in earlier steps, whose buffers had not been copied",
    "do nothing: later calls will copy the buffers of every block",
)
_WINDOW_BYTES = 256
_NO_WINDOW = torch.empty(0, device="cpu"), memoryview(b"")


@dataclass(eq=False)
class Buffers(State):
    """The buffers of one forest."""

    forest: Forest
    focus: Focus
    copies: Mapping[int, Copy | None]  # by the index in ``forest.buffers``
    shared: _SharedCopies | None = None  # where those came from, if any; until the forward ends
    # If only some were copied: the sum of the others' versions, which any write to one raises.
    versions: int | None = None
    start: StepStart | None = None  # and what tells of a write that raises none
    # The values that are always rewound, by index. None until the forward has ended.
    used: dict[int, Values] | None = None

    @classmethod
    def capture(cls, reach: Reach, forward: Forward) -> Iterable[State]:
        states = []
        for forest, focus, _, _ in reach.forests:
            if not (buffers := forest.buffers):
                continue
            if len(forest.trees) == 1:
                states.append(cls(forest, focus, dict(enumerate(copies_of(buffers)))))
            elif focus.trees is None:
                shared = _SharedCopies.of(forest)
                states.append(cls(forest, focus, dict(enumerate(shared.copies)), shared))
            else:
                indices = [index for number in focus.trees for index in _indices(forest, number)]
                copies = dict(zip(indices, copies_of(buffers[i] for i in indices), strict=True))
                versions = _other_versions(buffers, copies)
                states.append(cls(forest, focus, copies, None, versions, StepStart.of(forest)))
        return states

    def seal(self, forward: Forward) -> Obstacle | None:
        forest, self.used = self.forest, {}
        if self.shared is not None:
            self._note_stale(self.shared, forward)
        elif self.versions is not None:
            if _other_versions(forest.buffers, self.copies) != self.versions:
                self.focus.give_up()
                return _UNEXPECTED
            bumped = [i for i, copy in self.copies.items() if copy and copy.is_bumped()]
            self._note_used(bumped, forward)
        if (shared := cast("_SharedCopies | None", forest.shared.get(Buffers))) is not None:
            shared.doubted.update(forward.used_trees(forest))
        for number in forward.used_trees(forest):
            start, written = forest.buffer_starts[number], []
            for index, (tensor, _, name) in enumerate(forest.trees[number].buffers, start):
                if index not in self.copies:
                    return _UNEXPECTED
                if (copy := self.copies[index]) is None:
                    continue
                if tensor.requires_grad and copy.is_bumped():
                    return changed_in_place(name)
                self.used[index] = values = Values(name, copy)
                if values.seal(forward):
                    values.note_write(forward)
                    written.append(copy)
                elif not tensor.is_cpu:
                    forward.may_have_written()
            # Out of focus only the versions are watched, and they would miss a block like this.
            if written and not any(map(Copy.is_bumped, written)):
                self.focus.give_up()
        return None

    def _note_stale(self, shared: _SharedCopies, forward: Forward) -> None:
        # A region that is nested in this one may have renewed some copies meanwhile.
        renewed = compress(count(), map(is_not, shared.copies, self.copies.values()))
        self.shared = None
        self._note_used(shared.stale().union(renewed), forward)

    def _note_used(self, indices: Iterable[int], forward: Forward) -> None:
        """A block whose buffer has changed was used, also if the graph does not show it."""
        forest = self.forest
        forward.also_used(forest, [forest.tree_of[id(forest.buffers[i])] for i in indices])

    def rewind(self, replay: Replay) -> None:
        # The optimizer and DDP write between two steps, and not always so that we could see it.
        self.forest.shared.pop(Buffers, None)
        used = self.used or {}
        rewind_values(list(used.values()), replay)
        if self.start is not None:
            self.forest.shared.pop(StepStart, None)
            self.start.look_after(self.focus, replay)
        if self.used is not None and (
            len(used) == len(self.forest.buffers) or len(self.forest.trees) == 1
        ):
            return
        if self.used is not None and not replay.attempt.everything:
            replay.skip(is_new=self.focus.is_new)
            return
        names = [name for tree in self.forest.trees for _, _, name in tree.buffers]
        others = [
            # Before the forward has ended, any of them may yet be written.
            Values(names[index], copy, is_written=self.used is None)
            for index, copy in self.copies.items()
            if copy is not None and index not in used
        ]
        rewind_values(others, replay)


def _indices(forest: Forest, number: int) -> range:
    return range(*forest.buffer_starts[number : number + 2])


def _other_versions(buffers: list[Tensor], copied: Iterable[int]) -> int:
    return sum(map(version_of, buffers)) - sum(map(version_of, map(buffers.__getitem__, copied)))


class _SharedCopies:
    """Copies of all of a forest's buffers, and a way to find the stale ones with no Python loop."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors
        self.copies: list[Copy | None] = [None] * len(tensors)
        # The trees whose copies are to be renewed in any case, as they were used since.
        self.doubted: set[int] = set()
        # For each tensor: its version; and on the CPU its address and its first few bytes.
        self._versions = [-1] * len(tensors)
        self._data = [_NO_WINDOW[0]] * len(tensors)
        self._addresses = [0] * len(tensors)
        self._windows = [_NO_WINDOW[1]] * len(tensors)
        self._contents = [b""] * len(tensors)

    @classmethod
    def of(cls, forest: Forest) -> _SharedCopies:
        """The forest's shared copies, brought up to date."""
        shared = cast("_SharedCopies | None", forest.shared.get(Buffers))
        if shared is None or len(shared.tensors) != len(forest.buffers):
            shared = forest.shared[Buffers] = cls(forest.buffers)
        elif shared.tensors is not forest.buffers and not same_items(
            shared.tensors, forest.buffers
        ):
            for index, (old, new) in enumerate(zip(shared.tensors, forest.buffers, strict=True)):
                if old is not new:
                    shared._versions[index] = -1
        shared.tensors = forest.buffers
        # BatchNorm bumps the version of one buffer and writes three, so whole trees are renewed.
        stale = {forest.tree_of[id(shared.tensors[index])] for index in shared.stale()}
        indices = [index for number in stale | shared.doubted for index in _indices(forest, number)]
        for index, copy in zip(indices, copies_of(forest.buffers[i] for i in indices), strict=True):
            shared._renew(index, copy)
        shared.doubted = set()
        return shared

    def stale(self) -> set[int]:
        found = set(compress(count(), map(ne, map(version_of, self.tensors), self._versions)))
        moved = compress(count(), map(ne, map(Tensor.data_ptr, self._data), self._addresses))
        for index in moved:  # Its old memory may have been freed.
            self._windows[index], self._contents[index] = _NO_WINDOW[1], b"moved"
        contents = map(memoryview.tobytes, self._windows)
        return found.union(compress(count(), map(ne, contents, self._contents)))

    def _renew(self, index: int, copy: Copy | None) -> None:
        tensor, self.copies[index] = self.tensors[index], copy
        data, window = _NO_WINDOW
        if copy is not None and isinstance(copy.values, bytes) and not copy.is_foreign:
            data, window = copy.data, (memory_of(copy.memory) or window)[:_WINDOW_BYTES]
        self._versions[index], self._data[index] = version_of(tensor), data
        self._addresses[index], self._windows[index] = data.data_ptr(), window
        self._contents[index] = window.tobytes()
