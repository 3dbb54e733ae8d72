"""The state that a region's forward saw: captured, rewound for the recompute, then restored.

To support a new kind of state, write a ``State`` in a file of its own and list it below.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

from .. import _torch
from .._errors import Obstacle, Site, add_note
from .ambient import ProcessSettings, ThreadSettings
from .arguments import Arguments
from .base import Replay, State
from .closures import Closures
from .context import ContextVariables
from .hooks import Hooks
from .modules import Modules
from .parameters import Parameters
from .reach import Reach
from .streams import Streams
from .tree import MAX_MODULES, TooManyModules
from .values import InputChanged, Values

__all__ = [
    "TOO_MANY_MODULES",
    "Replay",
    "Snapshot",
    "TooManyModules",
    "carry_recomputing",
    "is_recomputing",
]

# Kinds are rewound in this order. Modules come before arguments, so that a list that is both an
# attribute and an argument is rewound in place and not rebuilt.
_AMBIENT_KINDS = (ProcessSettings, ThreadSettings, ContextVariables)
_REACHED_KINDS = (Modules, Arguments, Closures, Parameters, Values, Hooks, Streams)

TOO_MANY_MODULES = Obstacle(
    f"it can reach more than {MAX_MODULES:,} modules, whose state is too much to record",
    "pass the layer itself to checkpoint, and not a closure over the whole model",
)

# Recomputes on several threads take turns with what they share, such as the random stream.
_turn = threading.RLock()


class _Thread(threading.local):
    recomputing = False


_thread = _Thread()


def is_recomputing() -> bool:
    """Whether this thread is running a checkpointed function again, for the backward."""
    return _thread.recomputing


def carry_recomputing(function: Callable[[], Any]) -> Callable[[], Any]:
    """Wrap a function that is to continue this thread's work on a new thread."""
    recomputing = _thread.recomputing

    def carried() -> Any:
        _thread.recomputing = recomputing
        return function()

    return carried


class Snapshot:
    """All state of one call, captured just before its forward."""

    __slots__ = ("reach", "site", "states", "trees", "watchers")

    def __init__(
        self,
        function: Any,
        args: Any,
        kwargs: Any,
        site: Site,
        preserve_rng_state: bool,
        detach_inputs: bool = False,
    ) -> None:
        self.site = site
        ambient: list[State] = [kind() for kind in _AMBIENT_KINDS]
        with _torch.unobserved():
            reach = self.reach = Reach(function, args, kwargs, preserve_rng_state, detach_inputs)
            reached: list[Any] = [kind(reach) for kind in _REACHED_KINDS]
        self.states = reached + ambient
        self.trees = [tree for tree, _ in reach.trees]
        self.watchers: list[Callable[[], None]] = reached[0].save_watchers()

    def seal(self) -> Obstacle | None:
        """Call when the forward has ended. Returns the reason why it cannot be replayed, if any."""
        del self.reach
        with _torch.unobserved():
            for state in self.states:
                if obstacle := state.seal():
                    return obstacle
        return None

    def lasting_tensors(self) -> set[int]:
        """The ids of the tensors that the recompute will find again as the same objects."""
        reach = self.reach
        others = (*reach.owned.values(), *reach.named.values())
        lasting = {id(tensor) for tensor, _ in others if tensor.grad_fn is None}
        return (lasting | reach.inputs.keys()) - reach.packed.keys()

    def has_cleanup_hooks(self) -> bool:
        return _torch.has_cleanup_hooks([m for tree in self.trees for m in tree.modules])

    def replay(self, run: Callable[[Replay], Any]) -> Any:
        """Call ``run`` with the state rewound, and restore today's whatever happens."""
        replay, was_recomputing = Replay(run), _thread.recomputing
        with _turn:
            try:
                self._rewind(replay)
                _thread.recomputing = True
                return _run_in_turn(replay)
            except Exception as error:
                add_note(error, f"Raised while recomputing {self.site}.")
                raise
            finally:
                _thread.recomputing = was_recomputing
                with _torch.unobserved():
                    _restore(replay.restores)

    def _rewind(self, replay: Replay) -> None:
        try:
            with _torch.unobserved():
                for state in self.states:
                    state.rewind(replay)
        except InputChanged as changed:
            raise self.site.error(
                f"{changed} was modified by an inplace operation after the forward, "
                "so the forward cannot be repeated",
                "something like h += checkpoint(f, h), or a batch buffer that is reused",
                "write h = h + ..., or pass a clone()",
            ) from None


def _run_in_turn(replay: Replay) -> Any:
    if replay.shared:
        # A backward call inside the region must not wait for a thread that waits for its turn.
        with torch.autograd.set_multithreading_enabled(False):
            return replay.run(replay)
    _turn.release()
    try:
        return replay.run(replay)
    finally:
        _turn.acquire()


def _restore(restores: list[tuple[Any, ...]]) -> None:
    """Run every restore, last first, even if one fails or is interrupted."""
    try:
        while restores:
            function, *args = restores.pop()
            function(*args)
    finally:
        if restores:
            _restore(restores)
