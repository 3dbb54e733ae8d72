"""Reading and writing the process's memory directly, where torch's operators would cost too much.

Checkpointing looks at many small tensors in every step. An operator costs a few microseconds, and a
slice of a ``memoryview`` a tenth of one. This file has the ctypes behind that: one view of the
whole address space, and a view of a Python object's own bytes. A wrong address is a segmentation
fault, so callers get addresses from ``address_of`` and hold the tensor while they use them.
"""

from __future__ import annotations

import ctypes
import os
import sys

from torch import Tensor

_BYTES = memoryview((ctypes.c_char * (sys.maxsize - 7)).from_address(0)).cast("B")
# The address space as words of each size. An address divided by the size is an index.
WORDS = {1: _BYTES, 2: _BYTES.cast("H"), 4: _BYTES.cast("I"), 8: _BYTES.cast("Q")}
_LIST_ITEMS = list.__basicsize__ - 16  # A list ends with a pointer to its items, and its capacity.


def address_of(tensor: Tensor, extent: int) -> int:
    """Where a CPU tensor begins, or 0 unless its storage still has ``extent`` bytes from there."""
    try:
        storage = tensor.untyped_storage()
        start, address = storage.data_ptr(), tensor.data_ptr()
    except RuntimeError:  # Sparse tensors and functional wrappers have no storage.
        return 0
    return address if start and address + extent <= start + storage.nbytes() else 0


def memory_of(tensor: Tensor) -> memoryview | None:
    """A writable view of a contiguous CPU tensor's bytes, or None if it has no such memory."""
    if not tensor.is_cpu or tensor.is_nested or tensor.is_neg() or tensor.is_conj():
        return None
    try:
        size = tensor.nbytes if tensor.is_contiguous() else 0
    except RuntimeError:  # Compressed sparse layouts raise in is_contiguous() and nbytes.
        return None
    address = address_of(tensor, size) if size else 0
    return _BYTES[address : address + size] if address else None


def span_length(tensor: Tensor) -> int:
    """How many storage elements a non-empty tensor spans, from its first to its last."""
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def span_of(tensor: Tensor) -> memoryview | None:
    """A writable view of a dense CPU tensor's bytes, from its first element to its last."""
    size = tensor.nbytes
    if size and not tensor.is_contiguous():
        size = span_length(tensor) * tensor.element_size()
    address = address_of(tensor, size) if size else 0
    return _BYTES[address : address + size] if address else None


def addresses_in(values: list[object]) -> bytes:
    """The ``id`` of each item. Comparing these runs no code of the items, and no Python loop."""
    start = WORDS[8][(id(values) + _LIST_ITEMS) // 8]
    return _BYTES[start : start + 8 * len(values)].tobytes()


def bytes_of_new(tensor: Tensor) -> bytes:
    """The bytes of a contiguous CPU tensor that torch has only just made, so needs no checks."""
    address = tensor.data_ptr()
    return _BYTES[address : address + tensor.nbytes].tobytes()


def is_mapped(address: int) -> bool:
    """Whether a byte can be read. The kernel tries it for us, and reports a fault as an error."""
    reading_end, writing_end = os.pipe()
    try:
        os.write(writing_end, _BYTES[address : address + 1])
    except OSError:
        return False
    finally:
        os.close(reading_end)
        os.close(writing_end)
    return True


def object_memory(value: object) -> memoryview:
    """An object's fixed-size fields, without the reference count, which changes all the time."""
    return _BYTES[id(value) + object.__basicsize__ : id(value) + type(value).__basicsize__]
