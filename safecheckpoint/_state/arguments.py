"""The call's arguments: lists, dicts and plain objects such as a KV cache.

The recompute gets them as they were when the forward began, and the caller's own objects end as
the forward left them.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence, Sized

from .._base.errors import Obstacle
from .base import Replay, State
from .reach import MAX_ITEMS, Reach


class Arguments(State):
    __slots__ = ("call", "containers", "oversized", "resized")

    def __init__(self, reach: Reach) -> None:
        self.call = reach.call
        self.containers: Sequence[tuple[Sized, int]] = reach.containers
        self.oversized: Sequence[tuple[Sized, int]] = reach.oversized
        self.resized: tuple[str, ...] = ()

    @classmethod
    def capture(cls, reach: Reach) -> Iterable[State]:
        return (cls(reach),)

    def seal(self) -> Obstacle | None:
        containers, oversized = self.containers, self.oversized
        self.containers = self.oversized = ()
        for container, length in containers:
            if len(container) != length:
                self.resized += (f"a {type(container).__name__} argument",)
        for container, length in oversized:
            if len(container) != length:
                return Obstacle(
                    f"it changed a {type(container).__name__} too long to copy ({length:,} items)",
                    f"change it outside the region, or keep it within {MAX_ITEMS:,} items",
                )
        return None

    def rewind(self, replay: Replay) -> None:
        replay.function, replay.args, replay.kwargs = self.call.parts(replay)
        replay.rewound += self.resized
