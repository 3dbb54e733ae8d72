"""What the autograd graph holds in place of a tensor that a region saved."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.tensors import readable, version_witness
from .._torch.engine import PythonNode, next_sequence_number, sequence_number
from .._torch.tensors import base_of, is_parameter, raggedness_of, version_of

Metadata = tuple[torch.dtype, torch.device, Sequence[Any]]

# A tensor that only the backward reads has no witness. One this small is cheaper to keep.
_TINY_BYTES = 32


def metadata_of(tensor: Tensor) -> Metadata:
    if not tensor.is_nested:
        return tensor.dtype, tensor.device, tensor.shape
    # A jagged size is a new symbol in each pass.
    return tensor.dtype, tensor.device, (tensor.size(0), f"jagged in {tensor.dim()} dimensions")


@functools.lru_cache(maxsize=1024)
def _shared(metadata: Metadata) -> Metadata:
    """One object for equal values, so that the cycle collector has fewer to visit."""
    return metadata


def describe(metadata: Metadata) -> str:
    dtype, device, shape = metadata
    return f"shape {list(shape)}, {dtype}, on {device}"


class Slot:
    __slots__ = (
        "__weakref__", "anchor", "counter", "index", "is_parameter", "metadata",
        "producer", "region", "saver", "stand_in", "tensor", "version",
    )  # fmt: skip

    def __init__(self, region: Any, index: int, tensor: Tensor, lasting: Container[int]) -> None:
        self.region, self.index = region, index
        self.metadata = _shared(metadata_of(tensor))
        self.version = version_of(tensor)
        if (owner := base_of(tensor)) is None:
            owner = tensor
        # Gives a tensor that counts this one's in-place changes, while any is left to change.
        self.counter: Callable[[], Tensor | None] | None = weakref.ref(owner)
        self.is_parameter = type(owner) is not Tensor and is_parameter(owner)
        # The parameter, buffer or argument that this is. If the recompute saves the same object,
        # there are no values to compare.
        self.anchor = self.counter if self.is_parameter or id(owner) in lasting else None
        # Sequence numbers of the graph nodes that saved the tensor and that computed it. The
        # second is -1 for a leaf, and None for a parameter and for what is not differentiable.
        saver = self.saver = next_sequence_number() - 1
        self.producer: int | None = None
        # Turns the recomputed tensor into the one that the backward gets, where they differ.
        self.stand_in = _with_offsets_of(tensor) if type(tensor) is not Tensor else None
        if tensor.requires_grad and not self.is_parameter:
            node = tensor.grad_fn
            self.producer = -1 if node is None else sequence_number(node)
            if self.producer >= saver or isinstance(node, PythonNode):
                tensor = tensor.detach()  # a node that held its own output would never be freed
        self.tensor: Tensor | None = tensor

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
            witness = version_witness(tensor)
            self.counter = lambda: witness

    def keep(self) -> None:
        """Hold the tensor for good: without its graph, which a later in-place change may extend."""
        if self.tensor is not None and self.tensor.requires_grad:
            self.tensor = self.tensor.detach()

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
