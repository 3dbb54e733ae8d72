"""A matrix product with a weight: how programs write one, and whether to defer it (rules 1, 5)."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from .._base.tensors import owner_of
from .._torch.tensors import is_parameter
from .._torch.wrappers import linear
from .calls import Call, functions_named, is_ordinary
from .copies import original_or_copy
from .deferred import Deferred, Formula, Operand
from .nodes import as_matrix, autocast_dtype, float32_or_wider, tile_height
from .origin import LOGITS, Origin

_MATMULS, _ADDMMS = functions_named("matmul __matmul__"), functions_named("addmm")
# At its peak a plain backward holds a wide result, a function of it, and a gradient.
_WIDE_TENSORS_IN_BACKWARD = 3

# The copies of weights that are larger than their results, each with the difference in bytes.
_excesses: list[tuple[weakref.ref[torch.UntypedStorage], int]] = []


def product_in(call: Call) -> tuple[Any, Tensor, Tensor | None] | None:
    """The arguments of the ``linear`` that the call amounts to."""
    function, args, kwargs = call
    if function is linear:
        given = dict(zip(("input", "weight", "bias"), args, strict=False), **kwargs)
        return given["input"], given["weight"], given.get("bias")
    if (function in _MATMULS or function in _ADDMMS) and not kwargs:
        *bias, hidden, matrix = args
        if is_ordinary(matrix) and matrix.dim() == 2 and len(bias) == (function in _ADDMMS):
            return hidden, matrix.T, bias[0] if bias else None
    return None


def dtype_of_product(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype | None:
    """None for operands that are left to torch, also so that it can refuse them."""
    operands = [hidden, weight] if bias is None else [hidden, weight, bias]
    if not (
        all(is_ordinary(each) and each.is_floating_point() for each in operands)
        and len({each.device for each in operands}) == 1
        and hidden.dim() >= weight.dim() == 2
        and weight.shape[1] == hidden.shape[-1] > 0
        and (bias is None or bias.shape == weight.shape[:1])
    ):
        return None
    lower = autocast_dtype(hidden.device)
    dtypes = {
        each.dtype if each.dtype is torch.float64 else lower or each.dtype for each in operands
    }
    return dtypes.pop() if len(dtypes) == 1 else None


def copies_of(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> list[Operand]:
    """Copy the weight and the bias, so no later write, freeze or sharding affects them (rule 1)."""
    given = [weight] if bias is None else [weight, bias]
    return [Operand(each.to(dtype, copy=True), has_rows=False) for each in given]


def lowers_the_peak(hidden: Tensor, weight: Tensor, dtype: torch.dtype, origin: Origin) -> bool:
    """Rule 5. An MLP's answer depends on shapes alone, so that a recompute gets the same one."""
    columns, width = weight.shape
    rows, is_mlp = hidden.numel() // width, origin.purpose is not LOGITS
    has_backward = is_mlp or (
        torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    )
    saved = max(rows - tile_height(rows, weight), 0) * columns * dtype.itemsize
    cost = (weight.numel() + hidden.numel()) * dtype.itemsize
    if has_backward:
        saved *= _WIDE_TENSORS_IN_BACKWARD
    if is_mlp or (has_backward and weight.requires_grad):
        # The weight's gradient: one narrowing's sum over its tiles, and autograd's total of those.
        cost += weight.numel() * (float32_or_wider(dtype).itemsize + dtype.itemsize)
    if is_mlp:  # The layer that narrows it again costs as much.
        return 2 * cost < saved
    # A program may keep many results, or many losses until one backward.
    _excesses[:] = [(copy, size) for copy, size in _excesses if copy() is not None]
    return cost + sum(size for _, size in _excesses) < saved


def defer_product(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, origin: Origin
) -> Deferred:
    rows, copies = hidden.to(dtype, copy=True), copies_of(weight, bias, dtype)
    layout = torch.empty(*hidden.shape[:-1], len(weight), dtype=dtype, device="meta")
    copy, *biases = (each.tensor for each in copies)
    if origin.purpose is LOGITS and copy.nbytes > layout.nbytes:
        _excesses.append((weakref.ref(copy.untyped_storage()), copy.nbytes - layout.nbytes))
    original = weight if is_parameter(owner_of(weight)) else None

    def replay() -> Tensor:
        return linear(rows, original_or_copy(original, copy, origin), *biases)

    formula = Formula.of(linear, [Operand(as_matrix(rows, rows.dim() - 1)), *copies])
    return Deferred(formula, layout, layout.dim() - 1, replay, origin)
