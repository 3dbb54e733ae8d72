"""Tensors: version counters, views, storages, and the insides of wrapper subclasses."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.utils import _pytree

_autograd: Any = torch._C._autograd
tree_map = _pytree.tree_map
tree_leaves = _pytree.tree_leaves

version_of: Callable[[Tensor], int] = attrgetter("_version")
base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")
_NO_DISPATCH = Tensor.__torch_dispatch__


def is_parameter(tensor: Tensor) -> bool:
    """``isinstance(tensor, nn.Parameter)``, without its slow Python check for the usual types."""
    kind = type(tensor)
    return kind is not Tensor and (kind is nn.Parameter or isinstance(tensor, nn.Parameter))


def set_version(tensor: Tensor, version: int) -> None:
    try:
        _autograd._unsafe_set_version_counter((tensor,), (version,))
    except TypeError:  # torch 2.6 takes one tensor
        _autograd._unsafe_set_version_counter(tensor, version)


def copy_all(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Copy each source into its target, with one kernel launch for each device and dtype."""
    groups: dict[object, list[tuple[Tensor, Tensor]]] = {}
    for pair in pairs:
        groups.setdefault((pair[0].device, pair[0].dtype), []).append(pair)
    for group in groups.values():
        torch._foreach_copy_([target for target, _ in group], [source for _, source in group])


def storage_key(storage: torch.UntypedStorage) -> int:
    return storage._cdata


def is_wrapper(tensor: Tensor) -> bool:
    """Whether a subclass runs the operators itself, so that its own storage is a dummy."""
    return type(tensor).__torch_dispatch__ is not _NO_DISPATCH


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def inner_tensor(wrapper: Any) -> Tensor | None:
    """The data inside a wrapper: a DTensor's local shard, a jagged tensor's values.

    A wrapper may support only a few operators, so nothing is ever called on the wrapper itself.
    """
    if hasattr(wrapper, "trigger_wait"):  # a collective's result, perhaps still being written
        return wrapper.trigger_wait()
    if hasattr(wrapper, "__tensor_flatten__"):
        return next(iter(parts_of(wrapper)), None)
    held = [value for value in vars(wrapper).values() if isinstance(value, Tensor)]
    inner = next((tensor for tensor in held if tensor.device == wrapper.device), None)
    if inner is None and wrapper.device.type == torch._C._get_privateuse1_backend_name():
        return wrapper  # On a backend that is written in Python, every tensor is a wrapper.
    return inner


def parts_of(tensor: Any) -> list[Tensor]:
    """The tensors that own a wrapper's or a sparse tensor's memory; empty for a dense tensor."""
    if type(tensor) is not Tensor and hasattr(tensor, "__tensor_flatten__"):
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return [part for part in parts if isinstance(part, Tensor)]
    return [tensor._indices(), tensor._values()] if tensor.is_sparse else []


def raggedness_of(nested: Any) -> tuple[Tensor, Tensor | None, int] | None:
    """The offsets, lengths and ragged dimension of a jagged tensor."""
    if not nested.is_nested or nested.layout is not torch.jagged:
        return None
    return nested.offsets(), nested.lengths(), nested._ragged_idx


def tensor_hooks(tensor: Tensor) -> dict[int, Any] | None:
    return tensor._backward_hooks


def tensor_hook_tables(tensor: Tensor) -> tuple[dict[int, Any] | None, ...]:
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def revived(tensors: Iterable[Any]) -> list[Tensor]:
    """Make tensors from weak references safe to hold. Older releases need ``_fix_weakref``."""
    found = list(tensors)
    for tensor in found:
        if hasattr(tensor, "_fix_weakref"):
            tensor._fix_weakref()
    return found


def is_shared(tensor: Tensor) -> bool:
    """Whether another process can write to a CPU tensor. torch says yes for every CUDA tensor."""
    return tensor.is_cpu and tensor.untyped_storage().is_shared()
