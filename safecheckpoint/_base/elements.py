"""A tensor's elements, all of them or an evenly spread few.

An ordinary CPU tensor is read straight from its storage. torch's operators give the same elements,
but in a small region they would add up to a tenth to the step.
"""

from __future__ import annotations

import ctypes
import functools
import math
import operator
import struct
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._torch.modes import bare_kernels
from .tensors import readable

SAMPLE_SIZE = 64

# Values on the CPU. As bytes they are cheap to hold and to compare, and NaN equals NaN.
Piece = tuple[torch.dtype, bytes]
# What sampling gives: a tensor on an accelerator, and None where there are no values to read.
Found = Piece | Tensor | None

_WORDS: dict[int, Any] = {
    1: ctypes.c_uint8, 2: ctypes.c_uint16, 4: ctypes.c_uint32, 8: ctypes.c_uint64,
}  # fmt: skip
# The dtypes that are read from storage. Each has one array type for every length, and a view of
# that is cut to the storage's size before anything is read.
_ARRAYS = {
    dtype: _WORDS[dtype.itemsize] * (sys.maxsize // dtype.itemsize)
    for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64,
                  torch.int32, torch.uint8, torch.bool)
}  # fmt: skip


def sample_of(tensor: Tensor) -> Found:
    """A few elements. If they come as a tensor, that may be a view."""
    if (raw := pick_bytes(tensor)) is not None:
        return tensor.dtype, raw
    with bare_kernels():
        piece = pick(tensor)
        return (piece.dtype, bytes_of(piece)) if piece is not None and piece.is_cpu else piece


def pick(tensor: Tensor) -> Tensor | None:
    """Up to SAMPLE_SIZE evenly spread elements, whatever the strides. The result may be a view."""
    if (data := readable(tensor)) is None:
        return None
    length = data.numel()
    step = _step(length)
    if not data.is_contiguous():
        try:
            return data.take(torch.arange(0, length, step, device=data.device))
        except RuntimeError:  # take() lacks the 8-bit floats
            data = data.contiguous()
    return data.as_strided((len(range(0, length, step)),), (step,))


def pick_bytes(tensor: Tensor) -> bytes | None:
    """The bytes of ``pick(tensor)``, or None if it is not an ordinary CPU tensor."""
    if (memory := _memory_of(tensor)) is None:
        return None
    if tensor.is_contiguous():
        length = tensor.numel()
        return memory[: length : _step(length)].tobytes()
    return _gatherer(tensor.shape, tensor.stride(), memory.format[-1])(memory)


def bytes_of(tensor: Tensor) -> bytes:
    """Every element of a dense tensor. It would synchronise an accelerator."""
    if tensor.is_contiguous() and (memory := _memory_of(tensor)) is not None:
        return memory[: tensor.numel()].tobytes()
    contents = bytearray(tensor.nbytes)
    if contents:
        dense = tensor.resolve_conj().resolve_neg().contiguous()
        flat = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
        torch.frombuffer(contents, dtype=torch.uint8).copy_(flat.cpu())
    return bytes(contents)


def same_values(first: Tensor, second: Tensor) -> bool:
    """Equality bit for bit, which holds for NaN too."""
    same_kind = first.shape == second.shape and first.dtype == second.dtype
    return same_kind and bytes_of(first) == bytes_of(second)


def _memory_of(tensor: Tensor) -> memoryview | None:
    """An ordinary CPU tensor's storage, from its first element on. Hold the tensor meanwhile."""
    if type(tensor) is not Tensor or not tensor.is_cpu or tensor.is_nested or tensor.is_neg():
        return None
    if (array := _ARRAYS.get(tensor.dtype)) is None:
        return None
    try:
        storage = tensor.untyped_storage()
        address, size = storage.data_ptr(), storage.nbytes()
    except RuntimeError:  # sparse, or a functional wrapper
        return None
    if not address or not size:  # freed
        return None
    memory = memoryview(array.from_address(address))
    return memory[tensor.storage_offset() : size // memory.itemsize]


@functools.lru_cache(maxsize=1024)
def _step(length: int) -> int:
    """One that shared a factor with the shape would meet the same few columns again and again."""
    step = max(-(-length // SAMPLE_SIZE), 1)
    while length and math.gcd(step, length) != 1:
        step += 1
    return step


@functools.lru_cache(maxsize=1024)
def _gatherer(
    shape: torch.Size, strides: tuple[int, ...], code: Any
) -> Callable[[memoryview], bytes]:
    """Reads the sample of a tensor that is not contiguous, and so has at least two elements."""
    offsets = []
    for position in range(0, shape.numel(), _step(shape.numel())):
        offset = 0
        for size, stride in zip(shape[::-1], strides[::-1], strict=True):
            position, index = divmod(position, size)
            offset += index * stride
        offsets.append(offset)
    gather, pack = operator.itemgetter(*offsets), struct.Struct(f"{len(offsets)}{code}").pack
    return lambda memory: pack(*gather(memory.cast("B").cast(code)))
