"""``cross_entropy`` of logits that exist only one tile of rows at a time.

Each tile goes through torch's own ``cross_entropy``. For a sum or a mean, the tile's share of the
gradients is formed at once, and the backward only scales the total. So no matrix product runs
twice. In the other cases the backward computes the tiles again. No value is read on the host.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .. import _report
from .._torch.wrappers import is_batched
from .formula import Formula, Product, autocast_dtype, own_graph

# Every tile reads the whole weight and adds to its whole gradient, so few tiles are quickest.
_FEWEST_TILES, _FEWEST_ROWS = 8, 64
_LARGEST_TILE = 2**27  # elements

Gradients = list[Tensor | None]  # one for each operand of a formula


class Criterion(NamedTuple):
    """The arguments of ``cross_entropy`` that are not tensors."""

    ignore_index: int
    reduction: str
    label_smoothing: float
    dtype: torch.dtype  # in which it is computed

    def of_rows(self, logits: Tensor, target: Tensor, weight: Tensor | None) -> Tensor:
        return functional.cross_entropy(
            logits.to(self.dtype),
            target,
            weight,
            ignore_index=self.ignore_index,
            reduction="none",
            label_smoothing=self.label_smoothing,
        )

    def divisor(self, target: Tensor, weight: Tensor | None) -> Tensor:
        dtype = _wide(self.dtype)
        if self.reduction != "mean":
            return target.new_ones((), dtype=dtype)
        counts = target != self.ignore_index
        shares = counts if weight is None else weight[target * counts].where(counts, 0)
        return shares.sum(dtype=dtype)


def tiled_cross_entropy(
    formula: Formula,
    logits: Tensor,
    /,
    target: object,
    weight: object = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    """The loss, or None for arguments that are left to torch, also so that it can refuse them."""
    rows = formula.rows
    if not (
        formula.axis == 1
        and rows.numel() > 0
        and type(target) is Tensor
        and (target.dtype, target.shape, target.device) == (torch.int64, rows.shape, rows.device)
        and (weight is None or (isinstance(weight, Tensor) and not weight.requires_grad))
        and (size_average, reduce) == (None, None)
        and reduction in ("mean", "sum", "none")
    ):
        return None
    dtype = logits.dtype
    if autocast_dtype(rows.device) is not None:
        dtype, weight = _wide(dtype), None if weight is None else weight.to(_wide(weight.dtype))
    criterion = Criterion(ignore_index, reduction, label_smoothing, dtype)
    # In float16 the gradients would underflow without the loss scale, which only the backward has.
    dtypes = {logits.dtype, *(product.weight.dtype for product in formula.products)}
    # Each such loss holds a weight's gradient until its backward, so it must save more than that.
    trained = [product.weight for product in formula.products if product.weight.requires_grad]
    is_worth_it = all(rows.numel() >= each.shape[1] for each in trained)
    is_early = reduction != "none" and torch.float16 not in dtypes and is_worth_it
    flat = rows.flatten(), target.flatten(), weight
    loss = _TiledLoss.apply(criterion, formula.combine, is_early, *flat, *formula.operands)
    return loss.view(rows.shape).clone() if reduction == "none" else loss


class _TiledLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        criterion, combine, is_early, *tensors = arguments
        ctx.criterion, ctx.combine = criterion, combine
        ctx.save_for_backward(*tensors)
        rows, target, weight, *operands = tensors
        formula, divisor = Formula(operands, combine, rows, 1), criterion.divisor(target, weight)
        scale = divisor.reciprocal() if is_early else None
        losses, gradients = _run_tiles(formula, criterion, target, weight, scale)
        ctx.gradients = gradients if is_early else None
        if criterion.reduction == "none":
            return losses
        return (losses.sum(dtype=divisor.dtype) / divisor).to(losses.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, target, weight, *operands = ctx.saved_tensors
        criterion, formula = ctx.criterion, Formula(operands, ctx.combine, rows, 1)
        # They are scaled in place and given away, so a later backward has to form them anew.
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is not None and not (torch.is_grad_enabled() or is_batched(gradient)):
            # If all rows are ignored, the caller may have divided by their count of zero.
            factor = gradient.where((target != criterion.ignore_index).any(), 0)
            gradients = [None if each is None else each.mul_(factor) for each in gradients]
        else:
            divisor = criterion.divisor(target, weight)
            scale = gradient.to(divisor.dtype) / divisor
            # A graph of the backward would hold every tile anyway, and vmap cannot add in place.
            if torch.is_grad_enabled() or is_batched(gradient):
                gradients = formula.pull_back(
                    scale.to(criterion.dtype).expand(len(rows)),
                    lambda logits: criterion.of_rows(logits, target, weight),
                )
            else:
                _, gradients = _run_tiles(formula, criterion, target, weight, scale)
        return *[None] * (len(ctx.needs_input_grad) - len(gradients)), *gradients


def _run_tiles(
    formula: Formula,
    criterion: Criterion,
    target: Tensor,
    weight: Tensor | None,
    scale: Tensor | None,
) -> tuple[Tensor, Gradients]:
    """Each row's loss. With ``scale``, the gradient of those, also the operands' gradients."""
    products, count = formula.products, len(target)
    sums = [] if scale is None else [_Sums(product) for product in products]
    losses = target.new_empty(count, dtype=criterion.dtype)

    def run(tile: slice) -> None:
        rows = formula.rows[tile]
        with torch.no_grad():
            parts = [product.at(rows).requires_grad_(scale is not None) for product in products]
        loss = criterion.of_rows(formula.combine(parts), target[tile], weight)
        losses[tile] = loss.detach()
        if scale is not None:
            gradients = torch.autograd.grad(loss, parts, scale.to(loss.dtype).expand(count)[tile])
            for each, gradient in zip(sums, gradients, strict=True):
                each.add(rows, gradient)

    classes = len(products[0].weight)
    least = min(_FEWEST_ROWS, products[0].weight.shape[1], count)
    height = min(max(math.ceil(count / _FEWEST_TILES), least), math.ceil(_LARGEST_TILE / classes))
    _report.note_logits(target.device, height * classes)
    with own_graph(target.device):
        for start in range(0, count, height):
            run(slice(start, start + height))
    return losses, [gradient for each in sums for gradient in each.totals()]


class _Sums:
    """The gradients of one product's operands, summed over the tiles in float32 or better."""

    def __init__(self, product: Product) -> None:
        self.product = product
        self.hidden, self.weight, self.bias = (
            operand.new_zeros(operand.shape, dtype=_wide(operand.dtype))
            if operand is not None and operand.requires_grad
            else None
            for operand in product
        )

    def totals(self) -> Sequence[Tensor | None]:
        """Autograd casts each to the dtype of its operand."""
        return self.hidden, self.weight, self.bias

    @torch.no_grad()
    def add(self, rows: Tensor, gradient: Tensor) -> None:
        if self.hidden is not None:
            self.hidden[rows] = (gradient @ self.product.weight).to(self.hidden.dtype)
        if self.bias is not None:
            self.bias += gradient.sum(0, dtype=self.bias.dtype)
        if self.weight is None:
            return
        hidden = self.product.hidden[rows]
        if self.weight.dtype == gradient.dtype:
            self.weight.addmm_(gradient.T, hidden)
        else:  # In parts, or each tile would need a temporary as large as the weight.
            parts = zip(self.weight.chunk(4), gradient.T.chunk(4), strict=True)
            for total, part in parts:
                total += part @ hidden


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
