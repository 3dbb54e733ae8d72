"""The interface that every kind of state implements."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._errors import Obstacle


class Replay:
    """One recompute in preparation: the call to make, and how to undo the rewinding."""

    __slots__ = (
        "args", "causes", "function", "kwargs", "restores", "rewound", "run", "shared", "thawed",
    )  # fmt: skip

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __init__(self, run: Callable[[Replay], Any]) -> None:
        # State that can only be set around a call wraps this.
        self.run = run
        self.restores: list[tuple[Any, ...]] = []
        # Names of what had changed, leaving out what torch's checkpoint rewinds as well.
        self.rewound: list[str] = []
        # Changes that were seen and cannot be rewound. Any difference in values is then real.
        self.causes: list[str] = []
        # Whether another thread could see the rewinding.
        self.shared = False
        self.thawed: dict[int, Any] = {}

    def on_restore(self, *call: Any) -> None:
        """Run ``function, *args`` after the recompute. Register it before making the change."""
        self.restores.append(call)

    def changed(self, *names: str) -> None:
        self.rewound += names
        self.shared = True


class State:
    """One kind of state. The constructor captures it, just before the region's forward."""

    __slots__ = ()

    def seal(self) -> Obstacle | None:
        """Look at what the forward did. Return an obstacle if it cannot be replayed."""
        return None

    def rewind(self, replay: Replay) -> None:
        """Put back what the forward saw, and register how to restore today's state."""
        raise NotImplementedError
