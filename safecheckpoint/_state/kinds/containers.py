"""Lists, dicts and plain objects that the call owns, such as a KV cache among its arguments.

The walk has frozen them, and they are rewound when whatever holds them is thawed. What is left for
this kind is to find out which of their entries the forward wrote, and to take the graphs out of
the objects that the walk did not look into.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass

from ..._base.errors import Obstacle
from ..entries import Items, is_flag, length_of, written_entries
from ..interface import Forward, State
from ..limits import MAX_ITEMS
from ..walk import Reach
from ..walk.opaque import Opaque
from ..walk.reach import FoundEntries


@dataclass(eq=False)
class Containers(State):
    """All of one call's."""

    is_needed = False

    found: Sequence[FoundEntries]
    oversized: Sequence[tuple[Sized, int]]  # those that were too long to freeze, and their lengths
    opaque: Sequence[Opaque]

    @classmethod
    def capture(cls, reach: Reach, forward: Forward) -> Iterable[State]:
        if not (reach.entries or reach.oversized or reach.opaque):
            return ()
        lengths = [(container, length_of(container)) for container in reach.oversized]
        return (cls(reach.entries, lengths, reach.opaque),)

    def seal(self, forward: Forward) -> Obstacle | None:
        for owner, name, before, frozen in self.found:
            frozen.written = written_entries(before, frozen.place(owner, frozen.selects).read())
            for key in frozen.written:
                old = before.get(key)
                forward.wrote(name if frozen.place is Items else f"{name}.{key}", is_flag(old), old)
        for each in self.opaque:
            each.strip()
        for container, length in self.oversized:
            if length_of(container) != length:
                return Obstacle(
                    f"it changed a {type(container).__name__} too long to copy",
                    f"change it outside the region, keep it within {MAX_ITEMS:,} items, or, if the "
                    "change may happen twice, pass it to safecheckpoint.leave_alone",
                )
        return None
