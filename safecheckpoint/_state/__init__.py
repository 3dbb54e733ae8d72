"""The state that a region's forward saw: captured, rewound for the recompute, then restored.

To support a new kind of state, write a ``State`` in a file of its own and list it below.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

from .._base.errors import Obstacle, Site, add_note
from .._torch.engine import is_multithreading_enabled, set_multithreading_enabled
from .._torch.modes import torch_function_switch, unobserved
from .._torch.modules import has_cleanup_hooks
from .ambient import Ambient
from .arguments import Arguments
from .arrays import Arrays
from .base import Replay, State
from .closures import Closures
from .context import ContextVariables
from .hooks import Hooks
from .modules import Modules
from .parameters import Parameters
from .reach import Reach
from .streams import OtherStreams, TorchStreams
from .tree import MAX_MODULES, TooManyModules
from .values import Values
from .versions import InputChanged, Version

__all__ = [
    "TOO_MANY_MODULES",
    "Ambient",
    "Reach",
    "Replay",
    "Snapshot",
    "TooManyModules",
    "capture",
    "carry_recomputing",
    "is_recomputing",
]

# Kinds are rewound in this order. Modules come before arguments, so that a list that is both an
# attribute and an argument is rewound in place and not rebuilt.
_KINDS: tuple[type[State], ...] = (
    Modules, Arguments, Closures, Parameters, Version, Values, Arrays, Hooks, TorchStreams,
    OtherStreams, Ambient, ContextVariables,
)  # fmt: skip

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

    __slots__ = ("site", "states", "switch", "trees")

    def __init__(self, reach: Reach, site: Site, switch: Callable[[], Any]) -> None:
        self.site, self.switch = site, switch
        self.states: list[State] = []
        for kind in _KINDS:
            self.states += kind.capture(reach)
        self.trees = [tree for tree, _ in reach.trees]

    def seal(self) -> Obstacle | None:
        """Call, unobserved, when the forward has ended. Returns why it cannot be replayed."""
        for state in self.states:
            if obstacle := state.seal():
                return obstacle
        return None

    def has_cleanup_hooks(self) -> bool:
        return has_cleanup_hooks([tree.modules for tree in self.trees])

    def replay(self, run: Callable[[Replay], Any]) -> Any:
        """Call ``run`` with the state rewound, and restore today's whatever happens."""
        if torch.is_inference_mode_enabled():  # around the backward; nothing would be saved
            with torch.inference_mode(False):
                return self.replay(run)
        replay, was_recomputing = Replay(run, self.trees), _thread.recomputing
        with _turn:
            try:
                with unobserved():
                    for state in self.states:
                        state.rewind(replay)
                _thread.recomputing = True
                with self.switch():
                    return _run_in_turn(replay)
            except InputChanged as changed:
                raise self.site.error(
                    f"{changed} was modified by an inplace operation after the forward, "
                    "so the forward cannot be repeated",
                    "something like h += checkpoint(f, h), or a batch buffer that is reused",
                    "write h = h + ..., or pass a clone()",
                ) from None
            except Exception as error:
                add_note(error, f"Raised while recomputing {self.site}.")
                raise
            finally:
                _thread.recomputing = was_recomputing
                with unobserved():
                    _restore(replay.restores)


def capture(
    function: Any,
    args: Any,
    kwargs: Any,
    site: Site,
    preserve_rng_state: bool,
    detach: bool = False,
) -> tuple[Snapshot, Reach]:
    """Record a call's state. Drop the Reach after the forward: it holds the live objects."""
    switch = torch_function_switch()
    with unobserved():
        reach = Reach(function, args, kwargs, preserve_rng_state, detach)
        return Snapshot(reach, site, switch), reach


def _run_in_turn(replay: Replay) -> Any:
    if replay.shared:
        # A backward call inside the region must not wait for a thread that waits for its turn.
        was_enabled = is_multithreading_enabled()
        try:
            set_multithreading_enabled(False)
            return replay.run(replay)
        finally:
            set_multithreading_enabled(was_enabled)
    _turn.release()
    try:
        return replay.run(replay)
    finally:
        _turn.acquire()


def _restore(restores: list[tuple[Callable[[Any], Any], Any]]) -> None:
    """Run every restore, last first, even if one fails or is interrupted."""
    try:
        while restores:
            function, argument = restores.pop()
            function(argument)
    finally:
        if restores:
            _restore(restores)
