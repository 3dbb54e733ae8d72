"""Give up a copy of an operand (rule 1) when its tensor becomes real, so the peak is plain."""

from __future__ import annotations

import torch
from torch import Tensor

from .._base.tensors import is_capturing, is_freed
from .backward import Attach
from .origin import LOGITS, Origin


def original_or_copy(original: Tensor | None, copy: Tensor, origin: Origin) -> Tensor:
    """The original if it has not changed, at the copy's place in the graph.

    Comparing the two synchronises an accelerator, so it is done for the logits and not for MLPs.
    """
    if original is None or origin.has_tiles or origin.purpose is not LOGITS or is_capturing():
        return copy
    is_alike = (original.dtype, original.device) == (copy.dtype, copy.device)
    if not is_alike or original.is_inference() or is_freed(original):
        return copy
    if not torch.equal(original, copy):
        return copy
    copy.data = original.data
    alias: Tensor = Attach.apply(copy, original.detach)
    return alias
