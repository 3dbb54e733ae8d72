"""A call as ``__torch_function__`` is given it, with a ``Deferred`` for each deferred argument."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn import functional

from .deferred import Deferred, Operand
from .nodes import as_matrix

_ORDINARY = Tensor, nn.Parameter  # A subclass may be sharded or quantised.
_CONSTANTS = (numbers.Real, str, torch.dtype, torch.device, type(...), type(None))


def functions_named(names: str) -> set[object]:
    """As ``__torch_function__`` is given them: torch's functions, methods and properties."""
    owners = torch, Tensor, functional
    found = [getattr(owner, name, None) for name in names.split() for owner in owners]
    return {each if callable(each) else getattr(each, "__get__", None) for each in found} - {None}


def is_ordinary(value: object) -> TypeGuard[Tensor]:
    return (
        isinstance(value, Tensor)
        and type(value) in _ORDINARY
        and value.layout is torch.strided
        and not (value.is_nested or value.is_meta or value.is_complex())
    )


def is_constant(value: object) -> bool:
    """Whether the value is immutable. A tensor, even as a slice bound, could change meanwhile."""
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    return (
        all(map(is_constant, value)) if isinstance(value, tuple) else isinstance(value, _CONSTANTS)
    )


class Call(NamedTuple):
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def split(self) -> tuple[Callable[..., Tensor], list[Deferred | Tensor]] | None:
        """Split the call into a function that holds no tensor, and the tensors to pass to it.

        None if another argument is not a constant.
        """
        function, names = self.function, list(self.kwargs)
        given = *self.args, *self.kwargs.values()
        values: list[Any] = [tuple(value) if type(value) is list else value for value in given]
        places = [n for n, value in enumerate(values) if isinstance(value, (Deferred, Tensor))]
        tensors, count = [values[n] for n in places], len(self.args)
        constants = [None if n in places else value for n, value in enumerate(values)]
        if not all(map(is_constant, constants)) or "out" in names:
            return None

        def run(*others: Tensor) -> Tensor:
            filled = dict(enumerate(constants)) | dict(zip(places, others, strict=True))
            keywords = {name: filled[count + n] for n, name in enumerate(names)}
            result: Tensor = function(*(filled[n] for n in range(count)), **keywords)
            return result

        return run, tensors


def fits_elementwise(value: object, wide: Deferred) -> bool:
    """Whether an elementwise operator on both gives a result of the wide one's shape."""
    shape = wide.layout.shape
    if isinstance(value, Deferred):
        return (value.layout.shape, value.axis, value.device) == (shape, wide.axis, wide.device)
    if not (is_ordinary(value) and value.dim() <= len(shape)):
        return False
    is_here = value.device == wide.device or (value.is_cpu and not value.dim())
    sizes = zip(reversed(value.shape), reversed(shape), strict=False)
    return is_here and all(size in (1, wanted) for size, wanted in sizes)


def elementwise_input(value: Deferred | Tensor, wide: Deferred) -> Deferred | Operand:
    if isinstance(value, Deferred):
        return value
    if not value.dim():  # Keep a 0-dim tensor 0-dim: type promotion treats it differently.
        return Operand(value, has_rows=False)
    shape = list(wide.layout.shape)
    value = value[(None,) * (len(shape) - value.dim())]
    shape[wide.axis] = value.shape[wide.axis]
    if value.numel() == shape[wide.axis]:
        return Operand(value.reshape(1, -1), has_rows=False)
    return Operand(as_matrix(value.expand(shape), wide.axis))
