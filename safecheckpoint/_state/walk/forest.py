"""The record of all the modules under some roots, which the regions of a step share.

A closure often reaches a whole model and runs one block of it. So a large forest is cut into one
tree for each block, and a first tree for the modules between them. ``focus.py`` says which trees a
call need look at.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain
from operator import itemgetter
from types import FunctionType

import torch
from torch import Tensor, nn

from ..._base.lessons import Latest, Lessons
from ..._base.objects import is_a
from ..._torch.modules import children_of, module_tables
from .. import exempt
from ..limits import MAX_MODULES
from .focus import WHOLE_FOREST, Focus
from .names import Names, follow
from .tree import PARAMETERS, Flat, Tree, is_torchs, selection

Member = tuple[nn.Module, Names]
Roots = dict[int, Member]  # by the module's id

_MODULES_IN_A_BLOCK = 40  # at most

_names = itemgetter(1)
# The ids of the modules that have been seen to be the root of many blocks.
large_roots = Lessons[None]()
_recorded: Latest[Forest] = Latest()


class TooManyModules(Exception):
    pass


@dataclass(eq=False)
class History:
    """What has happened to a large forest since it was first recorded."""

    written_names: set[str] = field(default_factory=set)  # of the attributes that forwards wrote
    left: dict[int, Flat] = field(default_factory=dict)  # each tree as the last of those left it
    is_disturbed: bool = False  # whether a tree has changed in any other way
    settled_in: int | None = None  # the backward call that last made sure of that

    def note_stale(self, number: int) -> None:
        self.is_disturbed |= number not in self.left or not self.left[number].is_current()


class Forest:
    def __init__(self, trees: list[Tree], earlier: Forest | None = None) -> None:
        self.trees = trees
        self.modules = list(chain.from_iterable([tree.modules for tree in trees]))
        self.flat = trees[0].flat if len(trees) == 1 else _joined([tree.flat for tree in trees])
        self.parameters: list[Tensor] = []
        self.buffers: list[Tensor] = []
        self.lazy: list[Tensor] = []
        for tree in trees:
            self.parameters += tree.parameters
            self.buffers += [buffer for buffer, _, _ in tree.buffers]
            self.lazy += tree.lazy
        # The numbers of the trees that have anything for the walk to go on with.
        self.deep_trees = [n for n, tree in enumerate(trees) if tree.deep or tree.unlisted]
        # The code that runs when the modules are called, torch's own aside.
        self.classes = list(dict.fromkeys(map(type, self.modules)))
        self.methods: list[FunctionType] = earlier.methods if earlier else _methods(self.classes)
        # What the kinds of state keep for all the calls that share this record, by kind.
        self.shared: dict[type, object] = {} if earlier is None else earlier.shared
        self.history: History = History() if earlier is None else earlier.history

    @classmethod
    def of(
        cls, roots: Roots, is_used_whole: bool, focus_in: Callable[[Hashable], Focus]
    ) -> tuple[Forest, Focus]:
        """The present record, which is the last one if that is still held and still right.

        Of a large forest, only the trees in focus are known to be right.
        """
        key = exempt.revision, is_used_whole, tuple(roots), tuple(map(_names, roots.values()))
        if (forest := _recorded.find(key)) is not None:
            focus = WHOLE_FOREST if len(forest.trees) == 1 else focus_in(hash(key))
            if forest._is_current(focus.trees):
                return forest, focus
            forest = forest._renewed()
        forest = _recorded.share(key, forest or cls(list(map(Tree, _cut(roots, is_used_whole)))))
        return forest, WHOLE_FOREST if len(forest.trees) == 1 else focus_in(hash(key))

    def _is_current(self, numbers: Sequence[int] | None) -> bool:
        if numbers is not None:
            return all(
                self.trees[n].flat.is_current() and _has_deep_keys(self.trees[n]) for n in numbers
            )
        deep_trees = map(self.trees.__getitem__, self.deep_trees)
        return self.flat.is_current() and all(map(_has_deep_keys, deep_trees))

    def _renewed(self) -> Forest | None:
        """Record only the trees that have changed, unless a module has other children by now."""
        trees = []
        for number, old in enumerate(self.trees):
            is_current = old.flat.is_current() and _has_deep_keys(old)
            trees.append(old if is_current else Tree(old.members))
            if not is_current:
                self.history.note_stale(number)
            if not is_current and _child_ids(trees[-1]) != _child_ids(old):
                return None
        return Forest(trees, self)

    @functools.cached_property
    def module_ids(self) -> set[int]:
        """The ids of the modules that are recorded whole."""
        members = chain.from_iterable(tree.members for tree in self.trees)
        return {id(module) for module, names in members if names is None}

    @functools.cached_property
    def buffer_starts(self) -> list[int]:
        """Where each tree's part of ``buffers`` begins, and where the last one's ends."""
        return [0, *accumulate(len(tree.buffers) for tree in self.trees)]

    @functools.cached_property
    def buffer_ids(self) -> frozenset[int]:
        return frozenset(map(id, self.buffers))

    @functools.cached_property
    def all_ids(self) -> set[int]:
        return set(map(id, self.modules))

    @functools.cached_property
    def devices(self) -> set[torch.device]:
        return {tensor.device for tensor in (*self.parameters, *self.buffers)}

    @functools.cached_property
    def tree_of(self) -> dict[int, int]:
        """The number of the tree of each parameter and small buffer, by the tensor's id."""
        numbers: dict[int, int] = {}
        for number, tree in enumerate(self.trees):
            numbers.update(dict.fromkeys(map(id, tree.parameters), number))
            numbers.update({id(buffer): number for buffer, _, _ in tree.buffers})
        return numbers


def _has_deep_keys(tree: Tree) -> bool:
    return all(dict.__contains__(tree.flat.tables[number], key) for number, key in tree.deep)


def _child_ids(tree: Tree) -> list[int]:
    return [id(value) for value in tree.flat.values if is_a(value, nn.Module)]


def _joined(flats: list[Flat]) -> Flat:
    joined = Flat()
    for flat in flats:
        joined.tables += flat.tables
        joined.sizes += flat.sizes
        joined.homes += flat.homes
        joined.keys += flat.keys
        joined.values += flat.values
    return joined


def _methods(classes: Iterable[type]) -> list[FunctionType]:
    kinds = [k for k in classes if not k.__module__.startswith("torch.")]
    found = chain.from_iterable(follow(kind, ("forward",))[1] for kind in kinds)
    return [method for method in dict.fromkeys(found) if not is_torchs(method)]


def _children(module: nn.Module, names: Names) -> Iterable[nn.Module | None]:
    table = children_of(module)
    if not isinstance(table, dict):  # It is a TorchScript module.
        return module.children()
    selects = selection(module, names)
    if selects is None:
        return dict.values(table)
    return [child for key, child in dict.items(table) if selects(key)]


def _cut(roots: Roots, is_used_whole: bool) -> list[list[Member]]:
    """Find the modules under the roots, and group them into trees."""
    members, parents = list(roots.values()), [-1] * len(roots)
    seen = {id(None), *exempt.whole, *(key for key, (_, names) in roots.items() if names is None)}
    for index, (module, names) in enumerate(members):
        for child in _children(module, names) if children_of(module) else ():
            if id(child) not in seen and child is not None:
                seen.add(id(child))
                members.append((child, None))
                parents.append(index)
        if len(members) > MAX_MODULES:
            raise TooManyModules
    if is_used_whole or len(members) <= _MODULES_IN_A_BLOCK:
        return [members]
    sizes = [1] * len(members)
    for index in range(len(members) - 1, len(roots) - 1, -1):
        sizes[parents[index]] += sizes[index]
    for key, size in zip(roots, sizes, strict=False):
        if size > _MODULES_IN_A_BLOCK:
            large_roots.learn(key)
    # Each block is known by the index of its top module, and the modules between them by -1.
    groups: dict[int, list[Member]] = {-1: []}
    tops: list[int] = []
    for index, (member, parent) in enumerate(zip(members, parents, strict=True)):
        top = tops[parent] if parent >= 0 else -1
        tops.append(index if top < 0 and sizes[index] <= _MODULES_IN_A_BLOCK else top)
        groups.setdefault(tops[-1], []).append(member)
    # Only its weights can show that a block was used, so one without any always counts as used.
    between, blocks = groups.pop(-1), []
    for group in groups.values():
        if any(module_tables(module)[PARAMETERS] for module, _ in group):
            blocks.append(group)
        else:
            between += group
    return [between, *blocks]
