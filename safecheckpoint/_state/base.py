"""The interface that every kind of state implements."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from .._base.errors import Obstacle

if TYPE_CHECKING:
    from .reach import Reach
    from .tree import ModuleTree


class Replay:
    """One recompute in preparation: the call to make, and how to undo the rewinding."""

    __slots__ = (
        "args", "causes", "function", "kwargs", "restores", "rewound", "run", "shared", "tensors",
        "thawed", "trees",
    )  # fmt: skip

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __init__(self, run: Callable[[Replay], Any], trees: Sequence[ModuleTree]) -> None:
        # State that can only be set around a call wraps this.
        self.run = run
        self.trees = trees
        # The differentiable tensors in reach, parameters aside.
        self.tensors: list[Tensor] = []
        # (function, argument) to call after the recompute. Add each before making its change.
        self.restores: list[tuple[Callable[[Any], Any], Any]] = []
        # Names of what had changed, leaving out what torch's checkpoint rewinds as well.
        self.rewound: list[str] = []
        # Changes that were seen and cannot be rewound. Any difference in values is then real.
        self.causes: list[str] = []
        # Whether another thread could see the rewinding.
        self.shared = False
        self.thawed: dict[int, Any] = {}

    def changed(self, *names: str) -> None:
        self.rewound += names
        self.shared = True


class State:
    """One kind of state. In the usual step nothing has changed, and that path must be cheap."""

    __slots__ = ()

    @classmethod
    def capture(cls, reach: Reach) -> Iterable[State]:
        """Record the state just before the forward: nothing, if there is none of this kind."""
        raise NotImplementedError

    def seal(self) -> Obstacle | None:
        """Look at what the forward did. Return an obstacle if it cannot be replayed."""
        return None

    def rewind(self, replay: Replay) -> None:
        """Put back what the forward saw, and add to ``replay.restores`` how to undo that."""
        raise NotImplementedError
