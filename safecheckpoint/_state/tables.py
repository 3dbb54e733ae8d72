"""Tables: the dicts, lists, closure variables and globals in which a program keeps its state.

An object's attributes are a table too, namely its ``__dict__``. Everything is read and written
through the built-in types' own methods. A subclass may gather a sharded weight on each read, or
forbid writing, and a rewind is not a change that its code should hear of.
"""

from __future__ import annotations

import collections
import gc
import sys
import weakref
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import chain, compress, count, repeat
from operator import is_, is_not, ne
from types import CellType
from typing import Any

import torch

from .._base.parts import COLLECTIONS, built_in_base, slot_values
from .._base.raw import addresses_in
from .change import CELL, ITEMS, MISSING, ORDER, OWNED, Change, Changes
from .reach import Notes, Reach

# A shallow copy of a table. That of a list, a deque or a set has one entry, ``ITEMS``.
Contents = dict[Hashable, object]
FORGOTTEN = object()  # in place of a recorded value that was let go, and is no longer compared

_BY_VALUE = frozenset({int, float, str, torch.Size, torch.device})
# From Python 3.13 the collector may list attributes for their object, and not for its ``__dict__``.
_HAS_INLINE_ATTRIBUTES = sys.version_info >= (3, 13)
_EMPTY: Contents = {}  # Half of a model's tables are empty, and share this copy.
_END = (object(),)  # follows each table, so that its section of a signature has an end
_END_ADDRESS = addresses_in([*_END])
_NO_ADDRESS = bytes(8)  # a section that matches no table's
_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()  # by their dicts


def note_class(cls: type, namespace: dict[str, object]) -> dict[str, object]:
    """Python caches a class's attributes, so they must not be written through its dict."""
    _classes[id(namespace)] = cls
    return namespace


def read(table: Any) -> Contents:
    kind = type(table)
    if kind is dict:
        return table.copy()
    if kind is CellType:
        return {CELL: held[0]} if (held := gc.get_referents(table)) else {}
    if issubclass(kind, dict):
        return dict(built_in_base(table).items(table))
    if issubclass(kind, COLLECTIONS):
        return {ITEMS: tuple(built_in_base(table).__iter__(table))}
    return slot_values(table)


def write(table: Any, key: Hashable, value: Any) -> None:
    """Set or delete one entry. If Ctrl-C cuts this short, it is safe to call it again."""
    base = built_in_base(table)
    if key is ORDER:
        _reorder(table, value)
    elif key is ITEMS and base is list:
        list.__setitem__(table, slice(None), value)
    elif key is ITEMS:
        base.clear(table)
        (base.update if base is set else base.extend)(table, value)
    elif (cls := _classes.get(id(table))) is not None:
        if value is not MISSING:
            type.__setattr__(cls, str(key), value)
        elif key in table:
            type.__delattr__(cls, str(key))
    elif isinstance(table, dict):
        if value is not MISSING:
            base.__setitem__(table, key, value)
        elif dict.__contains__(table, key):
            base.__delitem__(table, key)
    else:
        name = "cell_contents" if key is CELL else str(key)
        if value is not MISSING:
            object.__setattr__(table, name, value)
        elif key in read(table):
            object.__delattr__(table, name)


def _reorder(table: Any, order: Iterable[Hashable]) -> None:
    wanted = {**dict.fromkeys(order), **read(table)}
    keys: list[Hashable] = []
    tables = repeat(table)
    fill = map(keys.extend, [filter(dict.keys(table).__contains__, wanted)])
    if isinstance(table, collections.OrderedDict):
        moves = map(collections.OrderedDict.move_to_end, tables, keys)
    else:
        moves = map(dict.__setitem__, tables, keys, map(dict.pop, tables, keys))
    # This runs no Python code, so no thread takes a key meanwhile, and Ctrl-C leaves none missing.
    list(chain(fill, moves))


def differences(old: Contents, new: Contents) -> Iterable[tuple[Hashable, object, object]]:
    """Each key whose value is another object, with both values."""
    if ITEMS in old:
        first: Any = old[ITEMS]
        second: Any = new[ITEMS]
        is_same = len(first) == len(second) and all(map(is_, first, second))
        return () if is_same else [(ITEMS, first, second)]
    has_other_order = any(map(is_not, old, new))
    if has_other_order or len(old) != len(new):
        keys: Iterable[Hashable] = {**old, **new}
    else:
        keys = compress(old, map(is_not, old.values(), new.values()))
    pairs = [(key, old.get(key, MISSING), new.get(key, MISSING)) for key in keys]
    found = [(key, a, b) for key, a, b in pairs if a is not b and not _count_as_same(a, b)]
    # Keys that only came or went at the end need no entry: undoing them restores the order too.
    if has_other_order:
        found.append((ORDER, tuple(old), tuple(new)))
    return found


def _count_as_same(old: object, new: object) -> bool:
    return old is FORGOTTEN or (type(old) is type(new) and type(old) in _BY_VALUE and old == new)


class Tables:
    """The contents of a walk's tables at one moment, and then those of its namespaces."""

    __slots__ = ("_probes", "contents", "notes", "reach", "signature", "substituted")

    def __init__(self, reach: Reach, notes: Notes, contents: list[Contents] | None = None) -> None:
        """Without ``contents``, the tables are read now."""
        self.reach, self.notes, self.signature = reach, notes, b""
        self.substituted: Sequence[int] = ()  # see ``with_contents``
        self._probes: list[object] = [_END] * (2 * len(reach.tables))
        self._probes[::2] = reach.tables
        if _HAS_INLINE_ATTRIBUTES:
            self._probes += reach.owners
        if contents is None:
            contents = [
                read(table) if type(table) is not dict else table.copy() if table else _EMPTY
                for table in reach.tables
            ]
            for space in reach.namespaces:
                contents.append({k: space[k] for k in notes.globals[id(space)] if k in space})
            self.signature = addresses_in(self.held())
        self.contents = contents

    def held(self) -> list[object]:
        """All that the tables hold now, found in one pass at C's speed.

        Its addresses are their *signature*. While a record holds the values, equal addresses mean
        the same objects. Each table has a section, and a last one has what the collector does not
        list for a table: keys that are strings, and globals.
        """
        held, reach = gc.get_referents(*self._probes), self.reach
        if reach.keyed:
            held += chain.from_iterable(map(dict.keys, reach.keyed))
        for space in reach.namespaces:
            held += map(space.get, self.notes.globals[id(space)])
        return held

    def now(self) -> Tables:
        """The tables as they are now: ``self`` if nothing has changed."""
        if not self.contents or (signature := addresses_in(self.held())) == self.signature:
            return self
        then, now = self.signature.split(_END_ADDRESS), signature.split(_END_ADDRESS)
        if len(then) != len(now) or then[-1] != now[-1] or not self.signature:
            return Tables(self.reach, self.notes)
        later = Tables(self.reach, self.notes, self.contents.copy())
        later.signature = signature
        for number in compress(count(), map(ne, then, now)):
            later.contents[number] = read(self.reach.tables[number])
        return later

    def with_contents(self, reach: Reach, contents: Mapping[int, Contents]) -> Tables:
        """A copy with other contents at some positions, which are listed in ``substituted``.

        Those positions no longer keep their values alive. The addresses may be reused, so ``now``
        always reads those tables again.
        """
        made = Tables(reach, self.notes, self.contents.copy())
        made.substituted = sorted({*self.substituted, *contents})
        for number, substitute in contents.items():
            made.contents[number] = substitute
        is_in_last_section = _HAS_INLINE_ATTRIBUTES or max(contents, default=-1) >= len(
            reach.tables
        )
        if self.signature and not is_in_last_section:
            sections = self.signature.split(_END_ADDRESS)
            for number in contents:
                sections[number] = _NO_ADDRESS
            made.signature = _END_ADDRESS.join(sections)
        return made

    def pairs(self) -> Iterable[tuple[Any, Contents]]:
        return zip(chain(self.reach.tables, self.reach.namespaces), self.contents, strict=True)

    def changes(self, later: Tables) -> Changes:
        found: Changes = {}
        both = zip(self.pairs(), later.contents, strict=True)
        for (table, old), new in compress(both, map(is_not, self.contents, later.contents)):
            if len(old) != len(new) or any(
                map(is_not, chain(old.values(), old), chain(new.values(), new))
            ):
                role, ignored = self.notes.roles.get(id(table), OWNED), self.notes.ignored
                for key, first, second in differences(old, new):
                    if key not in ignored.get(id(table), ()):
                        found[id(table), key] = Change(table, key, first, second, role)
        return found
