"""What a forward has written. It holds none of the new values, which may lead to its graph."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._base.objects import is_a
from .._base.tensors import is_dense, memory_key, owner_of, readable, tensors_in
from .._state import MISSING, Change, Entry, Record, Role, limits
from .._state.change import ITEMS, NAMED, ORDER, VALUES, Changes, Key
from .._state.kinds import ATOMS
from .._state.tensors import Tensors, Values, is_anothers_write
from .._torch.distributed import is_distributed
from .._torch.tensors import is_parameter, is_wrapper

_COUNTER_TYPES = torch.int64, torch.int32


class Way(enum.IntEnum):
    """How much data an attempt rewinds (rule 2). Each way includes those before it."""

    AS_TORCH = 0  # none
    OTHERS = 1  # what other code has changed since the forward
    UPDATES = 2  # and what the forward itself has changed, such as a counter or a cache
    FLAGS = 3  # and what it has switched on or off, or has added, as set-up does


class Write(NamedTuple):
    before: object  # see ``summary``
    after: object
    version: int  # of a tensor, afterwards
    way: Way  # the first way that rewinds this write
    is_statistic: bool  # whether code is unlikely to branch on it, so that rewinding is harmless


@dataclass(frozen=True)
class Writes:
    entries: Mapping[Entry, Write] = field(default_factory=dict)
    outputs: Collection[Entry] = ()  # the writes to its closure and its globals (rule 4)
    grown: Collection[int] = ()  # the ids of the dicts to which it has added a key
    uncopied: Sequence[Tensor] = ()  # the tensors that it wrote and that have no copy (rule 6)
    # ``uncopied`` and the other tensors that may be loads, as the forward left them (rule 5).
    loadable: Tensors | None = None
    held: Container[int] | None = None  # the ``memory_key`` of all that its graph holds, if known
    advances_an_argument: bool = False  # such as the position in a KV cache

    @classmethod
    def of(
        cls, changes: Changes, record: Record, held: Callable[[], Container[int]] | None
    ) -> Writes:
        """``held`` computes the field of that name. It is None if the forward has no graph."""
        outputs, grown, entries = set(), set(), {}
        uncopied, loadable, statistics = [], [], record.statistics()
        has_tensors = any(key is VALUES and of not in statistics for of, key in changes)
        memory = held() if has_tensors and held is not None else None
        for entry, change in changes.items():
            if is_output(change):
                outputs.add(entry)
                continue
            version, is_statistic = 0, False
            if change.key is VALUES:
                tensor, (old, new) = tensor_in(change), values_in(change)
                version, is_statistic = new.version, entry[0] in statistics
                if not old.has_copy:
                    uncopied.append(tensor)
                if not old.has_copy or (not is_statistic and memory_key(tensor) in (memory or ())):
                    loadable.append(tensor)
                elif tensor.is_floating_point() and tensor.numel() > 1:
                    is_statistic = True
            elif change.old is MISSING:
                grown.add(entry[0])
            before, after = summary(change.key, change.old), summary(change.key, change.new)
            way = Way.FLAGS if _is_flag(change) else Way.UPDATES
            entries[entry] = Write(before, after, version, way, is_statistic)
        advances = any(map(_advances_an_argument, changes.values()))
        left = _as_left(loadable) if loadable else None
        return cls(entries, outputs, grown, uncopied, left, memory, advances)


NO_WRITES = Writes()


def programs_own(changes: Changes, record: Record) -> Changes:
    """Drop the changes made by sharding, offloading or another process, which are left alone."""
    statistics = record.statistics()
    return {e: c for e, c in changes.items() if e[0] in statistics or not _is_managed(c)}


def _is_managed(change: Change) -> bool:
    if change.key is VALUES:
        return is_move(change) or is_anothers_write(change)
    # Of a parameter's attributes, only numbers are the program's: Opacus counts in them. The others
    # may be a sharding library's state.
    if change.role is Role.TAG:
        return type(change.old) not in (int, float) and type(change.new) not in (int, float)
    return change.role is Role.OWNED and _is_swap(change.old, change.new)


def is_move(change: Change) -> bool:
    """Whether a weight was emptied, filled or sent to another device (rule 5)."""
    if change.key is not VALUES or not is_parameter(tensor_in(change)):
        return False
    old, new = values_in(change)
    return (old.is_away, old.size, old.is_cpu) != (new.is_away, new.size, new.is_cpu)


def _is_swap(old: object, new: object) -> bool:
    """Whether FSDP or offloading has bound another form of a weight. The old one may be freed."""
    weights = [v for v in (old, new) if is_a(v, Tensor) and is_parameter(owner_of(v))]
    if not (weights and is_a(old, Tensor) and is_a(new, Tensor)):
        return bool(weights)
    if is_distributed() and not all(isinstance(weight, nn.Parameter) for weight in weights):
        return True
    forms = [
        (t.device, is_wrapper(t), readable(t) is None, t.is_nested or t.shape) for t in (old, new)
    ]
    return forms[0] != forms[1]


def is_output(change: Change) -> bool:
    """Tensors in a closure are no outputs: ``F.batch_norm`` may be given its statistics there."""
    return change.role is NAMED and not is_a(change.holder, Tensor)


def replaced_tensors(changes: Changes) -> tuple[set[int], set[int]]:
    """The ids of the large tensors that a forward has dropped: from its state, and its outputs."""
    state, outputs, moved = set[int](), set[int](), set[int]()
    for change in changes.values():
        if change.key is not VALUES and type(change.old) not in ATOMS:
            if lost := set(map(id, filter(is_large, tensors_in(change.old)))):
                moved.update(map(id, tensors_in(change.new)))
            (outputs if is_output(change) else state).update(lost)
    return state - moved, outputs - state - moved


def stores_large_tensor(change: Change) -> bool:
    """Whether the change stores a large tensor, as ``self.last_logits = logits`` does.

    The next step's record would keep that tensor alive.
    """
    if change.role is Role.ARGUMENT or type(change.key) is Key:
        return False
    return any(is_large(t) and t.nbytes > limits.COPIED_BYTES for t in tensors_in(change.new))


def is_large(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and is_dense(tensor) and tensor.nbytes > limits.SMALL_BYTES


def has_no_copy(change: Change) -> bool:
    return change.key is VALUES and not values_in(change)[0].has_copy


def values_in(change: Change) -> tuple[Values, Values]:
    assert isinstance(change.old, Values) and isinstance(change.new, Values)
    return change.old, change.new


def summary(key: object, value: Any) -> object:
    """What stands for a value: itself if it holds nothing, a list's length, or else an identity."""
    if key is ITEMS or key is ORDER:
        return len(value)
    if key is VALUES:
        is_number = type(value.contents) is bytes and value.has_copy and value.memory.numel() == 1
        if is_number and not value.memory.is_floating_point():
            return int.from_bytes(value.contents, "little", signed=True)
        return (value.version,)
    if type(value) is Tensor and value.dtype in _COUNTER_TYPES and is_dense(value):
        return int(value) if value.is_cpu and value.numel() == 1 else (id(value),)
    return value if type(value) in ATOMS or value is MISSING else (id(value),)


def is_unset(value: object) -> bool:
    return value is None or value is False or value is MISSING


def _is_flag(change: Change) -> bool:
    if change.key is VALUES:
        return tensor_in(change).dtype is torch.bool
    if change.key is ITEMS or change.key is ORDER:
        return len(change.new) > len(change.old)  # type: ignore[arg-type]
    return is_unset(change.old) or is_unset(change.new)


def _advances_an_argument(change: Change) -> bool:
    if change.role is not Role.ARGUMENT:
        return False
    return change.key is VALUES or type(change.old) is type(change.new) is int


def _as_left(tensors: Sequence[Tensor]) -> Tensors:
    most = [limits.COPIED_BYTES] * len(tensors)
    return Tensors.of(tensors, [Role.OWNED] * len(tensors), most).with_samples(is_close=True)


def tensor_in(change: Change) -> Tensor:
    assert isinstance(change.holder, Tensor)
    return change.holder
