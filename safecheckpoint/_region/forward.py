"""One checkpointed call: hold, release, recompute, hand back.

While the forward runs, the region holds each tensor that autograd saves. At the exit it decides
once: keep them (it cannot be replayed, or a budget has room), or sample and release them. The
first node that asks for a released tensor sets off the recompute.
"""

from __future__ import annotations

import functools
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from .. import _report
from .._base.errors import BACKWARD_INSIDE, USE_EXECUTOR, CheckpointError, Obstacle, Site, warn_kept
from .._base.tensors import owner_of
from .._check import deferred as _backward
from .._check.choose import Check, differentiable_outputs
from .._check.trace import Trace
from .._options import Options
from .._saved import budget as _budget
from .._saved.slot import Slot, describe
from .._state import Reach, Snapshot, capture, is_recomputing
from .._torch.compiler import never_compiled
from .._torch.engine import (
    PythonNode,
    current_backward_id,
    current_node,
    is_inside_grad_call,
    next_sequence_number,
)
from .._torch.hooks import HOOKS_REFUSED, pop_hooks, push_hooks
from .._torch.modes import unobserved
from .._torch.stock import current_group, mark_as_checkpoint_hook, route_selective_cache
from .recompute import Recompute


class _Forward:
    """What a region needs only while its forward runs."""

    __slots__ = (
        "at_each_save", "budget", "collectives", "dropped", "first_node", "holds", "lasting",
        "obstacle", "options", "thread",
    )  # fmt: skip

    def __init__(self, reach: Reach, options: Options, budget: _budget.Budget | None) -> None:
        self.options, self.budget = options, budget
        self.at_each_save, self.lasting = reach.at_each_save, reach.lasting_tensors()
        self.obstacle: Obstacle | None = None
        self.thread, self.first_node = threading.get_ident(), next_sequence_number()
        self.holds = budget is None or budget.limit > 0
        self.collectives = None if budget is None else _budget.CollectiveWatch()
        self.dropped: _budget.Sizes = {}  # for the report, under budget(0)


class Region:
    __slots__ = (
        "__weakref__", "check", "early_stop", "forward", "recompute_context", "recomputed", "row",
        "site", "slots", "snapshot",
    )  # fmt: skip

    def __init__(self, function: Any, args: Any, kwargs: Any, options: Options, site: Site) -> None:
        self.site, self.early_stop = site, options.early_stop
        snapshot, reach = capture(function, args, kwargs, site, options.preserve_rng_state)
        self.snapshot: Snapshot | None = snapshot
        trace = Trace(str(options.determinism_check) == "exact") if options.debug else None
        self.check = Check(site, str(options.determinism_check), trace)
        self.slots: list[weakref.ref[Slot]] = []
        # For each backward call or GraphExecGroup: the tensors that no node has taken yet.
        self.recomputed: dict[object, dict[int, Tensor]] = {}
        self.recompute_context: Any = None
        # A region inside a recompute is thrown away with it, and counts for nothing.
        is_real = not is_recomputing()
        self.row = _report.row_for(site) if is_real else None
        self.forward: Any = _Forward(reach, options, _budget.active() if is_real else None)

    # ------------------------------------------------------------ the forward

    def run(self, function: Any, args: Any, kwargs: Any) -> Any:
        if self.forward.options.context_fn is not None or self.check.trace is not None:
            with self.recording():
                output = function(*args, **kwargs)
        else:  # the same, without the cost of the contexts
            push_hooks(mark_as_checkpoint_hook(self._pack), _hand_back)
            try:
                output = function(*args, **kwargs)
            except BaseException as error:
                self._fail(error)
                raise
            finally:
                pop_hooks()
        self.close(output)
        return output

    @contextmanager
    def recording(self) -> Iterator[None]:
        options, finished = self.forward.options, False
        try:
            context, self.recompute_context = options.make_contexts()
            with ExitStack() as stack:
                respect = options.respect_saved_tensors_hooks
                stack.enter_context(route_selective_cache(context, respect))
                push_hooks(mark_as_checkpoint_hook(self._pack), _hand_back)
                stack.callback(pop_hooks)
                if context is not None:
                    stack.enter_context(context)
                if self.check.trace is not None:
                    stack.enter_context(self.check.trace.record_forward())
                yield
                finished = True
            if not finished:
                raise self.site.error(
                    "the forward raised an exception and context_fn's context suppressed it",
                    "its __exit__ returns True",
                    "let the exception through: there is no output to return",
                )
        except BaseException as error:
            self._fail(error)
            raise

    def _fail(self, error: BaseException) -> None:
        self.keep()
        if isinstance(error, RuntimeError) and HOOKS_REFUSED in str(error):
            raise self.site.error(
                "it calls a torch.func transform, which refuses saved-tensor hooks",
                "torch.func.grad, vjp, jacrev or hessian inside the region",
                f"call torch.autograd.grad(..., create_graph=True) instead, or {USE_EXECUTOR}",
            ) from error

    @never_compiled
    def _pack(self, tensor: Tensor) -> Slot:
        forward = self.forward
        slot = Slot(self, len(self.slots), tensor, forward.lasting)
        self.slots.append(weakref.ref(slot))
        for watch in forward.at_each_save:
            watch()
        if not forward.holds:
            with unobserved():
                self.check.sample_early(slot)
                if self.row is not None:
                    forward.dropped.update(_own_storages([slot]))
                slot.watch_version()
                slot.tensor = None
        return slot

    def close(self, output: Any) -> None:
        """The forward has ended: keep the saved tensors or release them."""
        forward, self.forward = self.forward, None
        assert self.snapshot is not None
        if not (slots := self._live_slots()):
            self.keep()
            return
        with unobserved():
            if obstacle := forward.obstacle or self.snapshot.seal():
                self.keep()
                self._announce(obstacle, slots, forward.holds)
                return
            outputs = differentiable_outputs(output)
            self.check.plan(slots, outputs, forward.first_node)
            # The caller may change an output in place and then drop it.
            owners = {id(owner_of(tensor)) for tensor in outputs}
            for slot in slots if forward.holds else ():
                if slot.counter is not None and id(slot.counter()) in owners:
                    slot.watch_version()
            if not self._is_admitted(forward, slots):
                self._release(slots, None if forward.holds else forward.dropped)

    def _is_admitted(self, forward: _Forward, slots: list[Slot]) -> bool:
        budget, collectives = forward.budget, forward.collectives
        if budget is None or collectives is None or not forward.holds:
            return False
        if not (collectives.ranks_may_differ() and budget.admit(self, _budget.storages(slots))):
            return False
        for slot in slots:
            slot.keep()
        if self.row is not None:
            self.row.count_kept(_own_bytes(slots), _report.WITHIN_BUDGET)
        return True

    def _announce(self, obstacle: Obstacle, slots: list[Slot], holds: bool) -> None:
        if not holds:
            raise self.site.error(
                "it cannot be replayed, and budget(0) has released its activations",
                obstacle.cause,
                f"{obstacle.fix}; or run it outside budget(0)",
            )
        if self.row is not None:
            self.row.count_kept(_own_bytes(slots), obstacle.cause)
        warn_kept(self.site, obstacle)

    def keep(self) -> None:
        """Give up on recomputing, and let go of all that it would need."""
        self.forward = self.snapshot = self.recompute_context = None
        for slot in self._live_slots():
            slot.keep()

    def evict(self) -> None:
        """The budget needs the room."""
        slots = self._live_slots()
        if self.row is not None:
            self.row.count_kept(-_own_bytes(slots), _report.WITHIN_BUDGET)
        self._release(slots, None)

    def _release(self, slots: list[Slot], dropped: _budget.Sizes | None) -> None:
        """``dropped`` is what budget(0) has released already, if it is on."""
        if self.row is not None:
            self.row.count_released(_own_bytes(slots) + sum((dropped or {}).values()))
        self.check.sample(slots)
        for slot in slots:
            slot.release()

    def _live_slots(self) -> list[Slot]:
        """Those whose graph nodes still exist and have not run."""
        return [slot for reference in self.slots if (slot := reference()) is not None]

    # ------------------------------------------------------------ the backward

    def notice_own_backward(self) -> None:
        is_running = current_backward_id() != -1
        if is_running and not is_inside_grad_call(self.forward.thread):
            self.forward.obstacle = BACKWARD_INSIDE

    def recompute(self, key: object) -> dict[int, Tensor]:
        snapshot = self.snapshot
        if snapshot is None:
            raise self.site.error(
                "budget(0) has released its activations, and it cannot be replayed",
                "its forward raised an exception",
                "do not call backward on results of a failed forward",
            )
        started = time.perf_counter()
        recompute = Recompute(self._live_slots(), self.check, self.recompute_context)
        if self.early_stop and not self.check.needs_outputs:
            recompute.stop_early(snapshot.has_cleanup_hooks())
        try:
            snapshot.replay(recompute.run)
            must_match = not self.early_stop and self.forward is None
            tensors = recompute.take_tensors(len(self.slots), must_match)
            with unobserved():
                _backward.enforce(self.check.verdict(tensors, recompute.outputs, recompute.causes))
        finally:
            recompute.let_go()
        if key != -1:  # else it is read outside any backward, through grad_fn._saved_...
            self.recomputed[key] = tensors
            if isinstance(key, int):
                _backward.drop_unused_at_end(self)
        if self.row is not None:
            self.row.count_recompute(time.perf_counter() - started, recompute.rewound)
        return tensors


@never_compiled
def _hand_back(slot: Slot) -> Tensor:
    region: Region = slot.region
    if region.forward is not None:
        region.notice_own_backward()
    if slot.current_version() != slot.version:
        raise _in_place_error(slot)
    if slot.tensor is not None:
        return slot.tensor
    key = current_group() or current_backward_id()
    tensors = region.recomputed.get(key)
    if tensors is None or slot.index not in tensors:
        tensors = region.recompute(key)
    node = current_node()
    if isinstance(node, PythonNode):  # its backward may read ctx.saved_tensors twice
        node.register_hook(functools.partial(_drop, weakref.ref(region), key, slot.index))
        tensor = tensors[slot.index]
    else:
        tensor = tensors.pop(slot.index)
    return tensor if slot.stand_in is None else slot.stand_in(tensor)


def _drop(reference: weakref.ref[Region], key: object, index: int, *_gradients: Any) -> None:
    if (region := reference()) is not None:
        region.recomputed.get(key, {}).pop(index, None)


def _in_place_error(slot: Slot) -> CheckpointError:
    return slot.region.site.error(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: a tensor of {describe(slot.metadata)} is at version {slot.current_version()}, "
        f"and was saved at version {slot.version}. This fails without checkpointing too",
        "optimizer.step() before backward()" if slot.is_parameter else "an in-place operator",
        "make that change after the backward, or on a clone()",
    )


def _own_storages(slots: list[Slot]) -> _budget.Sizes:
    """The memory that releasing these frees: not that of arguments, buffers and parameters."""
    return _budget.storages(slot for slot in slots if slot.anchor is None)


def _own_bytes(slots: list[Slot]) -> int:
    return sum(_own_storages(slots).values())
