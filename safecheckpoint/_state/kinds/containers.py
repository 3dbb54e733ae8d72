"""Lists, dicts and plain objects that the call owns, such as a KV cache among its arguments.

The walk has frozen them, and they are rewound when whatever holds them is thawed. What is left for
this kind is to find out which of their entries the forward wrote, and to take the graphs out of
the objects that the walk did not look into.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass

from torch import Tensor

from ..._base.errors import Obstacle
from ..._base.parts import length_of
from ..._torch.tensors import version_of
from ..entries import Items, written_entries
from ..forward import Forward
from ..limits import MAX_FOLLOWED, MAX_ITEMS
from ..reach import Reach
from ..reach.found import FoundEntries
from ..reach.opaque import Opaque, holds_graph
from .kind import State


@dataclass(eq=False)
class Containers(State):
    """All of one call's."""

    is_needed = False

    found: Sequence[FoundEntries]
    oversized: Sequence[tuple[Sized, int]]  # those that were too long to freeze, and their lengths
    opaque: Sequence[Opaque]
    data: Sequence[Tensor]  # the tensors in long containers
    versions: int  # the sum of theirs

    @classmethod
    def capture(cls, reach: Reach, forward: Forward) -> Iterable[State]:
        if not (reach.entries or reach.oversized or reach.opaque or reach.data):
            return ()
        lengths = [(container, length_of(container)) for container in reach.oversized]
        versions = sum(map(version_of, reach.data))
        return (cls(reach.entries, lengths, reach.opaque, reach.data, versions),)

    def seal(self, forward: Forward) -> Obstacle | None:
        for owner, name, before, frozen in self.found:
            after = frozen.place(owner, frozen.selects).read()
            frozen.written = written_entries(before, after)
            if frozen.place is Items and any(frozen.written.values()) and not holds_graph(owner):
                frozen.stash = owner
            for key in frozen.written:
                entry = name if frozen.place is Items else f"{name}.{key}"
                forward.rebound(entry, before.get(key), after.get(key))
        forward.has_lasting_writes |= bool(self.oversized or self.data)
        for each in self.opaque:
            each.strip()
        for container, length in self.oversized:
            if length_of(container) != length:
                return Obstacle(
                    f"it changed a {type(container).__name__} too long to copy",
                    f"change it outside the region, keep it within {MAX_ITEMS:,} items, or, if the "
                    "change may happen twice, pass it to safecheckpoint.leave_alone",
                    can_repeat=True,
                )
        if sum(map(version_of, self.data)) != self.versions:
            return Obstacle(
                f"it changed a tensor in place, in a container of over {MAX_FOLLOWED} items",
                "hold that tensor by itself, or update it outside the region",
                can_repeat=True,
            )
        return None
