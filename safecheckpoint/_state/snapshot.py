"""All the state of one call: captured before its forward, sealed after it, rewound for a replay.

Whatever happens during a replay, today's state comes back, also when Ctrl-C arrives meanwhile.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence

from torch import nn

from .._base.errors import Obstacle
from .._torch.engine import is_multithreading_enabled, set_multithreading_enabled
from .._torch.modes import unobserved
from . import locks
from .forward import Forward
from .guard import Guard
from .kinds import KINDS, TORCHS_KINDS, USUAL_KINDS, State
from .reach import Reach
from .replay import DATA, Action, Replay

_TRIES_TO_UNDO = 3
_CAPTURE = [kind.capture for kind in KINDS]
_CAPTURE_USUAL = [kind.capture for kind in KINDS if kind in USUAL_KINDS]
_CAPTURE_AS_TORCH = [kind.capture for kind in TORCHS_KINDS]
_CAPTURE_DATA = [kind.capture for kind in KINDS if kind.is_data]


class Snapshot:
    def __init__(self, reach: Reach, forward: Forward, only_data: bool = False) -> None:
        """Call this unobserved, just before the forward."""
        locks.note_forward()
        self._states: list[State] = []
        if only_data or not forward.rewinds:
            captures = _CAPTURE_DATA if only_data else _CAPTURE_AS_TORCH
        else:
            is_usual = reach.is_simple() and forward.accelerator is None
            captures = _CAPTURE_USUAL if is_usual else _CAPTURE
        for capture in captures:
            self._states += capture(reach, forward)
        self._identities = reach.identities
        self.modules: Sequence[nn.Module] = forward.modules

    def seal(self, forward: Forward) -> Obstacle | None:
        """Call this unobserved, when the forward has ended. Returns why it cannot be replayed."""
        first, needed = None, []
        for state in self._states:
            obstacle = state.seal(forward)
            first = first or obstacle
            if state.is_needed:
                needed.append(state)
        self._states = needed
        return first

    def replay(self, replay: Replay, prepare: Callable[[], Action]) -> None:
        """Rewind the state, run the recompute, and restore today's state.

        ``prepare`` rewinds the function's own arguments, and returns what is to be run.
        """
        owner = locks.this_thread.owner
        claim, was_recomputing = locks.Claim(owner, self._footprint), owner.is_recomputing
        has_threads, undos = is_multithreading_enabled(), replay.undos
        try:
            locks.acquire(claim)
            with unobserved():
                for state in self._states:
                    state.rewind(replay)
                run = prepare()
                if replay.weights and replay.has_flags and not replay.streams_weights:
                    Guard(replay)
            claim.covers = functools.partial(self._occupied, replay.occupied)
            if replay.occupied:
                # A backward call inside the region must not wait for a thread that waits for us.
                set_multithreading_enabled(False)
            for wrapper in replay.wrappers:
                run = functools.partial(wrapper, run)
            owner.is_recomputing = True
            run()
        finally:
            # Ctrl-C can arrive in any call, and on entering any function. So this loop is written
            # out here, and takes up again where it was cut off.
            owner.is_recomputing, interruption, tries, is_done = was_recomputing, None, 0, False
            while not is_done:
                try:
                    set_multithreading_enabled(has_threads)
                    with unobserved():
                        # What tracks the weights must agree with the loads, which stand.
                        if replay.restores_all and not replay.streams_weights:
                            undos += [put_back for _, put_back in replay.watches]
                        replay.take_backs = ()
                        replay.watches, replay.wrappers, replay.objections = [], [], []
                        while undos:
                            undos[-1]()
                            del undos[-1]
                            tries = 0
                    locks.release(claim)
                    is_done = True
                except BaseException as error:
                    interruption, tries = interruption or error, tries + 1
                    if tries >= _TRIES_TO_UNDO:  # It fails by itself, so go on with the others.
                        del undos[-1:]
                        tries = 0
            if interruption is not None:
                raise interruption

    def put_back(self, replay: Replay) -> None:
        """Rewind for good: nothing in ``replay`` is undone. Call this unobserved."""
        for state in self._states:
            state.rewind(replay)

    def _occupied(self, occupied: set[Hashable]) -> set[Hashable]:
        return (occupied - {DATA}) | self._data() if DATA in occupied else occupied.copy()

    def _data(self) -> set[Hashable]:
        return {*self._identities, *map(id, self.modules)}

    def _footprint(self) -> set[Hashable]:
        return self._data().union(*(state.resources for state in self._states))
