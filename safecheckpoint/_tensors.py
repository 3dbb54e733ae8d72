"""Reading tensors that may not be readable.

A saved tensor can be sparse, a wrapper around a shard, on the meta device, or a resharded weight
whose storage has been freed. Reading that last kind is a segmentation fault, not an exception.
"""

from __future__ import annotations

import collections
import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

from . import _torch

SAMPLE_SIZE = 64
_MAX_SEARCH = 1024
_NO_TENSORS = (nn.Module, type, type(torch), type(lambda: None))


def readable(tensor: Tensor) -> Tensor | None:
    """The dense tensor that holds this one's values on this process, if there is one."""
    if type(tensor) is not Tensor and _torch.is_wrapper(tensor):
        if _torch.is_fake(tensor):
            return None
        if (inner := _torch.inner_tensor(tensor)) is not None:
            return readable(inner)
        if tensor.is_cpu:
            return None
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested:
        return None
    try:
        return tensor if tensor.untyped_storage().nbytes() and not tensor.is_quantized else None
    except RuntimeError:  # some backends have no storage
        return None


def pick(tensor: Tensor) -> Tensor | None:
    """Up to SAMPLE_SIZE evenly spread elements, whatever the strides. The result may be a view."""
    if type(tensor) is Tensor and not tensor.is_meta:
        try:  # the usual case, at once: as_strided refuses what is not dense, and freed storage
            if tensor.is_contiguous():
                return tensor.as_strided(*_spread(tensor.numel()))
        except RuntimeError:
            pass
    data = readable(tensor)
    if data is None:
        return None
    (count,), (step,) = _spread(data.numel())
    if data.is_contiguous():
        return data.as_strided((count,), (step,))
    try:
        return data.take(_positions(count, step, data.device))
    except RuntimeError:  # take() lacks the 8-bit floats
        return data.contiguous().as_strided((count,), (step,))


@functools.lru_cache(maxsize=1024)
def _spread(length: int) -> tuple[tuple[int], tuple[int]]:
    """The size and the stride of a sample."""
    if length <= SAMPLE_SIZE:
        return (length,), (1,)
    # A step that shared a factor with the shape would meet the same few columns again and again.
    step = -(-length // SAMPLE_SIZE)
    while math.gcd(step, length) != 1:
        step += 1
    return ((length - 1) // step + 1,), (step,)


@functools.lru_cache(maxsize=1024)
def _cpu_positions(count: int, step: int) -> Tensor:
    return torch.arange(0, count * step, step, device="cpu")


def _positions(count: int, step: int, device: torch.device) -> Tensor:
    if device.type == "cpu":
        return _cpu_positions(count, step)
    # Not cached: another stream could read it before the one that fills it has run.
    return torch.arange(0, count * step, step, device=device)


def as_bytes(tensor: Tensor) -> Tensor:
    dense = tensor.resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def same_values(first: Tensor, second: Tensor) -> bool:
    """Equality that holds for NaN too. It would synchronise an accelerator."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if first.element_size() > 1:
        if torch.equal(first, second):
            return True
        if torch.equal(first, first):  # no NaN
            return False
    return torch.equal(as_bytes(first), as_bytes(second))


def owner_of(tensor: Tensor) -> Tensor:
    base = _torch.base_of(tensor)
    return tensor if base is None else base


def has_graph(tensor: Tensor) -> bool:
    """``grad_fn is not None``, which raises for a stale view such as FSDP leaves on its modules."""
    if not tensor.requires_grad:
        return False
    base = _torch.base_of(tensor)
    return (base is not None and base.requires_grad) or tensor.grad_fn is not None


def version_witness(tensor: Tensor) -> Tensor:
    """A tensor that counts this one's in-place changes, without its memory where possible."""
    witness = tensor.detach()
    if type(witness) is Tensor and witness.layout is torch.strided and not witness.is_nested:
        witness.data = witness.new_empty(0)
    return witness


def is_capturing() -> bool:
    """Whether the accelerator is recording a graph, during which no value can be read."""
    module = _torch.accelerator_module()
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
