"""A number that changes when what a value contains does. It holds nothing of that value."""

from __future__ import annotations

import zlib

from torch import Tensor

from .._base.objects import is_a
from .._base.parts import CONTAINERS, length_of, parts
from .._base.raw import memory_of
from .._base.tensors import is_lent
from .._torch.tensors import version_of
from .entries import is_plain
from .limits import COPIED_BYTES, MAX_FOLLOWED
from .names import Names

_BY_VALUE = frozenset({bool, int, float, str})  # An id would not do: a new float may reuse it.
_MOST_CONTAINERS = 16  # behind one value
_MOST_NESTED = 64  # A longer container's items are not looked into.


def digest(value: object, names: Names = None, reads_tensors: bool = False) -> int:
    """``names`` are the attributes of the value's own that count."""
    queue, marks, containers = [value], [_mark(value)], 0
    for item in queue:
        if type(item) is Tensor:
            marks.append(_of_tensor(item) if reads_tensors else None)
        elif containers < _MOST_CONTAINERS and has_contents(type(item)):
            containers += 1
            if is_a(item, (tuple, *CONTAINERS)) and length_of(item) > MAX_FOLLOWED:
                marks.append(length_of(item))
                continue
            only = names if item is value and is_plain(type(item)) else None
            held = [part for key, part in parts(item) if only is None or key in only]
            marks += map(_mark, held)
            if len(held) <= _MOST_NESTED:
                queue += [part for part in held if type(part) not in _BY_VALUE]
    return hash(tuple(marks))


def has_contents(kind: type) -> bool:
    return issubclass(kind, (tuple, *CONTAINERS)) or is_plain(kind)


def _mark(value: object) -> object:
    if type(value) is Tensor and not value.is_inference():
        return id(value), version_of(value)
    return value if type(value) in _BY_VALUE else id(value)


def _of_tensor(tensor: Tensor) -> int | None:
    memory = memory_of(tensor)
    if memory is None or len(memory) > COPIED_BYTES or is_lent(tensor):
        return None
    return zlib.crc32(memory)
