"""A record and a call's arguments, in the form in which they wait for the backward.

Usually that is as they are. But whatever leads to an autograd graph is frozen: see ``frozen.py``.
"""

from __future__ import annotations

import collections
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from .._base.cache import Latest
from .._base.objects import is_a, referents
from .._base.tensors import is_computed
from .change import ITEMS, TAG, Change
from .frozen import Freezer, FrozenObject, FrozenTensor, Thawer
from .kinds import ATOMS
from .record import Part, Record
from .tables import FORGOTTEN, Contents, Tables

_NEWEST_ITEMS = 16  # those of a list that are searched for a graph
_last: Latest[Stored] = Latest()  # by the id of the last module or object that it reaches


class Stored:
    __slots__ = ("__weakref__", "arguments", "is_frozen", "record")

    def __init__(self, record: Record, arguments: Sequence[object]) -> None:
        """The first argument is the function, which is always held as it is."""
        self.record, self.arguments, self.is_frozen = record, arguments, False

    def thaw(self, thawer: Thawer) -> tuple[Record, Sequence[object]]:
        """The record and the arguments, of live objects again."""
        parts = self.record.parts
        # Modules come first, as they may lead to a list that is an argument too.
        for part in reversed(parts):
            for table, contents in () if part.tables.signature else part.tables.pairs():
                thawer.thaw_table(table, contents)
        arguments = list(map(thawer.thaw, self.arguments))
        pairs = {id(table): (table, contents) for table, contents in thawer.tables}
        thawed = []
        for part in parts:
            if not part.tables.signature:
                own = [*(id(table) for table, _ in part.tables.pairs()), *dict(part.notes.links)]
                live = [pairs[key] for key in dict.fromkeys(own) if key in pairs]
                owners = [*part.reach.owners, *thawer.owners]
                part = Part(_tables_like(part.tables, live, owners), part.tensors)
            thawed.append(part)
        return Record(self.record.depth, thawed), arguments

    def succeed(self) -> None:
        """If the last call to reach the same module still lives, a cycle may be keeping it alive.

        That needs a change in the module's lists or objects, after which it was walked anew.
        """
        notes = self.record.parts[-1].notes
        last = _last.find(key := notes.links[0][0])
        _last.share(key, self)
        if last is not None and last.record.parts[-1].notes is not notes:
            last.let_go_of_newer_graphs()

    def let_go_of_newer_graphs(self) -> None:
        """The program may have put a graph into a list since, or replaced a value that has one."""
        self.freeze({}, self.record.changes(self.record.now()).values())

    def freeze(
        self,
        tensors: Mapping[int, FrozenTensor],
        changes: Iterable[Change],
        copies: Container[int] = (),
    ) -> None:
        """Let go of all that leads to these tensors, or to a graph that a change has brought.

        ``copies`` has the ids of the tensors that stay, but whose copies are not needed.
        """
        changes = [c for c in changes if not is_a(c.holder, Tensor) and c.role is not TAG]
        replaced = [change for change in changes if _holds_graph(change.old)]
        graphs = {id(change.holder) for change in changes if _holds_graph(_newest(change))}
        graphs.update(id(change.holder) for change in replaced)
        if not (tensors or graphs or copies):
            return
        parts = self.record.parts
        links = [link for part in parts for link in part.notes.links]
        leading = _with_holders({*tensors, *graphs}, links)
        tables = {id(table): old for part in reversed(parts) for table, old in part.tables.pairs()}
        freezer = Freezer(tensors, leading, tables)
        # A later layer may put its graph anywhere in a cache that is passed to all of them.
        inside, (function, *others) = {key for key, _ in links}, self.arguments
        self.arguments = [function, *(freezer.freeze(argument, inside) for argument in others)]
        held: dict[int, Contents] = {}  # the tables that stay, since the function holds them too
        for part in parts:
            for table, contents in part.tables.pairs():  # Holders come before what they hold.
                if id(table) in leading and id(table) not in freezer.frozen:
                    held[id(contents)] = _forgetting(
                        freezer.freeze_contents(contents), table, replaced
                    )
        self.is_frozen = True
        self.record = Record(
            self.record.depth,
            (_without(part, freezer.frozen, held, tensors, copies) for part in parts),
        )


def _without(
    part: Part,
    frozen: Container[int],
    held: Mapping[int, Contents],
    tensors: Container[int],
    copies: Container[int],
) -> Part:
    """``held`` has the frozen form of some tables' contents, by the id of the contents."""
    rest, pairs = part.tensors.without(tensors, copies), list(part.tables.pairs())
    staying = [
        (t, held.get(id(contents), contents)) for t, contents in pairs if id(t) not in frozen
    ]
    is_same = len(staying) == len(pairs) and not any(id(contents) in held for _, contents in pairs)
    if is_same and rest is part.tensors and id(part.source) not in frozen:
        # A call's own part holds its arguments, and those may have been frozen.
        return Part(part.tables, rest) if part.notes.is_own else part
    owners = [owner for owner in part.reach.owners if id(owner) not in frozen]
    return Part(_tables_like(part.tables, staying, owners), rest)


def _tables_like(
    tables: Tables, pairs: Sequence[tuple[Any, Contents]], owners: Sequence[object]
) -> Tables:
    """Other tables with the same notes. They have no signature, and so are compared one by one."""
    is_namespace = tables.notes.globals.__contains__
    pairs = sorted(pairs, key=lambda pair: is_namespace(id(pair[0])))
    found = [table for table, _ in pairs if not is_namespace(id(table))]
    reach = tables.reach._replace(
        tables=found,
        keyed=[table for table in found if is_a(table, dict)],
        owners=list(owners),
        namespaces=[table for table, _ in pairs[len(found) :]],
        tensors=[],
        oversized=[],
    )
    return Tables(reach, tables.notes, [contents for _, contents in pairs])


def _with_holders(values: set[int], links: Iterable[tuple[int, int]]) -> set[int]:
    """The ids of some values, of what holds them, and so on, up to a module's tables."""
    holders = collections.defaultdict(list)
    for value, holder in links:
        holders[value].append(holder)
    queue = list(values)
    for value in queue:
        queue += (new := set(holders.get(value, ())) - values)
        values |= new
    return values


def _holds_graph(value: object) -> bool:
    """A large object, such as a trainer, is no one step's result, and counts as holding none."""
    if type(value) in ATOMS or is_a(value, (FrozenTensor, FrozenObject)):
        return False
    return any(map(is_computed, referents(value, (Tensor, nn.Module))))


def _newest(change: Any) -> object:
    return change.new[-_NEWEST_ITEMS:] if change.key is ITEMS else change.new


def _forgetting(contents: Contents, table: object, replaced: Iterable[Change]) -> Contents:
    """A replaced value that has a graph and cannot be frozen, such as an iterator, is forgotten."""
    for holder, key, old, _, _ in replaced:
        if holder is table and key is not ITEMS and contents.get(key) is old:
            contents[key] = FORGOTTEN
    return contents
