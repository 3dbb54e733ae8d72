"""The values of buffers and of the other tensors in reach.

Version counters miss BatchNorm's statistics, writes through ``.data`` and DDP's broadcasts. So a
small tensor is copied and can be rewound. A large one is only watched, and a region that writes
to it keeps its activations.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable

from torch import Tensor, nn

from .._base.elements import Piece, same_values, sample_of
from .._base.errors import Obstacle
from .._base.tensors import readable
from .._torch.tensors import set_version, version_of
from .base import Replay, State
from .reach import Reach
from .versions import Version

MAX_COPY_BYTES = 64 * 1024

# A tensor's latest copy, which the regions of a step share while it is still accurate.
_copies: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


class Fingerprint:
    """Notices a write that bypasses the version counter. On an accelerator that would sync."""

    __slots__ = ("sample", "shape", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape = tensor, tensor.shape
        self.sample = self._read()

    def _read(self) -> Piece | None:
        sample = sample_of(self.tensor.detach()) if self.tensor.is_cpu else None
        return sample if isinstance(sample, tuple) else None

    def has_changed(self) -> bool:
        if self.sample is None or self.tensor.shape != self.shape:
            return False
        now = self._read()
        return now is not None and now != self.sample


class _Copy:
    """A small tensor as it was: its memory, the values in it and its version."""

    __slots__ = ("data", "memory", "name", "tensor", "values", "version")

    def __init__(self, tensor: Tensor, data: Tensor, name: str, share: bool = True) -> None:
        self.tensor, self.data, self.name = tensor, data, name
        self.version = version_of(tensor)
        # Writing through .data leaves the version alone, which a pending backward relies on.
        self.memory = data.data
        self.values = _shared_copy(data) if share and data.is_cpu else self.memory.clone()

    def is_current(self) -> bool:
        """False on an accelerator too, where finding out would synchronise."""
        data = self.data
        return data.is_cpu and not self._has_moved() and same_values(data, self.values)

    def _has_moved(self) -> bool:
        data, memory = self.data, self.memory
        return data.data_ptr() != memory.data_ptr() or data.shape != memory.shape

    def put_back(self) -> None:
        if self._has_moved():
            self.data.data = self.memory
        self.memory.copy_(self.values)
        if version_of(self.tensor) != self.version:
            set_version(self.tensor, self.version)

    def is_untouched(self) -> bool:
        return version_of(self.tensor) == self.version and self.is_current()

    def put_back_if_touched(self) -> None:
        """A tensor that nobody writes to may lie in read-only memory."""
        if not self.is_untouched():
            self.put_back()


def _shared_copy(data: Tensor) -> Tensor:
    values = _copies.get(id(data))
    if values is None or not same_values(values, data):
        values = _copies[id(data)] = data.clone()
    return values


class Values(State):
    """One tensor that needs no gradient."""

    __slots__ = ("copy", "fingerprint", "versions")

    def __init__(self, tensor: Tensor, name: str, reach: Reach) -> None:
        self.versions = Version(tensor, name, reach)
        self.copy: _Copy | None = None
        self.fingerprint: Fingerprint | None = None
        if nn.parameter.is_lazy(tensor) or (data := readable(tensor)) is None:
            return
        can_write = data.is_contiguous() or 0 not in data.stride()
        if data.nbytes <= MAX_COPY_BYTES and can_write and not isinstance(tensor, nn.Parameter):
            self.copy = _Copy(tensor, data, name)
        else:
            self.fingerprint = Fingerprint(tensor)

    @classmethod
    def capture(cls, reach: Reach) -> Iterable[State]:
        return [cls(t, name, reach) for t, name in reach.tensors.values() if not t.requires_grad]

    def seal(self) -> Obstacle | None:
        versions, copy, fingerprint = self.versions, self.copy, self.fingerprint
        self.fingerprint = None
        is_bumped = versions.is_bumped()
        if copy is not None and not (is_bumped and copy.tensor.requires_grad):
            # A buffer can be changed by a later forward. Any other tensor needs its copy only if
            # this forward wrote to it.
            if versions.is_owned or is_bumped or not copy.is_current():
                versions.hand_over()
                return None
            self.copy = None
        elif not versions.requires_grad_now() and (
            is_bumped or (fingerprint is not None and fingerprint.has_changed())
        ):
            return Obstacle(
                f"it changed {versions.name} in place, a tensor too large to copy "
                f"(over {MAX_COPY_BYTES // 1024} KiB)",
                "assign a new tensor instead, or update it outside the region",
            )
        return versions.seal()

    def rewind(self, replay: Replay) -> None:
        self.versions.rewind(replay)
        copy = self.copy
        if copy is None or readable(copy.data) is None:
            return
        if copy.is_untouched():
            replay.restores.append((_Copy.put_back_if_touched, copy))
            return
        today = _Copy(copy.tensor, copy.data, copy.name, share=False)
        replay.restores.append((_Copy.put_back, today))
        replay.shared = True
        if copy.data.is_cpu or today.version != copy.version:
            replay.changed(copy.name)
        copy.put_back()
