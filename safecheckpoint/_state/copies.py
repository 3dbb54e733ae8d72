"""A copy of a tensor's values, and rewinding the tensor from it.

Version counters miss BatchNorm's statistics, writes through ``.data`` and DDP's broadcasts. On the
CPU the values are compared instead, so a tensor that nobody has written is never written by us. On
an accelerator that would synchronise, so a tensor that has a copy is always put back.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._base.elements import bytes_of
from .._base.lessons import Latest
from .._base.raw import memory_of
from .._base.tensors import is_lent, safely_readable
from .._torch.tensors import copy_all, is_shared, set_version, version_of
from .forward import Forward
from .limits import COPIED_BYTES, size_of
from .replay import Leaves, Replay

# Where a tensor's values are: its address, its storage's size, its shape and its strides.
_Place = tuple[int, int, torch.Size, tuple[int, ...]]
# Copies on an accelerator, as (target, source), that are yet to be made with one kernel launch.
_Pending = list[tuple[Tensor, Tensor]]
# A CPU tensor's latest copy, by its id. The regions of a step share it while it is accurate.
_latest: Latest[Copy] = Latest()


@dataclass(eq=False)
class Copy:
    """A tensor as it was at one moment."""

    tensor: Tensor
    data: Tensor  # the tensor itself, or the dense tensor inside it
    # An alias of ``data`` that has its memory and its shape of the time. It has a version counter
    # of its own, so that our writes do not trouble a backward that is still to come.
    memory: Tensor
    values: bytes | Tensor  # bytes if it is contiguous and on the CPU, and else a clone
    view: memoryview | None  # of its memory, if the values are bytes
    place: _Place
    version: int
    is_foreign: bool  # whether numpy, a file or another process has a part in its memory

    @classmethod
    def of(cls, tensor: Tensor, pending: _Pending | None = None) -> Copy | None:
        """None for a tensor that cannot be read, or cannot be written."""
        latest = _latest.find(id(tensor))
        return cls._made_of(tensor, pending) if latest is None else latest.now()

    @classmethod
    def _made_of(cls, tensor: Tensor, pending: _Pending | None = None) -> Copy | None:
        data, view = tensor, memory_of(tensor) if type(tensor) is Tensor else None
        if is_foreign := view is None or is_lent(tensor):
            if (inner := safely_readable(tensor)) is None:
                return None
            data, is_foreign = inner, inner.is_cpu and is_lent(inner)
            if not data.is_contiguous() and 0 in data.stride():
                return None
        memory = data.data
        values: bytes | Tensor
        if pending is not None and not data.is_cpu:
            pending.append((values := torch.empty_like(memory), memory))
        else:
            values = memory.clone() if view is None else view.tobytes()
        copy = cls(tensor, data, memory, values, view, _place(data), version_of(tensor), is_foreign)
        return _latest.share(id(tensor), copy) if data.is_cpu else copy

    def now(self) -> Copy | None:
        """A copy of the tensor as it is now. That is this one, if it is still accurate."""
        tensor, view = self.tensor, self.view
        if view is None or self.is_foreign or _place(tensor) != self.place:
            return self if self.is_current() else self._made_of(tensor)
        values, version = view.tobytes(), version_of(tensor)
        if version == self.version and values == self.values:
            return self
        copy = Copy(tensor, tensor, self.memory, values, view, self.place, version, False)
        return _latest.share(id(tensor), copy)

    def is_bumped(self) -> bool:
        return version_of(self.tensor) != self.version

    def is_current(self) -> bool:
        """False on an accelerator too, where finding out would synchronise."""
        data, view = self.data, self.view
        if version_of(self.tensor) != self.version or _place(data) != self.place:
            return False
        if self.is_foreign and safely_readable(data) is None:
            return False
        if view is not None:
            return view.tobytes() == self.values
        return data.is_cpu and bytes_of(data) == bytes_of(self.values)  # type: ignore[arg-type]

    def has_changed(self) -> bool:
        """On an accelerator that goes by the version alone."""
        return not self.is_current() if self.data.is_cpu else self.is_bumped()

    def put_back(self, pending: _Pending | None = None) -> None:
        data, view = self.data, self.view
        if self.is_foreign or view is None or _place(data) != self.place:
            if self.is_current() or safely_readable(self.memory) is None:
                return
            if _place(data) != _place(self.memory):
                data.data = self.memory
            view = view and memory_of(self.memory)  # Its storage may have been given new memory.
        if isinstance(self.values, Tensor) and pending is not None and not data.is_cpu:
            pending.append((self.memory, self.values))
        elif isinstance(self.values, Tensor):
            self.memory.copy_(self.values)
        elif view is not None and view.tobytes() != self.values:
            view[:] = self.values
        if version_of(self.tensor) != self.version:
            set_version(self.tensor, self.version)


def copies_of(tensors: Iterable[Tensor]) -> list[Copy | None]:
    pending: _Pending = []
    copies = [Copy.of(tensor, pending) for tensor in tensors]
    copy_all(pending)
    return copies


def put_back_all(copies: Iterable[Copy]) -> None:
    pending: _Pending = []
    for copy in copies:
        copy.put_back(pending)
    copy_all(pending)


def _place(data: Tensor) -> _Place:
    return data.data_ptr(), data.untyped_storage().nbytes(), data.shape, data.stride()


@dataclass(eq=False, slots=True)
class Values:
    """One tensor's values, for one call."""

    name: str  # for the report
    before: Copy  # as the forward found it
    is_written: bool = False  # whether the forward is known to have written it
    after: Copy | None = None  # as the forward left it, on the CPU

    def seal(self, forward: Forward) -> bool:
        """Return whether the forward wrote the tensor."""
        before = self.before
        self.is_written = before.is_bumped()
        if forward.loads is not None and not before.data.is_cpu:
            self.is_written |= forward.loads.is_loaded(before.tensor)
        if before.data.is_cpu and (after := before.now()) is not before:
            # Another process may have written it. An operator of ours would have saved it.
            self.is_written |= not is_shared(before.data) or id(before.tensor) in (
                forward.saved or ()
            )
            self.after = after
            self.is_written &= after is not None  # Its storage may have been freed.
        return self.is_written

    @property
    def is_statistic(self) -> bool:
        """BatchNorm's buffers are in every convnet. They are no flags, and are never loaded."""
        return self.name.endswith(("running_mean", "running_var", "num_batches_tracked"))

    @property
    def is_flag(self) -> bool:
        return self.before.data.numel() == 1 and not self.is_statistic

    def note_write(self, forward: Forward) -> None:
        if self.is_statistic:
            forward.wrote(self.name)
            return
        forward.wrote(self.name, self.is_flag)
        if not self.is_flag:
            # On an accelerator a load through .data shows only while its call is watched.
            data = self.before.data
            has_copy = size_of(data) <= COPIED_BYTES and (data.is_cpu or self.before.is_bumped())
            forward.is_load(self.name, self.before.tensor, has_copy)
        before, after = self.before.values, self.after and self.after.values
        if self.is_flag and isinstance(before, bytes) and isinstance(after, bytes):
            forward.has_turned_a_flag |= any(before) != any(after)
        elif self.is_flag:  # Its value is on an accelerator.
            forward.has_turned_a_flag |= self.before.data.dtype is torch.bool

    def is_due(self, replay: Replay) -> bool:
        """Whether it must be rewound. If not, it is watched."""
        before = self.before
        if self.is_written:
            return True
        if replay.undoes_only_seen_writes:  # On an accelerator BatchNorm's writes cannot be seen.
            return self.is_statistic and not before.data.is_cpu
        if before.is_foreign and not before.is_bumped():
            return False  # Any change is its other owner's, and the memory may be gone.
        if is_current := before.is_current():
            replay.watch(lambda: not before.is_current(), before.put_back)
        return not is_current


def rewind_values(many: Sequence[Values], replay: Replay) -> None:
    if not (due := [values for values in many if values.is_due(replay)]):
        return
    restored, wanted = [], []
    for values, today in zip(due, copies_of(each.before.tensor for each in due), strict=True):
        if today is None:
            continue
        before = values.before
        if today.place[0] != before.place[0] and (left := Copy.of(before.memory)) is not None:
            restored.append((values.name, left))  # Its old memory may be another tensor's by now.
        restored.append((values.name, today))
        # On an accelerator a write may not have been seen.
        if replay.attempt.rewinds(values.is_written or not before.data.is_cpu):
            wanted.append(before)
        if before.data.is_cpu or before.is_bumped():  # Otherwise it may well be unchanged.
            replay.note(values.name)
            # Code can branch on a larger tensor too, which a site's trial will show.
            replay.has_flags |= replay.is_trial
            if values.is_flag:
                replay.rewound_value(before.data)
    replay.undo(functools.partial(_restore, restored, replay))
    replay.changed()
    put_back_all(wanted)


def restore_after_load(tensor: Tensor, replay: Replay) -> None:
    """A load has nothing to rewind. But unless it is to stand, a later one's values must return."""
    if replay.attempt.leaves is not Leaves.ALL and (today := Copy.of(tensor)) is not None:
        replay.undo(today.put_back)


def _restore(copies: list[tuple[str, Copy]], replay: Replay) -> None:
    is_streamed = replay.streams_weights
    put_back_all(
        [c for name, c in copies if not (is_streamed and replay.is_loaded(c.tensor, name))]
    )
