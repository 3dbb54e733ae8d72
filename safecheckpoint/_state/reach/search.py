"""The half of the walk that looks through what a call merely names: its closure and its globals.

The lists and objects there are not rewound, since people count recomputes with them. They are only
searched for the modules, tensors and generators that they lead to.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Sequence, Sized
from itertools import repeat
from types import FunctionType, MethodType
from typing import cast

from torch import Tensor, nn

from ..._base.objects import is_a
from ..._base.parts import CONTAINERS, length_of, parts
from .. import exempt, limits
from ..blocks.block import Member
from ..entries import Attributes, is_plain
from ..exempt import selection
from ..limits import ATOMS
from ..names import NOTHING, Names, follow, is_torchs, taken_from_self, union, uses_of
from .found import (
    NAMED,
    FoundTensor,
    Role,
    Variable,
)

_PACKAGE = __name__.partition(".")[0]
_MANY_MODULES = 8  # in one container


class Searcher:
    def __init__(self) -> None:
        # Parts of the result. ``Reach`` describes them.
        self.tensors: dict[int, FoundTensor] = {}
        self.variables: list[Variable] = []
        self.functions: list[FunctionType] = []
        self.others: list[tuple[object, str, Role]] = []
        # By id: the frozen forms, and the attributes that have been searched so far.
        self.frozen: dict[int, object] = {}
        self.searched: dict[int, Names] = {}
        # The modules that have yet to be recorded: single ones, and long lists of them.
        self.roots: dict[int, Member] = {}  # by id
        self.groups: list[list[Member]] = []
        self.room = limits.MAX_VALUES  # for more items and attributes

    def take_modules(self, values: Sequence[object], kinds: set[type]) -> bool:
        """Return whether the values are a long list of modules, which need no visit each."""
        if len(values) <= _MANY_MODULES or exempt.whole:
            return False
        if not all(issubclass(kind, nn.Module) for kind in kinds):
            return False
        modules = cast("Sequence[nn.Module]", values)
        self.groups.append(list(zip(modules, repeat(None))))
        return True

    def fits(self, container: Sized) -> bool:
        if (length := length_of(container)) > min(limits.MAX_ITEMS, self.room):
            return False
        self.room -= length
        return True

    def follow(self, value: object, names: frozenset[str], level: int) -> Names:
        """The attributes that these lead to. The methods on the way are searched too."""
        found, methods = follow(type(value), names)
        for method in methods:
            self.search(method, "a method", limits.NAMED_OBJECTS, level + 1)
        return found

    def search(
        self, value: object, name: str, objects: int, level: int, names: Names = None
    ) -> None:
        """Look through a value that the call names but does not own."""
        kind, key = type(value), id(value)
        if kind in ATOMS or level > limits.MAX_NESTING or key in exempt.whole:
            return
        if key in self.searched:
            names = union(names, self.searched[key])
            if names == self.searched[key]:
                return
        self.searched[key] = None
        children: Iterable[object] = ()
        if issubclass(kind, nn.Module):
            if names is not None:
                self.searched[key] = names
                names = self.follow(value, names, level)
            if key in self.roots:
                names = union(names, self.roots[key][1])
            self.roots[key] = cast(nn.Module, value), names
        elif issubclass(kind, Tensor):
            if not (tensor := cast(Tensor, value)).is_inference():
                self.tensors.setdefault(key, FoundTensor(tensor, name, NAMED)).is_named = True
        elif type(value) is FunctionType:
            self.search_function(value, objects, level + 1)
        elif type(value) is MethodType:
            self.search(value.__self__, name, objects, level + 1, taken_from_self(value.__func__))
            children = (value.__func__,)
        elif issubclass(kind, functools.partial):
            partial = cast("functools.partial[object]", value)
            children = (partial.func, *partial.args, *partial.keywords.values())
        elif issubclass(kind, (tuple, *CONTAINERS)):
            if self.fits(cast(Sized, value)):
                children = self.followed_in(value)
        elif objects and is_plain(kind):
            if names is not None:
                self.searched[key] = names
                names = self.follow(value, names, level)
            if self.fits(attributes := Attributes(value, selection(value, names)).read()):
                children, objects = attributes.values(), objects - 1
        elif key not in self.frozen:
            self.others.append((value, name, NAMED))
        for child in children:
            self.search(child, name, objects, level + 1)

    def followed_in(self, container: object) -> Iterable[object]:
        is_long = length_of(container) > limits.MAX_FOLLOWED
        if is_long and not is_a(next(iter(parts(container)))[1], nn.Module):
            return ()
        selects = selection(container, None)
        items = [item for key, item in parts(container) if selects is None or selects(key)]
        if self.take_modules(items, set(map(type, items))) or is_long:
            return ()
        is_log = len(items) > limits.MAX_NAMED_TENSORS
        passed = ATOMS | {Tensor, nn.Parameter} if is_log else ATOMS
        return [item for item in items if type(item) not in passed]

    def search_function(self, function: FunctionType, objects: int, level: int) -> None:
        namespace, code = function.__globals__, function.__code__
        # The globals of torch and of this package are no part of the user's state.
        is_users = (
            not is_torchs(function) and namespace.get("__name__", "").split(".")[0] != _PACKAGE
        )
        if not is_users and not function.__closure__:
            return
        uses = uses_of(code)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                value = cell.cell_contents
            except ValueError:  # It is not assigned yet.
                continue
            if name != "__class__":
                names = uses.attributes.get(name, NOTHING)
                self.variables.append(Variable(name, cell, name in uses.assigned, names))
                self.search(value, name, objects, level, names)
        if not is_users:
            return
        self.functions.append(function)
        for value in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self.search(value, "a default argument", objects, level)
        for name in uses.globals:
            if name not in namespace or type(value := namespace[name]) is type(sys):
                continue
            names = uses.attributes[name]
            self.variables.append(Variable(name, namespace, name in uses.assigned, names))
            # Following imported functions would lead through whole libraries.
            if type(value) is not FunctionType or value.__globals__ is namespace:
                self.search(value, name, objects, level, names)
            elif hasattr(value, "__wrapped__"):
                self.search(value, name, 0, level)
