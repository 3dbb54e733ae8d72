"""Rule 2: the operators that treat each row alone. Each returns None where it cannot defer."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .calls import (
    Call,
    elementwise_input,
    fits_elementwise,
    functions_named,
    is_constant,
    is_ordinary,
)
from .copies import original_or_copy
from .deferred import Deferred, Formula
from .nodes import with_autocast

_WRITABLE = (
    "add sub mul div true_divide pow neg abs square sqrt rsqrt reciprocal exp expm1 log log1p log2 "
    "sin cos erf tanh sigmoid relu clamp clip clamp_min clamp_max masked_fill nan_to_num xlogy lerp"
)
_ELEMENTWISE = functions_named(
    f"{_WRITABLE} where maximum minimum logaddexp gelu silu mish elu selu leaky_relu softplus "
    "hardtanh hardswish logsigmoid eq ne lt le gt ge isfinite isinf isnan logical_not "
    "to cpu type float double half bfloat16 clone __eq__ __ne__ __invert__ __and__ __or__ "
    "__add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __rtruediv__ __neg__ __pow__"
)
_OUT_OF_PLACE = {getattr(Tensor, f"{name}_"): getattr(Tensor, name) for name in _WRITABLE.split()}
_OUT_OF_PLACE[Tensor.__itruediv__] = Tensor.div
_ELEMENTWISE_LOSSES = functional.kl_div, functional.mse_loss
_SOFTMAXES = functions_named("softmax log_softmax")
_RESHAPES = functions_named("view reshape flatten unflatten contiguous")
_VIEWS = functions_named(
    "__getitem__ narrow select squeeze unsqueeze chunk split unbind "
    "transpose swapaxes permute movedim t T mT"
)
_DETACHES = functions_named("detach data")


def defer(call: Call) -> Deferred | tuple[Deferred, ...] | None:
    """A call that changes nothing, as ``float()`` of a float, gives its own argument."""
    function, args, kwargs = call
    if function in _ELEMENTWISE:
        return _elementwise(call)
    if function in _ELEMENTWISE_LOSSES and kwargs["reduction"] == "none":
        is_plain = all(kwargs.get(name) is None for name in ("size_average", "reduce", "weight"))
        return _elementwise(call) if is_plain else None
    if not (args and isinstance(wide := args[0], Deferred)):
        return None
    if function in _SOFTMAXES:
        return _softmax(function, *args, **kwargs)
    if function is Tensor.type_as and isinstance(other := args[-1], Tensor):
        return _elementwise(Call(Tensor.to, (wide, other.device, other.dtype), {}))
    if function is functional.dropout:  # Tiles would draw other random numbers.
        return wide if kwargs["p"] == 0 or not kwargs["training"] else None
    if function in _DETACHES:
        return _rearranged(wide, function, wide.layout, wide.axis, is_view=True, is_detached=True)
    if function is Tensor.__getitem__:
        index = tuple(map(_with_numbers, args[1] if isinstance(args[1], tuple) else (args[1],)))
        if not all(map(_is_basic, index)):
            return select_rows(wide, index)
        call = Call(function, (wide, index), {})
    if function not in _RESHAPES | _VIEWS or (split := call.split()) is None or len(split[1]) > 1:
        return None
    return _reshape(wide, split[0]) if function in _RESHAPES else _view(wide, split[0])


def defer_write(call: Call) -> Deferred | None:
    """What the first argument is after an operator that works in place."""
    function, args, kwargs = call
    if function in _ELEMENTWISE and kwargs.get("inplace"):
        kwargs = {**kwargs, "inplace": False}
    elif (function := _OUT_OF_PLACE.get(function)) is None:  # type: ignore[assignment]
        return None
    if not (args and isinstance(wide := args[0], Deferred) and wide.layout.is_floating_point()):
        return None
    if sum(alias() is not None for alias in wide.aliases) > 1:
        return None
    # A write cannot change whether the DeferredTensor requires grad.
    given = [
        each.anchor if isinstance(each, Deferred) else each for each in (*args, *kwargs.values())
    ]
    is_tracked = torch.is_grad_enabled() and any(getattr(t, "requires_grad", 0) for t in given)
    if is_tracked != (wide.anchor is not None):
        return None
    dtype = wide.layout.dtype
    return _elementwise(Call(lambda *a, **k: function(*a, **k).to(dtype), args, kwargs))


def _elementwise(call: Call) -> Deferred | None:
    if call.kwargs.get("inplace") or (split := call.split()) is None:
        return None
    function, values = split
    wide = next(each for each in values if isinstance(each, Deferred))
    is_cast_like_another = call.function is Tensor.to and len(values) > 1
    if is_cast_like_another or not all(fits_elementwise(each, wide) for each in values):
        return None
    # Remember full-size operands weakly, such as one-hot targets, so that their copies can be given
    # up when the result becomes real.
    originals = [
        weakref.ref(each) if isinstance(each, Tensor) and each.shape == wide.layout.shape else _none
        for each in values
    ]
    values = [each if isinstance(each, Deferred) else each.clone() for each in values]  # rule 1
    inputs = [elementwise_input(each, wide) for each in values]
    empty = [each.no_rows() for each in inputs]
    with torch.no_grad():
        result = function(*empty)
    if result is empty[0]:
        return wide
    if not isinstance(result, Tensor) or result.device != wide.device or result.is_complex():
        return None
    compute, origin = with_autocast(function, wide.device), wide.origin
    copies = [None if isinstance(each, Deferred) else each for each in values]

    def replay(*reals: Tensor) -> Tensor:
        rest = iter(reals)
        tensors = [
            next(rest) if copy is None else original_or_copy(original(), copy, origin)
            for copy, original in zip(copies, originals, strict=True)
        ]
        return compute(*tensors)

    layout = wide.layout.to(result.dtype, copy=True)
    return Deferred(Formula.of(compute, inputs), layout, wide.axis, replay, wide.origin)


def _none() -> None:
    """Stands for a dead weak reference."""


def _softmax(
    function: Callable[..., Tensor],
    wide: Deferred,
    /,
    dim: object = None,
    dtype: torch.dtype | None = None,
    **others: object,
) -> Deferred | None:
    if others.keys() - {"_stacklevel"} or not wide.is_axis(dim):
        return None
    compute = with_autocast(functools.partial(function, dim=-1, dtype=dtype), wide.device)
    replay = with_autocast(functools.partial(function, dim=dim, dtype=dtype), wide.device)
    layout = _on_meta(wide.layout.shape, function(wide.no_rows(), dim=-1, dtype=dtype).dtype)
    return Deferred(Formula.of(compute, [wide]), layout, wide.axis, replay, wide.origin)


def _on_meta(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _rearranged(
    wide: Deferred,
    replay: Callable[[Tensor], Tensor],
    layout: Tensor,
    axis: int,
    rows: Tensor | None = None,
    columns: slice | None = None,
    is_view: bool = False,
    is_detached: bool = False,
) -> Deferred:
    compute = operator.itemgetter((..., columns)) if columns else lambda tile: tile
    formula = Formula.of(compute, [wide], None if rows is None else rows.flatten())
    return Deferred(formula, layout, axis, replay, wide.origin, is_view, is_detached)


def _reshape(wide: Deferred, function: Callable[[Tensor], Tensor]) -> Deferred | None:
    before, axis = wide.layout, wide.axis
    if (after := function(before)) is before:
        return wide
    if after.dtype != before.dtype:
        return None
    if after.shape != before.shape:
        if not wide.has_columns_last or after.shape[-1:] != before.shape[-1:]:
            return None
        axis = after.dim() - 1
    is_view = after.untyped_storage() is before.untyped_storage()
    return _rearranged(wide, function, after, axis, is_view=is_view)


def _with_numbers(part: object) -> object:
    """Turn a slice's tensor bounds into numbers now, as torch's own indexing does."""
    if not isinstance(part, slice):
        return part
    bounds = part.start, part.stop, part.step
    return slice(*(operator.index(each) if is_ordinary(each) else each for each in bounds))


def _is_basic(part: object) -> bool:
    return is_constant(part) and not isinstance(part, (tuple, bool))


def _view(
    wide: Deferred, function: Callable[[Tensor], Tensor | tuple[Tensor, ...]]
) -> Deferred | tuple[Deferred, ...] | None:
    """Defer a view by applying it to two meta tensors, whose offsets number rows and columns."""
    shape, strides = wide.layout.shape, list(_on_meta(wide.leading, torch.int64).stride())
    strides.insert(wide.axis, 0)
    rows = torch.empty_strided(shape, strides, device="meta")
    columns = rows.new_empty_strided(shape, [int(dim == wide.axis) for dim in range(len(shape))])
    views = function(wide.layout), function(rows), function(columns)
    if isinstance(views[0], Tensor):
        return _one_view(wide, function, *views)  # type: ignore[arg-type]
    found = [
        _one_view(wide, lambda real, n=n: function(real)[n], *each)  # type: ignore[misc]
        for n, each in enumerate(zip(*views, strict=True))
    ]
    return None if None in found else tuple(filter(None, found))


def _one_view(
    wide: Deferred,
    replay: Callable[[Tensor], Tensor],
    layout: Tensor,
    rows: Tensor,
    columns: Tensor,
) -> Deferred | None:
    axes = [dim for dim, size in enumerate(layout.shape) if size > 1 and columns.stride(dim)]
    if not axes or not layout.numel():
        return None
    (axis,), start = axes, int(columns.storage_offset())
    step, rows = columns.stride(axis), rows.select(axis, 0)
    part = slice(start, start + step * layout.shape[axis], step)
    is_narrower = layout.shape[axis] < wide.layout.shape[wide.axis]
    numbers = None
    if not (rows.is_contiguous() and rows.numel() == wide.count):
        numbers = torch.arange(wide.count, device=wide.device)
        numbers = numbers.as_strided(rows.shape, rows.stride(), rows.storage_offset())
    return _rearranged(wide, replay, layout, axis, numbers, part if is_narrower else None, True)


def select_rows(wide: Deferred, index: tuple[object, ...]) -> Deferred | None:
    """``wide[mask]``, and any other index with tensors or lists that leaves the columns whole."""
    if not wide.has_columns_last:
        return None
    used = sum(
        part.dim() if isinstance(part, Tensor) and part.dtype is torch.bool else part is not None
        for part in index
    )
    if used == wide.layout.dim() and isinstance(index[-1], slice) and index[-1] == slice(None):
        index, used = index[:-1], used - 1
    if used >= wide.layout.dim() or not all(map(_can_index_rows, index)):
        return None
    rows = torch.arange(wide.count, device=wide.device).view(wide.leading)[index]  # type: ignore[index]
    layout = _on_meta((*rows.shape, wide.layout.shape[-1]), wide.layout.dtype)
    return _rearranged(wide, lambda real: real.flatten(0, -2)[rows], layout, rows.dim(), rows)


def _can_index_rows(part: object) -> bool:
    if isinstance(part, list):
        return all(type(each) is int for each in part)
    if is_ordinary(part):
        return part.dtype in (torch.bool, torch.int64) and part.dim() > 0
    return part is not ... and _is_basic(part)
