"""The attributes of the modules in reach: flags, counters, dicts, children and bound tensors.

FSDP and offloading swap a module's weights themselves, from hooks in the forward and in the
backward, and putting their old bindings back would crash. So a module's weights are left alone if
they were seen to be rebound while the forward ran. A weight is a parameter, or an attribute that is
a view of one.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass, field
from itertools import chain, islice

from torch import Tensor, nn

from ..._base.errors import Obstacle
from ..._base.objects import is_a
from ..._base.tensors import owner_of
from ..._torch.engine import current_backward_id
from ..._torch.modules import forward_pre_hooks
from ..._torch.tensors import is_parameter
from ..entries import (
    MISSING,
    Entries,
    Items,
    Written,
    differing_keys,
    rewind_entries,
    same_items,
    written_entries,
)
from ..interface import Forward, Replay, State
from ..walk import Reach
from ..walk.focus import Focus
from ..walk.forest import Forest
from ..walk.frozen import Frozen, thaw
from ..walk.tree import ATTRIBUTES, PARAMETERS, Tree

_LAZY = Obstacle(
    "a lazy module created its parameters inside it",
    "run one forward before checkpointing (later calls are recomputed as usual)",
)
# The bindings are looked at once in so many saves that each save pays for about this many.
_BINDINGS_A_SAVE = 64


@dataclass(eq=False)
class Modules(State):
    """One forest of modules. Trees are known by their numbers in it."""

    forest: Forest
    focus: Focus
    frozen: dict[int, list[object]]  # each tree's deep values
    live: dict[int, list[object]]  # the same as they are, held only until the forward ends
    # The trees that the forward used. Until it has ended, that is all of them.
    used: Sequence[int]
    # What the forward wrote, by tree and then by table.
    written: dict[int, dict[int, Written]] = field(default_factory=dict)
    # The ids of the parameter tables of the modules whose weights something else manages.
    swapped: AbstractSet[int] = frozenset()
    may_be_managed: bool = False  # whether there are hooks or wrappers that could do so

    @classmethod
    def capture(cls, reach: Reach, forward: Forward) -> Iterable[State]:
        states = []
        for found in reach.forests:
            forest, focus, live, frozen = found
            states.append(state := cls(forest, focus, frozen, live, range(len(forest.trees))))
            # Only hooks and distributed wrappers swap weights back and forth.
            if forward.is_distributed or any(map(forward_pre_hooks, found.modules())):
                watch = _SwapWatch(found.trees())
                state.swapped, state.may_be_managed = watch.swapped, True
                forward.at_each_save.append(watch)
        return states

    def seal(self, forward: Forward) -> Obstacle | None:
        live, self.live = self.live, {}
        forest, changed = self.forest, self._written_tables(live)
        if len(forest.trees) > 1:
            # A block that shows no other sign of use may still have had an attribute written.
            forward.also_used(forest, changed)
            self.focus.compare(forward.used_trees(forest))
        self.used = forward.used_trees(forest)
        if self.focus.trees is not None and self.used != self.focus.trees:
            changed = self._differing(self.used, live)
        is_lazy = bool(forest.lazy) and not all(map(nn.parameter.is_lazy, forest.lazy))
        for number, tables in changed.items():
            tree, deep = forest.trees[number], live.get(number, ())
            is_lazy |= self._note_rebound_weights(tree, tables, deep)
            self._note_writes(number, tables, deep, forward)
            if self.focus.trees is not None:
                forest.history.left[number] = Tree(tree.members).flat
        return _LAZY if is_lazy else None

    def _written_tables(self, live: dict[int, list[object]]) -> dict[int, list[int]]:
        forest = self.forest
        if self.focus.trees is not None:
            return self._differing(self.focus.trees, live)
        if not forest.flat.is_current():
            return self._differing(range(len(forest.trees)), live)
        if not live:
            return {}
        rebound = [n for n in live if not same_items(forest.trees[n].deep_values(), live[n])]
        return self._differing(rebound, live)

    def _differing(
        self, numbers: Iterable[int], live: dict[int, list[object]]
    ) -> dict[int, list[int]]:
        """The tables that differ from the record, for each of these trees that has any."""
        trees = self.forest.trees
        return {
            number: sorted(tables)
            for number in numbers
            if (tables := trees[number].differing_tables(live.get(number, ())))
        }

    def _note_rebound_weights(self, tree: Tree, tables: list[int], deep: Sequence[object]) -> bool:
        """Return whether the forward has added a parameter."""
        added = 0
        for table in tables:
            before, after = tree.recorded(table, deep), Items(*tree.place(table)).read()
            if table % 4 == PARAMETERS:
                added += sum(map(_is_weight, after.values())) - sum(
                    map(_is_weight, before.values())
                )
            rebound = [(before.get(key), after.get(key)) for key in differing_keys(before, after)]
            if any(
                (table % 4 == PARAMETERS or _is_weight(old))
                and (self.may_be_managed or not _are_alike(old, new))
                for old, new in rebound
            ):
                self.swapped = self.swapped | {id(tree.parameters_beside(table))}
        return added > 0

    def _note_writes(
        self, number: int, tables: list[int], deep: Sequence[object], forward: Forward
    ) -> None:
        tree = self.forest.trees[number]
        for table in tables:
            place, before = self._table(tree, table, deep)
            if written := written_entries(before, after := place.read()):
                self.written.setdefault(number, {})[table] = written
            for key in written:
                self.forest.history.written_names.add(name := tree.name(table, key))
                forward.rebound(name, before.get(key), after.get(key))

    def rewind(self, replay: Replay) -> None:
        for number in self.used:
            self._rewind_tree(number, replay)
        self.focus.learn(self.used)
        if len(self.used) < len(self.forest.trees):
            self._rewind_unused(replay)

    def _rewind_unused(self, replay: Replay) -> None:
        """An attribute of a block that was not run may still have been read."""
        forest, rewound = self.forest, len(replay.rewound)
        if self.focus.trees is not None and not replay.attempt.everything:
            if not self._is_disturbed():
                replay.skip()
                return
            self.focus.give_up()
        for number in self._stale_trees().union(forest.deep_trees).difference(self.used):
            self._rewind_tree(number, replay)
        # A program that has changed them between the passes is likely to do so in every step.
        if not forest.history.written_names.issuperset(replay.rewound[rewound:]):
            self.focus.give_up()

    def _stale_trees(self) -> set[int]:
        if self.forest.flat.is_current():
            return set()
        return {n for n, tree in enumerate(self.forest.trees) if not tree.flat.is_current()}

    def _is_disturbed(self) -> bool:
        """One look at the whole forest serves all the recomputes of a backward."""
        history = self.forest.history
        if history.settled_in != (backward := current_backward_id()):
            history.settled_in = backward
            for number in self._stale_trees().union(history.left):
                history.note_stale(number)
        return history.is_disturbed

    def _rewind_tree(self, number: int, replay: Replay) -> None:
        tree = self.forest.trees[number]
        today = then = tree.deep_values() if tree.deep else []
        if today:
            then = [
                thaw(value, current, replay, name) if is_a(value, Frozen) else value
                for value, current, name in zip(
                    self.frozen[number], today, tree.deep_names, strict=True
                )
            ]
        written = self.written.get(number, {})
        touched = tree.differing_tables(then).union(written)
        for table in touched:
            place, entries = self._table(tree, table, then)
            keys = rewind_entries(place, place.read(), entries, written.get(table, {}), replay)
            replay.note(*(tree.name(table, key) for key in keys))
        if number in self.used:
            strays = functools.partial(self._strays, tree, then, touched)
            replay.watch(strays, functools.partial(strays, put_back=True))

    def _strays(
        self, tree: Tree, deep: Sequence[object], touched: set[int], put_back: bool = False
    ) -> bool:
        """Whether any of the untouched tables differs from the record."""
        found = False
        for table in tree.differing_tables(deep) - touched:
            place, entries = self._table(tree, table, deep)
            if differing_keys(place.read(), entries):
                found = True
                if put_back:
                    place.write(entries)
        return found

    def _table(self, tree: Tree, table: int, deep: Sequence[object]) -> tuple[Items, Entries]:
        """One table and what it held, without the weights that something else manages."""
        place, entries = Items(*tree.place(table)), tree.recorded(table, deep)
        if (
            table % 4 in (ATTRIBUTES, PARAMETERS)
            and id(tree.parameters_beside(table)) in self.swapped
        ):
            today = place.read()
            ours = {
                key
                for key in (() if table % 4 == PARAMETERS else {**today, **entries})
                if not (_is_weight(today.get(key)) or _is_weight(entries.get(key, MISSING)))
            }
            place.selects = ours.__contains__
            entries = {key: value for key, value in entries.items() if key in ours}
        return place, entries


def _is_weight(value: object) -> bool:
    return is_a(value, Tensor) and is_parameter(owner_of(value))


def _are_alike(old: object, new: object) -> bool:
    """Whether one weight may be an update of another. Offloading changes its size or its device."""
    return (
        is_a(old, Tensor)
        and is_a(new, Tensor)
        and (old.shape, old.device) == (new.shape, new.device)
    )


class _SwapWatch:
    """Looks, while the forward runs, for weights that are swapped in and then out again."""

    def __init__(self, trees: Iterable[Tree]) -> None:
        self.swapped: set[int] = set()
        self._tables = [t for tree in trees for t in filter(None, tree.flat.tables[PARAMETERS::4])]
        self._sizes, self._bindings = list(map(len, self._tables)), self._read()
        self._known = set(map(id, self._bindings))
        self._interval, self._saves = 1 + len(self._bindings) // _BINDINGS_A_SAVE, -1

    def _read(self) -> list[object]:
        return list(chain.from_iterable(map(dict.values, self._tables)))

    def __call__(self, parameter: Tensor | None) -> None:
        self._saves += 1
        is_new = parameter is not None and id(parameter) not in self._known
        if (is_new or not self._saves % self._interval) and not same_items(
            now := self._read(), self._bindings
        ):
            recorded = iter(self._bindings)
            for table, size in zip(self._tables, self._sizes, strict=True):
                if not same_items(dict.values(table), list(islice(recorded, size))):
                    self.swapped.add(id(table))
            self._sizes, self._bindings = list(map(len, self._tables)), now
            self._known.update(map(id, now))
        self._known.add(id(parameter))
