"""Tensors that have a shape and a place in the graph, but no memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T", bound=Tensor)

without_subclasses = torch._C.DisableTorchFunctionSubclass


def make_wrapper(kind: type[T], layout: Tensor, device: torch.device) -> T:
    """A ``kind`` on ``device``, with the shape, strides and dtype of ``layout``."""
    make: Callable[..., T] = Tensor._make_wrapper_subclass  # type: ignore[attr-defined]
    wrapper = make(kind, layout.shape, strides=layout.stride(), dtype=layout.dtype, device=device)
    # An extension that asks for its address then gets an error, and not a null pointer.
    torch._C._set_throw_on_mutable_data_ptr(wrapper)
    return wrapper


def leave_graph() -> None:
    """Make dynamo run the calling function as it is, in place of tracing it."""
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break()


def own_data(tensor: Tensor) -> Tensor:
    """Of an ordinary tensor that ``as_subclass`` has given a wrapper's class."""
    with torch._C._DisableTorchDispatch(), without_subclasses():  # type: ignore[attr-defined]
        return tensor.detach()


def writes_an_argument(operator: Callable[..., object]) -> bool:
    """For an operator as ``__torch_dispatch__`` is given it."""
    return operator._schema.is_mutable  # type: ignore[attr-defined]


def is_batched(tensor: Tensor) -> bool:
    """Whether it stands for several, under either of torch's two kinds of vmap."""
    functorch = torch._C._functorch
    return functorch.is_batchedtensor(tensor) or functorch.is_legacy_batchedtensor(tensor)
