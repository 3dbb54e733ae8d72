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


class Unrecorded:
    """Watches such objects for the length of one forward."""

    def __init__(self, one_pass: OnePass | None, memory: SiteMemory) -> None:
        self._one_pass, self._memory = one_pass, memory
        self._lengths: list[tuple[object, int]] = []
        self._contents: list[tuple[object, object]] = []
        self._limits = limits.ALWAYS_COMPARED_ITEMS, limits.ALWAYS_SUMMED_BYTES
        if memory.writes_unrecorded or not memory.has_had_backward:
            self._limits = limits.MAX_COMPARED_ITEMS, limits.MAX_SUMMED_BYTES

    def follow(self, objects: Iterable[object]) -> None:
        for each in objects:
            if is_a(each, CONTAINERS):
                self._lengths.append((each, length_of(each)))
            if self._one_pass is not None:
                self._contents.append((each, _contents_of(each, *self._limits)))

    def find_obstacle(self) -> Obstacle | None:
        """Call this when the forward has ended."""
        for container, length in self._lengths:
            is_log = isinstance(container, list) and length_of(container) > length
            if is_log and (one_pass := self._one_pass) is not None:
                one_pass.long_lists = [*one_pass.long_lists, (container, length)]  # type: ignore[list-item]
            elif length_of(container) != length:
                return _changed(container)
        for each, before in self._contents:
            if not _is_unchanged(before, _contents_of(each, *self._limits)):
                self._memory.writes_unrecorded = True
                return _changed(each)
        return None


def _contents_of(value: Any, most_items: int, most_bytes: int) -> object:
    """A container's items, which are held so that no new object gets an old one's address.

    For native memory it is the size and a checksum.
    """
    if is_a(value, CONTAINERS):
        if length_of(value) > most_items:
            return []
        return list.copy(value) if is_a(value, list) else gc.get_referents(value)
    try:
        with memoryview(value) as view:
            return view.nbytes, view.nbytes <= most_bytes and zlib.crc32(view.tobytes())
    except ValueError:  # An mmap was closed, or a memoryview released.
        return None


def _is_unchanged(before: object, now: object) -> bool:
    """Items that were appended to a list do not count, since the recompute's can be removed."""
    if isinstance(before, list) and isinstance(now, list):
        return all(map(is_, before, now))
    return before == now


def _changed(value: object) -> Obstacle:
    name = type(value).__name__
    if is_a(value, CONTAINERS):
        cause = f"it changed a {name} too long to copy"
        instead = f"keep it within {limits.MAX_ITEMS:,} items"
    else:
        cause, instead = f"it changed native memory ({name})", "use a tensor"
    return Obstacle(
        cause,
        f"change it outside the region, {instead}, or, if the change may happen twice, pass it to "
        "safecheckpoint.leave_alone",
        can_repeat=True,
    )
