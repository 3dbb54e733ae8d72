"""Tensors that have a shape and a place in the graph, but no memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .compiler import starts_no_graph

T = TypeVar("T", bound=Tensor)

without_subclasses = torch._C.DisableTorchFunctionSubclass
without_torch_function = torch._C.DisableTorchFunction
# The function that ``__torch_function__`` receives, even if a library has replaced ``F.linear``.
linear: Callable[..., Tensor] = torch._C._nn.linear

_FUNCTION_BASE: Any = torch.autograd.function._SingleLevelFunction
_NATIVE_APPLY = vars(torch._C._FunctionBase)["apply"]
# From torch 2.14, ``Function.apply`` is the native method itself, and runs no Python on its way.
BOUND_APPLY_ESCAPES = vars(torch.autograd.Function)["apply"] is _NATIVE_APPLY


def make_wrapper(kind: type[T], layout: Tensor, device: torch.device, refusal: str) -> T:
    """A ``kind`` on ``device``, with the shape, strides and dtype of ``layout``."""
    make: Callable[..., T] = Tensor._make_wrapper_subclass  # type: ignore[attr-defined]
    wrapper = make(kind, layout.shape, strides=layout.stride(), dtype=layout.dtype, device=device)
    # An extension that asks for the wrapper's data pointer then gets an error, not a null pointer.
    torch._C._set_throw_on_mutable_data_ptr(wrapper)
    # Only a build for CUDA or ROCm can refuse a read-only address too.
    if refuse := getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None):
        with without_subclasses():
            refuse(wrapper.untyped_storage()._cdata, refusal)
    return wrapper


def set_apply(wrapper: Callable[..., object] | None) -> None:
    """Send each ``Function.apply`` to ``wrapper(apply, kind, *args)``, or with None stop that.

    Programs keep bound methods, as in ``fused = Fused.apply``. Such a method calls its base class's
    ``apply``, and so still reaches the wrapper, unless ``BOUND_APPLY_ESCAPES``.
    """
    owner: Any = torch.autograd.Function if BOUND_APPLY_ESCAPES else _FUNCTION_BASE

    @starts_no_graph
    def apply(kind: type, /, *args: object, **kwargs: object) -> object:
        return wrapper(super(_FUNCTION_BASE, kind).apply, kind, *args, **kwargs)  # type: ignore[misc]

    if wrapper is not None:
        owner.apply = classmethod(apply)
    elif BOUND_APPLY_ESCAPES:
        owner.apply = _NATIVE_APPLY
    else:
        del owner.apply


def reshaped_as_new(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Reshape a tensor that nothing else uses. The result is no view, so it can be written to."""
    result: Tensor = torch.ops.aten._unsafe_view.default(tensor, shape)
    return result


@functools.cache
def before_set_data(real_of: Callable[[Tensor], Tensor | None]) -> object:
    """From now on ``tensor.data = wrapper`` takes the memory of ``real_of(wrapper)``, if any.

    Otherwise the assignment would take the wrapper's null pointer. No hook of a subclass sees the
    assignment, but it first calls ``_has_compatible_shallow_copy_type``, so that operator gets a
    kernel. The kernel's dispatch key is set only for ``__torch_dispatch__`` subclasses and modes.
    """
    operator = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(tensor: Tensor, source: Tensor) -> object:
        with without_torch_function():
            real = real_of(source)
            with torch._C._DisableTorchDispatch():  # type: ignore[attr-defined]
                if real is not None:
                    source.data = real.data
                return operator.decompose(tensor, source)

    library = torch.library.Library("aten", "IMPL")
    library.impl(operator, kernel, "PythonTLSSnapshot")
    return library  # The kernel stays registered while functools.cache holds the library.


def is_ddp_sink(kind: type) -> bool:
    """Whether this is the Function through which DDP passes all outputs, changing none of them."""
    return kind is torch.nn.parallel.distributed._DDPSink


def leave_graph() -> None:
    """Make dynamo run the calling function as it is, in place of tracing it."""
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break()


def own_data(tensor: Tensor) -> Tensor:
    """The data of an ordinary tensor to which ``as_subclass`` has given a wrapper's class."""
    with torch._C._DisableTorchDispatch(), without_subclasses():  # type: ignore[attr-defined]
        return tensor.detach()


def writes_an_argument(operator: Callable[..., object]) -> bool:
    """Whether an operator, as passed to ``__torch_dispatch__``, mutates an argument."""
    return operator._schema.is_mutable  # type: ignore[attr-defined]


def is_batched(tensor: Tensor) -> bool:
    """Whether the tensor is batched by vmap, either functorch's or the legacy one."""
    functorch = torch._C._functorch
    return functorch.is_batchedtensor(tensor) or functorch.is_legacy_batchedtensor(tensor)
