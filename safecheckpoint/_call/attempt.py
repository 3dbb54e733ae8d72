"""One attempt at a recompute: rewind, have the engine run the function, compare, and restore."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from .._base.samples import move_to_cpu
from .._base.tensors import is_capturing, memory_key
from .._check.check import of_arguments
from .._check.messages import Clues
from .._check.verdict import Evidence, Finding, Verdict
from .._state import locks
from .._state.change import VALUES
from .._state.threads import have_others_run
from .._torch.engine import (
    current_backward_id,
    is_multithreading_enabled,
    set_multithreading_enabled,
)
from .._torch.hooks import hooks_are_active
from .._torch.modes import unobserved
from . import clues
from .call import Call, Recomputer
from .replay import Replay
from .surroundings import SETTINGS
from .undo import NO_EFFECTS, Effect
from .writes import Way, tensor_in, values_in

T = TypeVar("T")
_TRIES_TO_RESTORE = 3


class Attempt:
    replay: Replay
    function: functools.partial[object]  # with its arguments. The engine passes it to ``run``.

    # The engine fills in these fields, and ``evidence``.
    saved: Mapping[int, Tensor] = {}  # by slot
    outputs: Sequence[Tensor] | None = None  # None if it stopped early
    was_cut_off = False  # whether it was stopped although ``replay.is_midway()``

    # The outcome of the attempt.
    result: object = None  # what the engine returned
    error: Exception | None = None
    finding = Finding.SAME  # as far as is known: on an accelerator the verdict may be deferred
    verdict: Verdict | None = None  # None if it was exact
    is_deferred = False
    effects = NO_EFFECTS
    has_strayed = False  # whether it made an update that the forward did not (rule 7)
    stands = False  # whether the backward goes on with it
    rewound: Sequence[str] = ()  # for the report

    def __init__(
        self, call: Call, unpacked: Mapping[int, Tensor], is_first: bool, must_finish: bool
    ) -> None:
        """``unpacked`` has the arguments that went through saved-tensor hooks, by id."""
        self.call, self.unpacked = call, unpacked
        self.is_first, self.must_finish = is_first, must_finish  # must_finish: no early stop
        self.evidence = Evidence(call.check.blank())

    def make(
        self,
        engine: Callable[[Attempt], object],
        accepts: Callable[[Attempt], bool],
        tried: Sequence[Way],
        way: Way | None = None,
    ) -> None:
        """Run the attempt. Its writes may stand only if ``accepts`` returns True.

        Today's state is restored even after Ctrl-C.
        """
        call, owner, replay = self.call, locks.this_thread.owner, None
        claim = locks.Claim(owner, self._all_that_may_change)
        was_recomputing, had_threads = owner.is_recomputing, is_multithreading_enabled()
        try:
            locks.acquire(claim)
            with unobserved():
                # Under rule 9 a changed input has a copy, or the check will notice the change.
                if call.one_pass is None:
                    call.arguments.refuse_changes(call.site, call.writes.entries, self.unpacked)
                replay = self.replay = Replay(call, self.unpacked, tried, way)
                taken, settings = replay.rewind()
            claim.covers = set(taken).copy
            if taken:  # A backward inside the region must not wait for a thread that waits for us.
                set_multithreading_enabled(False)
            self.function, owner.is_recomputing = call.arguments.bind(replay.arguments), True
            try:
                with call.surroundings.switch():
                    self.result = engine(self)
            except Exception as error:
                self.error, self.finding = error, Finding.DIFFERENT
            with unobserved():
                self._judge()
                self.stands = accepts(self)
                if call.row is not None:
                    self.rewound = [*clues.rewound(replay, self.effects), *settings]
        finally:
            # Ctrl-C can arrive in any call, and on entering any function. So this loop is written
            # out here, and takes up again where it was cut off.
            owner.is_recomputing, interruption, tries = was_recomputing, None, 0
            while tries <= _TRIES_TO_RESTORE:
                try:
                    set_multithreading_enabled(had_threads)
                    if replay is not None and tries < _TRIES_TO_RESTORE:
                        with unobserved():
                            replay.restore(self.stands, self.was_cut_off)
                    locks.release(claim)
                    break
                except BaseException as error:
                    interruption, tries = interruption or error, tries + 1
            if interruption is not None:
                raise interruption

    def _all_that_may_change(self) -> set[Hashable]:
        around = self.call.surroundings
        streams = (*around.others, *(stream for stream, _ in around.torchs))
        return {SETTINGS, *self.call.stored.record.ids(), *(stream.key for stream in streams)}

    def run(self, function: Callable[[], T]) -> T:
        """The engine runs the function through this."""
        replay = self.replay
        if self.call.recomputer is Recomputer.HOOKS or not (memory := self._memory_at_risk()):
            return replay.run(function)
        # This engine differentiates the recompute's own graph, after its writes have been undone.
        with saved_tensors_hooks(
            lambda saved: saved.detach().clone() if memory_key(saved) in memory else saved.detach(),
            lambda saved: saved,
        ):
            return replay.run(function)

    def _memory_at_risk(self) -> set[int]:
        """The ``memory_key`` of each tensor whose values or version the undo will change."""
        replay = self.replay
        found = [] if replay.loads_weights else list(replay.writes.uncopied)
        for entry, write in replay.writes.entries.items():
            if entry[1] is VALUES and (change := replay.changes.get(entry)) is not None:
                is_as_left = values_in(change)[1].version == write.version
                if not (is_as_left and entry in replay.plan.rewound):
                    found.append(tensor_in(change))
        with unobserved():
            statistics = replay.record.statistics()
            found = [t for t in found if id(t) not in statistics and t.numel() > 1]
            return set() if hooks_are_active() else set(map(memory_key, found))

    def clues(self) -> Clues:
        return clues.of(self.replay)

    def _judge(self) -> None:
        """Compare the recompute with the forward (rule 3), and classify what it wrote."""
        call, replay, evidence = self.call, self.replay, self.evidence
        check, samples = call.check, evidence.samples
        if self.error is None and samples is not None:
            check.take_saved(samples, self.saved, replay.plan.has_choice)
            if self.unpacked:
                written = replay.writes.entries
                given = [None if (k, VALUES) in written else t for k, t in self.unpacked.items()]
                samples.take(of_arguments(given))
            if self.outputs:
                evidence.has_outputs = True
                check.take_outputs(samples, self.outputs)
            samples.join()
        if replay.loads is not None and not is_capturing():
            move_to_cpu([*replay.loads.end(), *filter(None, (check.samples, samples))])
            replay.loaded = replay.loads.loaded()
        if self.error is not None:
            clues.add_to(self.error, replay)
        elif evidence.other_metadata or not check.is_same(samples):
            self._reach_verdict(Verdict(check, evidence, self.clues()))
        self.effects = effects = replay.effects()
        if effects.changes and not replay.loads_weights:
            has_others_changes = not replay.changes.keys() <= replay.writes.entries.keys()
            is_odd = not {Effect.REPEAT, Effect.OUTPUT}.issuperset(effects.kinds.values())
            if is_odd and have_others_run(replay.surroundings.clocks):
                # A recompute that was cut short may have left a push without its pop.
                if not (self.error or evidence.other_metadata or self.was_cut_off):
                    replay.maybe_anothers = effects.like_another_threads()
            elif is_odd:
                self.has_strayed = effects.may_come_from_todays_data(
                    replay.writes, has_others_changes
                )
                clues.warn_of_lasting_writes(replay, effects.of(Effect.STRAY))

    def _reach_verdict(self, verdict: Verdict) -> None:
        """Judge now only if that selects an attempt; else an accelerator's verdict is deferred."""
        plan = self.replay.plan
        can_wait = not plan.has_choice or self.call.memory.statistics.get(plan.statistics, False)
        if can_wait and verdict.would_wait and current_backward_id() != -1:
            self.verdict, self.is_deferred = verdict, True
            return
        verdict.judge()
        if verdict.finding is not Finding.SAME:
            self.verdict, self.finding = verdict, verdict.finding
