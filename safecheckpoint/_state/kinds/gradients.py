"""The gradients of the leaves in reach. A forward that changes one has called ``backward()``.

A recompute would add that gradient again, so the region keeps its activations. Usually the region
notices such a backward itself, when it is asked for a saved tensor. This kind is for a backward
that needs none.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress, repeat
from operator import attrgetter, is_not

from torch import Tensor

from ..._base.errors import BACKWARD_INSIDE, Obstacle
from ..._base.tensors import has_graph
from ..._torch.tensors import version_of
from ..entries import same_items
from ..interface import Forward, State
from ..walk import Reach

_gradient = attrgetter("grad")
# The threads that have made checkpointed calls. With several, a gradient may be another's doing.
_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


@dataclass(eq=False)
class Gradients(State):
    """All the fields are emptied when the forward ends."""

    leaves: Sequence[Tensor]
    gradients: Sequence[Tensor | None]  # theirs, before the forward
    versions: Sequence[int]  # of the gradients that exist

    @classmethod
    def capture(cls, reach: Reach, forward: Forward) -> Iterable[State]:
        _threads.add(threading.current_thread())
        leaves = [
            found.tensor
            for found in reach.tensors.values()
            if found.tensor.requires_grad and not has_graph(found.tensor)
        ]
        for forest, _, _ in reach.forests:
            leaves += forest.parameters
        gradients = list(map(_gradient, leaves))
        return (cls(leaves, gradients, _versions(gradients)),) if leaves else ()

    def seal(self, forward: Forward) -> Obstacle | None:
        now = list(map(_gradient, self.leaves))
        is_same = same_items(now, self.gradients) and _versions(now) == self.versions
        # Clearing a gradient can be repeated.
        is_added = not is_same and any(
            new is not None and (new is not old or _versions(now) != self.versions)
            for new, old in zip(now, self.gradients, strict=True)
        )
        self.leaves = self.gradients = self.versions = ()
        is_alone = is_added and sum(thread.is_alive() for thread in list(_threads)) <= 1
        return BACKWARD_INSIDE if is_alone else None


def _versions(gradients: Sequence[Tensor | None]) -> list[int]:
    existing = compress(gradients, map(is_not, gradients, repeat(None)))
    return list(map(version_of, existing))  # type: ignore[arg-type]
