"""The usual path of one call.

A ``Call`` is made just before the forward, and records the state that the forward will see. It is
sealed after the forward. An *attempt* then rewinds that state, has the engine run the function,
compares the results with the forward's, and restores today's state.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .. import _report
from .._base.errors import Obstacle, Site
from .._base.samples import Samples
from .._base.site_memory import memory_of_site
from .._base.tensors import is_capturing, tensors_in
from .._check.check import Check, of_arguments, of_outputs
from .._check.messages import Clues
from .._check.verdict import Evidence, Finding, Verdict
from .._options import Options
from .._state import (
    Attempt,
    Forward,
    Leaves,
    Loads,
    Reach,
    Replay,
    Snapshot,
    is_recomputing,
    walk,
    walk_arguments,
)
from .._torch.devices import accelerator_type
from .._torch.distributed import collectives_started, is_distributed
from .._torch.engine import current_backward_id, next_sequence_number
from .._torch.hooks import hooks_are_active
from .._torch.modes import torch_function_switch, unobserved
from .two_passes import Doubts, learn_from_forward, learn_from_recompute

TOO_MANY_MODULES = Obstacle(
    "it can reach too many modules for their state to be recorded",
    "pass the layer itself to checkpoint, and not a closure over the whole model",
)


@dataclass(eq=False)
class Rerun:
    """One run of the function for the backward. The engine makes it, and fills in what it found."""

    function: functools.partial[object]  # with its arguments, all rewound
    replay: Replay
    evidence: Evidence  # the engine adds the samples that are taken at a save
    is_first: bool  # whether it is the first attempt
    must_finish: bool  # whether it may not stop at its last save

    saved: Mapping[int, Tensor] = field(default_factory=dict)  # what it saved, by slot
    outputs: Sequence[Tensor] | None = None  # what it returned; None if it stopped early
    stopped_midway: bool = False  # whether it may have left an untouched entry changed


@dataclass(eq=False)
class Outcome:
    """The result of one attempt."""

    replay: Replay
    result: object = None  # what the engine returned
    error: Exception | None = None
    verdict: Verdict | None = None  # None unless it was judged, and the samples were not identical

    @property
    def finding(self) -> Finding:
        """As far as is known yet. On an accelerator the verdict may be waiting."""
        if self.error is not None:
            return Finding.DIFFERENT
        return Finding.SAME if self.verdict is None else self.verdict.finding

    @property
    def is_exact(self) -> bool:
        return self.error is None and self.verdict is None


class Call:
    # Few calls set these, so the others do not pay for them.
    doubts: Doubts | None = None  # the forward's writes that may have been loads
    # Whether a write that only the recompute makes is to stand, as a router's count of tokens does.
    undoes_only_seen_writes = False
    has_one_attempt = False  # whether its engine cannot run it again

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
        self.accelerator = accelerator_type()
        # Until the forward has ended, any call in a distributed job may yet communicate.
        self.communicates = is_distributed()
        self.site, self.options, self.memory = site, options, memory_of_site(site)
        self.check = Check(site, self.memory, options, self.accelerator)
        self.is_nested = hooks_are_active()  # in another region, or in the user's own hooks
        self._switch = torch_function_switch()
        # State that seems unused is skipped only if values are compared, to catch a wrong guess.
        self._may_skip = self.check.values_count and not self.memory.rewinds_everything
        # A block out of focus can make a region keep its activations, and is found by its graph.
        may_focus = self._may_skip and options.on_keep == "warn" and not detaches_arguments
        with unobserved():
            if options.rewind:
                focus = site if may_focus else None
                reach = walk(function, args, kwargs, focus, self.is_nested, detaches_arguments)
            else:
                reach = walk_arguments(function, args, kwargs, self.is_nested, detaches_arguments)
            forward = self._new_forward()
            if options.rewind and self.memory.needs_watching:
                forward.loads = Loads(tensors_in((args, kwargs)))
                forward.modes.append(forward.loads)
            self.snapshot, self._frozen = Snapshot(reach, forward), reach.call
        # These two hold live objects, and are dropped when the forward ends.
        self.reach: Reach | None = reach
        self.forward: Forward | None = forward
        self.unpacks = reach.unpacks() if self.is_nested else {}
        self.writes: Sequence[str] = ()  # the names of what the forward wrote
        self._packed: Sequence[int] = ()  # the arguments that are sampled; see ``sample_arguments``
        # Whether the recompute passes over parts of the function. What those parts wrote would not
        # be written again, so then the first attempt is the one that leaves the writes in place.
        self.skips_code = False
        # The same goes for set-up: a forward that has turned a flag, and may have written something
        # that is not rewound. Turning the flag back would repeat that write.
        self._is_set_up = False
        self._collectives = collectives_started() if self.communicates else None
        # A call inside a recompute is thrown away with it, and counts for nothing.
        self.row = None if is_recomputing() else _report.row_for(site)

    def _new_forward(self) -> Forward:
        options, first_node = self.options, next_sequence_number()
        return Forward(
            self.site, self.memory, options.preserve_rng_state, options.rewind, self.accelerator,
            self.communicates, first_node,
        )  # fmt: skip

    def seal(
        self, outputs: Sequence[Tensor], saved: set[int] | None, has_users_function: bool
    ) -> Obstacle | None:
        """Call this unobserved, when the forward has ended. Returns why it cannot be replayed.

        ``saved`` has the ids of the parameters and buffers that it saved; None if it has no graph.
        """
        forward, reach, self.forward, self.reach = self.forward, self.reach, None, None
        assert forward is not None and reach is not None
        forward.end_node, forward.outputs = next_sequence_number(), outputs
        forward.saved = saved
        obstacle = self.snapshot.seal(forward)
        self.writes = tuple(forward.writes)
        if forward.loads is not None:
            learn_from_forward(self.memory, forward.loads)
        if forward.doubts:
            self.doubts = Doubts(forward)
        if self.is_nested:
            self._packed = self.check.sample_arguments(reach.packed())
        if self._collectives is not None:
            # A hand-written Function may reach the other ranks by means that torch does not count.
            is_uncounted = has_users_function and torch.distributed.get_world_size() > 1
            self.communicates = is_uncounted or collectives_started() != self._collectives
        can_try = not self.communicates  # Otherwise the first attempt is the only one.
        self._is_set_up = can_try and forward.has_turned_a_flag and forward.has_lasting_writes
        may_harm = forward.has_flags or self._is_on_trial()
        if self.check.samples is None and may_harm and not is_capturing():
            self.check.samples = Samples(is_exact=False)
        return obstacle

    def watching(self) -> ExitStack:
        """The modes that the kinds of state have asked for. Run the forward inside this."""
        stack = ExitStack()
        for mode in self.forward.modes if self.forward else ():
            stack.enter_context(mode)
        return stack

    def _is_on_trial(self) -> bool:
        return not self.memory.trusted.issuperset(self.writes)

    def is_for_two_passes(self) -> bool:
        """Whether the program is known, or seen by now, to count on what its recompute does."""
        memory = self.memory
        if memory.streams_weights or memory.takes_back or not self.options.rewind:
            return True
        return self.doubts is not None and self.doubts.is_overwritten()

    def first_attempt(self) -> Attempt:
        if self.is_for_two_passes():
            return Attempt(not self._may_skip, Leaves.ALL)
        if self.has_one_attempt:  # It could not come back for what the recompute is to take back.
            return Attempt(not self._may_skip, Leaves.ADDITIONS)
        leaves_writes = self.writes and (self.skips_code or self._is_set_up)
        return Attempt(not self._may_skip, Leaves.WRITES if leaves_writes else None)

    def clues(self, replay: Replay) -> Clues:
        writes = list(filter(None, self.writes)) if self.options.rewind else []
        return Clues(replay.causes(), replay.suspects(), writes, bool(replay.rewound))

    def attempt(
        self,
        run: Callable[[Rerun], object],
        attempt: Attempt,
        first: Outcome | None = None,
        to_the_end: bool = False,
    ) -> Outcome:
        """``first`` is the first attempt of this recompute, unless this is it."""
        # The other ranks would not repeat their part of a collective.
        can_retry = not (self.communicates or self.has_one_attempt) and self.check.takes_samples()
        replay = Replay(attempt, self.site, can_retry, first is not None or self._is_on_trial())
        if attempt.leaves is Leaves.ALL:
            replay.streams_weights = self.memory.streams_weights or not self.options.rewind
            replay.loaded_names = self.memory.is_load
        replay.undoes_only_seen_writes = self.undoes_only_seen_writes or replay.streams_weights
        # An offloader counts on one unpack for each pack, however many attempts there are.
        replay.unpacked = self._unpack_arguments() if first is None else first.replay.unpacked
        outcome = Outcome(replay)
        # The ranks of a job must all stop at the same operator, whatever each has learned.
        must_finish = to_the_end or (self.memory.runs_to_end and not self.communicates)

        def prepare() -> Callable[[], None]:
            function = self._frozen.thaw(None, replay, "")
            evidence = Evidence(self.check.blank())
            rerun = Rerun(function, replay, evidence, first is None, must_finish)
            if attempt.leaves and self.options.rewind:
                self._step_back(function, replay)
            return functools.partial(self._run_and_judge, run, rerun, outcome)

        try:
            self.snapshot.replay(replay, prepare)
        except Exception as error:
            outcome.error, outcome.verdict = error, None
        finally:
            replay.thawed = {}
        return outcome

    def _unpack_arguments(self) -> dict[int, Tensor]:
        """Do this before rewinding: it can recompute an outer region, which needs today's state."""
        if not self.unpacks:
            return {}
        with unobserved():
            return {key: unpack() for key, unpack in self.unpacks.items()}

    def _run_and_judge(
        self, run: Callable[[Rerun], object], rerun: Rerun, outcome: Outcome
    ) -> None:
        replay, evidence = rerun.replay, rerun.evidence
        with self._switch():
            outcome.result = run(rerun)
        with unobserved():
            if replay.loads is not None or replay.take_backs:
                learn_from_recompute(replay, rerun.saved.values(), self.doubts)
            for object_if_wrong in replay.objections:
                object_if_wrong()
            if (samples := evidence.samples) is not None:
                samples.take(self.check.sampled_late(rerun.saved))
                if self._packed:
                    samples.take(of_arguments([replay.unpacked.get(key) for key in self._packed]))
                if rerun.outputs:
                    evidence.has_outputs = True
                    samples.take(of_outputs(rerun.outputs))
                samples.join()
            if evidence.other_metadata or not self.check.is_same(samples):
                outcome.verdict = self._judge(evidence, replay)
        replay.restores_all = rerun.stopped_midway or outcome.finding >= Finding.UNDECIDED

    def _judge(self, evidence: Evidence, replay: Replay) -> Verdict | None:
        """None if the passes agree, or if the verdict is left to the end of the backward."""
        verdict = Verdict(self.check, evidence, self.clues(replay))
        # A flag may stand for set-up that begins in any step, and the guard has waited for it.
        is_wanted_now = (replay.is_trial or replay.has_flags) and replay.can_retry
        if verdict.would_wait and not is_wanted_now and current_backward_id() != -1:
            verdict.enforce_after_backward()
            return None
        verdict.judge()
        return None if verdict.finding is Finding.SAME else verdict

    def _step_back(self, function: functools.partial[object], replay: Replay) -> None:
        """For an attempt that leaves data as it is: find out what of its own writes must stand."""
        memory = self.memory
        if memory.streams_weights or memory.takes_back:
            return
        if replay.attempt.leaves is Leaves.ALL:
            replay.loads = loads = Loads(tensors_in((function.args, function.keywords)))
            replay.run_inside(loads.run)
        if not self.undoes_only_seen_writes:
            self._restore_all_after(function, replay)

    def _restore_all_after(self, function: functools.partial[object], replay: Replay) -> None:
        """What the forward made was not there to be recorded, and this attempt may write to it."""
        reach, forward = walk(function.func, function.args, function.keywords), self._new_forward()
        if self.doubts is not None and replay.attempt.leaves is not Leaves.ALL:
            # The forward wrote these too, so the call's own snapshot looks after them.
            is_known, found = self.doubts.includes, reach.tensors.items()
            reach = reach._replace(tensors={k: v for k, v in found if not is_known(v.tensor)})
        snapshot, for_good = Snapshot(reach, forward, True), Replay(Attempt(True), self.site, False)

        def run_and_restore(run: Callable[[], object]) -> None:
            try:
                run()
            finally:
                obstacle = None
                if not (replay.streams_weights or replay.has_taken_back):
                    with unobserved():
                        obstacle = snapshot.seal(forward)
                        snapshot.put_back(for_good)
                        reach.call.thaw(None, for_good, "")
            if obstacle is not None:
                raise self.site.refusal("it cannot be replayed", obstacle)

        replay.run_inside(run_and_restore)
