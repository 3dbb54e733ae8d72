"""What the autograd graph holds in place of a tensor that a region saved."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from . import _torch

Metadata = tuple[Any, ...]


def metadata_of(tensor: Tensor) -> Metadata:
    if not tensor.is_nested:
        return tensor.shape, tensor.dtype, tensor.device
    # A jagged size is a new symbol in each pass.
    return (tensor.size(0), "jagged", tensor.dim()), tensor.dtype, tensor.device


def owner_of(tensor: Tensor) -> Tensor:
    base = _torch.base_of(tensor)
    return tensor if base is None else base


class Slot:
    __slots__ = (
        "__weakref__", "anchor", "counter", "index", "is_parameter", "metadata", "piece",
        "producer", "raggedness", "recomputed", "region", "saver", "tensor", "tiny", "version",
    )  # fmt: skip

    def __init__(self, region: Any, index: int, tensor: Tensor, lasting: set[int]) -> None:
        self.region, self.index = region, index
        self.metadata = metadata_of(tensor)
        self.version = _torch.version_of(tensor)
        owner = owner_of(tensor)
        # Gives a tensor that counts this one's in-place changes, while any is left to change.
        self.counter: Callable[[], Tensor | None] = weakref.ref(owner)
        self.is_parameter = isinstance(owner, nn.Parameter)
        # The parameter, buffer or argument that this is. If the recompute saves the same object,
        # there are no values to compare.
        self.anchor = self.counter if self.is_parameter or id(owner) in lasting else None
        # Sequence numbers of the graph nodes that saved the tensor and that computed it. The
        # second is None if it is not differentiable, and -1 for a leaf.
        self.saver = _torch.next_sequence_number() - 1
        self.producer: int | None = None
        if tensor.requires_grad:
            node = tensor.grad_fn
            self.producer = -1 if node is None else _torch.sequence_number(node)
            tensor = tensor.detach()  # or a node that saves its own output would never be freed
        self.tensor: Tensor | None = tensor
        # Its sample, if it was released as soon as it was saved.
        self.piece: Tensor | None = None
        # The forward's own tensor, if it is a few bytes that are not differentiable.
        self.tiny: Tensor | None = None
        self.raggedness = _torch.raggedness_of(tensor) if tensor.is_nested else None
        self.recomputed: dict[object, Tensor] = {}

    def stand_in(self, recomputed: Tensor) -> Tensor:
        """What to give the backward for the recomputed tensor."""
        if self.raggedness is not None:  # the graph knows a jagged size by its offsets' identity
            return torch.nested.nested_tensor_from_jagged(recomputed.values(), *self.raggedness)
        return recomputed if self.tiny is None else self.tiny

    def current_version(self) -> int:
        counter = self.tensor if self.tensor is not None else self.counter()
        return self.version if counter is None else _torch.version_of(counter)
