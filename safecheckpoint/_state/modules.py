"""The attributes of the modules in reach: flags, dicts of scales, buffer and parameter bindings.

FSDP and offloading swap parameters themselves, from hooks in the forward and in the backward, and
putting their old bindings back would crash. So a parameter is rebound only if its binding was the
same at the region's entry, at each save and at its exit.
"""

from __future__ import annotations

from collections.abc import Callable
from operator import is_
from typing import Any

from torch import nn

from .. import _torch
from .._errors import Obstacle
from .base import Replay, State
from .frozen import MISSING, differing_keys, same_entries, thaw, write_items
from .reach import Reach
from .tree import ModuleTree


class Modules(State):
    __slots__ = ("records",)

    def __init__(self, reach: Reach) -> None:
        self.records = [_Record(tree, frozen) for tree, frozen in reach.trees]

    def save_watchers(self) -> list[Callable[[], None]]:
        """What to call at each save. Only hooks and distributed wrappers swap parameters."""
        distributed = _torch.is_distributed()
        return [
            record.watch_bindings
            for record in self.records
            if distributed or any(map(_torch.forward_pre_hooks, record.tree.modules))
        ]

    def seal(self) -> Obstacle | None:
        for record in self.records:
            if record.seal():
                return Obstacle(
                    "a lazy module created its parameters inside it",
                    "run one forward before checkpointing (later calls are recomputed as usual)",
                )
        return None

    def rewind(self, replay: Replay) -> None:
        for record in self.records:
            record.rewind(replay)


class _Record:
    __slots__ = ("bindings", "frozen", "swapped", "tree")

    def __init__(self, tree: ModuleTree, frozen: list[Any]) -> None:
        self.tree, self.frozen = tree, frozen
        self.bindings = tree.bindings()
        # The ids of the parameter tables that something else manages.
        self.swapped: set[int] = set()

    def watch_bindings(self) -> None:
        now = self.tree.bindings()
        if len(now) == len(self.bindings) and all(map(is_, now, self.bindings)):
            return
        self.swapped.update(self.tree.rebound_tables(self.bindings))

    def seal(self) -> bool:
        """Return whether the forward created parameters."""
        tree, before = self.tree, self.bindings
        self.watch_bindings()
        self.bindings = []
        if tree.lazy and not all(map(nn.parameter.is_lazy, tree.lazy)):
            return True
        return bool(self.swapped) and _count(tree.bindings()) > _count(before)

    def rewind(self, replay: Replay) -> None:
        tree = self.tree
        tables, deep = tree.tables, tree.deep
        today = [tables[number].get(key, MISSING) for number, key in deep]
        then = [
            thaw(value, current, replay, self._name(*place)) if value is not current else value
            for value, current, place in zip(self.frozen, today, deep, strict=True)
        ]
        if tree.is_current() and all(map(is_, then, today)):
            replay.on_restore(self._restore_unchanged, today)
            return
        replay.on_restore(self._write, list(map(dict.copy, tables)))
        replay.changed(*self._write(self._tables_with(then)))

    def _restore_unchanged(self, deep_values: list[Any]) -> None:
        tree = self.tree
        now = (tree.tables[number].get(key, MISSING) for number, key in tree.deep)
        if not (tree.is_current() and all(map(is_, now, deep_values))):
            self._write(self._tables_with(deep_values))

    def _tables_with(self, deep_values: list[Any]) -> list[dict[str, Any]]:
        tables = self.tree.recorded_tables()
        for (number, key), value in zip(self.tree.deep, deep_values, strict=True):
            tables[number][key] = value
        return tables

    def _write(self, contents: list[dict[str, Any]]) -> list[str]:
        """Give the modules these attributes, and return the names that had other values."""
        changed = []
        for number, (table, wanted) in enumerate(zip(self.tree.tables, contents, strict=True)):
            if id(table) not in self.swapped and not same_entries(table, wanted):
                changed += [self._name(number, key) for key in differing_keys(table, wanted)]
                write_items(table, wanted)
        return changed

    def _name(self, number: int, key: str) -> str:
        return f"{type(self.tree.owners[number]).__name__}.{key}"


def _count(bindings: list[Any]) -> int:
    return sum(binding is not None for binding in bindings)
