"""The half of the walk that looks through what a call merely names: its closure and its globals.

The lists and objects there are not rewound, since people count recomputes with them. They are only
searched for the modules, tensors and generators that they lead to.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Sequence, Sized
from itertools import repeat
from types import FunctionType, MethodType, SimpleNamespace
from typing import cast

from torch import Tensor, nn

from ..._base.objects import is_a
from .. import exempt, limits
from ..entries import COLLECTIONS, MAPPINGS, WHOLE, Attributes, Contents, Items, length_of
from ..limits import ATOMS
from .forest import Roots
from .names import NOTHING, Names, follow, taken_from_self, union, uses_of
from .reach import (
    NAMED,
    FoundTensor,
    Role,
    Variable,
)
from .tree import is_torchs, selection

CONTAINERS = (*MAPPINGS, *COLLECTIONS)
# torch's objects (FSDP's state, process groups) and the standard library's (loggers, queues) keep
# books of their own, which rewinding would corrupt.
_FOREIGN = {"torch", "safecheckpoint", *sys.stdlib_module_names} - {
    "abc", "argparse", "builtins", "collections", "contextlib", "types", "typing",
}  # fmt: skip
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
        self.roots: Roots = {}
        self.groups: list[Roots] = []
        self.room = limits.MAX_VALUES  # for more items and attributes

    def take_modules(self, values: Sequence[object]) -> bool:
        """Return whether the values are a long list of modules, which need no visit each."""
        if len(values) <= _MANY_MODULES or exempt.whole:
            return False
        if not all(issubclass(kind, nn.Module) for kind in set(map(type, values))):
            return False
        members = zip(cast("Sequence[nn.Module]", values), repeat(None))
        self.groups.append(dict(zip(map(id, values), members, strict=False)))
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
                items = list(items_of(value))
                passed = passed_over(items, limits.MAX_NAMED_TENSORS)
                if not self.take_modules(items):
                    children = [item for item in items if type(item) not in passed]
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


def items_of(container: object) -> Iterable[object]:
    if is_a(container, tuple):
        return tuple.__iter__(container)
    entries = Items(container, selection(container, None)).read()
    return contents if type(contents := entries.get(WHOLE)) is Contents else entries.values()


def passed_over(values: list[object], most_tensors: int) -> frozenset[type]:
    """The types among some values that the walk need not visit."""
    return ATOMS if len(values) <= most_tensors else ATOMS | {Tensor, nn.Parameter}


def is_plain(kind: type) -> bool:
    """Whether all of an object's state is in its attributes, and is the program's own."""
    if kind.__new__ is not object.__new__ and not issubclass(kind, SimpleNamespace):
        return False
    packages = (str(base.__module__).partition(".")[0] for base in kind.__mro__[:-1])
    return kind.__module__ != "builtins" and _FOREIGN.isdisjoint(packages)
