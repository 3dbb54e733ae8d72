"""Dropout masks, packed into bits.

On the CPU dropout saves its mask as floats, each either 0 or the scale. One bit for each is a 32nd
of that. An accelerator's mask is a quarter of the size to begin with, and reading the scale from
one would synchronise, so those stay as they are.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .rebuild import CannotRebuild, Rebuild, Step, as_words

# Eight bytes that are each 0 or 1, read as one integer and multiplied by this, leave their eight
# bits in the product's highest byte.
_GATHER_BITS = 0x0102040810204080
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their size


def may_be_mask(flat: Tensor) -> bool:
    """A look at the first few elements. Packing looks at them all."""
    if not flat.is_cpu or flat.numel() % 8:
        return False
    return len(set(flat[:16].tolist()) - {0.0}) <= 1


def pack(rebuild: Rebuild, flat: Tensor) -> None:
    """Make ``rebuild`` give this mask from its bits.

    Every call checks that it is a mask. A factor may have two values in one step and many in the
    next, as ``1 + sigma * noise`` does. Integers are compared, since as floats -0.0 equals 0.0.
    """
    integers = flat.view(_INTEGERS[flat.element_size()])
    is_set, scale = integers.bool(), integers.max()
    if not torch.equal(as_words(is_set), as_words(integers == scale)):
        raise CannotRebuild
    words = is_set.view(torch.int64)
    rebuild.packed = words.mul_(_GATHER_BITS).bitwise_right_shift_(56).to(torch.uint8)
    rebuild.step = Step(_unpack, (rebuild.packed, scale.view(flat.dtype)))


def _unpack(packed: Tensor, scale: Tensor) -> Tensor:
    bits = torch.arange(256, device="cpu")[:, None] >> torch.arange(8, device="cpu") & 1
    return (bits.to(scale.dtype) * scale).index_select(0, packed.int())
