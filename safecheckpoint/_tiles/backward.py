"""The autograd nodes of deferred tensors and of their narrowings.

A narrowing's backward normally goes straight to the operands, a tile at a time. But each deferred
tensor has a place in the graph too, its anchor: a tensor of its shape that has one element. Anchors
get no gradient, unless something needs a whole one (rule 4), which then goes from one to the next.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch.wrappers import is_batched, without_torch_function
from .differentiate import differentiate
from .nodes import (
    ALL,
    Node,
    Operands,
    Rows,
    Tile,
    as_recorded,
    float32_or_wider,
    tiles_of,
    widest_weight,
)

Gradients = dict[Node, Tensor]


def anchor_for(
    node: Node,
    operands: Operands,
    anchors: Operands,
    layout: Tensor,
    device: torch.device,
    after: Sequence[Tensor],
) -> Tensor:
    """Make a node's anchor, whose backward runs before that of every tensor in ``after``.

    ``anchors`` has the anchors of the node's inputs.
    """

    def make() -> tuple[Tensor]:
        strides = [0] * layout.dim()
        return (torch.empty_strided(layout.shape, strides, dtype=layout.dtype, device=device),)

    step = _Step(node, operands, anchors)
    anchor: Tensor = _Node.apply(step, make, *operands.values(), *anchors.values(), *after)[0]
    return anchor


def run_in_tiles(
    node: Node, operands: Operands, anchors: Operands, count: int, is_summed: bool
) -> tuple[tuple[Tensor, ...], int]:
    """The results of a node that has ``count`` narrow rows, and the size of its widest tile.

    Of a node with several results, only the first may be differentiable. If the caller will sum
    its rows, their gradients are formed now, so that no matrix product has to run twice.
    """
    step, uses = _Step(node, operands, anchors), node.uses()
    weight = widest_weight(node, operands)
    step.tiles = tiles_of(count, weight)

    def make() -> tuple[Tensor, ...]:
        with as_recorded(weight.device), torch.no_grad():
            empty = _as_tuple(Tile(operands, uses).of(node, slice(0)))
        return tuple(each.new_empty(count, *each.shape[1:]) for each in empty)

    # The operands are saved before any value is computed, so a recompute can stop here.
    results = _Node.apply(step, make, *operands.values(), *anchors.values())
    is_early = is_summed and results[0].requires_grad and _is_worth_it_early(operands, uses, count)
    sums = _Sums(operands, uses, {})
    with as_recorded(weight.device), torch.set_grad_enabled(is_early):
        for rows in step.tiles:
            if is_early:
                values = sums.add_tile(node, rows, results[0].new_ones(()))
            else:
                values = Tile(operands, uses).of(node, rows)
            for result, value in zip(results, _as_tuple(values), strict=True):
                result.detach()[rows] = value.detach()
    step.early = sums.totals if is_early else None
    return results, min(step.tiles[0].stop, count) * len(weight)


def _is_worth_it_early(operands: Operands, uses: Mapping[Node, int], count: int) -> bool:
    weights = [operands[node.inputs[1]] for node in uses if node.is_product]
    # In float16 the gradients would underflow without the loss scale, which only the backward has.
    if any(weight.dtype is torch.float16 for weight in weights):
        return False
    # A weight's gradient is then held beside its copy. Both must fit where the logits would be.
    return all(
        count * weight.itemsize >= weight.shape[1] * (weight.itemsize + 4)
        for weight in weights
        if weight.requires_grad
    )


def _as_tuple(results: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)


class _Step:
    """What one autograd node knows, apart from the operands that it saves."""

    tiles: Sequence[slice] = ()  # none for an anchor
    early: Gradients | None = None  # the gradients of the rows' sum, if the forward formed them

    def __init__(self, node: Node, operands: Operands, anchors: Operands) -> None:
        self.node, self.operands, self.anchors = node, list(operands), list(anchors)

    def gradients(self, operands: Operands, gradient: Tensor) -> Gradients:
        uses, early = self.node.uses(), self.early
        self.early = None  # The early gradients are scaled in place, so serve only once.
        # A graph of the backward would hold every tile anyway, and vmap cannot add in place.
        is_whole = not self.tiles or torch.is_grad_enabled() or is_batched(gradient)
        if is_whole or any(node.is_watched for node in uses):
            return self._whole_gradients(operands, gradient)
        factors = _factors(uses, gradient.device)
        if early is not None and gradient.stride() == (0,) and not factors:
            return {node: total.mul_(gradient[0]) for node, total in early.items()}
        del early
        sums = _Sums(operands, uses, factors)
        with as_recorded(gradient.device):
            for rows in self.tiles:
                sums.add_tile(self.node, rows, gradient[rows])
        return sums.totals

    def _whole_gradients(self, operands: Operands, gradient: Tensor) -> Gradients:
        """The gradients of the node's direct inputs, computed whole instead of in tiles."""
        node, creates_graph = self.node, torch.is_grad_enabled()
        with as_recorded(gradient.device):
            with torch.set_grad_enabled(creates_graph):
                values = {each: Tile(operands, node.uses()).of(each, ALL) for each in node.inputs}
            wanted = {}
            trained = {*self.anchors, *(key for key, t in operands.items() if t.requires_grad)}
            for each in filter(trained.__contains__, values):
                if creates_graph:  # With tied weights, one input depends on another.
                    wanted[each] = values[each] = values[each].view_as(values[each])
                else:
                    wanted[each], values[each] = _from_a_leaf(values[each])
            inputs = [values[each] for each in node.inputs]
            if node.selection is not None:
                inputs = [each[node.selection] for each in inputs]
            result = node.in_shape(_as_tuple(node.compute(*inputs))[0])
            del values, inputs
            found = differentiate(result, [*wanted.values()], gradient, creates_graph)
        pairs = zip(wanted, found, strict=True)
        return {each: each.in_shape(total) for each, total in pairs if total is not None}


def _from_a_leaf(value: Tensor) -> tuple[Tensor, Tensor]:
    """A one-element leaf, and ``value`` attached to it. The leaf does not keep ``value`` alive."""
    leaf = value.new_empty_strided(value.shape, [0] * value.dim(), requires_grad=True)
    return leaf, Attach.apply(leaf, value.detach)


def _factors(uses: Mapping[Node, int], device: torch.device) -> Gradients:
    """The factor by which each node's scaling hooks multiply its gradient, if they change it."""
    factors = {}
    for node in uses:
        if hooks := [hook for reference in node.scalings if (hook := reference()) is not None]:
            factor = one = torch.ones((), device=device)
            for hook in hooks:
                factor = hook(factor)
            if factor is not one:
                factors[node] = factor
    return factors


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, step: _Step, make: Callable[[], tuple[Tensor, ...]], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.step = step
        ctx.save_for_backward(*tensors[: len(step.operands)])
        ctx.set_materialize_grads(False)
        return make()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        step, results = ctx.step, [None] * len(ctx.needs_input_grad)
        if gradient is not None:
            operands = dict(zip(step.operands, ctx.saved_tensors, strict=True))
            with without_torch_function():
                found = step.gradients(operands, gradient)
            nodes = [*step.operands, *step.anchors]
            results[2 : 2 + len(nodes)] = map(found.get, nodes)
        return tuple(results)


class _Sums(Tile):
    """The operands' gradients, added up over the tiles.

    Autograd differentiates what comes after the products. The products' gradients are formed here:
    autograd would allocate a whole weight gradient for each tile, and compute a final product for
    nothing.
    """

    def __init__(self, operands: Operands, uses: Mapping[Node, int], factors: Gradients) -> None:
        super().__init__(operands, uses)
        self.totals: Gradients = {}
        self._factors = factors
        self._leaves: list[tuple[Node, Rows, Tensor]] = []

    def add_tile(self, node: Node, rows: Rows, gradient: Tensor) -> Tensor:
        """Returns the node's rows, or for a product those of its hidden states."""
        result = _as_tuple(self.of(node.inputs[0] if node.is_product else node, rows))[0]
        if node.is_product:
            gradient = self._through_product(node, result, gradient)
        leaves, self._leaves = self._leaves, []
        if result.requires_grad:
            tensors, gradient = [leaf for *_, leaf in leaves], gradient.expand_as(result)
            found = differentiate(result, tensors, gradient)
            for (source, its_rows, _), each in zip(leaves, found, strict=True):
                if each is not None:
                    self._add(source, its_rows, each)
        return result

    def _compute(self, node: Node, rows: Rows) -> Tensor:
        if node.inputs and not node.is_product:
            value = super()._compute(node, rows)
        else:
            with torch.no_grad():
                value = Tile(self.operands, self._uses).of(node, rows).detach()
            if any(self.operands[each].requires_grad for each in node.inputs or [node]):
                leaf, value = _from_a_leaf(value)
                self._leaves.append((node, rows, leaf))
        if (factor := self._factors.get(node)) is not None and value.requires_grad:
            value = value.view_as(value)
            value.register_hook(lambda gradient: gradient * factor)
        return value

    @torch.no_grad()
    def _add(self, node: Node, rows: Rows, gradient: Tensor) -> None:
        if node.is_product:
            product, node = node, node.inputs[0]
            gradient = self._through_product(product, self.operands[node][rows], gradient)
        if (total := self._total(node)) is None:
            return
        if not node.has_rows:
            total += gradient
        elif isinstance(rows, slice):
            total[rows] += gradient
        else:
            total.index_add_(0, rows, gradient)

    @torch.no_grad()
    def _through_product(self, node: Node, hidden: Tensor, gradient: Tensor) -> Tensor:
        """Add to the gradients of the weight and the bias. Returns that of the hidden states."""
        _, weight, *bias = node.inputs
        if bias and (total := self._total(bias[0])) is not None:
            total += gradient.sum(0, dtype=total.dtype)
        if (total := self._total(weight)) is not None:
            if total.dtype == gradient.dtype:
                total.addmm_(gradient.T, hidden)
            else:  # In parts, or each tile would need a temporary as large as the weight.
                for part, columns in zip(total.chunk(4), gradient.T.chunk(4), strict=True):
                    part += columns @ hidden
        is_needed = self.operands.get(node.inputs[0], hidden).requires_grad
        return gradient @ self.operands[weight] if is_needed else gradient

    def _total(self, node: Node) -> Tensor | None:
        """What every tile adds to is summed in float32. Autograd casts it back."""
        if node not in self.totals and (operand := self.operands[node]).requires_grad:
            dtype = operand.dtype if node.has_rows else float32_or_wider(operand.dtype)
            self.totals[node] = torch.zeros_like(operand, dtype=dtype)
        return self.totals.get(node)


class Attach(torch.autograd.Function):
    """Gives what ``make`` returns the place of ``tensor`` in the graph."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, make: Callable[[], Tensor]) -> Tensor:
        ctx.shape = tensor.shape
        ctx.set_materialize_grads(False)
        return make()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        """A result of another shape is a token, which only orders the backward."""
        return (gradient if gradient is not None and gradient.shape == ctx.shape else None), None
