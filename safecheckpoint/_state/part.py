"""The part of a record that one module or object leads to.

A module is walked once. While a part of it lives and is still accurate, all the calls share that.
A later step finds the same tables again by a ``Route``, and only reads them.
"""

from __future__ import annotations

import weakref
from collections.abc import Container, Mapping, Sequence
from itertools import compress, count
from operator import ne
from typing import NamedTuple

from .._base.cache import Cache
from . import exempt
from .kinds import ATOMS
from .reach import Notes, Reach
from .route import Route
from .tables import Tables
from .tensors import Tensors
from .walk import Depth, Found, by_graph
from .wide_walk import walk_for

# Making a route costs as much as a walk. While routes keep failing, only two walks in this many
# make one.
_WALKS_FOR_EACH_ROUTE = 8


class Part:
    """The recorded tables and tensors of one walk. It is never changed, so calls can share it."""

    __slots__ = ("__weakref__", "notes", "reach", "roots", "source", "tables", "tensors")

    def __init__(self, tables: Tables, tensors: Tensors, source: object = None) -> None:
        """``source`` is what the part was made from, and must live while the part is shared."""
        self.reach, self.notes = tables.reach, tables.notes
        self.tables, self.tensors, self.source = tables, tensors, source
        self.roots: Sequence[Found] = ()  # the modules and objects at which a call's own walk ended

    @classmethod
    def of(cls, reach: Reach, notes: Notes, source: object = None) -> Part:
        tensors = Tensors.of(reach.tensors, notes.tensor_roles, notes.limits)
        return cls(Tables(reach, notes), tensors, source)

    def now(self) -> Part:
        tables, tensors = self.tables.now(), self.tensors.now()
        is_same = tables is self.tables and tensors is self.tensors
        return self if is_same else Part(tables, tensors, self.source)


class _Walked(NamedTuple):
    """What is kept of the last walk from a module or object. It keeps no program object alive."""

    latest: weakref.ref[Part]
    notes: Notes
    signature: bytes  # of its tables
    tensor_ids: Sequence[int]
    tensor_traits: object  # on which the notes depend
    atoms: bytes  # whether each value in the signature is an atom
    route: Route | None
    misses: int  # how many walks in a row were needed because no route worked

    def current_part(self, root: object) -> Part | None:
        """The part as it is now, or None if more than numbers and similar tensors have changed."""
        if (latest := self.latest()) is not None:
            part = latest.now()
            if part.tables is latest.tables or self._leads_to_the_same(part, {}):
                return part
        if self.route is None or (found := self.route.follow()) is None:
            return None
        reach, notes, new_ids = Reach(*found), self.notes, {}
        if (ids := list(map(id, reach.tensors))) != self.tensor_ids:
            if len(set(ids)) < len(ids):
                return None
            new_ids = {
                old: new for old, new in zip(self.tensor_ids, ids, strict=True) if old != new
            }
            notes = _with_new_tensors(notes, reach, new_ids)
        part = Part.of(reach, notes, root)
        is_alike = part.tensors.traits() == self.tensor_traits
        return part if is_alike and self._leads_to_the_same(part, new_ids) else None

    def _leads_to_the_same(self, part: Part, new_ids: Mapping[int, int]) -> bool:
        """Whether only atoms, such as counters, or the tensors in ``new_ids`` were replaced."""
        if part.tables.signature == self.signature and not new_ids:
            return True
        then, now = memoryview(self.signature).cast("Q").tolist(), part.tables.held()
        # A replaced tensor that no table held was in a tuple, whose other items are not known.
        if len(then) != len(now) or (new_ids and new_ids.keys() - then):
            return False
        moved = compress(count(), map(ne, map(new_ids.get, then, then), map(id, now)))
        return all(self.atoms[n] and type(now[n]) in ATOMS for n in moved)


def _with_new_tensors(notes: Notes, reach: Reach, new_ids: Mapping[int, int]) -> Notes:
    constants, computed = by_graph(reach.tensors)
    return notes._replace(
        links=[(new_ids.get(value, value), holder) for value, holder in notes.links],
        statistics={new_ids.get(key, key) for key in notes.statistics},
        constants=constants,
        computed=computed,
    )


_walked: Cache[_Walked] = Cache()


def part_for(root: Found, depth: Depth, members: Container[int]) -> Part:
    """``members`` is as for a ``Walk``."""
    value, _, role, room = root
    key = id(value), role, room, id(value) in members, depth, exempt.revision
    if (last := _walked.get(key)) is not None and (part := last.current_part(value)) is not None:
        if part is last.latest():
            return part
        traits, atoms, route, misses = last.tensor_traits, last.atoms, last.route, last.misses
        misses = misses if route is None else -1
    else:
        walk = walk_for(depth, False, members).run([root])
        part, misses = Part.of(walk.reach, walk.notes(), value), last.misses + 1 if last else 0
        traits = part.tensors.traits()
        atoms = bytes(map(ATOMS.__contains__, map(type, part.tables.held())))
        route = walk.route() if misses % _WALKS_FOR_EACH_ROUTE < 2 else None
    known = part.notes, part.tables.signature, part.tensors.ids, traits
    _walked.put(key, _Walked(weakref.ref(part), *known, atoms, route, misses))
    return part
