"""Values as they were when a region began, in a form that can be put back.

Holding the live objects would leak. A list that collects the region's outputs would close a
cycle through the autograd graph, which the collector cannot see, and last step's loss would chain
every step to the one before. So containers are held as copies, objects weakly, and tensors without
their graph. Thawing rewinds the original in place if it is still there, and else builds a stand-in.
"""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable, Iterable
from operator import is_
from types import MemberDescriptorType
from typing import Any

import torch
from torch import Tensor

from .._base.tensors import has_graph, readable
from .._torch.tensors import is_wrapper
from .base import Replay

MISSING: Any = object()
MAPPINGS = (collections.OrderedDict, dict)
COLLECTIONS = (list, collections.deque, set)
_REBUILT = frozenset({*MAPPINGS, *COLLECTIONS, collections.defaultdict})


class Frozen:
    __slots__ = ()

    def thaw(self, current: Any, replay: Replay, name: str) -> Any:
        """The captured value. ``current`` is whatever stands in its place today."""
        raise NotImplementedError


def thaw(value: Any, current: Any, replay: Replay, name: str) -> Any:
    if not isinstance(value, Frozen):
        return value
    if id(value) not in replay.thawed:
        replay.thawed[id(value)] = value.thaw(current, replay, name)
    return replay.thawed[id(value)]


def _thaw_all(values: Iterable[Any], currents: Any, replay: Replay, name: str) -> list[Any]:
    # Elements move, so find each one's original by identity and not by position.
    live = {id(item): item for item in currents}
    return [
        thaw(value, live.get(getattr(value, "identity", 0), MISSING), replay, name)
        if isinstance(value, Frozen)
        else value
        for value in values
    ]


class FrozenTensor(Frozen):
    """A tensor whose data ``fetch`` brings back. It keeps its class and its attributes."""

    __slots__ = ("attributes", "fetch", "is_leaf", "kind", "original", "requires_grad")

    def __init__(self, tensor: Tensor, fetch: Callable[[], Tensor]) -> None:
        self.fetch = fetch
        self.kind = type(tensor)
        self.requires_grad = tensor.requires_grad
        self.is_leaf = not has_graph(tensor)
        self.attributes = {} if is_wrapper(tensor) else vars(tensor).copy()
        # When set, and alive, the original is used instead.
        self.original: Callable[[], Tensor | None] | None = None

    @classmethod
    def detached(cls, tensor: Tensor) -> FrozenTensor:
        frozen = cls(tensor, tensor.detach().detach)
        frozen.original = weakref.ref(tensor)
        return frozen

    def thaw(self, current: Any, replay: Replay, name: str) -> Tensor:
        if self.original is not None and (original := self.original()) is not None:
            return original
        tensor = self.fetch().detach()
        if type(tensor) is not self.kind:
            tensor = tensor.as_subclass(self.kind)
        tensor.requires_grad_(self.requires_grad)
        if not self.is_leaf and type(tensor) is Tensor and readable(tensor) is not None:
            with torch.enable_grad():
                tensor = tensor.view_as(tensor)  # autocast caches the casts of leaves only
        vars(tensor).update(self.attributes)
        return tensor


class FrozenTuple(Frozen):
    __slots__ = ("identity", "items", "kind")

    def __init__(self, original: tuple[Any, ...], items: list[Any]) -> None:
        self.identity, self.kind, self.items = id(original), type(original), items

    def thaw(self, current: Any, replay: Replay, name: str) -> tuple[Any, ...]:
        today = current if type(current) is self.kind else ()
        items = _thaw_all(self.items, today, replay, name)
        if _same_items(items, today):
            return today
        try:
            return tuple.__new__(self.kind, items)
        except TypeError:  # a result tuple defined in C
            return self.kind(items)


class FrozenPartial(Frozen):
    __slots__ = ("args", "function", "kwargs")

    def __init__(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs

    def parts(self, replay: Replay) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        return (
            thaw(self.function, MISSING, replay, "function"),
            tuple([thaw(value, MISSING, replay, "argument") for value in self.args]),
            {key: thaw(value, MISSING, replay, key) for key, value in self.kwargs.items()},
        )

    def thaw(self, current: Any, replay: Replay, name: str) -> Any:
        function, args, kwargs = self.parts(replay)
        return functools.partial(function, *args, **kwargs)


class FrozenMethod(Frozen):
    """A bound method, whose object is rewound with it."""

    __slots__ = ("method", "owner")

    def __init__(self, method: Any, owner: Frozen) -> None:
        self.method, self.owner = method, owner

    def thaw(self, current: Any, replay: Replay, name: str) -> Any:
        thaw(self.owner, self.method.__self__, replay, name)
        return self.method


class FrozenObject(Frozen):
    """A mutable container or a plain object. The walk fills in ``items`` and ``attributes``."""

    __slots__ = ("attributes", "blank", "identity", "items", "kind", "original")

    def __init__(self, value: Any) -> None:
        kind = self.kind = type(value)
        self.identity = id(value)
        self.items: Any = None
        self.attributes: dict[str, Any] | None = None
        self.original: Callable[[], Any] | None = None
        self.blank: Callable[[], Any] = kind
        if kind is collections.defaultdict:
            self.blank = functools.partial(kind, value.default_factory)
        elif kind is collections.deque:
            self.blank = functools.partial(kind, maxlen=value.maxlen)
        elif kind not in _REBUILT:
            self.blank = functools.partial(object.__new__, kind)
            self.original = weakref.ref(value) if _can_stand_in(kind) else lambda: value

    def thaw(self, current: Any, replay: Replay, name: str) -> Any:
        if self.original is not None:
            live = self.original()
        else:
            # A list or a dict cannot be held weakly. Should another have taken its address,
            # rewinding that one for the length of the recompute does no harm.
            live = current if id(current) == self.identity and type(current) is self.kind else None
        target = replay.thawed[id(self)] = self.blank() if live is None else live
        if self.items is not None:
            today = read_items(target)
            then: Any
            if isinstance(today, dict):
                then = _thaw_values(self.items, today, replay, name)
            else:
                then = _thaw_all(self.items, today, replay, name)
            if live is not None:
                replay.restores.append((functools.partial(write_items, target), today))
            if write_items(target, then) and live is not None:
                replay.changed(name)
        if self.attributes is not None:
            today = read_attributes(target)
            name = self.kind.__name__
            then = _thaw_values(self.attributes, today, replay, name)
            if live is not None:
                replay.restores.append((functools.partial(write_attributes, target), today))
            if (keys := write_attributes(target, then)) and live is not None:
                replay.changed(*(f"{name}.{key}" for key in keys))
        return target


def _can_stand_in(kind: type) -> bool:
    plain = kind.__new__ is object.__new__ and not hasattr(kind, "__del__")
    return plain and bool(kind.__weakrefoffset__)


def _thaw_values(frozen: dict[Any, Any], today: dict[Any, Any], replay: Replay, name: str) -> Any:
    return {
        key: thaw(value, today.get(key, MISSING), replay, name)
        if isinstance(value, Frozen)
        else value
        for key, value in frozen.items()
    }


def _same_items(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def same_entries(first: dict[Any, Any], second: dict[Any, Any]) -> bool:
    return _same_items(first.values(), second.values()) and all(map(is_, first, second))


def differing_keys(first: dict[Any, Any], second: dict[Any, Any]) -> list[Any]:
    return [k for k in {**first, **second} if first.get(k, MISSING) is not second.get(k, MISSING)]


# Contents are read and written through the built-in base class: a subclass may forbid writing,
# and the change is ours, not one that its code should hear of.


def _base(container: Any) -> Any:
    return next(base for base in (*MAPPINGS, *COLLECTIONS) if isinstance(container, base))


def read_items(container: Any) -> Any:
    if type(container) is dict or type(container) is list:
        return container.copy()
    base = _base(container)
    return dict(base.items(container)) if base in MAPPINGS else list(base.__iter__(container))


def write_items(container: Any, items: Any) -> bool:
    """Give a container these contents. Return whether it had others."""
    today = read_items(container)
    if (same_entries if isinstance(items, dict) else _same_items)(today, items):
        return False
    base = _base(container)
    if base is list:
        list.__setitem__(container, slice(None), items)
    elif base in COLLECTIONS:
        base.clear(container)
        (set.update if base is set else base.extend)(container, items)
    else:
        # Key by key, so that another thread never finds the dict empty.
        for key in today.keys() - items.keys():
            base.__delitem__(container, key)
        in_order = [key for key in today if key in items] == list(items)[: len(container)]
        for key, value in items.items():
            if not in_order and key in today:
                base.__delitem__(container, key)
            base.__setitem__(container, key, value)
    return True


def _slots(kind: type) -> dict[str, Any]:
    return {
        name: member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    }


def read_attributes(value: Any) -> dict[str, Any]:
    kind = type(value)
    attributes = object.__getattribute__(value, "__dict__").copy() if kind.__dictoffset__ else {}
    if hasattr(kind, "__slots__"):
        for name, member in _slots(kind).items():
            try:
                attributes[name] = member.__get__(value)
            except AttributeError:  # not set yet
                continue
    return attributes


def write_attributes(value: Any, attributes: dict[str, Any]) -> list[str]:
    """Give an object these attributes. Return the names that had other values."""
    today = read_attributes(value)
    if same_entries(today, attributes):
        return []
    slots, changed = _slots(type(value)), differing_keys(today, attributes)
    for name in slots.keys() & changed:
        if name in attributes:
            slots[name].__set__(value, attributes[name])
        else:
            slots[name].__delete__(value)
    if type(value).__dictoffset__:
        others = {name: item for name, item in attributes.items() if name not in slots}
        write_items(object.__getattribute__(value, "__dict__"), others)
    return changed
