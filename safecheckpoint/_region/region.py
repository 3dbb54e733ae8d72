"""One call of ``checkpoint``, from its forward to its last backward.

In the forward it packs each saved tensor into a slot, and then does as the policy says. In the
backward, the first node that asks for a released tensor sets off the recompute, which makes them
all. They wait here, for that backward call alone, until their own nodes take them.

Autograd holds the slots, each slot holds the region, and the region holds the call. So all of it
goes away with the graph, and the region may hold its slots only weakly.
"""

from __future__ import annotations

import enum
import functools
import threading
import weakref
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from torch import Tensor

from .._base.deferred import clean_up_at_end
from .._base.errors import BACKWARD_INSIDE, USE_EXECUTOR, CheckpointError, Obstacle, Site
from .._base.graph import nodes_behind
from .._base.objects import dereference
from .._base.tensors import (
    StorageKey,
    is_capturing,
    is_dense,
    is_freed,
    owner_of,
    storages_of,
    total_bytes,
)
from .._call import Call, recompute_checked, recompute_if_exact
from .._call.inputs import can_offload
from .._call.uncopied import is_worth_recomputing
from .._check.choose import choice_for
from .._report import WITHIN_BUDGET
from .._saved import cost, policy
from .._saved.slot import Slot, describe, release
from .._saved.survey import attach_rebuilds
from .._state import is_recomputing
from .._state.tensors import size_of
from .._torch.compiler import never_compiled
from .._torch.devices import StreamLog
from .._torch.distributed import is_distributed
from .._torch.engine import (
    PythonNode,
    current_backward_id,
    current_node,
    is_inside_grad_call,
    next_sequence_number,
)
from .._torch.hooks import HOOKS_REFUSED, Hooks, pop_hooks, push_hooks
from .._torch.modes import unobserved
from .._torch.stock import (
    current_group,
    mark_as_checkpoint_hook,
    route_selective_cache,
    selective_tensors,
)
from .._torch.tensors import version_of
from .keeping import announce_kept, announce_repeated
from .recompute import RecomputeContext, collecting, differentiable_outputs
from .tally import Tally, activations_of, packed_masks_of
from .thinned import Thinned
from .weights import give_weights_back, held_memory

T = TypeVar("T")


class Phase(enum.Enum):
    RECORDING = enum.auto()  # The forward is running.
    HELD = enum.auto()  # The region holds its saved tensors, which the policy may still release.
    THINNED = enum.auto()  # Like HELD, but without the tensors that can be rebuilt from the rest.
    # The forward wrote a tensor that has no copy, so the saved tensors are held until a recompute
    # has been tried (rule 6).
    UNDECIDED = enum.auto()
    RELEASED = enum.auto()  # The backward will recompute the saved tensors.
    KEPT = enum.auto()  # The saved tensors are held for good, and the call is dropped.


_UNDER_BUDGET = Phase.HELD, Phase.THINNED


class Region:
    # Class-level defaults: few regions set these, so the others do not pay for them.
    thinned: Thinned | None = None  # from a budget's survey until it is released
    # The policy's callback, until a backward has begun.
    after_backward: Callable[[], None] | None = None
    context: RecomputeContext | None = None  # from the user's context_fn
    _obstacle: Obstacle  # set in Phase.UNDECIDED
    _skips_code = False  # whether its recompute passes over parts of the function
    kept_because: str | None = None
    ran_backward = False  # whether the function itself has called backward()
    # The user's unpack hooks for the arguments, until called.
    _unpacks: Sequence[Callable[[], Tensor]] = ()
    _outputs: Sequence[Tensor] = ()  # only while the policy is asked, as they hold the graph

    def __init__(self, call: Call) -> None:
        self.phase, self.site = Phase.RECORDING, call.site
        self.call: Call | None = call  # None once the region is kept for good
        self.slots: list[weakref.ref[Slot]] = []  # in the order in which they were saved
        # For each backward call or GraphExecGroup: the tensors that no node has taken yet.
        self.recomputed: dict[object, dict[int, Tensor]] = {}
        self._tally = None if call.row is None else Tally(call.row, _inputs_held(call))
        if (given := call.arguments).packed:
            self._unpacks = [given.substituted[key].fetch for key in given.packed]
        # The rest is needed only while the forward runs. A region inside a recompute is thrown away
        # with it, and must not use up a budget.
        chosen = policy.scope.innermost()
        self._policy = policy.DEFAULT if chosen is None or is_recomputing() else chosen
        self._thread, self._first_node = threading.get_ident(), next_sequence_number()
        self._lasting: Container[int] = call.lasting
        self._streams = StreamLog.on(call.accelerator) if call.accelerator else None
        self._is_watched = bool(self._streams or chosen)

    def live_slots(self) -> list[Slot]:
        """The slots whose graph nodes still exist and have not run."""
        return list(filter(None, map(dereference, self.slots)))

    @property
    def _call(self) -> Call:
        assert self.call is not None
        return self.call

    # ------------------------------------------------------------ while the function runs

    def run(
        self, function: Callable[..., T], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> T:
        call = self._call
        if call.options.context_fn or call.check.trace or call.needs_watching:
            with self.recording():
                output = function(*args, **kwargs)
        else:  # Equivalent to ``recording()``, without the cost of its context managers.
            push_hooks(mark_as_checkpoint_hook(self._pack), hand_back)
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
        """Run the function inside this, and then call ``close``."""
        call, finished = self._call, False
        try:
            context, later = call.options.make_contexts()
            self.context = None if later is None else RecomputeContext(later)
            with ExitStack() as stack:
                respect = call.options.respect_saved_tensors_hooks
                stack.enter_context(route_selective_cache(context, respect))
                push_hooks(*self.hooks())
                stack.callback(pop_hooks)
                trace = None if call.check.trace is None else call.check.trace.record_forward()
                for each in (call.watching() if call.needs_watching else None, context, trace):
                    if each is not None:
                        stack.enter_context(each)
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

    def hooks(self) -> Hooks:
        return mark_as_checkpoint_hook(self._pack), hand_back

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
        slot = Slot(self, len(self.slots), tensor, self._lasting, self._first_node)
        self.slots.append(weakref.ref(slot))
        if self._is_watched:
            self._after_save(slot, tensor)
        return slot

    def _after_save(self, slot: Slot, tensor: Tensor) -> None:
        if self._streams is not None:
            self._streams.note(tensor)
        # A one-pass program must be able to keep any call, and so holds each until it has ended.
        if not self._policy.holds(slot) and self._call.one_pass is None:
            with unobserved():
                self._call.check.sample_at_save(slot)
                if self._tally is not None:
                    self._tally.released_at_save(slot)
                slot.watch_version()
                slot.tensor = None

    # ------------------------------------------------------------ when it has returned

    def close(self, output: object) -> None:
        """Find out whether the call can be replayed, and if so ask the policy."""
        if not (slots := self.live_slots()):
            self.keep()
            return
        call, numbers = self._call, range(self._first_node, next_sequence_number())
        with unobserved():
            outputs = differentiable_outputs(output)
            choice = choice_for(self.site, slots, outputs, numbers)
            if self._streams is not None:
                self._streams.wait()
            held = functools.partial(held_memory, slots, outputs, numbers)
            if call.one_pass is not None:
                self._prepare_for_one_pass(slots, outputs)
            obstacle = call.seal(held, choice.has_users_function, self.activation_bytes)
            obstacle = BACKWARD_INSIDE if self.ran_backward else obstacle
            if choice.has_users_function:
                give_weights_back(slots, outputs, numbers)
            self._skips_code = (
                self.context is not None and not choice.ends_built_in and self._is_awaited()
            )
            is_too_late = obstacle is not None and obstacle.can_repeat and _has_released(slots)
            if obstacle is not None and not (self._skips_code or is_too_late):
                if obstacle.is_provisional:
                    call.check.follow(choice, slots, outputs)
                    call.check.sample(slots)
                    self._obstacle = obstacle
                    self._hold(Phase.UNDECIDED, obstacle.cause)
                else:
                    self._give_up(obstacle, slots)
                return
            call.check.follow(choice, slots, outputs)
            # The caller may change an output in place and then drop it.
            owners = set(map(id, map(owner_of, outputs)))
            for slot in slots:
                if id(slot.counter()) in owners and slot.tensor is not None:
                    slot.watch_version()
            self._outputs = outputs
            try:
                self._policy.at_exit(self)
            finally:
                self._outputs = ()
        if obstacle is not None and not obstacle.is_provisional:
            why = (
                "budget(0) has released them" if is_too_late else "its context_fn needs a recompute"
            )
            announce_repeated(self.site, call.options, obstacle, why)

    def _prepare_for_one_pass(self, slots: list[Slot], outputs: list[Tensor]) -> None:
        """Hold what the plain graph would hold, and what the caller is free to overwrite."""
        call, saved, has_views_of_weights = self._call, set(), False
        assert call.one_pass is not None
        for slot in slots:
            saved.add(id(owner := slot.counter()))
            if slot.is_parameter and slot.tensor is owner:
                slot.hand_back_itself()
            else:
                has_views_of_weights |= slot.is_parameter
        if has_views_of_weights and not call.one_pass.has_moved_weights:
            call.one_pass.hold_weights(call.stored.record)
        call.copy_inputs(saved, sum(map(size_of, outputs)))

    def _give_up(self, obstacle: Obstacle, slots: list[Slot]) -> None:
        options, one_pass = self._call.options, self._call.one_pass
        self.keep(obstacle.cause)
        if one_pass is not None and options.on_keep != "raise":
            one_pass.obstacle = obstacle  # ``--fit`` has a notice of its own.
            return
        if _has_released(slots):
            raise self.site.error(
                "it cannot be replayed, and budget(0) has released its activations",
                obstacle.cause,
                f"{obstacle.fix}; or run it outside budget(0)",
            )
        announce_kept(self.site, options, obstacle)

    def _is_awaited(self) -> bool:
        """Whether the user's contexts count on a recompute.

        Contexts that save tensors themselves fetch those tensors' inputs during the recompute. To
        set it off in time, a Function of theirs saves an empty tensor at the very end. Built-in
        operators, such as BatchNorm, save empty tensors too, and mean nothing by it.
        """
        context, last = self.context, self.slots[-1]()
        if context is None or context.cache is not None or last is None:
            return False
        return 0 in last.metadata[2]

    # ------------------------------------------------------------ what a policy can ask and do

    @property
    def must_recompute(self) -> bool:
        # If one rank recomputed a region that communicates and another did not, the job would hang.
        # A nested region can trigger the recompute of an outer region that communicates.
        call = self._call
        if call.communicates or (call.is_nested and is_distributed()):
            return True
        return self._skips_code or call.counts_on_recompute or call.writes.loadable is not None

    @property
    def is_selective(self) -> bool:
        return self.context is not None and self.context.cache is not None

    def storages(self) -> set[StorageKey]:
        slots = self.live_slots()
        held = [s.tensor for s in slots if s.tensor is not None and not s.is_parameter]
        return storages_of(held) | packed_masks_of(slots)

    def activations(self) -> set[StorageKey]:
        slots = self.live_slots()
        return activations_of(slots) | packed_masks_of(slots)

    def activation_bytes(self) -> int:
        return total_bytes(self.activations())

    def output_bytes(self) -> int:
        return total_bytes(storages_of(self._outputs))

    def survey(self) -> policy.Survey:
        slots, first = self.live_slots(), self._first_node
        nodes = nodes_behind(self._outputs, range(first, next_sequence_number()))
        if not is_capturing():  # A rebuilt tensor could not be checked in a CUDA graph.
            staying, modules = storages_of(self._outputs), self._call.stored.record.modules()
            proofs = attach_rebuilds(self.site, slots, nodes, first, staying, modules)
            self.thinned = Thinned(self.site, proofs)
        droppable = activations_of([slot for slot in slots if slot.rebuild is not None])
        essential = total_bytes(activations_of(slots) - droppable)
        saves = {slot.index: slot.metadata for slot in slots}
        flops = cost.estimate(self.site, nodes, slots, first)
        return policy.Survey(flops, droppable, essential, saves)

    def call_after_backward(self, callback: Callable[[], None]) -> None:
        self.after_backward = callback

    def thin(self) -> None:
        if self.phase is not Phase.HELD or self.thinned is None:
            return
        with unobserved():
            dropped = self.thinned.prepare(self.live_slots())
            if self._tally is not None:
                self._tally.thinned(dropped)
            self._call.check.sample(dropped)  # The whole recompute may yet be needed.
            release(dropped)
        self._enter(Phase.THINNED)

    def release(self) -> None:
        if self.phase is Phase.RELEASED:
            return
        slots = self.live_slots()
        with unobserved():
            if self._tally is not None:
                cache = None if self.context is None else self.context.cache
                self._tally.released(slots, () if cache is None else selective_tensors(cache))
            self._call.check.sample(slots)
            release(slots)
        if self.thinned is not None:
            self.thinned = None
            for slot in slots:
                slot.rebuild = None
        self._enter(Phase.RELEASED)

    def hold(self) -> None:
        self._call.check.sample(())
        self._hold(Phase.HELD, WITHIN_BUDGET)

    def keep(self, reason: str | None = None) -> None:
        """Hold the tensors for good. With no reason, as after an error, nothing is reported."""
        if self.phase is not Phase.KEPT:
            self._hold(Phase.KEPT, reason)
            self.call, self.context, self.kept_because = None, None, reason

    def _hold(self, phase: Phase, reason: str | None) -> None:
        slots = self.live_slots()
        for slot in slots:
            slot.keep()
        if self._tally is not None:
            with unobserved():
                self._tally.kept(slots, reason)
        self._enter(phase)

    def _enter(self, phase: Phase) -> None:
        self.phase, self._streams = phase, None
        self._lasting, self._policy = (), policy.DEFAULT

    # ------------------------------------------------------------ in the backward

    def hand_back_held(self, slot: Slot, tensor: Tensor) -> Tensor:
        if self._tally is not None and self.phase is not Phase.RECORDING:
            self._tally.backward_has_come()
        if self.phase is Phase.UNDECIDED and current_backward_id() != -1 and self._decide():
            return hand_back(slot)
        if self.phase in _UNDER_BUDGET and (self._call.memory.loads_weights or _is_evicted(slot)):
            # The weights may have been evicted, and only a recompute would load them.
            self.release()
            return hand_back(slot)
        if self.phase is Phase.RECORDING:
            self._notice_own_backward()
        elif self._unpacks:
            self._discard_arguments()
        if self.call is not None and self.phase is not Phase.RECORDING:
            self.call.memory.has_had_backward = True
        if self.after_backward is not None:
            self._notice_backward()
        if version_of(tensor) != slot.version:
            raise _in_place_error(self.site, slot)
        return tensor

    def _decide(self) -> bool:
        """Release the tensors and return True if a recompute can take their place, or keep them."""
        call, slots, key = self._call, self.live_slots(), current_group() or current_backward_id()
        with unobserved():
            memory, writes = call.memory, call.writes
            is_worth_trying = call.counts_on_recompute or is_worth_recomputing(memory, writes)
        if is_worth_trying and not call.counts_on_recompute:
            self._unpacks = ()
            run = collecting(call, slots, len(self.slots), self.context)
            if (tensors := recompute_if_exact(call, run)) is None:
                is_worth_trying = False
            else:
                self._hold_for(key, tensors)
        if not is_worth_trying:
            self.keep()
            announce_kept(self.site, call.options, self._obstacle)
            return False
        with unobserved():
            release(slots)
        self._enter(Phase.RELEASED)
        return True

    def may_be_loaded(self, slot: Slot) -> bool:
        """Whether the recompute may bring back a saved tensor that was overwritten (rule 5)."""
        if (call := self.call) is None or slot.producer is not None:
            return False
        return call.counts_on_recompute or call.writes.loadable is not None

    def rebuild(self, slot: Slot) -> Tensor | None:
        """A tensor that thinning has dropped. If that fails, the region is released after all."""
        is_streamed = self.call is not None and self.call.memory.loads_weights
        tensor = None if self.thinned is None or is_streamed else self.thinned.rebuilt(slot)
        if tensor is None:
            self.release()
            return None
        self._discard_arguments()
        self._notice_backward()
        return tensor

    def recompute(self, key: object) -> dict[int, Tensor]:
        if is_recording := self.phase is Phase.RECORDING:
            self._notice_own_backward()
        if self.call is None:
            raise self.site.error(
                "budget(0) has released its activations, and it cannot be replayed",
                "its forward raised an exception",
                "do not call backward on results of a failed forward",
            )
        self._unpacks = ()
        if self._tally is not None and not is_recording:
            self._tally.backward_has_come()
        if self.after_backward is not None:
            self._notice_backward()
        saves = None if is_recording else len(self.slots)
        run = collecting(self.call, self.live_slots(), saves, self.context)
        return self._hold_for(key, recompute_checked(self.call, run))

    def _hold_for(self, key: object, tensors: dict[int, Tensor]) -> dict[int, Tensor]:
        if key != -1:  # -1 is a read outside any backward, through grad_fn._saved_...
            self.recomputed[key] = tensors
            if isinstance(key, int):
                clean_up_at_end(functools.partial(_end_backward, weakref.ref(self), key))
        return tensors

    def _notice_backward(self) -> None:
        if self.after_backward is not None and current_backward_id() != -1:
            callback, self.after_backward = self.after_backward, None
            clean_up_at_end(callback)

    def _notice_own_backward(self) -> None:
        # A function may differentiate its own results with grad(), which can be repeated.
        if current_backward_id() != -1 and not is_inside_grad_call(self._thread):
            self.ran_backward = True

    def _discard_arguments(self) -> None:
        """An offloader frees its copy of an argument only when that is unpacked."""
        unpacks, self._unpacks = self._unpacks, ()
        for unpack in unpacks:
            unpack()


@never_compiled
def hand_back(slot: Slot) -> Tensor:
    """The unpack hook."""
    region: Region = slot.region  # type: ignore[assignment]
    if slot.tensor is not None:
        return region.hand_back_held(slot, slot.tensor)
    is_changed = (counter := slot.counter()) is not None and version_of(counter) != slot.version
    if is_changed and not region.may_be_loaded(slot):
        raise _in_place_error(region.site, slot)
    key = current_group() or current_backward_id()
    tensors = region.recomputed.get(key)
    if tensors is None or slot.index not in tensors:
        if slot.rebuild is not None and (rebuilt := region.rebuild(slot)) is not None:
            return rebuilt
        tensors = region.recompute(key)
    if is_changed and not region.call.counts_on_recompute:  # type: ignore[union-attr]
        raise _in_place_error(region.site, slot)
    if not isinstance(node := current_node(), PythonNode):
        tensor = tensors.pop(slot.index)
    else:  # A Python backward may read ctx.saved_tensors twice, so drop the tensor after it.
        tensor = tensors[slot.index]
        if not slot.is_hooked:
            slot.is_hooked = True
            node.register_hook(functools.partial(_drop, weakref.ref(region), slot.index))
    return tensor if slot.stand_in is None else slot.stand_in(tensor)


def _inputs_held(call: Call) -> list[Tensor]:
    """The argument tensors that the region keeps in memory: not the packed or offloaded ones."""
    tensors = call.arguments.tensors(call.stored.record)
    held = [tensor for key, tensor in tensors.items() if key not in call.arguments.packed]
    offloads = call.one_pass is not None and call.one_pass.offloads
    return [tensor for tensor in held if not (offloads and can_offload(tensor))]


def _end_backward(reference: weakref.ref[Region], key: object) -> None:
    """Free what is left after a backward that skipped nodes, as ``backward(inputs=...)`` does."""
    if (region := reference()) is not None:
        region.recomputed.pop(key, None)
        if region.call is not None and region.call.is_sealed:
            with unobserved():
                region.call.stored.let_go_of_newer_graphs()


def _drop(reference: weakref.ref[Region], index: int, *_gradients: object) -> None:
    if (region := reference()) is not None:
        region.recomputed.get(current_group() or current_backward_id(), {}).pop(index, None)


def _is_evicted(slot: Slot) -> bool:
    weight = slot.tensor if slot.is_parameter else None
    with unobserved():
        return weight is not None and is_dense(weight) and is_freed(weight)


def _has_released(slots: Sequence[Slot]) -> bool:
    return any(slot.tensor is None for slot in slots)


def _in_place_error(site: Site, slot: Slot) -> CheckpointError:
    return Site.error(  # Leaving a block out of ``--fit`` would not help.
        site,
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: a tensor of {describe(slot.metadata)} is at version {slot.current_version()}, "
        f"and was saved at version {slot.version}. This fails without checkpointing too",
        "optimizer.step() before backward()" if slot.is_parameter else "an in-place operator",
        "make that change after the backward, or on a clone()",
    )
