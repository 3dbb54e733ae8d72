"""The attributes of the modules in reach: flags, dicts of scales, buffer and parameter bindings.

FSDP and offloading swap a module's weights themselves, from hooks in the forward and in the
backward, and putting their old bindings back would crash. So weights are rebound only if their
bindings were the same at the region's entry, at each save and at its exit. A weight is a
parameter, or an attribute that is a view of one.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from operator import is_
from typing import Any

from torch import Tensor, nn

from .._base.errors import Obstacle
from .._base.tensors import owner_of
from .._torch.distributed import is_distributed
from .._torch.modules import forward_pre_hooks
from .._torch.tensors import is_parameter
from .base import Replay, State
from .frozen import MISSING, differing_keys, thaw, write_items
from .reach import Reach
from .tree import ModuleTree, Table

_LAZY = Obstacle(
    "a lazy module created its parameters inside it",
    "run one forward before checkpointing (later calls are recomputed as usual)",
)
_NONE: frozenset[int] = frozenset()


class Modules(State):
    """One tree of modules."""

    __slots__ = ("bindings", "entry_values", "frozen", "swapped", "tree")

    def __init__(self, tree: ModuleTree, frozen: Sequence[Any]) -> None:
        self.tree, self.frozen = tree, frozen
        # The live parameters and deep values, held only until the forward ends.
        self.bindings: Sequence[Any] = tree.bindings()
        self.entry_values: Sequence[Any] = self._deep_values()
        # The ids of the parameter tables of modules whose weights something else manages.
        self.swapped = _NONE

    @classmethod
    def capture(cls, reach: Reach) -> Iterable[State]:
        states = [cls(tree, frozen) for tree, frozen in reach.trees]
        for state in states:
            # Only hooks and distributed wrappers swap weights back and forth.
            if any(map(forward_pre_hooks, state.tree.modules)) or is_distributed():
                reach.at_each_save.append(state.watch_bindings)
        return states

    def watch_bindings(self) -> None:
        now, then = self.tree.bindings(), self.bindings
        if len(now) != len(then) or not all(map(is_, now, then)):
            self.swapped = self.swapped.union(self.tree.rebound_tables(then))

    def seal(self) -> Obstacle | None:
        tree = self.tree
        self.watch_bindings()
        for (number, key), value in zip(tree.deep, self.entry_values, strict=True):
            if tree.tables[number].get(key) is not value and _is_weight_view(value):
                self.swapped |= {id(tree.parameters_beside(number))}
        before, self.bindings, self.entry_values = self.bindings, (), ()
        if tree.lazy and not all(map(nn.parameter.is_lazy, tree.lazy)):
            return _LAZY
        has_more = bool(self.swapped) and _count(tree.bindings()) > _count(before)
        return _LAZY if has_more or tree.has_more_tables_of_parameters() else None

    def rewind(self, replay: Replay) -> None:
        tree = self.tree
        today = then = self._deep_values()
        if today:
            then = [
                value if value is current else thaw(value, current, replay, tree.name(*place))
                for value, current, place in zip(self.frozen, today, tree.deep, strict=True)
            ]
        if self._holds(then):
            replay.restores.append((self._restore_unchanged, today))
        else:
            replay.restores.append((self._write, list(map(dict.copy, tree.tables))))
            replay.changed(*self._write(tree.recorded_tables(then)))

    def _deep_values(self) -> list[Any]:
        tables = self.tree.tables
        return [tables[number].get(key, MISSING) for number, key in self.tree.deep]

    def _holds(self, deep_values: list[Any]) -> bool:
        if deep_values and not all(map(is_, deep_values, self._deep_values())):
            return False
        return self.tree.is_current()

    def _restore_unchanged(self, deep_values: list[Any]) -> None:
        if not self._holds(deep_values):
            self._write(self.tree.recorded_tables(deep_values))

    def _write(self, contents: list[Table]) -> list[str]:
        """Give the modules these attributes, and return the names that had other values."""
        tree, changed = self.tree, []
        for number, (table, wanted) in enumerate(zip(tree.tables, contents, strict=True)):
            if id(table) in self.swapped:
                continue
            if id(tree.parameters_beside(number)) in self.swapped:
                wanted = {key: value for key, value in wanted.items() if not _is_weight_view(value)}
                wanted.update(item for item in table.items() if _is_weight_view(item[1]))
            if keys := differing_keys(table, wanted):
                changed += [tree.name(number, key) for key in keys]
                write_items(table, wanted)
        return changed


def _is_weight_view(value: Any) -> bool:
    return isinstance(value, Tensor) and is_parameter(owner_of(value))


def _count(bindings: Sequence[Any]) -> int:
    return sum(binding is not None for binding in bindings)
