"""A region's forward: pack each saved tensor into a slot, and then do as the policy says.

The region sits between autograd and the call. Autograd holds the slots, each slot holds the region,
and the region holds the call. So all of it goes away with the graph, and the region may hold its
slots only weakly.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from collections.abc import Set as AbstractSet
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from typing import NoReturn, TypeVar

from torch import Tensor

from .._base.errors import BACKWARD_INSIDE, USE_EXECUTOR, Obstacle, Site, warn_once
from .._base.graph import nodes_behind
from .._base.objects import dereference
from .._base.tensors import StorageKey, is_capturing, owner_of, storages_of, total_bytes
from .._call import Call
from .._check.choose import choice_for
from .._options import Options
from .._report import WITHIN_BUDGET
from .._saved import cost, policy
from .._saved.slot import Slot, release
from .._saved.survey import attach_rebuilds
from .._state import is_recomputing
from .._torch.compiler import never_compiled
from .._torch.devices import StreamLog
from .._torch.distributed import is_distributed
from .._torch.engine import next_sequence_number
from .._torch.hooks import HOOKS_REFUSED, pop_hooks, push_hooks
from .._torch.modes import unobserved
from .._torch.nodes import hand_back_originals, is_users_function
from .._torch.stock import mark_as_checkpoint_hook, route_selective_cache, selective_tensors
from .backward import Phase, RegionBackward, hand_back
from .recompute import RecomputeContext, differentiable_outputs
from .thinned import Thinned

T = TypeVar("T")

_anchor = attrgetter("anchor")
_NOTHING: frozenset[NoReturn] = frozenset()


class Region(RegionBackward):
    _outputs: Sequence[Tensor] = ()  # only while the policy is asked, as they hold the graph
    _thinned_bytes = 0  # for the report
    _released_at_save: AbstractSet[StorageKey] = frozenset()  # for the report

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        assert call.reach is not None and call.forward is not None
        self._row = call.row
        # The rest is needed only while the forward runs. A region inside a recompute is thrown away
        # with it, and must not use up a budget.
        chosen = policy.scope.innermost()
        self._policy = policy.DEFAULT if chosen is None or is_recomputing() else chosen
        self._first_node, self._lasting = call.forward.first_node, call.reach.lasting_ids()
        self._at_each_save: Sequence[Callable[[Tensor | None], None]] = call.forward.at_each_save
        self._streams = StreamLog.on(call.accelerator)
        self._is_watched = (
            bool(self._at_each_save or self._streams) or self._policy is not policy.DEFAULT
        )

    @property
    def _call(self) -> Call:
        assert self.call is not None
        return self.call

    # ------------------------------------------------------------ while the function runs

    def run(
        self, function: Callable[..., T], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> T:
        call = self._call
        if call.options.context_fn or call.check.trace or (call.forward and call.forward.modes):
            with self.recording():
                output = function(*args, **kwargs)
        else:  # This is the same, without the cost of the contexts.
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
        assert call.forward is not None
        try:
            context, later = call.options.make_contexts()
            self.context = None if later is None else RecomputeContext(later)
            with ExitStack() as stack:
                respect = call.options.respect_saved_tensors_hooks
                stack.enter_context(route_selective_cache(context, respect))
                push_hooks(mark_as_checkpoint_hook(self._pack), hand_back)
                stack.callback(pop_hooks)
                trace = None if call.check.trace is None else call.check.trace.record_forward()
                for each in (*call.forward.modes, context, trace):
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
        for watch in self._at_each_save:
            watch(owner_of(tensor) if slot.is_parameter else None)
        if not self._policy.holds(slot):
            with unobserved():
                self._call.check.sample_at_save(slot)
                if self._row is not None:
                    self._released_at_save = self._released_at_save | _activations([slot])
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
            saved = set(map(id, map(dereference, filter(None, map(_anchor, slots)))))
            choice = choice_for(self.site, slots, outputs, numbers)
            if self._streams is not None:
                self._streams.wait()
            obstacle = call.seal(outputs, saved, choice.has_users_function)
            obstacle = obstacle or (BACKWARD_INSIDE if self.ran_backward else None)
            if choice.has_users_function:
                _give_weights_back(slots, outputs, numbers)
            call.skips_code = choice.ends_in_python and self._is_awaited()
            is_too_late = obstacle is not None and obstacle.can_repeat and _has_released(slots)
            if obstacle is not None and not (call.skips_code or is_too_late):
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
        if obstacle is not None:
            why = (
                "budget(0) has released them" if is_too_late else "its context_fn needs a recompute"
            )
            _announce_repeated(self.site, call.options, obstacle, why)

    def _give_up(self, obstacle: Obstacle, slots: list[Slot]) -> None:
        options = self._call.options
        self.keep(obstacle.cause)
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
        # If one rank recomputed a region that communicates and another did not, the job would
        # hang. A nested region can set off the recompute of such a one.
        call = self._call
        return call.communicates or (call.is_nested and is_distributed()) or call.skips_code

    @property
    def is_selective(self) -> bool:
        return self.context is not None and self.context.cache is not None

    def storages(self) -> set[StorageKey]:
        slots = self.live_slots()
        held = [s.tensor for s in slots if s.tensor is not None and not s.is_parameter]
        return storages_of(held) | _packed(slots)

    def activations(self) -> set[StorageKey]:
        slots = self.live_slots()
        return _activations(slots) | _packed(slots)

    def output_bytes(self) -> int:
        return total_bytes(storages_of(self._outputs))

    def survey(self) -> policy.Survey:
        slots, first = self.live_slots(), self._first_node
        nodes = nodes_behind(self._outputs, range(first, next_sequence_number()))
        if not is_capturing():  # A rebuilt tensor could not be checked in a CUDA graph.
            staying, modules = storages_of(self._outputs), self._call.snapshot.modules
            proofs = attach_rebuilds(self.site, slots, nodes, first, staying, modules)
            self.thinned = Thinned(self.site, proofs)
        droppable = _activations([slot for slot in slots if slot.rebuild is not None])
        essential = total_bytes(_activations(slots) - droppable)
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
            if self._row is not None:
                freed = total_bytes(_activations(dropped)) - total_bytes(_packed(dropped))
                self._thinned_bytes = freed
                self._row.count_kept(-freed, WITHIN_BUDGET)
                self._row.count_thinned(freed)
            self._call.check.sample(dropped)  # The whole recompute may yet be needed.
            release(dropped)
        self._enter(Phase.THINNED)

    def release(self) -> None:
        if self.phase is Phase.RELEASED:
            return
        slots = self.live_slots()
        with unobserved():
            if self._row is not None:
                self._count_released(slots)
            self._call.check.sample(slots)
            release(slots)
        if self.thinned is not None:
            self.thinned = None
            for slot in slots:
                slot.rebuild = None
        self._enter(Phase.RELEASED)

    def _count_released(self, slots: list[Slot]) -> None:
        assert self._row is not None
        storages, context = _activations(slots), self.context
        if self.phase is Phase.THINNED:
            storages |= _packed(slots)
            self._row.count_thinned(-self._thinned_bytes)
            self._row.count_released(self._thinned_bytes)
        if self.phase is not Phase.RECORDING:
            self._row.count_kept(-total_bytes(storages), WITHIN_BUDGET)
        if context is not None and context.cache is not None:
            stored = storages_of(selective_tensors(context.cache))
            self._row.count_selective(total_bytes(stored))
            storages -= stored
        self._row.count_released(total_bytes(storages) + total_bytes(self._released_at_save))

    def hold(self) -> None:
        self._call.check.sample(())
        self._hold(Phase.HELD, WITHIN_BUDGET)

    def keep(self, reason: str | None = None) -> None:
        """Without a reason nothing is reported: the forward has failed, or has saved nothing."""
        if self.phase is not Phase.KEPT:
            self._hold(Phase.KEPT, reason)
            self.call = self.context = None

    def _hold(self, phase: Phase, reason: str | None) -> None:
        slots = self.live_slots()
        for slot in slots:
            slot.keep()
        if self._row is not None and reason is not None:
            self._row.count_kept(total_bytes(_activations(slots)), reason)
        self._enter(phase)

    def _enter(self, phase: Phase) -> None:
        self.phase, self._at_each_save, self._streams = phase, (), None
        self._lasting = self._released_at_save = _NOTHING
        self._policy = policy.DEFAULT


def _has_released(slots: Sequence[Slot]) -> bool:
    return any(slot.tensor is None for slot in slots)


def _activations(slots: Sequence[Slot]) -> set[StorageKey]:
    """The memory that releasing these frees: not that of arguments, buffers and parameters."""
    return storages_of(s.tensor for s in slots if s.tensor is not None and s.anchor is None)


def _packed(slots: Sequence[Slot]) -> set[StorageKey]:
    """The memory of the masks that thinning has packed into bits."""
    rebuilds = (slot.rebuild for slot in slots if slot.rebuild is not None)
    return storages_of(rebuild.packed for rebuild in rebuilds if rebuild.packed is not None)


def _give_weights_back(slots: list[Slot], outputs: list[Tensor], numbers: range) -> None:
    """A hand-written backward may look for an attribute on a weight, such as an accumulator."""
    weights: dict[int, list[Tensor]] = {}
    for slot in slots:
        weight = slot.anchor() if slot.is_parameter and slot.anchor is not None else None
        if weight is not None and any(not name.startswith("_") for name in vars(weight)):
            weights.setdefault(numbers.start + slot.saver, []).append(weight)
    for number, node in nodes_behind(outputs, numbers).items() if weights else ():
        if number in weights and is_users_function(node):
            hand_back_originals(node, weights[number])


def announce_kept(site: Site, options: Options, obstacle: Obstacle) -> None:
    if options.on_keep == "raise":
        raise site.refusal(
            'it would have to keep its activations, which on_keep="raise" and --strict forbid',
            obstacle,
        )
    message = (
        f"{site}, keeps its activations because {obstacle.cause}. "
        f"Such a call runs as a plain one, and saves no memory. To save it, {obstacle.fix}."
    )
    warn_once(site, obstacle.cause, message)


def _announce_repeated(site: Site, options: Options, obstacle: Obstacle, why: str) -> None:
    problem = f"it cannot keep its activations, as {why}"
    if options.on_keep == "raise":
        raise site.refusal(f"it cannot be replayed, and {problem}", obstacle)
    message = (
        f"{site}: {obstacle.cause}. That will happen again in the backward, as with torch's "
        f"checkpoint, because {problem}. To avoid it, {obstacle.fix}."
    )
    warn_once(site, obstacle.cause, message)
