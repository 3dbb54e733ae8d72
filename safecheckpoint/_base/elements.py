"""A tensor's elements: all of them, an evenly spread few, or a checksum.

An ordinary CPU tensor is read straight from its storage. torch's operators give the same elements
for every other tensor, but in a small region they would add a fifth to the step.
"""

from __future__ import annotations

import functools
import math
import operator
import struct
import zlib
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._torch.devices import current_stream_key
from .._torch.modes import bare_kernels
from .raw import WORDS, memory_of
from .tensors import readable

SAMPLE_SIZE = 64

# Values on the CPU, with their dtype. As bytes they are cheap to hold and to compare, and NaN
# equals NaN.
Sample = tuple[torch.dtype, bytes]

_READ_FROM_STORAGE = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64,
                      torch.int32, torch.uint8, torch.bool}  # fmt: skip
_WORD_TYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_HASHED_BYTES = 256 * 2**10  # Up to this size, hashing a CPU tensor is quicker than two operators.


class _Reader(NamedTuple):
    """How to read the sample of any tensor of one dtype, shape and strides."""

    words: memoryview  # the address space, in words of the dtype's size
    size: int  # of a word, in bytes
    span: int  # words from the tensor's first element to past its last; 0 if it cannot be read
    step: int  # words between two sampled elements, if the tensor is contiguous
    gather: Callable[[memoryview], bytes] | None  # reads the sample of one that is not


def sample_of(tensor: Tensor) -> Sample | Tensor | None:
    """A few elements, or None if there are none to read.

    On an accelerator the sample stays on the device, to avoid a sync, and may be a view.
    """
    if (sample := read_sample(tensor)) is not None:
        return sample
    with bare_kernels():
        elements = pick(tensor)
        if elements is not None and elements.is_cpu:
            return elements.dtype, bytes_of(elements)
    return elements


def pick(tensor: Tensor) -> Tensor | None:
    """Up to SAMPLE_SIZE evenly spread elements, whatever the strides. The result may be a view."""
    if (data := readable(tensor)) is None:
        return None
    data, length = in_sampling_order(data), data.numel()
    if not data.is_contiguous():
        try:
            return data.take(positions(length, data.device, current_stream_key(data.device)))
        except RuntimeError:  # take() lacks the 8-bit floats.
            data = data.contiguous()
    step = _step(length)
    return data.as_strided((len(range(0, length, step)),), (step,))


def sampling_order(tensor: Tensor) -> tuple[int, ...]:
    """The order of the dimensions in which a tensor is sampled; empty for their own order.

    On an accelerator this is the memory order. The sample of a transposed tensor is then a view,
    and costs no kernel launch.
    """
    if tensor.is_cpu or tensor.is_nested or tensor.layout is not torch.strided:
        return ()
    return () if tensor.is_contiguous() else _by_stride(tensor)


def _by_stride(tensor: Tensor) -> tuple[int, ...]:
    return tuple(sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True))


def in_sampling_order(tensor: Tensor) -> Tensor:
    order = sampling_order(tensor)
    return tensor.permute(order) if order else tensor


@functools.lru_cache(maxsize=256)
def positions(length: int, device: torch.device, _stream: object = None) -> Tensor:
    """The sampled indices. Each stream makes its own, as another's might not be filled in yet."""
    with torch.inference_mode(False):
        return torch.arange(0, length, _step(length), device=device)


def read_sample(tensor: Tensor) -> Sample | None:
    """The elements of ``pick(tensor)``, or None if it is not an ordinary CPU tensor."""
    if type(tensor) is not Tensor or not tensor.is_cpu or tensor.is_neg():
        return None
    try:
        dtype = tensor.dtype
        words, size, span, step, gather = _reader(dtype, tensor.shape, tensor.stride())
        storage, offset = tensor.untyped_storage(), tensor.storage_offset()
        start, misaligned = divmod(storage.data_ptr(), size)
    except RuntimeError:  # Nested, sparse and functional tensors lack strides or a storage.
        return None
    if misaligned or not (start and span) or (offset + span) * size > storage.nbytes():
        return None
    start += offset  # type: ignore[assignment]
    if gather is None:
        return dtype, words[start : start + span : step].tobytes()
    return dtype, gather(words[start : start + span])


def sampled_words(span: memoryview, size: int, most: int) -> memoryview:
    """A view of some evenly spread words, of ``size`` bytes, in a stretch of memory."""
    words = span.cast(WORDS[min(size, 8)].format)  # type: ignore[call-overload]
    return words[:: _step(len(words), most)]


def checksum_of(tensor: Tensor) -> Sample | list[Tensor] | None:
    """A checksum of the elements and their order. On an accelerator it stays on the device.

    The elements are folded into a rectangle of integers, whose rows and columns are summed. Such
    sums wrap around, and so are the same in whatever order a kernel adds.
    """
    memory = memory_of(tensor) if type(tensor) is Tensor else None
    if memory is not None and len(memory) <= _HASHED_BYTES:
        return _hashed(memory)
    if (data := readable(tensor)) is None or not data.numel():
        return None
    with bare_kernels():
        data = data.resolve_conj().resolve_neg()
        data = torch.view_as_real(data) if data.is_complex() else data
        if data.is_cpu and data.nbytes <= _HASHED_BYTES:
            return _hashed(bytes_of(data))
        in_memory_order = data if data.is_contiguous() else data.permute(_by_stride(data))
        rows, dtype = _rows(data.numel()), _WORD_TYPES[data.element_size()]
        words = in_memory_order.reshape(rows, -1).view(dtype)
        sums = [words.sum(dim, dtype=dtype) for dim in (0, 1)]
        if data.is_cpu:
            return _hashed(b"".join(map(bytes_of, sums)))
        # In the tensor's own dtype, the sums join its samples with no further kernel launch.
        return [each.view(data.dtype) if data.is_floating_point() else each for each in sums]


def _hashed(contents: bytes | memoryview) -> Sample:
    return torch.uint8, zlib.crc32(contents).to_bytes(4, "little")


@functools.lru_cache(maxsize=1024)
def _rows(length: int) -> int:
    return next(rows for rows in range(math.isqrt(length), 0, -1) if not length % rows)


def bytes_of(tensor: Tensor) -> bytes:
    """Every element of a dense tensor. On an accelerator this synchronises."""
    if type(tensor) is Tensor and (memory := memory_of(tensor)) is not None:
        return memory.tobytes()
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


@functools.lru_cache(maxsize=1024)
def _step(length: int, most: int = SAMPLE_SIZE) -> int:
    """The sampling stride. It is coprime to ``length``, or it would hit only a few columns."""
    step = max(-(-length // most), 1)
    while length and math.gcd(step, length) != 1:
        step += 1
    return step


@functools.lru_cache(maxsize=512)
def _reader(dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...]) -> _Reader:
    length = shape.numel()
    if dtype not in _READ_FROM_STORAGE or not length:
        return _Reader(WORDS[1], 1, 0, 1, None)
    words, step = WORDS[dtype.itemsize], _step(length)
    dimensions = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size > 1]
    span = 1 + sum((size - 1) * stride for size, stride in dimensions)
    sizes = [size for size, _ in dimensions]
    if all(stride == math.prod(sizes[i + 1 :]) for i, (_, stride) in enumerate(dimensions)):
        return _Reader(words, dtype.itemsize, span, step, None)
    offsets = []
    for position in range(0, length, step):
        offset = 0
        for size, stride in reversed(dimensions):
            position, index = divmod(position, size)
            offset += index * stride
        offsets.append(offset)
    gather = operator.itemgetter(*offsets)
    pack = struct.Struct(f"{len(offsets)}{words.format}").pack
    return _Reader(words, dtype.itemsize, span, step, lambda memory: pack(*gather(memory)))
