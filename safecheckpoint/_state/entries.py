"""Rewinding the entries of one container, one object or one of a module's tables.

A ``Holder`` reads and writes such entries through the built-in types' own methods. A subclass may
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
from typing import Any, Protocol, cast

from torch import Tensor

from .._base.objects import is_a
from .._base.parts import COLLECTIONS, MAPPINGS, attributes_of, built_in_base, slots_of
from .limits import is_small
from .replay import Replay

# torch's objects (FSDP's state, process groups) and the standard library's (loggers, queues) keep
# books of their own, which rewinding would corrupt.
_FOREIGN = {"torch", "safecheckpoint", *sys.stdlib_module_names} - {
    "abc", "argparse", "builtins", "collections", "contextlib", "types", "typing",
}  # fmt: skip

MISSING = object()  # the value of an entry that does not exist
WHOLE = "[...]"  # the key of a list's contents, and of a dict's order

Entries = dict[Any, object]
Selection = Callable[[Any], bool] | None  # says which keys a holder has; None for all


class Holder(Protocol):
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


# The keys of the entries that a forward wrote, and whether it added something to each.
Written = Mapping[Hashable, bool]


def written_entries(before: Entries, after: Entries) -> Written:
    keys = differing_keys(before, after)
    return {key: amount_in(after.get(key)) > amount_in(before.get(key)) for key in keys}


def amount_in(value: object) -> int:
    if type(value) is Contents:
        return len(value)
    return 0 if value is None or value is MISSING or value is False else 1


def must_stand(before: object, today: object, now: object, has_grown: bool, replay: Replay) -> bool:
    """Whether a program that is written for two passes needs the value that its recompute left."""
    if replay.streams_weights:
        return _may_track_loads(before, today, now)
    return has_grown and amount_in(now) < amount_in(today)


def _may_track_loads(before: object, today: object, now: object) -> bool:
    """A statistic does not, nor does a counter or a log that only ever grows."""
    if type(today) is Contents and type(now) is Contents:
        return not (len(today) < len(now) and any(type(v) is float or is_a(v, Tensor) for v in now))
    if type(today) is int and type(before) is int and type(now) is int:
        return not before < today < now
    if is_a(today, Tensor) and is_a(now, Tensor):  # A weight may be kept as a plain attribute.
        return not is_small(now) or (today.shape, today.device) != (now.shape, now.device)
    return type(now) is not float


def rewind_entries(
    holder: Holder, today: Entries, then: Entries, written: Written, replay: Replay
) -> list[Hashable]:
    """Give a holder the entries that the forward saw. Return the keys that had other values."""
    attempt, wanted = replay.attempt, then
    if attempt.leaves:
        source = {
            key: then if attempt.rewinds(key in written, written.get(key, False)) else today
            for key in {**today, **then}
        }
        wanted = {key: entries[key] for key, entries in source.items() if key in entries}
    if replay.undoes_only_seen_writes:  # Such a count may be one that only recomputes make.
        wanted = wanted | {k: v for k, v in today.items() if type(v) is int and k not in written}
    keys = differing_keys(today, wanted)
    # Taking a key out and putting it back also changes the order.
    touched = {*keys, *written, WHOLE} if keys or written else set()
    replay.watch(
        lambda: not touched.issuperset(differing_keys(holder.read(), today)),
        functools.partial(_put_back, holder, today, None),
    )
    if not touched:
        return keys
    replay.changed()
    for key in (*keys, *written):
        replay.rewound_value(wanted.get(key))
    if filled := [key for key in written if written[key] and amount_in(wanted.get(key))]:
        replay.take_backs = [
            *replay.take_backs,
            functools.partial(_has_less, holder, wanted, filled),
        ]
    if WHOLE in today and not written:
        _rewind_queue(holder, today, wanted, replay)
        return keys

    def restore() -> None:
        now, restored = holder.read(), touched.copy()
        for key in written if attempt.leaves else ():
            if must_stand(then.get(key), today.get(key), now.get(key), written[key], replay):
                restored.discard(key)
        _put_back(holder, today, restored)

    replay.undo(restore)
    _put_back(holder, wanted, touched)
    return keys


def _has_less(holder: Holder, given: Entries, keys: Collection[Hashable]) -> bool:
    now = holder.read()
    return any(amount_in(now.get(key)) < amount_in(given[key]) for key in keys)


def _rewind_queue(holder: Holder, today: Entries, then: Entries, replay: Replay) -> None:
    """A list that another thread added to between the passes may be added to meanwhile too."""
    wanted = [today]  # Once the list is rewound, this is emptied until the additions are known.

    def restore() -> None:
        if not wanted:
            now, rewound, items = (
                cast(Contents, each[WHOLE]) for each in (holder.read(), then, today)
            )
            added = now[len(rewound) :] if same_items(now[: len(rewound)], rewound) else ()
            wanted.append({WHOLE: Contents((*items, *added))})
        _put_back(holder, wanted[0], None)

    replay.undo(restore)
    _put_back(holder, then, None)
    wanted.clear()


def _put_back(holder: Holder, wanted: Entries, keys: Collection[Hashable] | None) -> None:
    """Set the entries with these keys, or all. The others keep what they hold now."""
    now = holder.read()
    if keys is not None:
        merged = {k: (wanted if k in keys else now)[k] for k in wanted if k in keys or k in now}
        wanted = merged | {k: v for k, v in now.items() if k not in keys and k not in merged}
    if differing_keys(now, wanted):
        holder.write(wanted)
