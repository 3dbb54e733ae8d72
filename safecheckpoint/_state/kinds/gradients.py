"""The gradients of the leaves in reach. A forward that changes one has called ``backward()``.

A recompute would add that gradient again, so the region keeps its activations. Usually the region
notices such a backward itself, when it is asked for a saved tensor. This kind is for a backward
that needs none.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress, repeat
from operator import attrgetter, is_, is_not

from torch import Tensor

from ..._base.errors import BACKWARD_INSIDE, Obstacle
from ..._base.tensors import has_graph
from ..._torch.tensors import version_of
from ..forward import Forward
from ..locks import has_other_forwards
from ..reach import Reach
from .kind import State

_gradient = attrgetter("grad")


@dataclass(eq=False)
class Gradients(State):
    is_needed = False

    leaves: Sequence[Tensor]
    gradients: Sequence[Tensor | None]  # theirs, before the forward
    versions: Sequence[int]  # of the gradients that exist

    @classmethod
    def capture(cls, reach: Reach, forward: Forward) -> Iterable[State]:
        leaves = [
            found.tensor
            for found in reach.tensors.values()
            if found.tensor.requires_grad and not has_graph(found.tensor)
        ]
        for visit in reach.visits:
            for seen in visit.blocks.values():
                leaves += seen.reading.parameters
        gradients = list(map(_gradient, leaves))
        has_any = any(map(is_not, gradients, repeat(None)))
        return (cls(leaves, gradients, _versions(gradients) if has_any else ()),) if leaves else ()

    def seal(self, forward: Forward) -> Obstacle | None:
        now = list(map(_gradient, self.leaves))
        if all(map(is_, now, self.gradients)):
            is_added = bool(self.versions) and _versions(now) != self.versions
        else:  # Clearing a gradient can be repeated.
            pairs = zip(now, self.gradients, strict=True)
            is_added = any(new is not None and new is not old for new, old in pairs)
        # Where several threads train one model, the gradient may be another's doing.
        return BACKWARD_INSIDE if is_added and not has_other_forwards() else None


def _versions(gradients: Sequence[Tensor | None]) -> list[int]:
    existing = compress(gradients, map(is_not, gradients, repeat(None)))
    return list(map(version_of, existing))  # type: ignore[arg-type]
