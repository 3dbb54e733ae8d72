"""Rewinding the entries of one container, one object or one of a module's tables.

A *place* reads and writes such entries through the built-in types' own methods. A subclass may
forbid writing, and the change is ours, not one that its code should hear of. A list, a deque or a
set is a single entry, because its items have no lasting keys.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from operator import is_
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol, cast

from torch import Tensor

from .._base.objects import is_a
from .._base.parts import COLLECTIONS, MAPPINGS, attributes_of, built_in_base, slots_of
from .._base.tensors import has_graph
from .._torch.tensors import version_of
from .limits import ATOMS, is_flag, is_small
from .replay import Attempt, Replay

# torch's objects (FSDP's state, process groups) and the standard library's (loggers, queues) keep
# books of their own, which rewinding would corrupt.
_FOREIGN = {"torch", "safecheckpoint", *sys.stdlib_module_names} - {
    "abc", "argparse", "builtins", "collections", "contextlib", "types", "typing",
}  # fmt: skip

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
        base = built_in_base(container)
        if base in MAPPINGS:
            return _selected(dict(base.items(container)), self.selects)
        return {WHOLE: Contents(base.__iter__(container))}

    def write(self, entries: Entries) -> None:
        container, base = self.container, built_in_base(self.container)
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
        return _selected(attributes_of(self.owner), self.selects)

    def write(self, entries: Entries) -> None:
        slots = slots_of(type(self.owner))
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


def is_plain(kind: type) -> bool:
    """Whether all of an object's state is in its attributes, and is the program's own."""
    if kind.__new__ is not object.__new__ and not issubclass(kind, SimpleNamespace):
        return False
    packages = (str(base.__module__).partition(".")[0] for base in kind.__mro__[:-1])
    return kind.__module__ != "builtins" and _FOREIGN.isdisjoint(packages)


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
    if replay.attempt.keeps_writes:
        then = _wanted(then, written, today, replay.attempt)
    keys = differing_keys(today, then)
    # Taking a key out and putting it back also changes the order.
    touched = {*keys, *written, WHOLE} if keys or written else set()
    replay.watch(
        lambda: not touched.issuperset(differing_keys(place.read(), today)),
        functools.partial(_put_back, place, today, None),
    )
    if touched:
        replay.changed()
        for key in (*keys, *written):
            replay.rewound_value(then.get(key))
        if WHOLE in today and not written:
            _rewind_queue(place, today, then, replay)
        else:
            replay.undo(functools.partial(_put_back, place, today, touched))
            _put_back(place, then, touched)
    return keys


def _wanted(then: Entries, written: Written, today: Entries, attempt: Attempt) -> Entries:
    wanted = {}
    for key in {**then, **written, **today}:
        before, now = then.get(key, MISSING), today.get(key, MISSING)
        after = written[key].find(now, before) if key in written else before
        if (value := attempt.wanted(before, after, now, is_flag(before))) is not MISSING:
            wanted[key] = value
    return wanted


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
