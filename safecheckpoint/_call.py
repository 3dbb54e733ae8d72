"""One checkpointed call, as both engines see it: its function, its arguments and their replay.

A ``Call`` is made just before the forward, and records the state that the forward will see. It is
sealed after the forward. ``recompute`` then rewinds that state, has the engine run the function,
compares the results with the forward's, and restores today's state.

Rewinding can itself be what is wrong. Set-up code may mark itself as done in a place that is out of
reach, such as a cache, so that undoing its work leaves it half done. So a recompute that fails gets
a second attempt, with the forward's own writes left in place, which must then agree exactly.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch
from torch import Tensor

from . import _report
from ._base.errors import Obstacle, Site, add_note
from ._base.lessons import Lessons
from ._base.tensors import is_capturing
from ._check import deferred
from ._check.probe import Probe
from ._check.samples import Samples
from ._check.verdict import Check, Verdict, judged_at_once, of_arguments, of_outputs
from ._options import Options
from ._saved import policy
from ._state import Attempt, Forward, Replay, Snapshot, is_recomputing
from ._state.walk import Reach, walk
from ._torch.devices import accelerator_type
from ._torch.distributed import collectives_started, is_distributed
from ._torch.engine import current_backward_id, next_sequence_number
from ._torch.hooks import hooks_are_active
from ._torch.modes import torch_function_switch, unobserved

T = TypeVar("T")

TOO_MANY_MODULES = Obstacle(
    "it can reach too many modules for their state to be recorded",
    "pass the layer itself to checkpoint, and not a closure over the whole model",
)

# The writes, as (site, name), that have been rewound with a good result. Until then a call is on
# *trial*: it is judged at once and by its values, so that a second attempt can still be made.
_trusted = Lessons[None]()
# The sites whose recompute has needed state that was skipped as unused. See ``Replay.skip``.
_uses_more = Lessons[None]()
_NAMES_SHOWN = 4


@dataclass(eq=False)
class Rerun:
    """One run of the function for the backward. The engine makes it, and fills in what it found."""

    function: functools.partial[object]  # with its arguments, all rewound
    replay: Replay
    samples: Samples | None  # the recompute's; the engine adds those that are taken at a save
    probe: Probe | None  # if this run is to tell padding from a real difference
    is_first: bool  # whether it is the first attempt

    saved: Mapping[int, Tensor] = field(default_factory=dict)  # what it saved, by slot
    outputs: Sequence[Tensor] | None = None  # what it returned; None if it stopped early
    other_metadata: str | None = None  # describes a tensor that came out in another shape or dtype
    stopped_midway: bool = False  # whether it may have left an untouched entry changed

    @property
    def must_finish(self) -> bool:
        return bool(self.replay.causes) or not self.is_first


@dataclass(eq=False)
class _Outcome(Generic[T]):
    """The result of one attempt. It has a verdict only if the samples were not identical."""

    replay: Replay
    error: Exception | None = None
    verdict: Verdict | None = None
    result: T | None = None
    is_good: bool = False  # whether the recompute ran, and agrees as far as is known yet


class Call:
    def __init__(
        self,
        function: object,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        options: Options,
        site: Site,
        detaches_arguments: bool = False,
    ) -> None:
        """Record the state. Raises ``TooManyModules``."""
        self._accelerator = accelerator_type()
        # Until the forward has ended, any call in a distributed job may yet communicate.
        self.communicates = is_distributed()
        self.site, self.options, self.check = site, options, Check(site, options, self._accelerator)
        self.is_nested = hooks_are_active()  # in another region, or in the user's own hooks
        self._switch = torch_function_switch()
        # State that seems unused is skipped only if values are compared, to catch a wrong guess.
        self._may_skip = self.check.values_count and site not in _uses_more
        can_keep = options.on_keep == "warn" and not (
            detaches_arguments or policy.scope.innermost()
        )
        may_focus = self._may_skip and can_keep
        with unobserved():
            reach = walk(
                function,
                args,
                kwargs,
                site if may_focus else None,
                self.is_nested,
                detaches_arguments,
            )
            forward = self._new_forward()
            self.snapshot, self._frozen = Snapshot(reach, forward), reach.call
        # These two hold live objects, and are dropped when the forward ends.
        self.reach: Reach | None = reach
        self.forward: Forward | None = forward
        self._writes: Sequence[str] = ()
        self._packed: Sequence[int] = ()  # the arguments that are sampled; see ``sample_arguments``
        # Whether the recompute passes over parts of the function. What those parts wrote would not
        # be written again, so then the first attempt is the one that leaves the writes in place.
        self.skips_code = False
        self._collectives = collectives_started() if self.communicates else None
        # A call inside a recompute is thrown away with it, and counts for nothing.
        self.row = None if is_recomputing() else _report.row_for(site)

    def _new_forward(self) -> Forward:
        preserves = self.options.preserve_rng_state
        first_node = next_sequence_number()
        return Forward(self.site, preserves, self._accelerator, self.communicates, first_node)

    def seal(self, outputs: Sequence[Tensor], saved: set[int] | None) -> Obstacle | None:
        """Call this unobserved, when the forward has ended. Returns why it cannot be replayed.

        ``saved`` has the ids of the parameters and buffers that it saved; None if it has no graph.
        """
        forward, reach, self.forward, self.reach = self.forward, self.reach, None, None
        assert forward is not None and reach is not None
        forward.end_node, forward.outputs = next_sequence_number(), outputs
        forward.saved, forward.is_visible = saved or set(), saved is not None
        obstacle = self.snapshot.seal(forward)
        self._writes = tuple(forward.writes)
        if self.is_nested:
            self._packed = self.check.sample_arguments(reach.packed())
        if self._collectives is not None:
            self.communicates = collectives_started() != self._collectives
        if self.check.samples is None and self._is_on_trial() and not is_capturing():
            self.check.samples = Samples(is_exact=False)
        return obstacle

    def _is_on_trial(self) -> bool:
        return bool(self._writes) and any(
            (self.site, name) not in _trusted for name in self._writes
        )

    def recompute(self, run: Callable[[Rerun], T]) -> T:
        """Have ``run`` repeat the call under the state that the forward saw, and check it."""
        if torch.is_inference_mode_enabled():  # The backward is under it, and would save nothing.
            with torch.inference_mode(False):
                return self.recompute(run)
        started = time.perf_counter()
        unpacked: dict[int, Tensor] = {}
        first = Attempt(not self._may_skip, self.skips_code and bool(self._writes))
        outcome = self._attempt(run, first, unpacked, is_first=True)
        try:
            if outcome.is_good:
                if outcome.replay.is_trial:
                    self._trust_writes()
            else:
                outcome = self._recover(run, outcome, unpacked)
            if self.row is not None:
                self.row.count_recompute(time.perf_counter() - started, outcome.replay.rewound)
            return outcome.result  # type: ignore[return-value]
        finally:
            outcome.error = outcome.result = None  # A traceback would hold this frame, and so them.

    def _trust_writes(self) -> None:
        for name in self._writes:
            _trusted.learn((self.site, name))

    def _recover(
        self, run: Callable[[Rerun], T], first: _Outcome[T], unpacked: dict[int, Tensor]
    ) -> _Outcome[T]:
        """Make the further attempts. If they all fail, raise the error of the fullest rewind."""
        fullest = first
        may_retry = self._may_retry() and not isinstance(first.error, torch.OutOfMemoryError)
        may_retry &= first.verdict is None or not first.verdict.has_lossy_hooks
        for attempt in self._further_attempts(first.replay) if may_retry else ():
            outcome = self._attempt(run, attempt, unpacked)
            if outcome.is_good:
                if attempt.everything and first.replay.has_skipped:
                    _uses_more.learn(self.site)
                return outcome
            fullest = fullest if attempt.keeps_writes else outcome
        verdict, error, fullest.error = fullest.verdict, fullest.error, None
        try:
            if error is not None or verdict is None:
                assert error is not None
                add_note(error, f"Raised while recomputing {self.site}.{self._rewinding_note()}")
                raise error
        finally:
            del error
        if verdict.was_strict:  # Nothing did better, so the difference may be rounding after all.
            with unobserved():
                verdict.judge()
        if verdict.agrees or not self.check.values_count:
            self._trust_writes()
        elif may_retry and verdict.may_be_padding:
            probe = Probe(verdict.differences)
            if (
                self._attempt(run, fullest.replay.attempt, unpacked, probe).is_good
                and probe.is_padding
            ):
                self.check.choice.excuse(set(verdict.differences))
                judged_at_once.pop(self.site, None)
                verdict.warn_of_padding()
                return fullest
            verdict.is_real = True
        with unobserved():
            verdict.enforce(self._rewinding_note())
        return fullest

    def _rewinding_note(self) -> str:
        if not self._writes:
            return ""
        return (
            f" What its forward wrote to {', '.join(sorted(self._writes)[:_NAMES_SHOWN])} was "
            "rewound. If the recompute is meant to see or to change that, exempt it with "
            "safecheckpoint.leave_alone(obj, name)."
        )

    def _may_retry(self) -> bool:
        """The other ranks would not repeat their part of a collective."""
        return not self.communicates and self.check.takes_samples()

    def _further_attempts(self, first: Replay) -> Iterator[Attempt]:
        keeps_writes = first.attempt.keeps_writes
        if first.has_skipped:
            yield Attempt(True, keeps_writes)
        if self._writes:
            yield Attempt(first.attempt.everything, not keeps_writes)
            if first.has_skipped:
                yield Attempt(True, not keeps_writes)

    def _attempt(
        self,
        run: Callable[[Rerun], T],
        attempt: Attempt,
        unpacked: dict[int, Tensor],
        probe: Probe | None = None,
        is_first: bool = False,
    ) -> _Outcome[T]:
        replay = Replay(attempt, self.site, not is_first or self._is_on_trial(), unpacked=unpacked)
        outcome: _Outcome[T] = _Outcome(replay)

        def prepare() -> Callable[[], None]:
            function = self._frozen.thaw(None, replay, "")
            rerun = Rerun(function, replay, self.check.blank(), probe, is_first)
            if attempt.keeps_writes:
                self._restore_all_after(function, replay)
            return functools.partial(self._run_and_judge, run, rerun, outcome)

        try:
            self.snapshot.replay(replay, prepare)
        except Exception as error:
            outcome.error, outcome.is_good = error, False
        finally:
            replay.thawed = {}
        return outcome

    def _run_and_judge(self, run: Callable[[Rerun], T], rerun: Rerun, outcome: _Outcome[T]) -> None:
        replay, samples = rerun.replay, rerun.samples
        with self._switch():
            outcome.result = run(rerun)
        with unobserved():
            if samples is not None:
                if rerun.probe is None:
                    samples.take(self.check.sampled_late(rerun.saved))
                if self._packed:
                    samples.take(of_arguments([replay.unpacked.get(key) for key in self._packed]))
                if rerun.outputs:
                    samples.take(of_outputs(rerun.outputs))
                samples.join()
            outcome.is_good = rerun.other_metadata is None and self.check.is_same(samples)
            if not outcome.is_good:
                outcome.verdict = self._judge(rerun)
                outcome.is_good = outcome.verdict.agrees
        replay.restores_all = rerun.stopped_midway or not outcome.is_good

    def _judge(self, rerun: Rerun) -> Verdict:
        replay, has_outputs = rerun.replay, rerun.outputs is not None
        verdict = Verdict(
            self.check, rerun.samples, replay.causes, has_outputs, rerun.other_metadata
        )
        is_wanted_now = (replay.is_trial or self.site in judged_at_once) and self._may_retry()
        if verdict.would_wait and not is_wanted_now and current_backward_id() != -1:
            if verdict.agrees:
                deferred.enforce_at_end(verdict)
        else:
            # While there is another way to try, a guess must be borne out exactly.
            has_guessed = (replay.has_skipped or replay.is_trial) and self._may_retry()
            verdict.judge(is_strict=has_guessed and rerun.probe is None)
        return verdict

    def _restore_all_after(self, function: functools.partial[object], replay: Replay) -> None:
        """What the forward made was not there to be recorded, and this attempt may write to it."""
        reach, forward = walk(function.func, function.args, function.keywords), self._new_forward()
        snapshot, for_good = Snapshot(reach, forward, True), Replay(Attempt(True), self.site)

        def run_and_restore(run: Callable[[], object]) -> None:
            try:
                run()
            finally:
                with unobserved():
                    forward.is_visible = False
                    obstacle = snapshot.seal(forward)
                    snapshot.put_back(for_good)
                    reach.call.thaw(None, for_good, "")
            if obstacle is not None:
                raise self.site.error("it cannot be replayed", *obstacle)

        replay.run_inside(run_and_restore)
