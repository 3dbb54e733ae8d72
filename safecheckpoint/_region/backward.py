"""A region's backward: hand each saved tensor back to autograd, and free it as soon as it is used.

The first node that asks for a released tensor sets off the recompute, which makes them all. They
wait here, for that backward call alone, until their own nodes take them.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence

from torch import Tensor

from .._base.errors import CheckpointError, Site
from .._call import Call
from .._check.deferred import clean_up_at_end
from .._saved.slot import Slot, describe
from .._torch.engine import PythonNode, current_backward_id, current_node
from .._torch.stock import current_group
from .recompute import RecomputeContext, recompute


class Backward:
    def __init__(self, call: Call) -> None:
        assert call.reach is not None
        self.slots: list[weakref.ref[Slot]] = []  # in the order in which they were saved
        self.context: RecomputeContext | None = None  # from the user's context_fn
        self.is_released = False  # whether the forward has ended, and its tensors have gone
        self._site = call.site
        self._call: Call | None = call
        # The user's unpack hooks for the arguments, until they have been called.
        self._unpacks: Sequence[Callable[[], Tensor]] = call.reach.unpacks()
        # For each backward call or GraphExecGroup: the tensors that no node has taken yet.
        self._recomputed: dict[object, dict[int, Tensor]] = {}

    def live_slots(self) -> list[Slot]:
        """Those whose graph nodes still exist and have not run."""
        return [slot for reference in self.slots if (slot := reference()) is not None]

    def forget_call(self) -> None:
        self._call = self.context = None

    def hand_back(self, slot: Slot) -> Tensor:
        if slot.current_version() != slot.version:
            raise _in_place_error(self._site, slot)
        if slot.tensor is not None:
            if self._unpacks:
                self._discard_arguments()
            return slot.tensor
        key = current_group() or current_backward_id()
        tensors = self._recomputed.get(key)
        if tensors is None or slot.index not in tensors:
            tensors = self._recompute(key)
        node = current_node()
        if not isinstance(node, PythonNode):
            tensor = tensors.pop(slot.index)
        else:  # Its backward may read ctx.saved_tensors twice, so the tensor goes when that ends.
            tensor = tensors[slot.index]
            if not slot.is_hooked:
                slot.is_hooked = True
                node.register_hook(functools.partial(_drop, weakref.ref(self), slot.index))
        return tensor if slot.stand_in is None else slot.stand_in(tensor)

    def _discard_arguments(self) -> None:
        """An offloader frees its copy of an argument only when that is unpacked."""
        if self._call is None or self._call.forward is None:
            unpacks, self._unpacks = self._unpacks, ()
            for unpack in unpacks:
                unpack()

    def _recompute(self, key: object) -> dict[int, Tensor]:
        if self._call is None:
            raise self._site.error(
                "budget(0) has released its activations, and it cannot be replayed",
                "its forward raised an exception",
                "do not call backward on results of a failed forward",
            )
        self._unpacks = ()
        saves = len(self.slots) if self.is_released else None
        tensors = recompute(self._call, self.live_slots(), saves, self.context)
        if key != -1:  # Else it is read outside any backward, through grad_fn._saved_...
            self._recomputed[key] = tensors
            if isinstance(key, int):
                # A backward for only some inputs leaves tensors that no node will ask for.
                clean_up_at_end(functools.partial(self._recomputed.pop, key, None))
        return tensors

    def drop(self, index: int) -> None:
        self._recomputed.get(current_group() or current_backward_id(), {}).pop(index, None)


def _drop(reference: weakref.ref[Backward], index: int, *_gradients: object) -> None:
    if (backward := reference()) is not None:
        backward.drop(index)


def _in_place_error(site: Site, slot: Slot) -> CheckpointError:
    return site.error(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: a tensor of {describe(slot.metadata)} is at version {slot.current_version()}, "
        f"and was saved at version {slot.version}. This fails without checkpointing too",
        "optimizer.step() before backward()" if slot.is_parameter else "an in-place operator",
        "make that change after the backward, or on a clone()",
    )
