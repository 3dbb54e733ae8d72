"""Reading tensors that may not be readable.

A saved tensor can be sparse, a wrapper around a shard, on the meta device, or a resharded weight
whose storage has been freed. Reading that last kind is a segmentation fault, not an exception.
"""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch import Tensor, nn

from .._torch.devices import accelerator_module
from .._torch.tensors import base_of, inner_tensor, is_fake, is_wrapper

_MAX_SEARCH = 1024
_NO_TENSORS = (nn.Module, type, type(torch), type(lambda: None))


def readable(tensor: Tensor) -> Tensor | None:
    """The dense tensor that holds this one's values on this process, if there is one."""
    if type(tensor) is not Tensor and is_wrapper(tensor):
        if is_fake(tensor):
            return None
        if (inner := inner_tensor(tensor)) is not None:
            return readable(inner)
        if tensor.is_cpu:
            return None
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested:
        return None
    try:
        return tensor if tensor.untyped_storage().nbytes() and not tensor.is_quantized else None
    except RuntimeError:  # some backends have no storage
        return None


def owner_of(tensor: Tensor) -> Tensor:
    base = base_of(tensor)
    return tensor if base is None else base


def has_graph(tensor: Tensor) -> bool:
    """``grad_fn is not None``, which raises for a stale view such as FSDP leaves on its modules."""
    if not tensor.requires_grad:
        return False
    base = base_of(tensor)
    return (base is not None and base.requires_grad) or tensor.grad_fn is not None


def version_witness(tensor: Tensor) -> Tensor:
    """A tensor that counts this one's in-place changes, without its memory where possible."""
    witness = tensor.detach()
    if type(witness) is Tensor and witness.layout is torch.strided and not witness.is_nested:
        witness.data = witness.new_empty(0)
    return witness


def is_capturing() -> bool:
    """Whether the accelerator is recording a graph, during which no value can be read."""
    module = accelerator_module()
    if module is None or not hasattr(module, "is_current_stream_capturing"):
        return False
    return module.is_initialized() and module.is_current_stream_capturing()


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in nested containers and objects, in a repeatable order, within a bound."""
    if isinstance(value, Tensor):
        return [value]
    found, seen, queue = [], set(), collections.deque([value])
    room = _MAX_SEARCH
    while queue:
        item = queue.popleft()
        if id(item) in seen or isinstance(item, _NO_TENSORS):
            continue
        seen.add(id(item))
        if isinstance(item, Tensor):
            found.append(item)
            continue
        for child in _children(item):
            if (room := room - 1) < 0:
                break
            queue.append(child)
    return found


def _children(item: Any) -> Any:
    if isinstance(item, (tuple, list, collections.deque)):
        return item
    if isinstance(item, dict):
        return item.values()
    if hasattr(type(item), "__dataclass_fields__"):
        return [getattr(item, name, None) for name in item.__dataclass_fields__]
    return vars(item).values() if type(item).__dictoffset__ else ()
