"""Reading tensors that may not be readable, and finding tensors in containers.

A tensor can be sparse, a wrapper around a shard, on the meta device, a resharded weight whose
storage has been freed, or a window on a file that has been closed. Reading the last two kinds is a
segmentation fault, not an exception, so every read and write asks here first.
"""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Container, Iterable

import torch
from torch import Tensor, nn

from .._torch.devices import accelerator_module
from .._torch.tensors import base_of, inner_tensor, is_fake, is_wrapper, parts_of, storage_key
from .objects import is_a
from .parts import parts
from .raw import is_mapped, span_length

# A storage: its device, its identity and its size in bytes. A freed storage's identity may be
# reused, but with the size in the key a total is still right.
StorageKey = tuple[torch.device, int, int]

_MAX_SEARCH = 1024
_NO_TENSORS = (nn.Module, type, type(torch), type(lambda: None))
_INTEGERS = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}


def readable(tensor: Tensor) -> Tensor | None:
    """The dense tensor that holds this one's values on this process, if there is one."""
    if type(tensor) is not Tensor and is_wrapper(tensor):
        inner = None if is_fake(tensor) else inner_tensor(tensor)
        if inner is not tensor:
            return None if inner is None else readable(inner)
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested:
        return None
    dtype = tensor.dtype
    if not (dtype.is_floating_point or dtype in _INTEGERS or dtype.is_complex):
        return None  # The packed and quantised dtypes have next to no kernels.
    return None if is_freed(tensor) else tensor


def is_dense(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor or parameter, with a storage of its own."""
    is_ordinary = type(tensor) is Tensor or type(tensor) is nn.Parameter
    return is_ordinary and tensor.layout is torch.strided and not tensor.is_nested


def is_freed(tensor: Tensor) -> bool:
    """Whether a strided tensor's storage is too small for it, as after ``resize_(0)``."""
    try:
        size = tensor.untyped_storage().nbytes()
    except RuntimeError:  # Some backends have no storage.
        return True
    if not tensor.numel():
        return False
    length = tensor.numel() if tensor.is_contiguous() else span_length(tensor)
    return (int(tensor.storage_offset()) + length) * tensor.element_size() > size


def is_borrowed(data: Tensor) -> bool:
    """Whether a CPU tensor's memory may belong to something else: numpy, or a mapped file."""
    return data.is_cpu and not data.untyped_storage().resizable()


def safely_readable(tensor: Tensor) -> Tensor | None:
    """``readable`` for a tensor that no operator has just used, whose owner may have let it go."""
    data = readable(tensor)
    if data is not None and data.numel() and is_borrowed(data):
        storage = data.untyped_storage()
        if not (
            is_mapped(data.data_ptr()) and is_mapped(storage.data_ptr() + storage.nbytes() - 1)
        ):
            return None
    return data


def owner_of(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or else itself."""
    base = base_of(tensor)
    return tensor if base is None else base


def has_graph(tensor: Tensor) -> bool:
    """``grad_fn is not None``, which raises for a stale view such as FSDP leaves on its modules."""
    if not tensor.requires_grad:
        return False
    base = base_of(tensor)
    return (base is not None and base.requires_grad) or tensor.grad_fn is not None


def is_computed(value: object) -> bool:
    """Whether ``value``, which may be of any type, is a tensor with a graph."""
    return is_a(value, Tensor) and has_graph(value)


def version_counter_of(tensor: Tensor) -> Tensor:
    """A tensor that counts this one's in-place changes, without its memory where possible."""
    counter = tensor.detach()
    if type(counter) is Tensor and counter.layout is torch.strided and not counter.is_nested:
        counter.data = _nothing(counter.dtype, counter.device)
    return counter


@functools.cache
def _nothing(dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device=device)


def storages_of(tensors: Iterable[Tensor]) -> set[StorageKey]:
    """The memory behind some tensors, each storage once."""
    found: set[StorageKey] = set()
    for tensor in tensors:
        if parts := parts_of(tensor):
            found |= storages_of(parts)
            continue
        try:
            storage = tensor.untyped_storage()
            found.add((tensor.device, storage_key(storage), storage.nbytes()))
        except RuntimeError:  # The layout or the backend has no storage.
            found.add((tensor.device, id(tensor), tensor.numel() * tensor.element_size()))
    return found


def memory_key(tensor: Tensor) -> int:
    """Tells one storage from another, for as long as both live."""
    return id(_memory_of(tensor))


def memory_keys(tensors: Iterable[Tensor]) -> Container[int]:
    """The ``memory_key`` of each tensor. A freed storage's key drops out, as it may be reused."""
    return weakref.WeakValueDictionary({id(each): each for each in map(_memory_of, tensors)})


def _memory_of(tensor: Tensor) -> object:
    """torch keeps one Python object for a storage, for as long as that storage lives."""
    if type(tensor) is not Tensor and (inner := parts_of(tensor)):
        return _memory_of(inner[0])
    try:
        return tensor.untyped_storage()
    except (RuntimeError, ValueError):  # The tensor has no storage, or is lazy.
        return tensor


def total_bytes(storages: Iterable[StorageKey]) -> int:
    return sum(size for _, _, size in storages)


def by_device(storages: Iterable[StorageKey]) -> collections.Counter[torch.device]:
    """The bytes on each device."""
    sizes: collections.Counter[torch.device] = collections.Counter()
    for device, _, size in storages:
        sizes[device] += size
    return sizes


def is_capturing() -> bool:
    """Whether the accelerator is recording a graph, during which no value can be read."""
    module = accelerator_module()
    if module is None or not hasattr(module, "is_current_stream_capturing"):
        return False
    return module.is_initialized() and module.is_current_stream_capturing()


def tensors_in(value: object) -> list[Tensor]:
    """The tensors in nested containers and objects, in a repeatable order, within a bound."""
    if is_a(value, Tensor):
        return [value]
    found, seen, queue = [], set(), collections.deque([value])
    room = _MAX_SEARCH
    while queue:
        item = queue.popleft()
        if id(item) in seen or is_a(item, _NO_TENSORS):
            continue
        seen.add(id(item))
        if is_a(item, Tensor):
            found.append(item)
            continue
        for child in _children(item):
            if (room := room - 1) < 0:
                break
            queue.append(child)
    return found


def _children(item: object) -> Iterable[object]:
    return () if is_a(item, set) else (part for _, part in parts(item))  # A set has no order.
