"""A call's recompute, and the further attempts if that fails.

Rewinding can itself be what is wrong. State that was skipped as unused may have been needed. Or
set-up code has marked itself as done in a place that is out of reach, such as a cache, so that
undoing its work leaves it half done. Or the program is written for two passes. So a recompute that
does not agree exactly is tried in those other ways, at most three in all. If none agrees exactly,
the verdict on the closest says whether the run may go on. Reaching it can take one more run.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TypeVar, cast

import torch

from .._base.errors import add_note, warn_once
from .._check.verdict import Finding
from .._state import Attempt, Leaves
from .._torch.modes import unobserved
from .call import Call, Outcome, Rerun

T = TypeVar("T")
_MOST_ATTEMPTS = 3


def recompute_checked(call: Call, run: Callable[[Rerun], T]) -> T:
    """Have ``run`` repeat the call under the state that the forward saw, and check it."""
    if torch.is_inference_mode_enabled():  # The backward is under it, and would save nothing.
        with torch.inference_mode(False):
            return recompute_checked(call, run)
    started = time.perf_counter()
    outcomes = [call.attempt(run, call.first_attempt())]
    try:
        outcome = outcomes[0] if outcomes[0].is_exact else _recover(call, run, outcomes)
        leaves = outcome.replay.attempt.leaves
        if outcome.replay.is_trial and leaves in (None, Leaves.ADDITIONS):
            call.memory.trusted.update(call.writes)
        elif leaves in (Leaves.WRITES, Leaves.ALL) and call.options.rewind:
            call.memory.streams_weights |= outcome.replay.streams_weights
            call.memory.takes_back |= outcome.replay.has_taken_back
        for message in outcome.replay.warnings:
            warn_once(call.site, message, f"{call.site}: {message}.")
        if call.row is not None:
            call.row.count_recompute(time.perf_counter() - started, outcome.replay.rewound)
        return cast(T, outcome.result)
    finally:
        for outcome in outcomes:  # A traceback would hold these frames, and so all of this.
            outcome.error = outcome.result = None


def _recover(call: Call, run: Callable[[Rerun], object], outcomes: list[Outcome]) -> Outcome:
    """Add further attempts to ``outcomes``, and return the one to go on with, or raise."""
    first = outcomes[0]

    def try_again(attempt: Attempt, to_the_end: bool = False) -> Outcome:
        outcomes[-1].result = None  # Two runs' activations would double the region's peak.
        outcomes.append(call.attempt(run, attempt, first, to_the_end))
        return outcomes[-1]

    may_retry = first.replay.can_retry and not isinstance(first.error, torch.OutOfMemoryError)
    for attempt in islice(_other_ways(call, first), _MOST_ATTEMPTS - 1 if may_retry else 0):
        if try_again(attempt).is_exact:
            call.memory.rewinds_everything |= not attempt.leaves and first.replay.has_skipped
            return outcomes[-1]
    best = _closest(outcomes)
    if may_retry and best.verdict is not None and best.verdict.outputs_could_decide:
        doubtful, best = best.verdict, try_again(best.replay.attempt, to_the_end=True)
        if best.is_exact:  # They get their values only after the last save, or agree by chance.
            doubtful.finding, best.verdict = Finding.SAME_OUTPUTS, doubtful
    elif best is not outcomes[-1] and _lets_the_run_go_on(call, best):
        best = try_again(best.replay.attempt)
    _enforce(call, best)
    return best


def _other_ways(call: Call, first: Outcome) -> Iterator[Attempt]:
    is_tolerable = first.finding < Finding.UNDECIDED or not call.check.values_count
    is_as_usual = call.memory.is_inexact and is_tolerable and first.error is None
    if is_as_usual or first.finding is Finding.LOSSY_HOOKS or not call.options.rewind:
        return
    replay = first.replay
    leaves = replay.attempt.leaves
    if replay.must_step_back:
        yield Attempt(everything=True, leaves=Leaves.ALL)
        return
    if replay.has_skipped:
        yield Attempt(everything=True, leaves=leaves)
    if leaves:
        yield Attempt(everything=True)
        return
    # Samples can miss a change between the passes, so such changes stay rewound while they can.
    if call.writes:
        yield Attempt(everything=True, leaves=Leaves.WRITES)
    if not set(call.writes).issuperset(replay.rewound):
        yield Attempt(everything=True, leaves=Leaves.ALL)


def _closest(outcomes: list[Outcome]) -> Outcome:
    """The fullest rewind, unless another attempt is within rounding and that one is not."""
    fullest = next((o for o in reversed(outcomes) if not o.replay.attempt.leaves), outcomes[0])
    return next((o for o in (fullest, *outcomes) if o.finding <= Finding.ROUNDING), fullest)


def _lets_the_run_go_on(call: Call, outcome: Outcome) -> bool:
    is_lenient = call.options.on_mismatch == "warn" or not call.check.values_count
    return outcome.error is None and (is_lenient or outcome.finding < Finding.DIFFERENT)


def _enforce(call: Call, outcome: Outcome) -> None:
    if outcome.error is not None:
        clues = call.clues(outcome.replay)
        note = f"Raised while recomputing {call.site}.{clues.aside()}{clues.on_writes()}"
        add_note(outcome.error, note)
        raise outcome.error
    if outcome.verdict is not None:
        with unobserved():
            outcome.verdict.enforce()
