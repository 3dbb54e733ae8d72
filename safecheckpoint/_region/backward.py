"""A region's backward: hand each saved tensor back to autograd, and free it as soon as it is used.

The first node that asks for a released tensor sets off the recompute, which makes them all. They
wait here, for that backward call alone, until their own nodes take them.
"""

from __future__ import annotations

import enum
import functools
import threading
import weakref
from collections.abc import Callable, Sequence

from torch import Tensor

from .._base.deferred import clean_up_at_end
from .._base.errors import CheckpointError, Site
from .._base.objects import dereference
from .._call import Call
from .._saved.slot import Slot, describe
from .._torch.compiler import never_compiled
from .._torch.engine import PythonNode, current_backward_id, current_node, is_inside_grad_call
from .._torch.stock import current_group
from .._torch.tensors import version_of
from .recompute import RecomputeContext, recompute
from .thinned import Thinned


class Phase(enum.Enum):
    RECORDING = enum.auto()  # The forward is running.
    HELD = enum.auto()  # It has its saved tensors, and the policy may still release them.
    THINNED = enum.auto()  # The same, but it has dropped those that it can rebuild from the rest.
    RELEASED = enum.auto()  # The backward will recompute them.
    KEPT = enum.auto()  # It has them for good, and has let go of the call.


@never_compiled
def hand_back(slot: Slot) -> Tensor:
    """The unpack hook."""
    region: RegionBackward = slot.region  # type: ignore[assignment]
    if slot.tensor is not None:
        return region.hand_back_held(slot, slot.tensor)
    if (counter := slot.counter()) is not None and version_of(counter) != slot.version:
        raise _in_place_error(region.site, slot)
    key = current_group() or current_backward_id()
    tensors = region.recomputed.get(key)
    if tensors is None or slot.index not in tensors:
        if slot.rebuild is not None and (rebuilt := region.rebuild(slot)) is not None:
            return rebuilt
        tensors = region.recompute(key)
    if not isinstance(node := current_node(), PythonNode):
        tensor = tensors.pop(slot.index)
    else:  # Its backward may read ctx.saved_tensors twice, so the tensor goes when that ends.
        tensor = tensors[slot.index]
        if not slot.is_hooked:
            slot.is_hooked = True
            node.register_hook(functools.partial(_drop, weakref.ref(region), slot.index))
    return tensor if slot.stand_in is None else slot.stand_in(tensor)


class RegionBackward:
    """The half of a ``Region`` that the backward uses."""

    # Only a budget sets these, so other regions do not pay for them.
    thinned: Thinned | None = None  # from its survey until it is released
    after_backward: Callable[[], None] | None = None  # the policy's, until a backward has begun

    def __init__(self, call: Call) -> None:
        assert call.reach is not None
        self.phase, self.site = Phase.RECORDING, call.site
        self.call: Call | None = call  # None once the region is kept for good
        self.slots: list[weakref.ref[Slot]] = []  # in the order in which they were saved
        self.context: RecomputeContext | None = None  # from the user's context_fn
        # For each backward call or GraphExecGroup: the tensors that no node has taken yet.
        self.recomputed: dict[object, dict[int, Tensor]] = {}
        self.ran_backward = False  # whether the function itself has called backward()
        self._thread = threading.get_ident()
        # The user's unpack hooks for the arguments, until they have been called.
        self._unpacks: Sequence[Callable[[], Tensor]] = (
            call.reach.unpacks() if call.is_nested else ()
        )

    def live_slots(self) -> list[Slot]:
        """The slots whose graph nodes still exist and have not run."""
        return list(filter(None, map(dereference, self.slots)))

    def hand_back_held(self, slot: Slot, tensor: Tensor) -> Tensor:
        if self.phase is Phase.RECORDING:
            self._notice_own_backward()
        elif self._unpacks:
            self._discard_arguments()
        if self.after_backward is not None:
            self._notice_backward()
        if version_of(tensor) != slot.version:
            raise _in_place_error(self.site, slot)
        return tensor

    def rebuild(self, slot: Slot) -> Tensor | None:
        """A tensor that thinning has dropped. If that fails, the region is released after all."""
        tensor = None if self.thinned is None else self.thinned.rebuilt(slot)
        if tensor is None:
            self.release()
            return None
        if self._unpacks:
            self._discard_arguments()
        self._notice_backward()
        return tensor

    def release(self) -> None:
        raise NotImplementedError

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
        if self.after_backward is not None:
            self._notice_backward()
        saves = None if is_recording else len(self.slots)
        tensors = recompute(self.call, self.live_slots(), saves, self.context)
        if key != -1:  # Else it is read outside any backward, through grad_fn._saved_...
            self.recomputed[key] = tensors
            if isinstance(key, int):
                # A backward for only some inputs leaves tensors that no node will ask for.
                clean_up_at_end(functools.partial(self.recomputed.pop, key, None))
        return tensors


def _drop(reference: weakref.ref[RegionBackward], index: int, *_gradients: object) -> None:
    if (region := reference()) is not None:
        region.recomputed.get(current_group() or current_backward_id(), {}).pop(index, None)


def _in_place_error(site: Site, slot: Slot) -> CheckpointError:
    return site.error(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: a tensor of {describe(slot.metadata)} is at version {slot.current_version()}, "
        f"and was saved at version {slot.version}. This fails without checkpointing too",
        "optimizer.step() before backward()" if slot.is_parameter else "an in-place operator",
        "make that change after the backward, or on a clone()",
    )
