"""What the autograd graph holds in place of a tensor that a region saved.

A slot starts out holding its tensor. Once the tensor is released, the slot keeps just enough to
recognise the recomputed one, and to notice an in-place change that plain autograd would refuse.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter

import torch
from torch import Tensor
from torch.nn import Parameter

from .._base.tensors import readable, version_counter_of
from .._torch.engine import PythonNode, next_sequence_number, sequence_number
from .._torch.tensors import base_of, is_parameter, raggedness_of, version_of
from .rebuild import Rebuild, Saved

Metadata = tuple[torch.dtype, torch.device, Sequence[object]]

OUTSIDE = -1  # the producer of a differentiable tensor that the region did not compute
# The check cannot see a difference in a tensor that only the backward reads. Up to this size, such
# a tensor is simply kept.
_TINY_BYTES = 32

# The metadata of any tensor that is not nested.
usual_metadata: Callable[[Tensor], Metadata] = attrgetter("dtype", "device", "shape")


def metadata_of(tensor: Tensor) -> Metadata:
    if not tensor.is_nested:
        return usual_metadata(tensor)
    # A jagged size is a new symbol in each pass.
    return tensor.dtype, tensor.device, (tensor.size(0), f"jagged in {tensor.dim()} dimensions")


def describe(metadata: Metadata) -> str:
    dtype, device, shape = metadata
    return f"shape {list(shape)}, {dtype}, on {device}"


@dataclass(eq=False, init=False)
class Slot(Saved):
    region: object  # The graph keeps the region alive through its slots.
    index: int  # how many tensors the region had saved before this one
    tensor: Tensor | None  # None once it has been released
    dtype: torch.dtype
    device: torch.device
    shape: Sequence[object]
    version: int  # the tensor's, when it was saved
    # Gives a tensor that counts this one's in-place changes, while any is left to change.
    counter: Callable[[], Tensor | None]
    saver: int  # the graph node that saved the tensor, counted from the region's first
    # The node that computed it. None if it is a weight, or is not differentiable.
    producer: int | None = None
    operator: type | None = None  # the type of that node, if it is one of the region's
    # Gives the parameter, buffer or argument that this is, or is a view of. If the recompute saves
    # the same object, there are no values to compare. None for an activation.
    anchor: Callable[[], Tensor | None] | None = None
    is_parameter: bool = False
    # Turns the recomputed tensor into the one that the backward gets, where they differ.
    stand_in: Callable[[Tensor], Tensor] | None = None
    is_hooked: bool = False  # whether its node has a hook that frees the recomputed tensor
    rebuild: Rebuild | None = None  # makes the tensor from others, if a survey has found a way

    def __init__(
        self, region: object, index: int, tensor: Tensor, lasting: Container[int], first_node: int
    ) -> None:
        """``lasting`` has the ids of the buffers and arguments that will be there again."""
        self.region = region
        self.index = index
        self.version = version_of(tensor)
        if type(tensor) is Tensor and not tensor.is_nested:  # This is ``metadata_of``, but quicker.
            self.dtype, self.device, self.shape = tensor.dtype, tensor.device, tensor.shape
        else:
            self.dtype, self.device, self.shape = metadata_of(tensor)
            self.stand_in = _with_offsets_of(tensor)
        if (owner := base_of(tensor)) is None:
            owner = tensor
        self.counter = weakref.ref(owner)
        saver = self.saver = next_sequence_number() - 1 - first_node
        if type(owner) is not Tensor and (type(owner) is Parameter or is_parameter(owner)):
            self.anchor, self.is_parameter = self.counter, True
        else:
            if id(owner) in lasting:
                self.anchor = self.counter
            if (node := tensor.grad_fn) is not None:
                producer = sequence_number(node) - first_node
                if producer > OUTSIDE:
                    self.producer, self.operator = producer, type(node)
                else:
                    self.producer = OUTSIDE
                if producer >= saver or isinstance(node, PythonNode):
                    # A node that held its own output would never be freed.
                    tensor = tensor.detach()
            elif tensor.requires_grad:
                self.producer = OUTSIDE
        self.tensor = tensor

    @property
    def metadata(self) -> Metadata:
        return self.dtype, self.device, self.shape

    def current_version(self) -> int:
        counter = self.counter() if self.tensor is None else self.tensor
        return self.version if counter is None else version_of(counter)

    def watch_version(self) -> None:
        """Go on counting in-place changes after the tensor itself has been freed."""
        tensor = self.tensor
        assert tensor is not None
        if type(tensor) is Tensor or version_of(tensor) != self.version:
            counter = version_counter_of(tensor)
            self.counter = lambda: counter

    def hand_back_itself(self) -> None:
        """Give the backward the weight itself, as autograd does, even after ``w.data = x``."""
        assert self.tensor is not None
        self.stand_in = functools.partial(_instead, self.tensor)

    def keep(self) -> None:
        """Detach the held tensor: a later in-place change could make its graph hold this slot.

        A leaf is held itself, as autograd holds it: sharding swaps a parameter's data.
        """
        tensor = self.tensor
        if tensor is not None and not (self.is_parameter and base_of(tensor) is None):
            self.tensor = tensor.detach() if tensor.requires_grad else tensor


def release(slots: Iterable[Slot]) -> None:
    for slot in slots:
        if (tensor := slot.tensor) is not None:
            if version_of(tensor) != slot.version:
                slot.watch_version()
            elif slot.producer is None and slot.anchor is None and _is_tiny(tensor):
                slot.stand_in = functools.partial(_instead, tensor)
            slot.tensor = None


def _with_offsets_of(nested: Tensor) -> Callable[[Tensor], Tensor] | None:
    """Make a function that restores a jagged tensor's offsets, whose identity the graph checks."""
    if (raggedness := raggedness_of(nested)) is None:
        return None
    return lambda again: torch.nested.nested_tensor_from_jagged(again.values(), *raggedness)


def _instead(kept: Tensor, _recomputed: Tensor) -> Tensor:
    return kept


def _is_tiny(tensor: Tensor) -> bool:
    if (
        type(tensor) is not Tensor
        or tensor.numel() * tensor.element_size() > _TINY_BYTES
        or readable(tensor) is None
    ):
        return False
    return tensor.untyped_storage().nbytes() <= _TINY_BYTES
