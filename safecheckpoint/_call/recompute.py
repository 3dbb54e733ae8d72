"""A call's recompute: attempts in one way after another, until one is exact (rule 2).

If none is, the verdict on the closest says whether the run may go on.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar, cast

import torch
from torch import Tensor

from .._check.verdict import Finding
from .._torch.engine import current_backward_id
from .._torch.modes import unobserved
from . import uncopied
from .attempt import Attempt
from .call import Call
from .plan import counter_key
from .undo import Effect, is_second_step
from .writes import Way, stores_large_tensor

T = TypeVar("T")


def recompute_checked(call: Call, engine: Callable[[Attempt], T]) -> T:
    """Have ``engine`` repeat the call so that it gives the forward's result, or raise."""
    if call.one_pass is None:
        return cast(T, _Recompute(call, engine, must_be_exact=False).result())
    with call.one_pass.rewinding():
        return cast(T, _Recompute(call, engine, must_be_exact=False).result())


def recompute_if_exact(call: Call, engine: Callable[[Attempt], T]) -> T | None:
    """Like ``recompute_checked``, but return None if the recompute is not exact.

    This is for a region that still holds its activations, and so can do without (rule 6).
    """
    return cast("T | None", _Recompute(call, engine, must_be_exact=True).result())


class _Recompute:
    def __init__(
        self, call: Call, engine: Callable[[Attempt], object], must_be_exact: bool
    ) -> None:
        self._call, self._engine, self._must_be_exact = call, engine, must_be_exact
        self._failed: list[Attempt] = []  # the failed attempts of the current round
        self._unpacked: dict[int, Tensor] = {}
        self._lets_outputs_decide = False  # whether this is the second round, which runs to the end

    def result(self) -> object:
        if torch.is_inference_mode_enabled():  # A recompute in inference mode would save nothing.
            with torch.inference_mode(False):
                return self.result()
        call, started = self._call, time.perf_counter()
        if call.arguments.packed:
            # An offloader counts on one unpack for each pack, however many attempts there are. And
            # an unpack can recompute an outer region, which needs today's state.
            with unobserved():
                substituted = call.arguments.substituted
                self._unpacked = {key: substituted[key].fetch() for key in call.arguments.packed}
        try:
            attempt = self._try_each_way()
            if not (attempt.stands or self._must_be_exact):
                attempt = self._settle_for_the_closest()
            _remember(call, attempt)
            if self._must_be_exact and not attempt.stands:
                return None
            _enforce(call, attempt)
        finally:
            # A stored traceback would keep these frames and their tensors alive.
            for failed in self._failed:
                failed.error = None
        if call.row is not None:
            call.row.count_recompute(time.perf_counter() - started, list(attempt.rewound))
        return attempt.result

    def _attempt(self, accepts: Callable[[Attempt], bool], way: Way | None = None) -> Attempt:
        call, failed = self._call, self._failed
        # The ranks of a job must all stop at the same operator, whatever each has seen.
        runs_to_end = call.memory.runs_to_end and not call.communicates
        runs_to_end |= call.one_pass is not None and call.one_pass.swaps_weights
        is_first = not (failed or self._lets_outputs_decide)
        attempt = Attempt(call, self._unpacked, is_first, runs_to_end or self._lets_outputs_decide)
        attempt.make(self._engine, accepts, [each.replay.plan.way for each in failed], way)
        if not attempt.stands:
            # Two runs' activations would double the region's peak.
            attempt.result, attempt.saved, attempt.outputs = None, {}, None
            failed.append(attempt)
            if attempt.replay.plan.statistics is not None and attempt.replay.plan.untried:
                call.memory.statistics[attempt.replay.plan.statistics] = False
        return attempt

    def _try_each_way(self) -> Attempt:
        while True:
            attempt = self._attempt(self._is_good_enough)
            if attempt.stands or _is_hopeless(attempt) or not attempt.replay.plan.untried:
                return attempt

    def _is_good_enough(self, attempt: Attempt) -> bool:
        memory, finding, untried = self._call.memory, attempt.finding, attempt.replay.plan.untried
        if attempt.error is None and attempt.verdict is None and not attempt.has_strayed:
            return True
        if attempt.error or (attempt.has_strayed and untried and not memory.knows_its_pass):
            return False
        if self._must_be_exact and not attempt.replay.loads_weights:
            return finding <= Finding.SCRATCH
        tolerated = Finding.SAME_OUTPUTS if self._lets_outputs_decide else memory.usual_finding
        if finding <= max(tolerated, Finding.SAME) and not (attempt.has_strayed and self._failed):
            return True
        is_last = not (untried or self._could_outputs_decide(attempt))
        is_best = all(_rank(attempt) < _rank(other) for other in self._failed)
        return is_last and is_best and self._lets_the_run_go_on(attempt)

    def _could_outputs_decide(self, attempt: Attempt) -> bool:
        is_open = attempt.verdict is not None and attempt.verdict.outputs_could_decide
        return is_open and self._call.can_retry and not self._lets_outputs_decide

    def _lets_the_run_go_on(self, attempt: Attempt) -> bool:
        is_lenient = self._call.options.on_mismatch == "warn" or not self._call.check.values_count
        return attempt.error is None and (is_lenient or attempt.finding < Finding.DIFFERENT)

    def _settle_for_the_closest(self) -> Attempt:
        if _is_hopeless(self._failed[-1]):
            return self._failed[-1]
        best = min(self._failed, key=_rank)
        if self._could_outputs_decide(best) and (verdict := best.verdict) is not None:
            for failed in self._failed:
                failed.error = None
            self._failed, self._lets_outputs_decide = [], True
            if not (best := self._try_each_way()).stands:
                return self._settle_for_the_closest()
            # Running to the end found no difference, so the tensors that differed at early stop are
            # filled only after the last save. The warning about them still holds.
            if best.verdict is None:
                best.verdict, best.finding = verdict, Finding.SAME_OUTPUTS
                verdict.finding = Finding.SAME_OUTPUTS
            return best
        if not self._lets_the_run_go_on(best):
            return best
        self._call.memory.knows_its_pass |= best.has_strayed
        return self._attempt(self._lets_the_run_go_on, best.replay.plan.way)


def _is_hopeless(attempt: Attempt) -> bool:
    return isinstance(attempt.error, torch.OutOfMemoryError)


def _rank(attempt: Attempt) -> tuple[int, ...]:
    """Lower is better. Of two nearly exact attempts, the one that rewinds less is safer."""
    finding, way = attempt.finding, attempt.replay.plan.way
    is_cut_short = attempt.error is not None or bool(attempt.evidence.other_metadata)
    has_strayed = attempt.has_strayed and finding < Finding.DIFFERENT
    return finding, is_cut_short, has_strayed, way if finding <= Finding.SLIGHT else -way


def _remember(call: Call, attempt: Attempt) -> None:
    """Note what the site's later calls should copy, and try first."""
    memory, replay, effects = call.memory, attempt.replay, attempt.effects
    memory.has_had_backward, plan = True, replay.plan
    if not (plan.has_choice or effects.changes or call.writes.uncopied or replay.has_moved_weights):
        return
    if not memory.others_replace_tensors:
        own = call.writes.entries.keys() | call.writes.outputs
        others = (change for entry, change in plan.left.items() if entry not in own)
        memory.others_replace_tensors = any(map(stores_large_tensor, others))
    is_right = attempt.stands and attempt.finding < Finding.DIFFERENT
    memory.loads_weights |= is_right and replay.loads_weights
    if call.writes.uncopied:
        uncopied.note_result(memory, call.writes.uncopied, is_right)
    if not is_right:
        return
    if plan.statistics is not None:
        memory.statistics[plan.statistics] = True
    elif plan.has_choice:
        memory.way = plan.way
    if plan.has_choice:
        memory.usual_finding = max(memory.usual_finding, attempt.finding)
    if call.one_pass is not None:  # A one-pass program cannot tell which pass it is in.
        return
    for entry, effect in effects.kinds.items():
        change, write = effects.changes[entry], call.writes.entries.get(entry)
        is_own = effect is Effect.STRAY and entry not in replay.undone
        if is_own or (effect is Effect.OUTPUT and entry not in call.writes.outputs):
            memory.second_pass_entries.add(entry)
        elif entry in plan.left and not memory.loads_weights and is_second_step(change, write):
            memory.counters.add(counter_key(change))
    if memory.takes_back is None:
        has_taken_back = Effect.TAKE_BACK in effects.kinds.values()
        memory.takes_back = has_taken_back or (False if replay.has_seemed_to_take_back else None)
    memory.trim()


def _enforce(call: Call, attempt: Attempt) -> None:
    if attempt.error is not None:
        raise attempt.error
    if call.hidden_writes is not None and current_backward_id() != -1:
        call.hidden_writes.report_after_backward(call.site, call.names)
    if attempt.verdict is None:
        return
    if not attempt.is_deferred:
        with unobserved():
            attempt.verdict.enforce()
    elif call.check.values_count:
        attempt.verdict.enforce_after_backward()
