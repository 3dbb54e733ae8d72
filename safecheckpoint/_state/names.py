"""What a function's code names: its globals, and the attributes that it takes from each variable.

A trainer's method can reach the whole trainer through ``self``, with its queues, logs and flags.
Recording all that is slow, and rewinding it would undo the work of other threads. The bytecode
shows which few attributes the method can touch. A variable *escapes* if it is used in any other
way, such as being called or passed to ``getattr``, and then every attribute counts.
"""

from __future__ import annotations

import dis
import functools
from collections.abc import Iterable
from types import CodeType, FunctionType, MemberDescriptorType
from typing import NamedTuple

from torch import nn

from .._torch.modules import MODULE_INTERNALS

# Some of an object's attributes, or None for all of them.
Names = frozenset[str] | None
NOTHING: Names = frozenset()

_OTHER_LOADS = {"LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_GLOBAL", "LOAD_NAME"}
_TAKES_ATTRIBUTE = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR"}
_ASSIGNS = {"STORE_DEREF", "DELETE_DEREF", "STORE_GLOBAL", "DELETE_GLOBAL"}
# They stand between a variable and its attribute, as in ``self.count += 1``.
_TRANSPARENT = {("COPY", 1), ("DUP_TOP", None)}
_IMPLICIT_METHODS = ("__getattr__", "__getattribute__", "__setattr__")
_ALL_ATTRIBUTES = {"__dict__", *MODULE_INTERNALS} - {"training"}


class Uses(NamedTuple):
    """What one code object names, with the functions that are defined in it."""

    globals: tuple[str, ...]  # the globals that it reads
    assigned: frozenset[str]  # the globals and the closure variables that it assigns
    attributes: dict[str, Names]  # what it takes from each variable
    names: frozenset[str]  # every global and attribute that it mentions


def is_torchs(function: FunctionType) -> bool:
    return str(function.__globals__.get("__name__")).partition(".")[0] == "torch"


def union(first: Names, second: Names) -> Names:
    return None if first is None or second is None else first | second


@functools.lru_cache(maxsize=4096)
def uses_of(code: CodeType) -> Uses:
    read: dict[str, None] = {}
    assigned: set[str] = set()
    mentioned = set(code.co_names)
    attributes: dict[str, Names] = {}

    def note(variable: str, names: Names) -> None:
        attributes[variable] = union(attributes.get(variable, NOTHING), names)

    steps = [
        step
        for step in dis.get_instructions(code)
        if step.opname != "EXTENDED_ARG" and (step.opname, step.arg) not in _TRANSPARENT
    ]
    cells = {*code.co_cellvars, *code.co_freevars}
    for step, following in zip(steps, steps[1:], strict=False):  # noqa: RUF007
        if step.opname in _ASSIGNS:
            assigned.add(step.argval)
        elif step.opname in _OTHER_LOADS or "LOAD_FAST" in step.opname:
            if step.opname == "LOAD_GLOBAL":
                read[step.argval] = None
            # From Python 3.13, one instruction can name two variables.
            *others, last = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            is_taken = following.opname in _TAKES_ATTRIBUTE
            loads = [(variable, None) for variable in others]
            for variable, names in (
                *loads,
                (last, frozenset([following.argval]) if is_taken else None),
            ):
                # Loading the cell itself only hands it to an inner function, which is read below.
                if step.opname in _OTHER_LOADS or variable not in cells:
                    note(variable, names)
    if "super" in code.co_names and code.co_argcount:
        note(code.co_varnames[0], frozenset(code.co_names))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = uses_of(constant)
            read.update(dict.fromkeys(inner.globals))
            assigned |= inner.assigned
            mentioned |= inner.names
            for variable, taken in inner.attributes.items():
                note(variable, taken)
    return Uses(tuple(read), frozenset(assigned), attributes, frozenset(mentioned))


def taken_from_self(function: object) -> Names:
    """What a method takes from its first argument."""
    if type(function) is not FunctionType or not function.__code__.co_argcount:
        return None
    code = function.__code__
    return uses_of(code).attributes.get(code.co_varnames[0], NOTHING)


def follow(kind: type, names: Iterable[str]) -> tuple[Names, list[FunctionType]]:
    """Go on from some attributes of an object, through its class's methods and properties.

    Returns all the attributes that this leads to, and the methods on the way.
    """
    tables = [vars(base) for base in kind.__mro__ if base is not object and base is not nn.Module]
    found, methods, escapes = {*names}, [], False
    queue = [*found, *_IMPLICIT_METHODS]
    for name in queue:
        members = [table[name] for table in tables if name in table]
        # A module's own methods, such as parameters(), go through all of it.
        escapes |= name in _ALL_ATTRIBUTES or (
            name in _MODULE_METHODS and nn.Module in kind.__mro__
        )
        for member in members:
            for function in _functions_behind(member):
                taken = taken_from_self(function)
                escapes |= taken is None
                if type(function) is FunctionType:
                    methods.append(function)
                    new = {*(function.__code__.co_names if taken is None else taken)} - found
                    found |= new
                    queue += sorted(new)
    return (None if escapes else frozenset(found)), methods


_MODULE_METHODS = {
    name for name, member in vars(nn.Module).items() if isinstance(member, FunctionType)
} - {"forward", *_IMPLICIT_METHODS}


def _functions_behind(member: object) -> list[object]:
    """What gets the object when this member of its class is used."""
    if isinstance(member, property):
        return [function for function in (member.fget, member.fset, member.fdel) if function]
    if isinstance(member, functools.cached_property):
        return [member.func]
    if isinstance(member, (staticmethod, classmethod, MemberDescriptorType)):
        return []
    return [member] if hasattr(type(member), "__get__") else []
