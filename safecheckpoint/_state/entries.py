"""Rewinding the entries of one container, one object or one of a module's tables.

A *place* reads and writes such entries through the built-in types' own methods. A subclass may
forbid writing, or do work on each read, as one does that gathers a sharded parameter; and the
change is ours, not one that its code should hear of. A list, a deque or a set is a single entry,
because its items have no lasting keys.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from operator import is_
from types import MemberDescriptorType
from typing import Any, NamedTuple, Protocol, cast

from torch import Tensor

from .._base.objects import is_a
from .._base.tensors import has_graph
from .._torch.tensors import version_of
from .interface import Replay
from .limits import ATOMS, is_flag, is_small

MAPPINGS = (collections.OrderedDict, dict)
COLLECTIONS = (list, collections.deque, set)

MISSING = object()  # the value of an entry that does not exist
WHOLE = "[...]"  # the key of a list's contents, and of a dict's order

Entries = dict[Any, object]
Selection = Callable[[Any], bool] | None  # says which keys a place has; None for all


class Place(Protocol):
    def read(self) -> Entries: ...

    def write(self, entries: Entries) -> None: ...


class Contents(tuple[object, ...]):
    """The items of a list, a deque or a set: the value of its one entry."""


@dataclass(slots=True)
class Items:
    """The items of a container."""

    container: Any  # one of MAPPINGS or COLLECTIONS, or of a subclass
    selects: Selection = None  # the keys to look after

    def read(self) -> Entries:
        container = self.container
        if type(container) is dict:
            return _selected(container.copy(), self.selects)
        base = _base(container)
        if base in MAPPINGS:
            return _selected(dict(base.items(container)), self.selects)
        return {WHOLE: Contents(base.__iter__(container))}

    def write(self, entries: Entries) -> None:
        container, base = self.container, _base(self.container)
        contents = cast(Contents, entries.get(WHOLE))
        if base is list:
            base.__setitem__(container, slice(None), contents)
        elif base in COLLECTIONS:
            base.clear(container)
            (base.update if base is set else base.extend)(container, contents)
        else:
            # Key by key, so that another thread never finds the dict empty.
            today = self.read()
            for key in today.keys() - entries.keys():
                base.__delitem__(container, key)
            staying = [key for key in today if key in entries]
            in_order = staying == list(entries)[: len(staying)]
            for key, value in entries.items():
                if not in_order and key in today:
                    base.__delitem__(container, key)
                if not in_order or today.get(key, MISSING) is not value:
                    base.__setitem__(container, key, value)


@dataclass(slots=True)
class Attributes:
    """The attributes of an object, in its dict or in its slots."""

    owner: object
    selects: Selection = None  # the names to look after

    def read(self) -> Entries:
        kind = type(self.owner)
        found = self._dict().copy() if kind.__dictoffset__ else {}
        for name, member in _slots(kind).items():
            try:
                found[name] = member.__get__(self.owner)
            except AttributeError:  # It is not set yet.
                continue
        return _selected(found, self.selects)

    def write(self, entries: Entries) -> None:
        slots = _slots(type(self.owner))
        for name in differing_keys(self.read(), entries):
            value = entries.get(name, MISSING)
            if name in slots and value is MISSING:
                slots[name].__delete__(self.owner)
            elif name in slots:
                slots[name].__set__(self.owner, value)
            elif value is not MISSING:
                self._dict()[name] = value
            elif name is not WHOLE:
                del self._dict()[name]

    def _dict(self) -> Entries:
        return object.__getattribute__(self.owner, "__dict__")


def _selected(entries: Entries, selects: Selection) -> Entries:
    return entries if selects is None else {k: v for k, v in entries.items() if selects(k)}


def _base(container: object) -> Any:
    return next(base for base in (*MAPPINGS, *COLLECTIONS) if is_a(container, base))


def _slots(kind: type) -> dict[str, MemberDescriptorType]:
    if not hasattr(kind, "__slots__"):
        return {}
    return {
        name: member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if is_a(member, MemberDescriptorType)
    }


def length_of(container: object) -> int:
    """``len``, without asking a subclass."""
    return (
        tuple.__len__(container) if is_a(container, tuple) else _base(container).__len__(container)
    )


def same_items(first: Collection[object], second: Collection[object]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def differing_keys(first: Entries, second: Entries) -> list[Hashable]:
    """Values are compared by identity. If only the order differs, the result is ``[WHOLE]``."""
    if type(contents := first.get(WHOLE)) is Contents:
        return [] if same_items(contents, cast(Contents, second[WHOLE])) else [WHOLE]
    if same_items(first.values(), second.values()) and list(first) == list(second):
        return []
    keys = [k for k in {**first, **second} if first.get(k, MISSING) is not second.get(k, MISSING)]
    return keys or [WHOLE]


class Left(NamedTuple):
    """What the forward left in an entry that it wrote, as far as that is safe to hold."""

    identity: object  # recognises the value without holding it
    value: tuple[object, ...]  # the value if it is a number, a small tensor or the like; else empty

    @classmethod
    def of(cls, value: object) -> Left:
        is_light = is_a(value, Tensor) and is_small(value) and not has_graph(value)
        is_held = is_light or type(value) in ATOMS or value is MISSING
        return cls(_identity(value), (value,) if is_held else ())

    def find(self, today: object, otherwise: object) -> object:
        """The value that the forward left, unless it is gone or has been changed in place."""
        candidates = (today, *self.value)
        return next((v for v in candidates if _identity(v) == self.identity), otherwise)


def _identity(value: object) -> object:
    if type(value) is Contents:
        return len(value), hash(tuple(map(id, value)))
    if is_a(value, Tensor) and not value.is_inference():
        return id(value), version_of(value)
    return id(value)


Written = Mapping[Hashable, Left]


def written_entries(before: Entries, after: Entries) -> Written:
    return {key: Left.of(after.get(key, MISSING)) for key in differing_keys(before, after)}


def rewind_entries(
    place: Place, today: Entries, then: Entries, written: Written, replay: Replay
) -> list[Hashable]:
    """Give a place the entries that the forward saw. Return the keys that had other values."""
    if replay.attempt.keeps_changes:
        then = today
    elif written and replay.attempt.keeps_writes:
        left = {k: v.find(today.get(k, MISSING), then.get(k, MISSING)) for k, v in written.items()}
        then = {key: value for key, value in {**then, **left}.items() if value is not MISSING}
    keys = differing_keys(today, then)
    # Taking a key out and putting it back also changes the order.
    touched = {*keys, *written, WHOLE} if keys or written else set()
    replay.watch(
        lambda: not touched.issuperset(differing_keys(place.read(), today)),
        functools.partial(_put_back, place, today, None),
    )
    if touched:
        replay.changed()
        replay.has_flags |= any(is_flag(then.get(key)) for key in (*keys, *written))
        if WHOLE in today and not written:
            _rewind_queue(place, today, then, replay)
        else:
            replay.undo(functools.partial(_put_back, place, today, touched))
            _put_back(place, then, touched)
    return keys


def _rewind_queue(place: Place, today: Entries, then: Entries, replay: Replay) -> None:
    """A list that another thread added to between the passes may be added to meanwhile too."""
    wanted = [today]  # Once the list is rewound, this is emptied until the additions are known.

    def restore() -> None:
        if not wanted:
            now, rewound, items = (
                cast(Contents, each[WHOLE]) for each in (place.read(), then, today)
            )
            added = now[len(rewound) :] if same_items(now[: len(rewound)], rewound) else ()
            wanted.append({WHOLE: Contents((*items, *added))})
        _put_back(place, wanted[0], None)

    replay.undo(restore)
    _put_back(place, then, None)
    wanted.clear()


def _put_back(place: Place, wanted: Entries, keys: Collection[Hashable] | None) -> None:
    """Set the entries with these keys, or all. The others keep what they hold now."""
    now = place.read()
    if keys is not None:
        merged = {k: (wanted if k in keys else now)[k] for k in wanted if k in keys or k in now}
        wanted = merged | {k: v for k, v in now.items() if k not in keys and k not in merged}
    if differing_keys(now, wanted):
        place.write(wanted)
