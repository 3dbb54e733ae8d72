"""One difference between two records of the same state."""

from __future__ import annotations

import enum
from collections.abc import Hashable
from typing import NamedTuple

MISSING = object()  # the value of an entry that does not exist

# Tells one entry from another: the id of its holder, and its key.
Entry = tuple[int, Hashable]


class Key(enum.Enum):
    """The keys of the entries that are neither an attribute nor an item of a dict."""

    ITEMS = enum.auto()  # all the items of a list, a deque or a set, which have no lasting keys
    ORDER = enum.auto()  # the order of a dict's keys
    CELL = enum.auto()  # the value of a closure variable
    VALUES = enum.auto()  # a tensor's memory and values
    REQUIRES_GRAD = enum.auto()

    __hash__ = object.__hash__  # Enum.__hash__ is written in Python, and slow.


class Role(enum.Enum):
    """How the call comes by a value."""

    ARGUMENT = enum.auto()  # an argument, or something inside one
    BUFFER = enum.auto()  # a tensor that a module holds directly
    OWNED = enum.auto()  # anything else inside a module, or inside the object of a method
    NAMED = enum.auto()  # reached only through a closure or a global
    TAG = enum.auto()  # an attribute of a parameter

    __hash__ = object.__hash__


class Change(NamedTuple):
    holder: object  # the table or the tensor
    key: Hashable
    old: object  # For ``Key.ITEMS`` and ``Key.ORDER`` a tuple, and for ``Key.VALUES`` a ``Values``.
    new: object
    role: Role


Changes = dict[Entry, Change]

# An enum's members are slow to look up, and these are needed for every value.
ITEMS, ORDER, CELL, VALUES, REQUIRES_GRAD = Key
ARGUMENT, BUFFER, OWNED, NAMED, TAG = Role
