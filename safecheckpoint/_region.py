"""One checkpointed call: hold, release, recompute, hand back.

While the forward runs, the region holds each tensor that autograd saves. At the exit it decides
once: keep them (it cannot be replayed, or a budget has room), or sample and release them. The
first node that asks for a released tensor sets off the recompute.
"""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from . import _backward, _budget, _report, _torch
from ._check import Check, differentiable_outputs
from ._errors import BACKWARD_INSIDE, USE_EXECUTOR, CheckpointError, Obstacle, Site, warn_kept
from ._options import Options
from ._recompute import Recompute
from ._slot import Slot, owner_of
from ._state import Snapshot, is_recomputing
from ._tensors import readable, version_witness
from ._trace import Trace

# A tensor that only the backward reads has no witness. One this small is cheaper to keep.
_TINY_BYTES = 32


class Region:
    __slots__ = (
        "__weakref__", "budget", "check", "collectives", "dropped", "first_node", "holds",
        "is_open", "lasting", "obstacle", "options", "recompute_context", "row", "site", "slots",
        "snapshot", "thread", "watchers",
    )  # fmt: skip

    def __init__(self, function: Any, args: Any, kwargs: Any, options: Options, site: Site) -> None:
        self.options, self.site = options, site
        snapshot = Snapshot(function, args, kwargs, site, options.preserve_rng_state)
        self.snapshot: Snapshot | None = snapshot
        self.watchers, self.lasting = snapshot.watchers, snapshot.lasting_tensors()
        trace = Trace(options.level == "exact") if options.debug else None
        self.check = Check(site, options.level, trace)
        self.slots: list[weakref.ref[Slot]] = []
        self.obstacle: Obstacle | None = None
        self.dropped: _budget.Sizes = {}  # for the report, under budget(0)
        self.is_open, self.thread = True, threading.get_ident()
        self.first_node = _torch.next_sequence_number()
        # A region inside a recompute is thrown away with it, and counts for nothing.
        is_real = not is_recomputing()
        self.row = _report.row_for(site) if is_real else None
        self.budget = _budget.active() if is_real else None
        self.holds = self.budget is None or self.budget.limit > 0
        self.collectives = _budget.CollectiveWatch() if self.budget is not None else None

    # ------------------------------------------------------------ the forward

    def run(self, function: Any, args: Any, kwargs: Any) -> Any:
        with self.recording():
            output = function(*args, **kwargs)
        self.close(output)
        return output

    @contextmanager
    def recording(self) -> Iterator[None]:
        try:
            context, self.recompute_context = self.options.make_contexts()
            if context is None and self.check.trace is None:
                _torch.push_hooks(_torch.mark_as_checkpoint_hook(self._pack), _unpack)
                try:
                    yield
                finally:
                    _torch.pop_hooks()
            else:
                yield from self._recording_within(context)
        except BaseException as error:
            self.keep()
            if isinstance(error, RuntimeError) and _torch.HOOKS_REFUSED in str(error):
                raise self.site.error(
                    "it calls a torch.func transform, which refuses saved-tensor hooks",
                    "torch.func.grad, vjp, jacrev or hessian inside the region",
                    f"call torch.autograd.grad(..., create_graph=True) instead, or {USE_EXECUTOR}",
                ) from error
            raise

    def _recording_within(self, context: Any) -> Iterator[None]:
        finished = False
        with ExitStack() as stack:
            respect = self.options.respect_saved_tensors_hooks
            stack.enter_context(_torch.route_selective_cache(context, respect))
            _torch.push_hooks(_torch.mark_as_checkpoint_hook(self._pack), _unpack)
            stack.callback(_torch.pop_hooks)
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

    @_torch.never_compiled
    def _pack(self, tensor: Tensor) -> Slot:
        slot = Slot(self, len(self.slots), tensor, self.lasting)
        self.slots.append(weakref.ref(slot))
        for watch in self.watchers:
            watch()
        if not self.holds:
            with _torch.unobserved():
                self._drop_at_once(slot)
        return slot

    def _drop_at_once(self, slot: Slot) -> None:
        assert slot.tensor is not None
        self.check.sample_early(slot, slot.tensor)
        if self.row is not None and slot.anchor is None:
            self.dropped.update(_budget.storages([slot]))
        _watch_version(slot, slot.tensor)
        slot.tensor = None

    def close(self, output: Any) -> None:
        """The forward has ended: keep the saved tensors or release them."""
        assert self.snapshot is not None
        self.is_open = False
        slots = list(self.live_slots().values())
        obstacle = (self.obstacle or self.snapshot.seal()) if slots else None
        if obstacle is not None or not slots:
            self.keep()
            if obstacle is not None:
                self._announce(obstacle, slots)
            return
        with _torch.unobserved():
            outputs = differentiable_outputs(output)
            self.check.plan(slots, outputs, self.first_node)
            # The caller may change an output in place and then drop it.
            owners = {id(owner_of(tensor)) for tensor in outputs}
            for slot in slots:
                if slot.tensor is not None and id(slot.counter()) in owners:
                    _watch_version(slot, slot.tensor)
            if self.budget is None or not self._offer(self.budget, slots):
                self._release(slots)

    def _offer(self, budget: _budget.Budget, slots: list[Slot]) -> bool:
        assert self.collectives is not None
        if not self.holds or not self.collectives.ranks_may_differ():
            return False
        sizes = _budget.storages(slots)
        if not budget.admit(self, sizes):
            return False
        if self.row is not None:
            self.row.count_kept(self._bytes(slots), _report.WITHIN_BUDGET)
        return True

    def _announce(self, obstacle: Obstacle, slots: list[Slot]) -> None:
        if not self.holds:
            raise self.site.error(
                "it cannot be replayed, and budget(0) has released its activations",
                obstacle.cause,
                f"{obstacle.fix}; or run it outside budget(0)",
            )
        if self.row is not None:
            self.row.count_kept(self._bytes(slots), obstacle.cause)
        warn_kept(self.site, obstacle)

    def keep(self) -> None:
        """Give up on recomputing, and let go of all that it would need."""
        self.is_open = False
        self.snapshot = self.recompute_context = None
        self.watchers = []

    def evict(self) -> None:
        """The budget needs the room."""
        slots = list(self.live_slots().values())
        if self.row is not None:
            self.row.count_kept(-self._bytes(slots), _report.WITHIN_BUDGET)
        self._release(slots)

    def _release(self, slots: list[Slot]) -> None:
        if self.row is not None:
            self.row.count_released(self._bytes(slots) + sum(self.dropped.values()))
        self.check.sample({slot.index: slot for slot in slots})
        for slot in slots:
            tensor = slot.tensor
            if tensor is None:
                continue
            if _torch.version_of(tensor) != slot.version:
                _watch_version(slot, tensor)
            elif slot.producer is None and slot.anchor is None and _is_tiny(tensor):
                slot.tiny = tensor
            slot.tensor = None

    def _bytes(self, slots: list[Slot]) -> int:
        return sum(_budget.storages([slot for slot in slots if slot.anchor is None]).values())

    def live_slots(self) -> dict[int, Slot]:
        """Those whose graph nodes still exist and have not run."""
        return {slot.index: slot for ref in self.slots if (slot := ref()) is not None}

    # ------------------------------------------------------------ the backward

    def hand_back(self, slot: Slot) -> Tensor:
        if self.is_open and self._is_in_own_backward():
            self.obstacle = BACKWARD_INSIDE
        if (version := slot.current_version()) != slot.version:
            raise self._in_place_error(slot, version)
        if (tensor := slot.tensor) is not None:
            return tensor
        key = _torch.current_group() or _torch.current_backward_id()
        if key not in slot.recomputed:
            self._recompute(key, slot)
        node = _torch.current_node()
        if isinstance(node, _torch.PythonNode) and key != -1:
            # Its backward may read ctx.saved_tensors twice.
            _backward.drop_after_node(node, slot, key)
            tensor = slot.recomputed[key]
        else:
            tensor = slot.recomputed.pop(key)
        return slot.stand_in(tensor)

    def _is_in_own_backward(self) -> bool:
        is_running = _torch.current_backward_id() != -1
        return is_running and not _torch.is_inside_grad_call(self.thread)

    def _recompute(self, key: object, wanted: Slot) -> None:
        snapshot = self.snapshot
        if snapshot is None:
            raise self.site.error(
                "budget(0) has released its activations, and it cannot be replayed",
                "its forward raised an exception",
                "do not call backward on results of a failed forward",
            )
        started = time.perf_counter()
        slots, early_stop = self.live_slots(), self.options.early_stop
        recompute = Recompute(
            slots, self.check, self.recompute_context, early_stop, snapshot.has_cleanup_hooks()
        )
        try:
            snapshot.replay(recompute.run)
            tensors = recompute.take_tensors(len(self.slots), not (early_stop or self.is_open))
            with _torch.unobserved():
                _backward.enforce(self.check.verdict(tensors, recompute.outputs, recompute.causes))
        finally:
            recompute.let_go()
        if key == -1:  # read outside any backward, through grad_fn._saved_...
            wanted.recomputed[key] = tensors[wanted.index]
        else:
            for index, tensor in tensors.items():
                slots[index].recomputed[key] = tensor
            if isinstance(key, int):
                _backward.drop_unused_at_end(self.slots)
        if self.row is not None:
            self.row.count_recompute(time.perf_counter() - started, recompute.rewound)

    def _in_place_error(self, slot: Slot, version: int) -> CheckpointError:
        shape, dtype, _ = slot.metadata
        return self.site.error(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a {dtype} tensor of shape {list(shape)} is at version {version}, and was "
            f"saved at version {slot.version}. This fails without checkpointing too",
            "optimizer.step() before backward()" if slot.is_parameter else "an in-place operator",
            "make that change after the backward, or on a clone()",
        )


@_torch.never_compiled
def _unpack(slot: Slot) -> Tensor:
    return slot.region.hand_back(slot)


def _watch_version(slot: Slot, tensor: Tensor) -> None:
    """Go on counting in-place changes after the tensor itself has been freed."""
    if type(tensor) is Tensor or _torch.version_of(tensor) != slot.version:
        witness = version_witness(tensor)
        slot.counter = lambda: witness


def _is_tiny(tensor: Tensor) -> bool:
    if tensor.numel() > _TINY_BYTES or type(tensor) is not Tensor or readable(tensor) is None:
        return False
    return tensor.untyped_storage().nbytes() <= _TINY_BYTES
