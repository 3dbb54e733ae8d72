"""One run of a region's function for the backward: collect what it saves, and stop when done.

The function runs under a pack hook of its own. Its n-th saved tensor is the one for the n-th slot.
Once the last live slot has its tensor, the hook raises an exception to end the run early.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Container
from operator import attrgetter

import torch
from torch import Tensor

from .._base.tensors import owner_of, readable, tensors_in
from .._call import Attempt, Call
from .._check.messages import mismatch_error
from .._options import Context
from .._saved.slot import Slot, describe, metadata_of, usual_metadata
from .._torch.compiler import never_compiled
from .._torch.devices import StreamLog
from .._torch.hooks import pop_hooks, push_hooks
from .._torch.modes import set_grad_enabled, unobserved
from .._torch.modules import has_cleanup_hooks
from .._torch.stock import mark_as_checkpoint_hook, selective_cache

_index = attrgetter("index")


def differentiable_outputs(output: object) -> list[Tensor]:
    return [tensor for tensor in tensors_in(output) if tensor.requires_grad]


class RecomputeContext:
    """The second context of the user's ``context_fn``, made fit for more than one run.

    Calling ``context_fn`` again would not do: the new pair would not know what the forward's
    context has recorded.
    """

    def __init__(self, context: Context) -> None:
        # What selective checkpointing has stored, if this is its context.
        self.cache = selective_cache(context)
        self._make: Callable[[], Context] = lambda: context
        if isinstance(context, contextlib.ContextDecorator) and hasattr(context, "kwds"):
            # One from @contextmanager can be entered only once, so it is made anew for each run.
            function, args, kwargs = (vars(context)[name] for name in ("func", "args", "kwds"))
            self._make = functools.partial(contextlib.contextmanager(function), *args, **kwargs)

    def for_run(self, is_first: bool) -> Context | None:
        # The first attempt uses up the selective cache. Later attempts run without the context.
        return self._make() if is_first or self.cache is None else None


class _Stop(BaseException):
    """Ends a recompute early. Not an Exception, so that it passes a user's ``except Exception``."""


class _StopAndClean(Exception):
    """Like ``_Stop``, for ``always_call`` hooks, which torch runs only for an Exception."""


def collecting(
    call: Call, slots: list[Slot], saves: int | None, context: RecomputeContext | None
) -> Callable[[Attempt], dict[int, Tensor]]:
    """Return a function that runs one attempt and gives the slots' tensors by index.

    ``saves`` is the number of tensors that the forward saved, or None if it is still running.
    """

    def run(attempt: Attempt) -> dict[int, Tensor]:
        collector = _Collector(call, attempt, slots)
        try:
            collector.run(None if context is None else context.for_run(attempt.is_first))
            count = collector.count
            is_short = count <= slots[-1].index and not collector.has_stopped
            if is_short or not (call.options.early_stop or saves in (None, count)):
                problem = (
                    f"the forward saved {saves or slots[-1].index + 1} tensors for the backward, "
                    f"and the recompute saved {count}"
                )
                raise mismatch_error(call.check, problem, attempt.clues(), same_path=False)
            attempt.saved = collector.tensors
            return collector.tensors
        finally:
            # The recompute's graph keeps its pack hook alive, so that must let go of everything.
            vars(collector).clear()

    return run


@never_compiled
def _unpack(tensor: Tensor) -> Tensor:
    return tensor


class _Collector:
    def __init__(self, call: Call, attempt: Attempt, slots: list[Slot]) -> None:
        self.call, self.attempt, check = call, attempt, call.check
        self.slots, self.last = dict(zip(map(_index, slots), slots, strict=True)), slots[-1].index
        self.tensors: dict[int, Tensor] = {}
        self.count, self.has_stopped, self.has_run_on = 0, False, False
        self.may_stop = call.options.early_stop and not (check.needs_outputs or attempt.must_finish)
        self.compares_metadata = check.compares_metadata
        # The slots that are sampled at the moment when they are saved.
        self.sampled: Container[int] = check.sampled_at_save and (
            check.sampled_at_save & check.choice.compared - check.choice.filled_later
        )
        self.streams = StreamLog.on(call.accelerator) if call.accelerator else None

    def run(self, context: Context | None) -> None:
        attempt, trace, was_enabled = self.attempt, self.call.check.trace, torch.is_grad_enabled()
        push_hooks(mark_as_checkpoint_hook(self.pack), _unpack)
        try:
            set_grad_enabled(True)
            if context is None and trace is None:
                output = attempt.run(attempt.function)
            else:
                recorder = trace.record_recompute() if trace and attempt.is_first else None
                with context or contextlib.nullcontext(), recorder or contextlib.nullcontext():
                    output = attempt.run(attempt.function)
            if not self.has_stopped:
                with unobserved():
                    attempt.outputs = [tensor.detach() for tensor in differentiable_outputs(output)]
        except (_Stop, Exception):
            # TorchScript or a handler of the user's may have turned the signal into another error.
            # And an error after the last save is in code that torch's recompute would not have run.
            if not (self.has_stopped or (self.has_run_on and self.count > self.last)):
                raise
            attempt.was_cut_off |= self.has_run_on
        finally:
            set_grad_enabled(was_enabled)
            pop_hooks()
            if self.streams is not None:
                self.streams.wait()

    @never_compiled
    def pack(self, tensor: Tensor) -> Tensor:
        index = self.count
        self.count = index + 1
        held = tensor.detach() if tensor.requires_grad else tensor
        if (slot := self.slots.get(index)) is not None:
            self.tensors[index] = held
            if self.streams is not None:
                self.streams.note(held)
            if slot.operator is not None and type(tensor.grad_fn) is not slot.operator:
                self._note_operator(slot.operator, type(tensor.grad_fn))
            if self.compares_metadata:
                now = metadata_of(held) if held.is_nested else usual_metadata(held)
                if now != usual_metadata(slot):  # type: ignore[arg-type]
                    self._note_other_metadata(slot, held)
                if slot.anchor is not None and (anchor := slot.anchor()) is not tensor:
                    self._note_weight(index, anchor, owner_of(tensor))
            if index in self.sampled:
                self._sample(index, held, index in self.call.check.choice.last)
        if index >= self.last and self.may_stop and index not in self.call.check.choice.unfinished:
            self._stop()
        return held

    def _note_operator(self, then: type, now: type) -> None:
        # A Function that is defined or compiled anew is another class of the same name.
        self.attempt.evidence.other_operators |= then.__name__ != now.__name__

    def _note_weight(self, index: int, then: Tensor | None, now: Tensor) -> None:
        """Compare a saved weight that is another object now. The forward took no sample of it."""
        if then is now or (samples := self.call.check.samples) is None:
            return
        with unobserved():
            if then is not None and readable(then) is not None and then.shape == now.shape:
                samples.take([(index, then)])
                samples.take_checksums([(index, then)])
                samples.join()
                self._sample(index, now, is_whole=True)
            else:  # The original is gone, so only the outputs can show a difference.
                self.may_stop, self.attempt.evidence.needs_outputs = False, True

    def _sample(self, index: int, tensor: Tensor, is_whole: bool) -> None:
        if (samples := self.attempt.evidence.samples) is not None:
            with unobserved():
                samples.take([(index, tensor)])
                samples.take_checksums([(index, tensor)] * is_whole)
                samples.join()

    def _note_other_metadata(self, slot: Slot, tensor: Tensor) -> None:
        then, now = describe(slot.metadata), describe(metadata_of(tensor))
        problem = f"saved tensor {slot.index} had {then} in the forward, but {now} when recomputed"
        evidence = self.attempt.evidence
        evidence.other_metadata = evidence.other_metadata or problem
        if self.attempt.replay.plan.untried:  # Running on would only make hooks fire once more.
            self.has_stopped = True
            self._stop()

    def _stop(self) -> None:
        if not self.has_stopped:
            # The function may be between a push and its pop. Running on is the safe way out, but
            # the ranks of a job must not each decide that: one would wait in a collective alone.
            with unobserved():
                is_midway = self.attempt.replay.is_midway()
            if is_midway and not self.call.communicates:
                self.may_stop, self.has_run_on = False, True
                return
            self.attempt.was_cut_off, self.has_stopped = is_midway, True
        raise _StopAndClean if has_cleanup_hooks(self.attempt.replay.record.modules()) else _Stop
