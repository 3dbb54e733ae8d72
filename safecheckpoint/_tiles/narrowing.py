"""Rule 3: the operators that make a wide tensor narrow.

Each tile goes through torch's own operator, and no value is read on the host. A function here
returns None for arguments that it leaves to torch, also so that torch can refuse them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._torch.wrappers import linear, reshaped_as_new
from .backward import run_in_tiles
from .calls import Call, elementwise_input, fits_elementwise, functions_named, is_ordinary
from .deferred import Deferred, Formula, Operand
from .nodes import as_matrix, float32_or_wider, with_autocast, without
from .products import copies_of, dtype_of_product, product_in
from .rowwise import defer, select_rows

_Function = Callable[..., Any]
_REPEATABLE = functions_named("sum mean any all")  # over the columns, and then the rows
_REDUCTIONS = _REPEATABLE | functions_named("logsumexp max min amax amin argmax argmin")
_GATHERS, _TAKES = functions_named("gather"), functions_named("take_along_dim")
_TOP = functions_named("topk")
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}  # torch takes these too


def narrow(call: Call) -> object:
    function, args, kwargs = call
    if (product := product_in(call)) is not None and isinstance(product[0], Deferred):
        return _linear(*product)
    if not (args and isinstance(args[0], Deferred)) or kwargs.get("out") is not None:
        return None
    kwargs = {_NUMPY_NAMES.get(name, name): value for name, value in kwargs.items()}
    if function in _REDUCTIONS:
        return _reduce(function, *args, **kwargs)
    if function in _GATHERS:
        return _gather(*args, **kwargs)
    if function in _TAKES:
        return _take_along_dim(*args, **kwargs)
    if function in _TOP:
        return _topk(*args, **kwargs)
    if function in (functional.cross_entropy, functional.nll_loss):
        return _loss_of_classes(function, *args, **kwargs)
    if function in (functional.kl_div, functional.mse_loss):
        return _elementwise_loss(function, *args, **kwargs)
    return _pick(*args) if function is Tensor.__getitem__ else None


def _run(
    compute: _Function, wide: Deferred, *others: Deferred | Operand, is_summed: bool = False
) -> tuple[Tensor, ...]:
    """The results, with one row for each of the wide tensor's."""
    compute = compute if compute is linear else with_autocast(compute, wide.device)
    node, operands, _ = formula = Formula.of(compute, [wide, *others])
    # A checkpoint would compute the gradients in both of its passes.
    is_summed = is_summed and wide.origin.checkpoint is None
    results, size = run_in_tiles(node, operands, formula.anchors, wide.count, is_summed)
    for parent in formula.parents:
        parent.origin.note_tiled(wide.device, size)
        if results[0].requires_grad and parent.anchor is not None:
            parent.use_anchor()
    return results


def _in_shape(rows: Tensor, wide: Deferred) -> Tensor:
    """Give per-row results the wide tensor's shape, with any remaining columns on its axis."""
    shape = [*wide.leading, *rows.shape[1:]]
    if rows.dim() == 1 or wide.has_columns_last:
        return reshaped_as_new(rows, shape)
    return rows.view(shape).movedim(-1, wide.axis).clone(memory_format=torch.contiguous_format)


def at_once(small: Deferred) -> Tensor:
    """Rule 5: the real tensor, without making real what it stems from."""
    return _in_shape(_run(lambda tile: tile, small)[0], small)


def _is_index(value: object, wide: Deferred) -> bool:
    return is_ordinary(value) and (value.dtype, value.device) == (torch.int64, wide.device)


def _linear(wide: Deferred, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    dtype = dtype_of_product(wide.no_rows(), weight, bias)
    if dtype is None or not wide.has_columns_last or len(weight) >= weight.shape[1]:
        return None
    cast = defer(Call(Tensor.to, (wide, dtype), {}))
    assert isinstance(cast, Deferred)
    return _in_shape(_run(linear, cast, *copies_of(weight, bias, dtype))[0], wide)


def _reduce(
    function: _Function,
    wide: Deferred,
    /,
    dim: object = None,
    keepdim: object = False,
    **others: object,
) -> object:
    if others.keys() - {"dtype"} or (dim is None and function not in _REPEATABLE):
        return None
    rank = wide.layout.dim()
    dims = range(rank) if dim is None else dim if isinstance(dim, (list, tuple)) else [dim]
    rest = [each for each in dims if not wide.is_axis(each)]
    if len(rest) != len(dims) - 1 or (rest and function not in _REPEATABLE):
        return None
    compute = functools.partial(function, dim=-1, keepdim=bool(keepdim or rest), **others)
    results = [_in_shape(each, wide) for each in _run(compute, wide)]
    if rest:
        return function(results[0], dim=tuple(dims), keepdim=keepdim, **others)
    return results[0] if len(results) == 1 else type(compute(wide.no_rows()))(results)


def _topk(
    wide: Deferred,
    /,
    k: int,
    dim: object = -1,
    largest: bool = True,
    sorted: bool = True,
    out: None = None,
) -> object:
    """The result is always sorted, so that the backward's tiles have the forward's order."""
    if not (type(k) is int and wide.is_axis(dim)):
        return None
    values, indices = _run(functools.partial(torch.topk, k=k, largest=largest), wide)
    return torch.return_types.topk((_in_shape(values, wide), _in_shape(indices, wide)))


def _gather(
    wide: Deferred, /, dim: object, index: Tensor, sparse_grad: bool = False, out: None = None
) -> Tensor | None:
    if sparse_grad or not (wide.is_axis(dim) and _is_index(index, wide)):
        return None
    if index.dim() != wide.layout.dim() or without(index.shape, wide.axis) != wide.leading:
        return None
    columns = Operand(as_matrix(index, wide.axis))
    return _in_shape(_run(lambda tile, its: tile.gather(-1, its), wide, columns)[0], wide)


def _take_along_dim(
    wide: Deferred, /, indices: Tensor, dim: object = None, out: None = None
) -> Tensor | None:
    return _gather(wide, dim, _from_the_start(indices, wide)) if _is_index(indices, wide) else None


def _from_the_start(columns: Tensor, wide: Deferred) -> Tensor:
    return columns.where(columns >= 0, columns + wide.layout.shape[wide.axis])


def _pick(wide: Deferred, index: object) -> Tensor | None:
    """``scores[torch.arange(n), labels]``, with a tensor for each dimension."""
    if not (isinstance(index, tuple) and len(index) == wide.layout.dim() > 1):
        return None
    parts = [torch.tensor(p, device=wide.device) if type(p) is range else p for p in index]
    if not all(_is_index(part, wide) for part in parts):
        return None
    *rows, columns = torch.broadcast_tensors(*parts)
    picks = _from_the_start(columns, wide)
    if columns.dim() > 1 and picks.numel() and not any(each.stride(-1) for each in rows):
        rows = [each[..., 0] for each in rows]  # Each row is computed once for all its columns.
    else:
        picks = picks[..., None]
    if rows[0].numel() > wide.count or (selected := select_rows(wide, tuple(rows))) is None:
        return None
    picked = _gather(selected, -1, picks)
    return None if picked is None else reshaped_as_new(picked, columns.shape)


def _loss_of_classes(
    function: _Function,
    wide: Deferred,
    /,
    target: object,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    **smoothing: float,
) -> Tensor | None:
    if not (
        wide.axis == 1
        and (weight is None or (is_ordinary(weight) and not weight.requires_grad))
        and (size_average, reduce) == (None, None)
        and reduction in ("mean", "sum", "none")
    ):
        return None
    weights = [] if weight is None else [Operand(weight, has_rows=False)]
    options = {"ignore_index": ignore_index, "reduction": "none", **smoothing}
    of_rows = functools.partial(function, **options)
    if isinstance(target, Tensor) and _is_index(target, wide):
        if list(target.shape) != wide.leading:
            return None
        inputs, counts = [Operand(target.flatten()), *weights], target != ignore_index
        shares = counts if weight is None else weight[target * counts].where(counts, 0)
        divisor = shares.sum(dtype=float32_or_wider(shares.dtype)) if reduction == "mean" else 1
        return _loss(of_rows, wide, inputs, None if reduction == "none" else divisor, counts.any())
    soft = _of_same_shape(target, wide)
    if function is functional.nll_loss or soft is None or ignore_index >= 0:
        return None
    divisors = {"mean": wide.count, "sum": 1, "none": None}
    return _loss(of_rows, wide, [soft, *weights], divisors[reduction])


def _elementwise_loss(
    function: _Function, wide: Deferred, /, target: object, reduction: str, **others: object
) -> Tensor | None:
    layout = wide.layout
    divisors = {"sum": 1, "mean": layout.numel()}
    divisors |= {"batchmean": len(layout)} if function is functional.kl_div else {}
    if any(others.pop(name, None) is not None for name in ("size_average", "reduce", "weight")):
        return None
    if reduction not in divisors or (given := _of_same_shape(target, wide)) is None:
        return None

    def of_rows(*tiles: Tensor) -> Tensor:
        losses: Tensor = function(*tiles, reduction="none", **others)
        return losses.sum(-1)

    return _loss(of_rows, wide, [given], divisors[reduction])


def _of_same_shape(value: object, wide: Deferred) -> Deferred | Operand | None:
    if not (isinstance(value, (Deferred, Tensor)) and fits_elementwise(value, wide)):
        return None
    is_whole = isinstance(value, Deferred) or value.shape == wide.layout.shape
    return elementwise_input(value, wide) if is_whole and wide.count > 1 else None


def _loss(
    of_rows: _Function,
    wide: Deferred,
    others: Sequence[Deferred | Operand],
    divisor: Tensor | int | None,
    has_targets: Tensor | None = None,
) -> Tensor:
    """Each row's loss if there is no ``divisor``, and otherwise their sum over that."""
    if divisor is None:
        return _in_shape(_run(of_rows, wide, *others)[0], wide)
    with torch.no_grad():
        dtype = of_rows(wide.no_rows(), *(each.no_rows() for each in others)).dtype
    summed = float32_or_wider(dtype)
    losses = _run(lambda *tiles: of_rows(*tiles).to(summed), wide, *others, is_summed=True)
    total = losses[0].sum()
    # With no targets the gradient is zero, even when divided by their count.
    if has_targets is not None:
        total = total.where(has_targets, total.detach())
    return (total / divisor).to(dtype)
