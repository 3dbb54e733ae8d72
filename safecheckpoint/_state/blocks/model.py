"""All the modules under some roots, cut into blocks.

A closure often reaches a whole model and runs one layer of it. So a large model is cut into one
block for each layer, and a first block for the modules between them. A small one is one block. A
model holds its modules weakly, and is kept for as long as they live and keep their children.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable, Sequence
from types import FunctionType

from torch import nn

from ..._base.lessons import Lessons
from ..._base.objects import dereference
from ..._torch.modules import buffers_of, children_of, parameters_of
from .. import exempt
from ..limits import MAX_MODULES
from ..names import follow, is_torchs
from .block import Block, Member
from .reading import OutOfDate, Reading, reading_of

_MODULES_IN_A_BLOCK = 40  # at most
# With more blocks than this, as in a mixture of experts, neighbours with no buffers are joined.
_MANY_BLOCKS = 128
_LISTS = nn.ModuleList, nn.ModuleDict, nn.Sequential


class TooManyModules(Exception):
    pass


class Restructured(Exception):
    """A module has other children by now, so the model must be cut anew."""


class Model:
    def __init__(self, key: Hashable, roots: Sequence[Member]) -> None:
        groups = _cut(roots)
        modules = [module for group in groups for module, _ in group]
        self.key, self.blocks = key, list(map(Block, groups))
        self.whole_members = {id(m) for group in groups for m, names in group if names is None}
        self.has_rnn = any(isinstance(module, nn.RNNBase) for module in modules)
        self._methods = list(map(weakref.ref, _methods_of(modules)))
        self._last: list[weakref.ref[Reading] | None] = [None] * len(groups)
        self._forgetter = weakref.ref(roots[0][0], lambda _, forget=_models.pop: forget(key, None))  # type: ignore[misc]

    @classmethod
    def of(cls, roots: Sequence[Member]) -> Model:
        key = exempt.revision, *[(id(module), names) for module, names in roots]
        if (model := _models.get(key)) is None:
            _models.learn(key, model := cls(key, roots))
        return model

    def methods(self) -> Iterable[FunctionType]:
        """The code that runs when the modules are called, torch's own aside."""
        return filter(None, map(dereference, self._methods))

    def read(self, number: int) -> Reading:
        """Raises ``Restructured``."""
        while True:
            try:
                reading = reading_of(self.blocks[number], self._last[number])
            except OutOfDate:
                self.blocks[number] = self._renewed(self.blocks[number])
            else:
                self._last[number] = weakref.ref(reading)
                return reading

    def _renewed(self, old: Block) -> Block:
        members = [(module(), names) for module, names in zip(old.modules, old.names, strict=True)]
        if all(module is not None for module, _ in members):
            new = Block(members)  # type: ignore[arg-type]
            if new.children == old.children:
                return new
        _models.pop(self.key, None)
        raise Restructured


_models = Lessons[Model]()


def _methods_of(modules: Iterable[nn.Module]) -> list[FunctionType]:
    kinds = [k for k in dict.fromkeys(map(type, modules)) if not k.__module__.startswith("torch.")]
    found = [method for kind in kinds for method in follow(kind, ("forward",))[1]]
    return [method for method in dict.fromkeys(found) if not is_torchs(method)]


def _children(member: Member) -> Iterable[nn.Module | None]:
    table = children_of(member[0])
    if not isinstance(table, dict):  # It is a TorchScript module.
        return member[0].children()
    selects = exempt.selection(*member)
    return [child for key, child in dict.items(table) if selects is None or selects(key)]


def _cut(roots: Sequence[Member]) -> list[list[Member]]:
    """Find the modules under the roots, and group them into blocks."""
    members, parents = list(roots), [-1] * len(roots)
    seen = {*exempt.whole, *(id(module) for module, names in roots if names is None)}
    for index, member in enumerate(members):
        for child in _children(member):
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                members.append((child, None))
                parents.append(index)
        if len(members) > MAX_MODULES:
            raise TooManyModules
    if len(members) <= _MODULES_IN_A_BLOCK:
        return [members]
    sizes = [1] * len(members)
    for index in range(len(members) - 1, len(roots) - 1, -1):
        sizes[parents[index]] += sizes[index]
    # A layer is the largest subtree that fits in a block. It is known by the index of its top.
    layers: dict[int, list[Member]] = {}
    between: list[Member] = []
    tops: list[int | None] = []
    for index, (member, parent) in enumerate(zip(members, parents, strict=True)):
        top = tops[parent] if parent >= 0 else None
        tops.append(top := index if top is None and sizes[index] <= _MODULES_IN_A_BLOCK else top)
        (between if top is None else layers.setdefault(top, [])).append(member)
    # Only its weights can show that a layer was used, so one without any goes with the first block,
    # which every call reads. A long list of layers would make that slow, so it stands apart.
    first = [member for member in between if not _is_long_list(member[0])]
    weighted = []
    for layer in layers.values():
        if any(len(parameters_of(module)) for module, _ in layer):
            weighted.append(layer)
        else:
            first += layer
    lists = [[member] for member in between if _is_long_list(member[0])]
    return [first, *(_joined(weighted) if len(weighted) > _MANY_BLOCKS else weighted), *lists]


def _is_long_list(module: nn.Module) -> bool:
    return type(module) in _LISTS and len(children_of(module)) > _MODULES_IN_A_BLOCK


def _joined(layers: list[list[Member]]) -> list[list[Member]]:
    """Each block costs a few microseconds in each step, however little it holds."""
    joined: list[list[Member]] = []
    is_open = False
    for layer in layers:
        can_join = not any(len(buffers_of(module)) for module, _ in layer)
        if is_open and can_join and len(joined[-1]) + len(layer) <= _MODULES_IN_A_BLOCK:
            joined[-1] += layer
        else:
            joined.append(layer)
        is_open = can_join
    return joined
