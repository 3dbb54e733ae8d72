"""A record and a call's arguments, in the form in which they wait for the backward.

Usually they are held unchanged. But whatever leads to an autograd graph is frozen: see
``frozen.py``.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from itertools import chain, compress, count
from operator import itemgetter
from types import MethodType
from typing import Any

from torch import Tensor, nn

from .._base.cache import Latest
from .._base.objects import is_a, referents
from .._base.tensors import is_computed
from .change import ITEMS, TAG, Change
from .frozen import FROZEN, Freezer, FrozenTensor, Thawer
from .kinds import ATOMS
from .part import Part
from .record import Record
from .tables import FORGOTTEN, Contents

_NEWEST_ITEMS = 16  # those of a list that are searched for a graph
_last: Latest[Stored] = Latest()  # by the id of the last module or object that it reaches


class _Vacancy(dict[object, object]):
    """An empty table in the place of a frozen one, so that the others keep their positions."""

    def __init__(self, table: object) -> None:
        self.identity = id(table)


class Stored:
    __slots__ = ("__weakref__", "arguments", "is_frozen", "record")

    def __init__(self, record: Record, arguments: Sequence[object]) -> None:
        """The first argument is the function."""
        self.record, self.arguments, self.is_frozen = record, arguments, False

    def thaw(self, thawer: Thawer) -> tuple[Record, Sequence[object]]:
        """The record and the arguments, of live objects again."""
        parts = self.record.parts
        # Modules come first, as they may lead to a list that is an argument too.
        for part in reversed(parts):
            tables = [*part.reach.tables, *part.reach.namespaces] if part.tables.substituted else []
            for number in part.tables.substituted:
                if type(tables[number]) is not _Vacancy:
                    thawer.thaw_table(tables[number], part.tables.contents[number])
        arguments = list(map(thawer.thaw, self.arguments))
        live = {id(table): (table, contents) for table, contents in thawer.tables}
        thawed = [_thawed(part, live, thawer.owners) for part in parts]
        return Record(self.record.depth, thawed), arguments

    def succeed(self) -> None:
        """Take over from the last call to reach the same module, and break any cycle that holds it.

        Such a cycle needs a change in the module's lists or objects, which causes a new walk.
        """
        notes = self.record.parts[-1].notes
        last = _last.find(key := notes.links[0][0])
        _last.share(key, self)
        if last is not None and last.record.parts[-1].notes is not notes:
            last.let_go_of_newer_graphs()

    def let_go_of_newer_graphs(self) -> None:
        """Call this when a backward has ended and the region lives on, as under ``retain_graph``.

        Since the forward, ``self.losses.append(loss)`` may have made a recorded list lead to the
        region's own graph. That cycle passes through C++, so the collector would never free it.
        """
        changes = self.record.changes(self.record.now()).values()
        self.freeze({}, [change for change in changes if type(change.old) not in FROZEN])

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
        links = list(chain.from_iterable(part.notes.links for part in parts))
        # A block that stores a loss holds its region through that graph, and the region holds the
        # block. torch's checkpoint has that cycle too, but a program without checkpoints has not.
        (function, *others), is_wide = self.arguments, self.record.depth.is_wide
        if is_wide and type(function) is MethodType:
            links.append((id(function.__self__), id(function)))
        leading = _with_holders({*tensors, *graphs}, links)
        tables: dict[int, Contents] = {}
        for part in reversed(parts):
            tables.update(zip(_table_ids(part), part.tables.contents, strict=True))
        freezer = Freezer(tensors, leading, tables, takes_modules=is_wide)
        # A later layer may put its graph anywhere in a cache that is passed to all of them.
        inside, function = dict(links), freezer.freeze(function) if is_wide else function
        self.arguments = [function, *(freezer.freeze(argument, inside) for argument in others)]
        held: dict[int, Contents] = {}  # the tables that stay, since the function holds them too
        for part in parts:
            # Holders come before what they hold.
            for table, contents in compress(
                part.tables.pairs(), map(leading.__contains__, _table_ids(part))
            ):
                if id(table) not in freezer.frozen:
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
    rest, ids, contents = part.tensors.without(tensors, copies), list(_table_ids(part)), {}
    for number in compress(count(), map(held.__contains__, map(id, part.tables.contents))):
        contents[number] = held[id(part.tables.contents[number])]
    gone = list(compress(count(), map(frozen.__contains__, ids)))
    if not (contents or gone) and rest is part.tensors and id(part.source) not in frozen:
        # A call's own part holds its arguments, and those may have been frozen.
        return Part(part.tables, rest) if part.notes.is_own else part
    reach = part.reach._replace(
        owners=[owner for owner in part.reach.owners if id(owner) not in frozen],
        modules=[module for module in part.reach.modules if id(module) not in frozen],
        members=[module for module in part.reach.members if id(module) not in frozen],
        tensors=[],
        unrecorded=[],
    )
    if gone:
        vacancies = {ids[number]: _Vacancy(reach.tables[number]) for number in gone}
        reach = reach._replace(
            tables=[vacancies.get(id(table), table) for table in reach.tables],
            keyed=[vacancies.get(id(table), table) for table in reach.keyed],
        )
        contents |= {number: {} for number in gone}
    return Part(part.tables.with_contents(reach, contents), rest)


def _thawed(part: Part, live: Mapping[int, tuple[Any, Contents]], owners: list[object]) -> Part:
    """``live`` has each table that the program still holds, with its thawed contents, by id."""
    if not part.tables.substituted:
        return part

    def original(table: Any) -> Any:
        return live.get(table.identity, (table,))[0] if type(table) is _Vacancy else table

    reach, contents = part.reach, {}
    tables = [*reach.tables, *reach.namespaces]
    for number in part.tables.substituted:
        tables[number] = original(tables[number])
        contents[number] = live.get(id(tables[number]), (None, {}))[1]
    reach = reach._replace(
        tables=tables[: len(reach.tables)],
        keyed=list(map(original, reach.keyed)),
        owners=[*reach.owners, *owners],
        modules=[*reach.modules, *(owner for owner in owners if is_a(owner, nn.Module))],
    )
    return Part(part.tables.with_contents(reach, contents), part.tensors)


def _table_ids(part: Part) -> Iterator[int]:
    return map(id, chain(part.reach.tables, part.reach.namespaces))


def _with_holders(values: set[int], links: Sequence[tuple[int, int]]) -> set[int]:
    """The ids of some values, of what holds them, and so on, up to a module's tables."""
    held, holders, new = list(map(itemgetter(0), links)), list(map(itemgetter(1), links)), values
    while new := set(compress(holders, map(new.__contains__, held))) - values:
        values = values | new
    return values


def _holds_graph(value: object) -> bool:
    """A large object, such as a trainer, is no one step's result, and counts as holding none."""
    if type(value) in ATOMS or type(value) in FROZEN:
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
