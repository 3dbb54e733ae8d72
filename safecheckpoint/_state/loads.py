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
from .._torch.tensors import is_parameter, tree_leaves, version_of
from .limits import COPIED_BYTES, SMALL_BYTES, size_of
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
    is_read_before: bool = False  # whether any of its old values was read
    is_updated: bool = False  # whether an operator has changed it in any other way
    is_read_after: bool = False  # whether any of its new ones was
    is_fetched: bool = (
        False  # whether the new ones are a copy of values that are older than the run
    )

    @property
    def is_loaded(self) -> bool:
        return self.is_overwritten and not self.is_read_before


class Loads(TorchFunctionMode):
    def __init__(self, arguments: Iterable[Tensor] = (), skipped: Container[int] = ()) -> None:
        """The run's overwrites of the ``skipped`` storages are not carried out."""
        super().__init__()
        self._made = set(map(memory_key, arguments))  # with the storages that the run makes
        self._skipped = skipped
        self._old: dict[int, _Memory] = {}
        self._rebound: set[int] = set()  # the ids of the tensors that were given other memory
        self._was_blind = False  # whether compiled code ran

    def run(self, function: Callable[[], object]) -> None:
        with self:
            function()

    def is_loaded(self, tensor: Tensor) -> bool:
        memory = self._old.get(memory_key(tensor))
        return id(tensor) in self._rebound or (memory is not None and memory.is_loaded)

    def may_have_written(self, tensor: Tensor) -> bool:
        """``set_`` moves a version too, and is the one method that no function mode sees."""
        memory = self._old.get(memory_key(tensor), _Memory())
        return self._was_blind or memory.is_overwritten or memory.is_updated

    def is_stored(self, tensor: Tensor) -> bool:
        """Whether it was loaded and never read, like a bank of results."""
        memory = self._old.get(memory_key(tensor))
        return memory is not None and memory.is_loaded and not memory.is_read_after

    def has_streamed(self, is_held: Callable[[int], bool]) -> bool:
        """Whether the run has loaded what it computes with. ``is_held`` asks its graph."""
        return bool(self._rebound) or any(
            memory.is_loaded and _is_streamed(memory, key, is_held)
            for key, memory in self._old.items()
        )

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
                self._rebind(args[0], args[1])  # type: ignore[arg-type]
                targets, given = [], []
            elif name in _OVERWRITES or name in _OVERWRITES_PARTS:
                targets, given = _tensors(args[0]), _tensors((args[1:], kwargs))
            elif name in _ASKS_FOR_MEMORY:
                targets, given = [], []
            else:
                inputs = {key: value for key, value in kwargs.items() if key != "out"}
                targets, given = (
                    _tensors(kwargs.get("out")),
                    _tensors((with_values(func, args), inputs)),
                )
            if targets and all(memory_key(target) in self._skipped for target in targets):
                return kwargs.get("out", args[0])
            versions = _versions(given)
        result = func(*args, **kwargs)
        with unobserved():
            returned = set(map(memory_key, _tensors(result)))
            for tensor, before, after in zip(given, versions, _versions(given), strict=True):
                self._memory(tensor).is_updated |= (is_in_place := before != after)
                # An operator that returns the memory it was given has only made a view of it.
                if targets or is_in_place or memory_key(tensor) not in returned:
                    self._read(tensor)
            for target in targets:
                self._overwrite(_part_of(target, name, args), target, given)
            self._made |= returned.difference(map(memory_key, _tensors((args, kwargs))))
        return result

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
            memory.is_fetched |= bool(given) and self._made.isdisjoint(map(memory_key, given))

    def _rebind(self, tensor: Tensor, new: Tensor) -> None:
        if memory_key(tensor) in self._made:
            return
        # Moving a weight to another device reads it, and changes nothing.
        is_moved = (tensor.shape, tensor.device) != (new.shape, new.device)
        # Buffers that swap their memory with each other are being updated.
        if is_moved or (is_parameter(tensor) and not self._memory(tensor).is_read_before):
            self._rebound.add(id(tensor))


def _is_streamed(memory: _Memory, key: int, is_held: Callable[[int], bool]) -> bool:
    size = sum(map(len, memory.spans))
    if not memory.is_read_after:  # It may be fetched ahead, for the next call.
        return memory.is_fetched and size > SMALL_BYTES
    # A small buffer that only holds a statistic of this call is rewound and restored as usual.
    return memory.is_fetched or size > COPIED_BYTES or is_held(key)


def _tensors(value: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _versions(tensors: list[Tensor]) -> list[int]:
    return [0 if tensor.is_inference() else version_of(tensor) for tensor in tensors]


def _part_of(target: Tensor, name: str, args: Sequence[object]) -> Tensor | None:
    """The view that an operator has overwritten whole, if there is one."""
    if name == "__setitem__" and not _tensors(args[1]):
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
