"""A copy of a tensor's values, and rewinding the tensor from it.

Version counters miss BatchNorm's statistics, writes through ``.data`` and DDP's broadcasts. On the
CPU the values are compared instead, so a tensor that nobody has written is never written by us. On
an accelerator that would synchronise, so a tensor that has a copy is always put back.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from .._base.elements import Sample, bytes_of, sample_of
from .._base.raw import memory_of
from .._base.tensors import is_borrowed, safely_readable
from .._torch.tensors import is_shared, set_version, version_of
from .interface import Forward, Replay

# A CPU tensor's latest copy, by its id. The regions of a step share it while it is accurate.
_latest: weakref.WeakValueDictionary[int, Copy] = weakref.WeakValueDictionary()


@dataclass(eq=False)
class Copy:
    """A tensor as it was at one moment."""

    tensor: Tensor
    data: Tensor  # the tensor itself, or the dense tensor inside it
    # An alias of ``data`` that has its memory and its shape of the time. It has a version counter
    # of its own, so that our writes do not trouble a backward that is still to come.
    memory: Tensor
    values: bytes | Tensor  # bytes if it is contiguous and on the CPU, and else a clone
    version: int
    is_foreign: bool  # whether numpy, a file or another process has a part in its memory

    @classmethod
    def of(cls, tensor: Tensor) -> Copy | None:
        """None for a tensor that cannot be read, or cannot be written."""
        if (latest := _latest.get(id(tensor))) is not None and latest.is_current():
            return latest
        if (data := safely_readable(tensor)) is None:
            return None
        if not data.is_contiguous() and 0 in data.stride():
            return None
        memory = data.data
        view = memory_of(memory) if type(memory) is Tensor else None
        values = memory.clone() if view is None else view.tobytes()
        is_foreign = is_borrowed(data) or is_shared(data)
        copy = cls(tensor, data, memory, values, version_of(tensor), is_foreign)
        if data.is_cpu:
            _latest[id(tensor)] = copy
        return copy

    def is_bumped(self) -> bool:
        return version_of(self.tensor) != self.version

    def is_current(self) -> bool:
        """False on an accelerator too, where finding out would synchronise."""
        data, values = self.data, self.values
        if not data.is_cpu or self.is_bumped() or self._has_moved():
            return False
        if (self.is_foreign or isinstance(values, Tensor)) and safely_readable(data) is None:
            return False
        if isinstance(values, Tensor):
            return bytes_of(data) == bytes_of(values)
        return (view := memory_of(self.memory)) is not None and view.tobytes() == values

    def _has_moved(self) -> bool:
        data, memory = self.data, self.memory
        return data.data_ptr() != memory.data_ptr() or data.shape != memory.shape

    def put_back(self) -> None:
        if self.is_current() or safely_readable(self.memory) is None:
            return
        if self._has_moved():
            self.data.data = self.memory
        if isinstance(self.values, Tensor):
            self.memory.copy_(self.values)
        elif (view := memory_of(self.memory)) is not None:
            view[:] = self.values
        if self.is_bumped():
            set_version(self.tensor, self.version)


@dataclass(eq=False, slots=True)
class Values:
    """One tensor's values, for one call."""

    name: str  # for the report
    before: Copy  # as the forward found it
    is_written: bool = False  # whether the forward is known to have written it
    after: Copy | int | None = None  # as the forward left it; on an accelerator only the version

    def seal(self, forward: Forward) -> bool:
        """Return whether the forward wrote the tensor."""
        before = self.before
        self.is_written = before.is_bumped()
        if not before.data.is_cpu:
            self.after = version_of(before.tensor)
        elif self.is_written or not before.is_current():
            # Another process may have written it. An operator of ours would have saved it.
            self.is_written |= not is_shared(before.data) or id(before.tensor) in forward.saved
            self.after = Copy.of(before.tensor)
            self.is_written &= self.after is not None  # Its storage may have been freed.
        return self.is_written

    def rewind(self, replay: Replay) -> None:
        before = self.before
        if not self.is_written:
            if before.is_foreign and not before.is_bumped():
                return  # Any change is its other owner's, and the memory may be gone.
            if before.is_current():
                replay.watch(lambda: not before.is_current(), before.put_back)
                return
        if (today := Copy.of(before.tensor)) is None:
            return
        replay.undo(today.put_back)
        replay.changed(*([self.name] if before.data.is_cpu or before.is_bumped() else []))
        if not (self.is_written and replay.attempt.keeps_writes):
            before.put_back()
        elif isinstance(self.after, Copy):
            self.after.put_back()
        elif self.after != today.version:
            before.put_back()


def watch_values(tensor: Tensor) -> Callable[[], bool] | None:
    """A test for a write that bypasses the version counter of a tensor too large to copy.

    There is none on an accelerator, where it would synchronise.
    """
    if not tensor.is_cpu or (before := _fingerprint(tensor)) is None:
        return None
    shape = tensor.shape
    return lambda: tensor.shape == shape and _fingerprint(tensor) not in (None, before)


def _fingerprint(tensor: Tensor) -> Sample | None:
    if (data := safely_readable(tensor)) is None or is_shared(data):
        return None
    sample = sample_of(data if type(data) is Tensor else data.detach())
    return sample if isinstance(sample, tuple) else None
