"""The tensors of a record: a copy of each small one, and what shows a change in the others.

Version counters miss BatchNorm's statistics, writes through ``.data`` and DDP's broadcasts. On the
CPU the bytes are compared too, so a tensor that nobody has written is never written by us. On an
accelerator that would make the CPU wait, so values stay there until a verdict fetches them.
"""

from __future__ import annotations

from collections.abc import Collection, Container, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress, count
from operator import attrgetter, ne
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._base.elements import SAMPLE_SIZE, sampled_words
from .._base.raw import span_of
from .._base.samples import CHECKSUM, Samples
from .._base.tensors import is_borrowed, is_dense, readable, safely_readable, version_counter_of
from .._torch.tensors import copy_all, is_parameter, is_shared, set_version, version_of
from . import limits
from .change import REQUIRES_GRAD, VALUES, Change, Changes, Role

UNREAD, SAMPLED = -1, 0  # Any other limit is the most bytes that a copy may have.
_NOTHING = torch.empty(0, device="cpu")  # stands for the memory of a tensor that has none
_requires_grad, _form = attrgetter("requires_grad"), attrgetter("is_cpu", "nbytes")
_address = Tensor.data_ptr


class Values(NamedTuple):
    """What is known of one tensor's memory at one moment."""

    version: int
    address: int
    is_cpu: bool
    size: int  # in bytes
    # If it has a copy: an alias that keeps the memory and the shape of the time. That has a version
    # counter of its own, so that our writes do not trouble a backward that is still to come.
    memory: Tensor | None
    contents: bytes | Tensor | None  # the copy, or on the CPU a sample
    samples: Samples | None  # the samples that were taken on an accelerator
    key: int  # this tensor's key in ``samples``

    @property
    def has_copy(self) -> bool:
        return self.memory is not None and self.contents is not None

    @property
    def is_away(self) -> bool:
        """Whether it has been emptied or freed, as an offloaded weight is."""
        return not (self.address and self.size)

    def has_same_marks(self, other: Values) -> bool:
        """Whether nothing but the elements could show a write, as after one through ``.data``."""
        return self[:4] == other[:4]

    def equals(self, other: Values) -> bool | None:
        """Whether the elements are the same. None if they are not at hand."""
        if type(self.contents) is bytes and type(other.contents) is bytes:
            return self.contents == other.contents
        if self.samples is None or other.samples is None:
            return None
        ours, theirs = self.samples.on_cpu, other.samples.on_cpu
        keys = [k for k in range(self.key, 3 * CHECKSUM, CHECKSUM) if k in ours and k in theirs]
        return all(ours[key] == theirs[key] for key in keys) if keys else None


def kind_key(tensor: Tensor) -> Hashable:
    """A key that the corresponding tensors of a model's blocks share, in every step."""
    return tensor.dtype, tensor.numel(), is_parameter(tensor)


def size_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def limits_for(
    tensors: Sequence[Tensor],
    roles: Sequence[Role],
    logs: Container[int],
    copied: Container[Hashable],
) -> list[int]:
    """How much of each tensor to read. ``copied`` has the kinds that the call site writes."""
    chosen, room = [], limits.TOTAL_COPIED_BYTES
    for tensor, role in zip(tensors, roles, strict=True):
        if copied and tensor.is_leaf and kind_key(tensor) in copied:
            limit = limits.MAX_COPY_BYTES
        elif tensor.requires_grad or (id(tensor) in logs and not tensor.dim()):
            limit = UNREAD
        elif is_parameter(tensor):
            limit = SAMPLED
        else:
            limit = min(_usual_limit(tensor, role), room)
            room -= size if (size := size_of(tensor)) <= limit else 0
        chosen.append(limit)
    return chosen


def _usual_limit(tensor: Tensor, role: Role) -> int:
    if tensor.is_cpu or role is Role.BUFFER:
        return limits.COPIED_BYTES
    # Another stream may be reading a mask or a batch, so those must not be written back unasked.
    return limits.SMALL_BYTES if role is Role.OWNED else SAMPLED


@dataclass(eq=False, slots=True)
class Tensors:
    """Some tensors at one moment. Everything is by position."""

    tensors: Sequence[Tensor]
    ids: Sequence[int]  # the tensors' ids, even where only a version counter is left
    roles: Sequence[Role]
    limits: Sequence[int]
    dense: Sequence[Tensor]  # what has each one's memory: itself, or the shard in a wrapper
    marks: list[int]  # all their versions, then their ``requires_grad``, then their addresses
    forms: list[tuple[bool, int]]  # whether each is on the CPU, and its size in bytes
    memories: dict[int, Tensor]  # see ``Values.memory``
    # On the CPU: a view of the bytes that are read, and what it showed.
    windows: dict[int, memoryview]
    contents: dict[int, bytes]
    borrowed: Sequence[int] = ()  # the positions whose memory is numpy's or a file's
    on_device: Sequence[int] = ()  # the positions that are read and are on an accelerator
    clones: dict[int, Tensor] | None = None  # see ``with_clones``
    samples: Samples | None = None  # see ``with_samples``

    @classmethod
    def of(cls, tensors: Sequence[Tensor], roles: Sequence[Role], most: Sequence[int]) -> Tensors:
        dense = [
            tensor if is_dense(tensor) else _NOTHING if limit == UNREAD else _inside(tensor)
            for tensor, limit in zip(tensors, most, strict=True)
        ]
        marks = [*map(version_of, tensors), *map(_requires_grad, tensors), *map(_address, dense)]
        ids, forms = list(map(id, tensors)), list(map(_form, dense))
        made = cls(tensors, ids, roles, most, dense, marks, forms, {}, {}, {})
        if max(most, default=UNREAD) != UNREAD:
            made._open([n for n, limit in enumerate(most) if limit != UNREAD])
            made.contents = dict(zip(made.windows, map(bytes, made.windows.values()), strict=True))
        return made

    def _open(self, positions: Collection[int]) -> None:
        """Find where the values of these tensors are now."""
        borrowed = [n for n in self.borrowed if n not in positions] if self.borrowed else []
        on_device = [n for n in self.on_device if n not in positions] if self.on_device else []
        for n in positions:
            data, limit = self.dense[n], self.limits[n]
            self.memories.pop(n, None)
            self.windows.pop(n, None)
            if limit == UNREAD:
                continue
            if not data.nbytes:  # A buffer may start empty. An empty weight is offloaded.
                if limit != SAMPLED and data is not _NOTHING:
                    self.memories[n], self.windows[n] = data.data, memoryview(b"")
            elif data.is_cpu and (span := span_of(data)) is not None:
                if is_borrowed(data):
                    if not _can_read(data):
                        continue
                    borrowed.append(n)
                if len(span) <= limit:
                    self.memories[n], self.windows[n] = data.data, span
                else:
                    is_weight = limit == SAMPLED and len(span) > SAMPLE_SIZE * data.element_size()
                    most = limits.WEIGHT_SAMPLE_SIZE if is_weight else SAMPLE_SIZE
                    self.windows[n] = sampled_words(span, data.element_size(), most)
            elif not data.is_cpu and _can_read(data):
                on_device.append(n)
                if data.nbytes <= limit and (data.is_contiguous() or 0 not in data.stride()):
                    self.memories[n] = data.data
        self.borrowed, self.on_device = borrowed, on_device

    def now(self) -> Tensors:
        """The tensors now: ``self`` if nothing has changed and it has no accelerator values."""
        tensors, dense, windows = self.tensors, self.dense, self.windows
        marks = [*map(version_of, tensors), *map(_requires_grad, tensors), *map(_address, dense)]
        is_same = marks == self.marks
        if is_same and not (windows or self.on_device):
            return self
        # A view of memory that has been freed must not be read, also if its address is used again.
        forms = list(map(_form, dense))
        moved = {n for n in self.borrowed if not _can_read(dense[n])} if self.borrowed else set()
        if not is_same or forms != self.forms:
            moved.update(map(len(tensors).__rmod__, compress(count(), map(ne, marks, self.marks))))
            moved.update(compress(count(), map(ne, forms, self.forms)))
        elif not (moved or self.clones or self.samples) and (
            list(map(bytes, windows.values())) == list(self.contents.values())
        ):
            return self
        later = Tensors(
            tensors, self.ids, self.roles, self.limits, dense, marks, forms, self.memories.copy(),
            windows.copy(), {}, self.borrowed, self.on_device,
        )  # fmt: skip
        later._open(moved)
        for n, window in later.windows.items():  # An unchanged mask is held only once.
            then = self.contents.get(n)
            later.contents[n] = then if (now := bytes(window)) == then else now
        return later

    def traits(self) -> object:
        """What decides how much of each one is read: its device, its size and ``requires_grad``."""
        return self.forms, self.marks[len(self.ids) : 2 * len(self.ids)]

    def with_clones(self) -> Tensors:
        """Also copy the small tensors on an accelerator, with one kernel launch for each dtype."""
        clones = {
            n: torch.empty_like(self.memories[n]) for n in self.on_device if n in self.memories
        }
        copy_all((clone, self.memories[n]) for n, clone in clones.items())
        return replace(self, clones=clones) if clones else self

    def with_samples(self, is_close: bool, skipped: Role | None = None) -> Tensors:
        """Sample the accelerator tensors that have no copy, and whose role is not ``skipped``.

        With ``is_close``, every accelerator tensor is sampled, and small ones get a full checksum.
        """
        chosen = self.on_device
        if not is_close:
            chosen = [n for n in chosen if n not in self.memories]
            chosen = [n for n in chosen if self.roles[n] is not skipped]
            chosen = sorted(chosen, key=lambda n: self.forms[n])[: limits.MAX_SAMPLED]
        samples = Samples(is_exact=False)
        for n in chosen:
            is_whole = is_close and size_of(self.dense[n]) <= limits.COPIED_BYTES
            (samples.take_checksums if is_whole else samples.take)([(n, self.dense[n].data)])
        samples.join()
        return replace(self, samples=samples) if chosen else self

    def values(self, n: int) -> Values:
        contents = self.clones.get(n) if self.clones and n in self.clones else self.contents.get(n)
        version, address = self.marks[n], self.marks[n - len(self.ids)]
        memory = self.memories.get(n)
        return Values(version, address, *self.forms[n], memory, contents, self.samples, n)

    def changes(self, later: Tensors) -> Changes:
        """The changes. On an accelerator only versions, addresses and fetched samples show one."""
        found: Changes = {}
        total, positions = len(self.ids), set(compress(count(), map(ne, self.forms, later.forms)))
        for place in compress(count(), map(ne, self.marks, later.marks)):
            kind, n = divmod(place, total)
            if kind != 1:
                positions.add(n)
            elif (tensor := self.tensors[n]).is_leaf:
                flags = self.marks[place], later.marks[place]
                change = Change(tensor, REQUIRES_GRAD, *flags, self.roles[n])
                found[self.ids[n], REQUIRES_GRAD] = change
        for n, then in self.contents.items():
            if later.contents.get(n, then) != then:
                positions.add(n)
        if self.samples and later.samples:
            positions.update(key % CHECKSUM for key in self.samples.unequal(later.samples))
        for n in sorted(positions):
            change = Change(self.tensors[n], VALUES, self.values(n), later.values(n), self.roles[n])
            found[self.ids[n], VALUES] = change
        return found

    def large_arguments(self) -> list[int]:
        """The ids of large arguments, whose copies are needed only if the forward writes them."""
        large = [n for n, copy in self.contents.items() if len(copy) > limits.SMALL_BYTES]
        return [self.ids[n] for n in large if self.roles[n] is Role.ARGUMENT]

    def without(self, tensors: Container[int], copies: Container[int]) -> Tensors:
        """Keep only version counters of ``tensors``, and drop the copies of ``copies``, by id."""
        gone = [n for n, key in enumerate(self.ids) if key in tensors or key in copies]
        if not gone:
            return self
        held, dense, most = list(self.tensors), list(self.dense), list(self.limits)
        rest = replace(
            self, tensors=held, limits=most, dense=dense, marks=[*self.marks], forms=[*self.forms],
            memories={**self.memories}, windows={**self.windows},
            contents={n: value for n, value in self.contents.items() if n not in gone},
            clones={n: clone for n, clone in (self.clones or {}).items() if n not in gone},
        )  # fmt: skip
        for n in gone:
            most[n] = UNREAD
            if self.ids[n] in tensors:
                held[n], dense[n] = version_counter_of(held[n]), _NOTHING
                rest.marks[n + len(held) :: len(held)] = False, _address(_NOTHING)
                rest.forms[n] = _form(_NOTHING)
        rest._open(gone)
        return rest


def _inside(tensor: Tensor) -> Tensor:
    data = None if nn.parameter.is_lazy(tensor) else readable(tensor)
    return _NOTHING if data is None else data


def _can_read(data: Tensor) -> bool:
    return safely_readable(data) is not None


def is_anothers_write(change: Change) -> bool:
    """Whether a tensor's change may be the doing of a process that shares its memory."""
    old, new = change.old, change.new
    assert isinstance(old, Values) and isinstance(new, Values) and isinstance(change.holder, Tensor)
    return old.has_same_marks(new) and is_dense(change.holder) and is_shared(change.holder)


def put_back(pairs: Iterable[tuple[Tensor, Values]]) -> None:
    """Give tensors the memory, the values and the version of their copies."""
    on_device = []
    for tensor, (version, _, is_cpu, _, memory, contents, _, _) in pairs:
        if memory is None or contents is None:
            continue
        span = span_of(memory) if is_cpu else None
        if memory.nbytes and (span is None or is_borrowed(memory)) and not _can_read(memory):
            continue  # An offloader has freed it, and will fill it again when it is needed.
        data = tensor if is_dense(tensor) else _inside(tensor)
        if data is not _NOTHING and _place(data) != _place(memory):
            data.data = memory
        if isinstance(contents, Tensor):
            on_device.append((memory, contents))
        elif span is not None and not contents.startswith(span):
            span[:] = contents
        if version_of(tensor) != version:
            set_version(tensor, version)
    if on_device:
        copy_all(on_device)


def _place(data: Tensor) -> tuple[object, ...]:
    return data.data_ptr(), data.shape, data.stride()
