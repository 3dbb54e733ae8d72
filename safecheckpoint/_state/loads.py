"""Telling a load from an update.

An *update* reads a tensor's old values, so a recompute that repeated it would be wrong. A *load*
overwrites them unread, as a program does that streams its weights through a few slots. That can be
repeated, and the program counts on it. Only the operators show which of the two a write is. Looking
at them is slow, so a site is watched only after it has been seen to write something.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._base.tensors import memory_key
from .._torch.modes import unobserved
from .._torch.tensors import is_parameter, version_of
from .limits import SMALL_BYTES, size_of
from .spy import name_of, with_values

_OVERWRITES = frozenset({"copy_", "fill_", "zero_", "normal_", "uniform_", "_foreach_copy_"})
_OVERWRITES_PARTS = frozenset({"__setitem__", "index_copy_", "index_fill_", "masked_fill_"})
# A manager asks these to find out whether a weight is loaded.
_ASKS_FOR_MEMORY = frozenset({"data_ptr", "untyped_storage", "is_pinned"})


@dataclass(eq=False, slots=True)
class _Memory:
    """What one run has done with a storage that is older than it."""

    is_overwritten: bool = False
    spans: list[range] = field(default_factory=list)  # the addresses that are known to be so
    source: _Memory | None = None  # what it was copied from, if that is older than the run too
    is_updated: bool = False  # whether an operator has changed it in any other way
    is_read_before: bool = False  # whether any of its old values was read
    is_read_after: bool = False  # whether any of its new ones was
    is_bound: bool = False  # whether a parameter was given this memory

    @property
    def is_loaded(self) -> bool:
        return self.is_overwritten and not self.is_read_before

    @property
    def is_fetched(self) -> bool:
        """Whether it was loaded from a master copy, and not from another piece of state."""
        source = self.source
        is_master = source is not None and not (source.is_overwritten or source.is_updated)
        return self.is_loaded and is_master


class Loads(TorchFunctionMode):
    def __init__(self, arguments: Iterable[Tensor] = (), skipped: Container[int] = ()) -> None:
        """The run's overwrites of the ``skipped`` storages are not carried out."""
        super().__init__()
        self._arguments = set(map(memory_key, arguments))
        self._skipped = skipped
        self._made: set[int] = set()  # the storages that the run has made
        self._old: dict[int, _Memory] = {}  # the others
        self._rebound: set[int] = set()  # the ids of the tensors that were given other memory
        self._has_moved = (
            False  # whether one of those was emptied, filled or sent to another device
        )
        self._was_blind = False  # whether compiled code ran

    def run(self, function: Callable[[], object]) -> None:
        with self:
            function()

    def is_loaded(self, tensor: Tensor) -> bool:
        return id(tensor) in self._rebound or self._known(tensor).is_loaded

    def is_stored(self, tensor: Tensor) -> bool:
        """Whether it was loaded and never read, like a bank of results."""
        memory = self._known(tensor)
        return memory.is_loaded and not memory.is_read_after

    def may_have_written(self, tensor: Tensor) -> bool:
        """``set_`` moves a version too, and is the one method that no function mode sees."""
        memory = self._known(tensor)
        return self._was_blind or memory.is_overwritten or memory.is_updated

    def loaded(self) -> list[int]:
        """The ``memory_key`` of each storage that was."""
        return [key for key, memory in self._old.items() if memory.is_loaded]

    def has_streamed(self) -> bool:
        """Whether it did what only a program does that streams its weights.

        It moved one in or out, loaded a slot and made that a weight, or fetched one for a later
        call. Resetting a buffer or casting a weight into one is none of these.
        """
        return self._has_moved or any(
            (memory.is_loaded and memory.is_bound)
            or (memory.is_fetched and not memory.is_read_after and _size(memory) > SMALL_BYTES)
            for memory in self._old.values()
        )

    def may_have_streamed(self, held: Container[int]) -> bool:
        """A weaker sign, for a run that rewinding would not serve. Its graph has ``held``."""
        loads = (m.is_fetched or (m.is_loaded and key in held) for key, m in self._old.items())
        return self.has_streamed() or bool(self._rebound) or any(loads)

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():  # Compiled code shows no load, so its writes are updates.
            self._was_blind = True
            return func(*args, **kwargs)
        name = name_of(func)
        with unobserved():
            if name == "data=":
                self._rebind(*_tensors(args))
            targets, given = _targets_and_inputs(func, name, args, kwargs)
            if targets and all(memory_key(target) in self._skipped for target in targets):
                return kwargs.get("out", args[0])
            keys = list(map(memory_key, _tensors((*args, *kwargs.values()))))
            old = [tensor for tensor in given if memory_key(tensor) not in self._made]
            versions = _versions(old)
        result = func(*args, **kwargs)
        with unobserved():
            returned = set(map(memory_key, _tensors((result,))))
            self._made |= returned.difference(keys)
            for tensor, before, after in zip(old, versions, _versions(old), strict=True):
                self._memory(tensor).is_updated |= (is_in_place := before != after)
                # An operator that returns the memory it was given has only made a view of it.
                if targets or is_in_place or memory_key(tensor) not in returned:
                    self._read(tensor)
            for target in targets:
                self._overwrite(_part_of(target, name, args), target, given)
        return result

    def _known(self, tensor: Tensor) -> _Memory:
        return self._old.get(memory_key(tensor)) or _Memory()

    def _memory(self, tensor: Tensor) -> _Memory:
        key = memory_key(tensor)
        return _Memory() if key in self._made else self._old.setdefault(key, _Memory())

    def _read(self, tensor: Tensor) -> None:
        memory = self._memory(tensor)
        if memory.spans and _is_covered(_span(tensor), memory.spans):
            memory.is_read_after = True
        else:
            memory.is_read_before = True

    def _overwrite(self, part: Tensor | None, whole: Tensor, given: list[Tensor]) -> None:
        memory = self._memory(whole)
        memory.is_overwritten = True
        if part is not None and len(span := _span(part)) == size_of(part):
            memory.spans.append(span)
            if given and (key := memory_key(given[0])) not in self._arguments:
                memory.source = self._old.get(key)

    def _rebind(self, tensor: Tensor, new: Tensor) -> None:
        if memory_key(tensor) in self._made and not is_parameter(tensor):
            return
        # Moving a weight to another device reads it, and changes nothing.
        is_moved = tensor.device != new.device or bool(tensor.numel()) != bool(new.numel())
        # A buffer that grows, or swaps its memory with another, is being updated.
        if is_moved or (is_parameter(tensor) and not self._known(tensor).is_read_before):
            self._rebound.add(id(tensor))
            self._has_moved |= is_moved
            self._memory(new).is_bound = memory_key(new) != memory_key(tensor)


def _targets_and_inputs(
    func: Callable[..., object], name: str, args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[list[Tensor], list[Tensor]]:
    """The tensors that an operator overwrites, and those whose values it may read."""
    if name in _ASKS_FOR_MEMORY or name == "data=":
        return [], []
    if name in _OVERWRITES or name in _OVERWRITES_PARTS:
        return _tensors(args[:1]), _tensors((*args[1:], *kwargs.values()))
    others = [value for key, value in kwargs.items() if key != "out"]
    return _tensors((kwargs.get("out"),)), _tensors((*with_values(func, args), *others))


def _tensors(values: Iterable[object]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += _tensors(value)
    return found


def _versions(tensors: list[Tensor]) -> list[int]:
    return [0 if tensor.is_inference() else version_of(tensor) for tensor in tensors]


def _size(memory: _Memory) -> int:
    return sum(map(len, memory.spans))


def _part_of(target: Tensor, name: str, args: Sequence[object]) -> Tensor | None:
    """The view that an operator has overwritten whole, if there is one."""
    if name == "__setitem__" and not _tensors(args[1:2]):
        part = target[args[1]]  # type: ignore[index]
        return part if memory_key(part) == memory_key(target) else None
    return None if name in _OVERWRITES_PARTS else target


def _span(tensor: Tensor) -> range:
    """The bytes of its storage from its first element to its last."""
    if tensor.layout is not torch.strided or tensor.is_nested or not tensor.numel():
        return range(0)
    first, size = int(tensor.storage_offset()), tensor.element_size()
    extent = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return range(first * size, (first + extent + 1) * size)


def _is_covered(wanted: range, spans: Sequence[range]) -> bool:
    reached = wanted.start
    for span in sorted(spans, key=lambda span: span.start):
        if span.start <= reached:
            reached = max(reached, span.stop)
    return reached >= wanted.stop
