"""How far the walk goes, and how much is copied. ``docs/guarantees.md`` states these bounds."""

from __future__ import annotations

import torch
from torch import Tensor

from .._base.objects import is_a

MAX_MODULES = 50_000  # in reach of one call
MAX_ITEMS = 4096  # in one container
MAX_VALUES = 50_000  # in all containers and objects together
MAX_NESTING = 12  # of containers and functions
# A longer container is data, such as a log or a graph, and its items are not looked into.
MAX_FOLLOWED = 256
MAX_NAMED_TENSORS = 16  # the same for the tensors in a closure or a global
# How many objects deep the walk goes. A module can point at a whole trainer, which is not its own.
ARGUMENT_OBJECTS = 4
ATTRIBUTE_OBJECTS = 1
NAMED_OBJECTS = 2

SMALL_BYTES = 64 * 2**10  # A tensor up to this size is held and copied wherever it is found.
COPIED_BYTES = 2**20  # Up to this size a module's tensor is copied in every call.
MAX_COPY_BYTES = 64 * 2**20  # Up to this size it is copied once the call is known to write it.
GUARDED_BYTES = 16 * 2**20  # The parameters that are always copied while a flag is rewound.
MAX_WATCHED = 32  # On an accelerator, the tensors without a copy that are sampled for a write.

# The types of values that cannot change and hold nothing.
ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, slice, type, type(torch),
     torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format}
)  # fmt: skip


def is_flag(value: object) -> bool:
    """Whether code is likely to branch on an entry that has this value.

    A stored activation or statistic is no flag.
    """
    if is_a(value, Tensor):
        return value.numel() == 1 and not value.requires_grad
    return type(value) is not float


def size_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def is_small(tensor: Tensor) -> bool:
    return size_of(tensor) <= SMALL_BYTES
