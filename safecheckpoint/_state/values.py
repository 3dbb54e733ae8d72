"""The values of buffers and of the other tensors in reach.

Version counters miss BatchNorm's statistics, writes through ``.data`` and DDP's broadcasts. So a
small tensor is copied and can be rewound. A large one is only watched, and a region that writes
to it keeps its activations.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable

from torch import Tensor, nn

from .. import _torch
from .._errors import Obstacle
from .._tensors import pick, readable, same_values, version_witness
from .base import Replay, State
from .frozen import FrozenTensor
from .reach import Reach

MAX_COPY_BYTES = 64 * 1024

# A tensor's latest copy, which the regions of a step share while it is still accurate.
_copies: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


class InputChanged(Exception):
    """An argument was changed in place after the forward."""


class Fingerprint:
    """Notices a write that bypasses the version counter. On an accelerator that would sync."""

    __slots__ = ("sample", "shape", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape = tensor, tensor.shape
        self.sample = self._read()

    def _read(self) -> Tensor | None:
        sample = pick(self.tensor.detach()) if self.tensor.is_cpu else None
        return None if sample is None else sample.clone()

    def has_changed(self) -> bool:
        if self.sample is None or self.tensor.shape != self.shape:
            return False
        now = self._read()
        return now is not None and not same_values(now, self.sample)


class _Copy:
    """A small tensor as it was: its memory, the values in it and its version."""

    __slots__ = ("data", "memory", "name", "tensor", "values", "version")

    def __init__(self, tensor: Tensor, data: Tensor, name: str) -> None:
        self.tensor, self.data, self.name = tensor, data, name
        self.version = _torch.version_of(tensor)
        # Writing through .data leaves the version alone, which a pending backward relies on.
        self.memory = data.data
        values = _copies.get(id(data)) if data.is_cpu else None
        if values is None or not same_values(values, data):
            values = _copies[id(data)] = self.memory.clone()
        self.values = values

    def is_current(self) -> bool:
        """False on an accelerator too, where finding out would synchronise."""
        data = self.data
        return data.is_cpu and not self._has_moved() and same_values(data, self.values)

    def _has_moved(self) -> bool:
        data, memory = self.data, self.memory
        return data.data_ptr() != memory.data_ptr() or data.shape != memory.shape

    def put_back(self) -> None:
        if not self.is_current():
            if self._has_moved():
                self.data.data = self.memory
            self.memory.copy_(self.values)
        if _torch.version_of(self.tensor) != self.version:
            _torch.set_version(self.tensor, self.version)


class _Watch:
    """One tensor during the region's forward."""

    __slots__ = ("copy", "fingerprint", "name", "requires_grad", "tensor", "version")

    def __init__(self, tensor: Tensor, name: str) -> None:
        self.tensor, self.name = tensor, name
        self.version, self.requires_grad = _torch.version_of(tensor), tensor.requires_grad
        self.copy: _Copy | None = None
        self.fingerprint: Fingerprint | None = None
        if self.requires_grad or nn.parameter.is_lazy(tensor):
            return
        data = readable(tensor)
        if data is None:
            return
        can_write = data.is_contiguous() or 0 not in data.stride()
        if data.nbytes <= MAX_COPY_BYTES and can_write and not isinstance(tensor, nn.Parameter):
            self.copy = _Copy(tensor, data, name)
        else:
            self.fingerprint = Fingerprint(tensor)

    def obstacle(self) -> Obstacle | None:
        tensor = self.tensor
        bumped = _torch.version_of(tensor) != self.version
        if self.copy is not None and not (bumped and tensor.requires_grad):
            return None
        if not bumped and not (self.fingerprint is not None and self.fingerprint.has_changed()):
            return None
        if tensor.requires_grad:
            return Obstacle(
                f"it changed an input in place ({self.name})",
                "use the out-of-place operator, such as inplace=False, or clone() the tensor first",
            )
        return Obstacle(
            f"it changed {self.name} in place, a tensor too large to copy "
            f"(over {MAX_COPY_BYTES // 1024} KiB)",
            "assign a new tensor instead, or update it outside the region",
        )


class Values(State):
    __slots__ = ("copies", "flags", "inputs", "others", "reach", "watches")

    def __init__(self, reach: Reach) -> None:
        self.reach: Reach | None = reach
        found = {**reach.named, **reach.owned, **reach.inputs}
        self.watches = [_Watch(tensor, name) for tensor, name in found.values()]
        self.copies = [watch.copy for watch in self.watches if watch.copy is not None]
        # (what counts its changes, its version, its name) of the tensors that have no copy.
        self.inputs: list[tuple[Tensor, int, str]] = []
        self.others: list[tuple[Callable[[], Tensor | None], int, str]] = []
        self.flags: list[tuple[Callable[[], Tensor | None], bool]] = []

    def seal(self) -> Obstacle | None:
        reach, watches = self.reach, self.watches
        assert reach is not None
        self.reach, self.watches, self.copies = None, [], []
        for watch in watches:
            if obstacle := watch.obstacle():
                return obstacle
            tensor, copy = watch.tensor, watch.copy
            packed: FrozenTensor | None = reach.packed.get(id(tensor))
            if tensor.grad_fn is None:
                self.flags.append((weakref.ref(tensor), watch.requires_grad))
            # A buffer can be changed by a later forward. Other tensors need their copy only if
            # this forward wrote to them.
            untouched = _torch.version_of(tensor) == watch.version
            if copy and (id(tensor) in reach.owned or not (untouched and copy.is_current())):
                self.copies.append(copy)
                if packed is not None:
                    packed.original = weakref.ref(tensor)
            elif id(tensor) in reach.inputs:
                counter = tensor if packed is None else version_witness(tensor)
                self.inputs.append((counter, watch.version, watch.name))
            else:
                self.others.append((weakref.ref(tensor), watch.version, watch.name))
        return None

    def rewind(self, replay: Replay) -> None:
        for counter, version, name in self.inputs:
            if _torch.version_of(counter) != version:
                raise InputChanged(name)
        for reference, version, name in self.others:
            if (tensor := reference()) is not None and _torch.version_of(tensor) != version:
                replay.causes.append(f"{name} was changed in place after the forward")
        for copy in self.copies:
            if readable(copy.data) is None:
                continue
            if copy.is_current() and _torch.version_of(copy.tensor) == copy.version:
                replay.on_restore(copy.put_back)
                continue
            today = _Copy(copy.tensor, copy.data, copy.name)
            replay.on_restore(today.put_back)
            replay.shared = True
            if copy.data.is_cpu or today.version != copy.version:
                replay.changed(copy.name)
            copy.put_back()
        for reference, flag in self.flags:
            tensor = reference()
            if tensor is not None and tensor.requires_grad != flag and tensor.grad_fn is None:
                replay.on_restore(tensor.requires_grad_, not flag)
                replay.changed("requires_grad")
                tensor.requires_grad_(flag)
