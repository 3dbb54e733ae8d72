"""What the autograd graph holds in place of a tensor that a region saved.

A slot starts out holding its tensor. Once the tensor is released, the slot keeps just enough to
recognise the recomputed one, and to notice an in-place change that plain autograd would refuse.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._base.tensors import readable, version_counter_of
from .._torch.engine import PythonNode, next_sequence_number, sequence_number
from .._torch.tensors import base_of, is_parameter, raggedness_of, version_of

Metadata = tuple[torch.dtype, torch.device, Sequence[object]]

OUTSIDE = -1  # the producer of a differentiable tensor that the region did not compute
# Nothing could show that a tensor which only the backward reads has come out differently. One this
# small is cheaper to keep.
_TINY_BYTES = 32


def metadata_of(tensor: Tensor) -> Metadata:
    if not tensor.is_nested:
        return tensor.dtype, tensor.device, tensor.shape
    # A jagged size is a new symbol in each pass.
    return tensor.dtype, tensor.device, (tensor.size(0), f"jagged in {tensor.dim()} dimensions")


def describe(metadata: Metadata) -> str:
    dtype, device, shape = metadata
    return f"shape {list(shape)}, {dtype}, on {device}"


class _WeaklyHeld:
    __slots__ = ("__weakref__",)  # A dataclass can only add this itself from Python 3.11.


@dataclass(eq=False, slots=True, init=False)
class Slot(_WeaklyHeld):
    region: object  # The graph keeps the region alive through its slots.
    index: int  # how many tensors the region had saved before this one
    tensor: Tensor | None  # None once it has been released
    metadata: Metadata
    version: int  # the tensor's, when it was saved
    # Gives a tensor that counts this one's in-place changes, while any is left to change.
    counter: Callable[[], Tensor | None] | None
    # Gives the parameter, buffer or argument that this is, or is a view of. If the recompute saves
    # the same object, there are no values to compare. None for an activation.
    anchor: Callable[[], Tensor | None] | None
    is_parameter: bool
    saver: int  # the graph node that saved the tensor, counted from the region's first
    producer: int | None  # the node that computed it; None if it is a weight, or not differentiable
    # Turns the recomputed tensor into the one that the backward gets, where they differ.
    stand_in: Callable[[Tensor], Tensor] | None
    is_hooked: bool  # whether its node has a hook that frees the recomputed tensor

    def __init__(
        self, region: object, index: int, tensor: Tensor, lasting: Container[int], first_node: int
    ) -> None:
        """``lasting`` has the ids of the buffers and arguments that will be there again."""
        self.region, self.index, self.is_hooked = region, index, False
        self.metadata, self.version = metadata_of(tensor), version_of(tensor)
        if (owner := base_of(tensor)) is None:
            owner = tensor
        counter = self.counter = weakref.ref(owner)
        is_weight = self.is_parameter = type(owner) is not Tensor and is_parameter(owner)
        self.anchor = counter if is_weight or id(owner) in lasting else None
        saver = self.saver = next_sequence_number() - 1 - first_node
        self.stand_in = None if type(tensor) is Tensor else _with_offsets_of(tensor)
        self.producer = None
        if not is_weight and tensor.requires_grad:
            node = tensor.grad_fn
            producer = OUTSIDE if node is None else sequence_number(node) - first_node
            self.producer = producer if producer > OUTSIDE else OUTSIDE
            if producer >= saver or isinstance(node, PythonNode):
                tensor = tensor.detach()  # A node that held its own output would never be freed.
        self.tensor = tensor

    def current_version(self) -> int:
        counter = self.tensor
        if counter is None and (self.counter is None or (counter := self.counter()) is None):
            return self.version
        return version_of(counter)

    def watch_version(self) -> None:
        """Go on counting in-place changes after the tensor itself has been freed."""
        tensor = self.tensor
        assert tensor is not None
        if type(tensor) is Tensor or version_of(tensor) != self.version:
            counter = version_counter_of(tensor)
            self.counter = lambda: counter

    def keep(self) -> None:
        """Hold the tensor without its graph, which a later in-place change may extend to here.

        A leaf is held itself, as autograd holds it: sharding swaps a parameter's data.
        """
        tensor = self.tensor
        if tensor is not None and not (self.is_parameter and base_of(tensor) is None):
            self.tensor = tensor.detach() if tensor.requires_grad else tensor

    def release(self) -> None:
        tensor = self.tensor
        if tensor is None:
            return
        if version_of(tensor) != self.version:
            self.watch_version()
        elif self.producer is None and self.anchor is None and _is_tiny(tensor):
            self.stand_in = functools.partial(_instead, tensor)
        self.tensor = tensor = None
        if self.counter is not None and self.counter() is None:
            self.counter = None


def _with_offsets_of(nested: Tensor) -> Callable[[Tensor], Tensor] | None:
    """The graph knows a jagged size by the identity of its offsets."""
    if (raggedness := raggedness_of(nested)) is None:
        return None
    return lambda again: torch.nested.nested_tensor_from_jagged(again.values(), *raggedness)


def _instead(kept: Tensor, _recomputed: Tensor) -> Tensor:
    return kept


def _is_tiny(tensor: Tensor) -> bool:
    if tensor.numel() > _TINY_BYTES or type(tensor) is not Tensor or readable(tensor) is None:
        return False
    return tensor.untyped_storage().nbytes() <= _TINY_BYTES
