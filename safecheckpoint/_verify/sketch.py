"""Reduce a tensor to 32 numbers that show whether it differs from another, and by how much.

Keeping whole tensors would take several copies of the model for each step, and a hash cannot tell
rounding from a fault. So each element is multiplied by a fixed random weight of about plus or minus
one, and added into one of 32 sums. This is a count sketch (Charikar, Chen and Farach-Colton, 2002).
It is linear, so the distance between two sketches estimates the distance between their tensors,
typically to within an eighth. The sums are in float64, so that one changed element shows.
"""

from __future__ import annotations

import functools
from array import array

import torch
from torch import Tensor

from .._base.tensors import readable
from .records import Sketch

_SUMS = 32
_CHUNK = 2**18  # elements that are widened to float64 at a time


def sketch_of(tensor: Tensor) -> Sketch | None:
    """Sketch a tensor, or this rank's shard of it. None if its values cannot be read."""
    dense = readable(tensor.to_dense() if tensor.is_sparse else tensor)
    if dense is None:
        return None
    form = f"{str(dense.dtype).removeprefix('torch.')} {list(dense.shape)}"
    dense = dense.detach()
    if dense.is_complex():
        dense = torch.view_as_real(dense.resolve_conj())
    flat = dense.reshape(-1)
    sums, not_finite = torch.zeros(_SUMS, dtype=torch.float64, device="cpu"), 0
    largest = 0.0
    for index, start in enumerate(range(0, len(flat), _CHUNK)):
        chunk = flat[start : start + _CHUNK]
        # Not every accelerator has float64.
        chunk = (chunk if chunk.is_cuda else chunk.cpu()).double()
        # An infinity or a NaN would hide all the other elements in its sum.
        if not chunk.sum().isfinite():
            not_finite += int((~chunk.isfinite()).sum())
            chunk = chunk.nan_to_num(0.0, 0.0, 0.0)
        largest = max(largest, float(chunk.abs().max()))
        if len(flat) <= _SUMS:
            sums = chunk.cpu()
        else:
            sums += _project(chunk, index)
    if not_finite:
        form += f" with {not_finite} elements that are not finite"
    eps = torch.finfo(dense.dtype).eps if dense.is_floating_point() else 0.0
    return Sketch(form, array("d", sums.tolist()), eps, not not_finite, largest)


def _project(chunk: Tensor, index: int) -> Tensor:
    weights = _weights().to(chunk.device)
    weighted = torch.nn.functional.pad(chunk * weights[: len(chunk)], (0, -len(chunk) % _SUMS))
    # All chunks share the weights. One more weight for each sum tells the chunks apart.
    rows = weights.view(-1, _SUMS)
    return (weighted.view(-1, _SUMS).sum(0) * rows[index % len(rows)]).cpu()


@functools.cache
def _weights() -> Tensor:
    """Weights near 1 or -1. Their sizes vary a little, or two elements could swap unnoticed."""
    generator = torch.Generator().manual_seed(0)
    spread = torch.rand(_CHUNK, generator=generator, dtype=torch.float64, device="cpu") - 0.5
    return torch.ones_like(spread).copysign(spread) * (0.9 + 0.4 * spread.abs())
