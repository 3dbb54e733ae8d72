"""The variables that some code can reach by name, in any file.

A mixture of experts collects its losses with ``moe_utils.save(loss)``, or in ``Router.losses``.
No attribute of the block leads to those. So the code is read: its globals, the attributes that it
names of the modules and classes among them, and the same for each function that turns up so.
"""

from __future__ import annotations

import builtins
import dis
import functools
import gc
import sys
import sysconfig
import weakref
from collections.abc import Collection, Iterable, Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import NamedTuple

from torch import nn

from .._base.objects import is_a
from .kinds import ATOMS, all_names, global_names, has_own_globals, is_foreign, is_plain
from .tables import note_class

# What has variables: a function for its globals, a Python module, or a class.
Owner = FunctionType | ModuleType | type

_MOST_CALLS = 5  # one inside another, that are followed
_OUTPUTS = frozenset(
    {"print", "write", "writelines", "writerow", "write_text", "put", "put_nowait", "info", "debug",
     "add_scalar", "add_histogram"}
)  # fmt: skip
_INSTALLED = sysconfig.get_path("purelib")
CACHED_FUNCTION = type(functools.cache(len))
_IMPLIED = ("__call__", "__enter__", "__exit__", "__iadd__", "__setitem__")


class Variables(NamedTuple):
    """What some code can reach by name. Held weakly, as code may close over a whole model."""

    owners: list[tuple[weakref.ref[Owner], tuple[str, ...]]]  # each with the names of its data
    closures: list[weakref.ref[FunctionType]]  # the functions that have state of their own
    mentioned: frozenset[str]  # every name in that code
    may_write: bool  # whether the user's own code among it names a way to print, log or write


_of_code: weakref.WeakKeyDictionary[CodeType, tuple[int, Variables]] = weakref.WeakKeyDictionary()
_of_class: weakref.WeakKeyDictionary[type, dict[str, Variables]] = weakref.WeakKeyDictionary()


def namespace_of(owner: Owner) -> dict[str, object]:
    if isinstance(owner, FunctionType):
        return owner.__globals__
    if isinstance(owner, type):
        (namespace,) = gc.get_referents(vars(owner))  # the dict behind the read-only view
        return note_class(owner, namespace)
    return vars(owner)


def behind_function(function: FunctionType) -> Variables:
    """The variables that a function can reach. The function itself is not among the owners.

    The result is cached by code object, so a lambda that is made anew in each step reuses it.
    """
    key, found = _of_code.get(function.__code__, (0, None))
    if found is None or key != id(function.__globals__):
        search = _Search()
        search.add_function(function, None, 0)
        found = search.finish(apart_from=function)
        _of_code[function.__code__] = id(function.__globals__), found
    return found


def behind_attribute(cls: type, name: str) -> Variables:
    known = _of_class.setdefault(cls, {})
    if name not in known:
        search = _Search()
        search.add_attributes(cls, [name], 0)
        known[name] = search.finish(apart_from=None)
    return known[name]


def own_bases(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if not _is_library(base.__module__)]


class _Search:
    def __init__(self) -> None:
        self._functions: list[tuple[FunctionType, type | None, int]] = []
        self._seen: set[tuple[int, str]] = set()
        self._data: dict[Owner, list[str]] = {}
        self._mentioned: set[str] = set()

    def add_function(self, function: FunctionType, cls: type | None, depth: int) -> None:
        """``cls`` is the class of which it is a method."""
        if depth < _MOST_CALLS and self._is_new(function, ""):
            if has_own_globals(function):
                self._functions.append((function, cls, depth))
            self._add_value(vars(function).get("__wrapped__"), cls, (), depth)

    def add_attributes(self, owner: type | ModuleType, names: Iterable[str], depth: int) -> None:
        cls, names = owner if isinstance(owner, type) else None, list(names)
        if cls is not None and "apply" in names:  # ``Function.apply`` runs ``forward``.
            names.append("forward")
        for each in own_bases(cls) if cls else [owner]:
            namespace = vars(each)
            for name in names:
                is_new = name in namespace and name != "__init__" and self._is_new(each, name)
                if is_new and self._add_value(namespace[name], cls, names, depth):
                    self._data.setdefault(each, []).append(name)

    def finish(self, apart_from: FunctionType | None) -> Variables:
        for function, cls, depth in self._functions:  # ``_read`` appends to this list.
            self._read(function, cls, depth + 1)
        self._data.pop(apart_from, None)  # type: ignore[arg-type]
        functions = [each for each, _, _ in self._functions if each is not apart_from]
        return Variables(
            [(weakref.ref(owner), tuple(names)) for owner, names in self._data.items()],
            [weakref.ref(function) for function in functions if _has_state(function)],
            frozenset(self._mentioned),
            any(_may_write(each.__code__) for each, _, _ in self._functions),
        )

    def _read(self, function: FunctionType, cls: type | None, depth: int) -> None:
        code, namespace = function.__code__, function.__globals__
        self._mentioned.update(names := [*sorted(all_names(code)), *_IMPLIED])
        for name in global_names(code):
            is_global = name in namespace or name not in vars(builtins)
            if is_global and self._add_value(namespace.get(name), None, names, depth):
                self._data.setdefault(function, []).append(name)
        for value in (*_imported_by(code), *_enclosed_by(function)):
            self._add_value(value, None, names, depth)
        if cls is not None:
            self.add_attributes(cls, names, depth)

    def _add_value(
        self, value: object, cls: type | None, names: Collection[str], depth: int
    ) -> bool:
        """Follow a value that leads to code, using ``names``. Returns whether the value is data."""
        if is_a(value, (staticmethod, classmethod, property, functools.cached_property)):
            held = (getattr(value, name, None) for name in ("__func__", "fget", "func"))
            value = next(filter(None, held), None)
        if type(value) is FunctionType:
            self.add_function(value, cls, depth)
        elif is_a(value, ModuleType):
            if not _is_library(vars(value).get("__name__")):
                self.add_attributes(value, names, depth)
        elif is_a(value, type):
            self.add_attributes(value, names, depth)
        elif type(value) is CACHED_FUNCTION:
            self._add_value(value.__wrapped__, cls, names, depth)
            return True
        elif type(value) is MethodType:
            self._add_value(value.__func__, type(value.__self__), names, depth)
            return True
        elif type(value) is not BuiltinFunctionType and not hasattr(type(value), "__get__"):
            if type(value) not in ATOMS and (is_plain(type(value)) or is_a(value, nn.Module)):
                self.add_attributes(type(value), names, depth)
            return True
        return False

    def _is_new(self, owner: object, name: str) -> bool:
        count = len(self._seen)
        self._seen.add((id(owner), name))
        return len(self._seen) > count


def _is_library(module_name: object) -> bool:
    """Whether it is part of torch, of this package or of the standard library."""
    return is_foreign(module_name) or module_name in sys.stdlib_module_names


def _imported_by(code: CodeType) -> Iterator[ModuleType]:
    for step in dis.get_instructions(code):
        if step.opname == "IMPORT_NAME" and (module := sys.modules.get(step.argval)) is not None:
            yield module


def _enclosed_by(function: FunctionType) -> list[object]:
    """A class that is defined in a function finds itself in its methods' closures."""
    held = gc.get_referents(*(function.__closure__ or ()))
    return [value for value in held if is_a(value, (type, ModuleType))]


def _may_write(code: CodeType) -> bool:
    """Whether user code names a way to write. Installed libraries do so in unused branches."""
    return not (code.co_filename.startswith(_INSTALLED) or _OUTPUTS.isdisjoint(all_names(code)))


def _has_state(function: FunctionType) -> bool:
    has_defaults = any(type(value) not in ATOMS for value in function.__defaults__ or ())
    has_attributes = not all(name.startswith("__") for name in vars(function))
    return (
        has_defaults or has_attributes or bool(set(function.__code__.co_freevars) - {"__class__"})
    )
