"""What a kind of state implements.

An *entry* is an attribute, an item, or the values of a tensor. For one call it is *written* if the
forward changed it, *changed* if something else did so between the passes, and else *untouched*.
The first two are rewound for the recompute, and restored after it. An untouched entry is not
written to: if it changes during the recompute, a signal handler or another thread has done that.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import ClassVar

from ..._base.errors import Obstacle
from ..forward import Forward
from ..reach import Reach
from ..replay import Replay


class State:
    """One kind of state, for one call. Usually nothing has changed, and that path must be cheap.

    After ``seal``, hold no tensor that has a graph, and no container that may come to hold one. The
    graph holds the call, and the collector cannot see a cycle that runs through the graph.
    ``reach/frozen.py`` has the forms that are safe to hold.
    """

    # Whether it is the program's data, and not a stream or a setting. An attempt that leaves data
    # as it is records those kinds afresh, to undo what it writes itself.
    is_data: ClassVar[bool] = True
    # The process-wide things that it may rewind. See ``Replay.occupy``.
    resources: Sequence[Hashable] = ()
    # ``seal`` sets this to False if there is nothing to rewind. The state is then dropped.
    is_needed = True

    @classmethod
    def capture(cls, reach: Reach, forward: Forward) -> Iterable[State]:
        """Record the state just before the forward. The result is empty if there is none."""
        raise NotImplementedError

    def seal(self, forward: Forward) -> Obstacle | None:
        """Find out what the forward wrote. Return an obstacle if that cannot be rewound."""
        return None

    def rewind(self, replay: Replay) -> None:
        """Put back what the forward saw, and tell ``replay`` how to undo that.

        It can come before ``seal``, if the function differentiates its own results.
        """
