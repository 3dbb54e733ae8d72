"""State that has no copy in the record: very long containers, and native memory such as an array's.

A write to it cannot be undone. It can only be noticed, so that the call keeps its activations.
"""

from __future__ import annotations

import gc
import zlib
from collections.abc import Iterable
from operator import is_
from typing import Any

from .._base.errors import Obstacle
from .._base.objects import is_a
from .._base.parts import CONTAINERS, length_of
from .._base.site_memory import SiteMemory
from .._state import limits
from .one_pass import OnePass

# A container's items, which are held so that no new object gets an old one's address. For native
# memory, its checksum. None if there is too much to compare.
_Contents = list[object] | int | None


class Unrecorded:
    """Watches such objects for the length of one forward."""

    def __init__(self, one_pass: OnePass | None, memory: SiteMemory) -> None:
        self._one_pass, self._memory = one_pass, memory
        self._lengths: list[tuple[object, int]] = []
        self._contents: list[tuple[object, _Contents]] = []

    def follow(self, objects: Iterable[object]) -> None:
        # Reading every item is slow, so after the first step only a known writer's are compared.
        may_write = self._memory.writes_unrecorded or not self._memory.has_had_backward
        for each in objects:
            if is_a(each, CONTAINERS):
                self._lengths.append((each, length_of(each)))
            if may_write and self._one_pass is not None:
                self._contents.append((each, _contents_of(each)))

    def find_obstacle(self) -> Obstacle | None:
        """Call this when the forward has ended."""
        for container, length in self._lengths:
            is_log = isinstance(container, list) and length_of(container) > length
            if is_log and (one_pass := self._one_pass) is not None:
                one_pass.long_lists = [*one_pass.long_lists, (container, length)]  # type: ignore[list-item]
            elif length_of(container) != length:
                return _changed(container)
        for each, before in self._contents:
            if not _is_unchanged(each, before):
                self._memory.writes_unrecorded = True
                return _changed(each)
        return None


def _contents_of(value: Any) -> _Contents:
    if not is_a(value, CONTAINERS):
        with memoryview(value) as view:
            is_readable = view.c_contiguous and view.nbytes <= limits.MAX_SUMMED_BYTES
            return zlib.crc32(view) if is_readable else None
    if length_of(value) > limits.MAX_COMPARED_ITEMS:
        return None
    return list.copy(value) if is_a(value, list) else gc.get_referents(value)


def _is_unchanged(value: object, before: _Contents) -> bool:
    """Items that were appended to a list do not count, since the recompute's can be removed."""
    now = _contents_of(value)
    if isinstance(before, list) and isinstance(now, list):
        return all(map(is_, before, now))
    return before is None or now is None or before == now


def _changed(value: object) -> Obstacle:
    name = type(value).__name__
    if is_a(value, CONTAINERS):
        cause = f"it changed a {name} too long to copy"
        instead = f"keep it within {limits.MAX_ITEMS:,} items"
    else:
        cause, instead = f"it wrote to native memory ({name})", "use a tensor"
    return Obstacle(
        cause,
        f"change it outside the region, {instead}, or, if the change may happen twice, pass it to "
        "safecheckpoint.leave_alone",
        can_repeat=True,
    )
