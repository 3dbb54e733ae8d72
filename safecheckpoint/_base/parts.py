"""What a container or an object holds, read without running any of its code.

A subclass may do work on each read, as one does that gathers a sharded parameter. So everything
here goes through the built-in types' own methods.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable
from types import MemberDescriptorType
from typing import Any

from .objects import is_a

MAPPINGS = (collections.OrderedDict, dict)
COLLECTIONS = (list, collections.deque, set)
CONTAINERS = (*MAPPINGS, *COLLECTIONS)  # the mutable ones


def parts(value: object) -> Iterable[tuple[Hashable, object]]:
    """A container's items, by key or by position. For any other object, its attributes."""
    if not is_a(value, (tuple, *CONTAINERS)):
        return attributes_of(value).items()
    base = built_in_base(value)
    return base.items(value) if base in MAPPINGS else enumerate(base.__iter__(value))


def length_of(container: object) -> int:
    return built_in_base(container).__len__(container)


def built_in_base(container: object) -> Any:
    """The first of ``CONTAINERS`` that this is an instance of, or else ``tuple``."""
    for base in CONTAINERS:
        if is_a(container, base):
            return base
    return tuple


def attributes_of(owner: object) -> dict[Hashable, object]:
    """A new dict of the object's attributes, from both its ``__dict__`` and its slots."""
    own = object.__getattribute__(owner, "__dict__") if type(owner).__dictoffset__ else {}
    return {**own, **slot_values(owner)}


def slot_values(owner: object) -> dict[Hashable, object]:
    found: dict[Hashable, object] = {}
    for name, member in slots_of(type(owner)).items():
        try:
            found[name] = member.__get__(owner)
        except AttributeError:  # The slot is not set yet.
            continue
    return found


def slots_of(kind: type) -> dict[str, MemberDescriptorType]:
    if not hasattr(kind, "__slots__"):
        return {}
    return {
        name: member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if is_a(member, MemberDescriptorType)
    }
