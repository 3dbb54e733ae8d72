"""Values as they were when a call began, in a form that is safe to hold and can be put back.

Holding the live objects would leak. A list that collects the region's outputs would close a cycle
through the autograd graph, which the collector cannot see, and last step's loss would chain every
step to the one before. So containers are held as copies, objects weakly, and tensors without their
graph. *Thawing* rewinds the original in place if it is still there, and else builds a stand-in.
"""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import MethodType, SimpleNamespace
from typing import cast

import torch
from torch import Tensor

from ..._base.objects import is_a
from ..._base.parts import COLLECTIONS, MAPPINGS
from ..._base.tensors import has_graph, readable
from ..._torch.tensors import is_wrapper
from ..entries import (
    MISSING,
    WHOLE,
    Attributes,
    Contents,
    Entries,
    Items,
    Selection,
    Written,
    rewind_entries,
    same_items,
)
from ..replay import Replay

# Nothing is lost by making one of these anew, so they need no handle on their original.
_REBUILT = frozenset({*MAPPINGS, *COLLECTIONS, collections.defaultdict})
_PLAIN_BASES = object, dict, collections.OrderedDict, list, set, SimpleNamespace
# These bits of a class's flags tell one that a ``class`` statement has made.
_IS_ON_HEAP, _IS_IMMUTABLE = 1 << 9, 1 << 8


class Frozen:
    __slots__ = ()

    def thaw(self, current: object, replay: Replay, name: str) -> object:
        """The recorded value. ``current`` is whatever stands in its place today."""
        raise NotImplementedError


def thaw(value: object, current: object, replay: Replay, name: str) -> object:
    if not is_a(value, Frozen):
        return value
    if id(value) not in replay.thawed:
        replay.thawed[id(value)] = value.thaw(current, replay, name)
    return replay.thawed[id(value)]


def _thaw_items(
    values: Iterable[object], currents: Iterable[object], replay: Replay, name: str
) -> list[object]:
    # Items move, so each one's original is found by identity and not by position.
    live = {id(item): item for item in currents}
    return [
        thaw(value, live.get(getattr(value, "identity", 0), MISSING), replay, name)
        if is_a(value, Frozen)
        else value
        for value in values
    ]


@dataclass(eq=False)
class FrozenTensor(Frozen):
    """A tensor without its graph. A stand-in has its class and its attributes."""

    fetch: Callable[[], Tensor]  # brings back the data
    kind: type[Tensor]  # the original's class
    requires_grad: bool  # the original's flag
    is_leaf: bool  # whether the stand-in is to be a leaf, as autocast caches only those
    attributes: dict[str, object]  # the original's own
    # Gives the original, which is used instead of a stand-in for as long as it lives.
    original: Callable[[], Tensor | None] | None = None
    is_packed: bool = False  # whether ``fetch`` calls the user's unpack hook

    @classmethod
    def of(cls, tensor: Tensor, fetch: Callable[[], Tensor]) -> FrozenTensor:
        attributes = {} if is_wrapper(tensor) else vars(tensor).copy()
        return cls(fetch, type(tensor), tensor.requires_grad, not has_graph(tensor), attributes)

    @classmethod
    def held(cls, tensor: Tensor) -> FrozenTensor:
        data = tensor.detach() if has_graph(tensor) else tensor
        frozen = cls.of(tensor, lambda: data)
        frozen.original = weakref.ref(tensor)
        return frozen

    def let_go(self) -> None:
        """Stop holding the values. A stand-in still has the shape, the dtype and the device."""
        data = self.fetch()
        self.fetch = functools.partial(_blank, data.shape, data.dtype, data.device)

    def unpack(self) -> Tensor:
        """Unlike ``fetch``, this can be handed out before it is known whether to let go."""
        return self.fetch()

    def thaw(self, current: object, replay: Replay, name: str) -> Tensor:
        if self.original is not None and (original := self.original()) is not None:
            return original
        return self.stand_in(replay.unpacked[id(self)] if self.is_packed else self.fetch())

    def stand_in(self, data: Tensor) -> Tensor:
        tensor = data.detach()
        if type(tensor) is not self.kind:
            tensor = tensor.as_subclass(self.kind)
        tensor.requires_grad_(self.requires_grad)
        if not self.is_leaf and type(tensor) is Tensor and readable(tensor) is not None:
            with torch.enable_grad():
                tensor = tensor.view_as(tensor)
        vars(tensor).update(self.attributes)
        return tensor


def _blank(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros((), dtype=dtype, device=device).expand(shape)


@dataclass(eq=False)
class FrozenTuple(Frozen):
    identity: int  # of the original, to find it in a list
    kind: type  # tuple, or a named tuple
    items: list[object]  # frozen

    def thaw(self, current: object, replay: Replay, name: str) -> object:
        today = cast("tuple[object, ...]", current) if type(current) is self.kind else ()
        items = _thaw_items(self.items, today, replay, name)
        if same_items(items, today):
            return today
        try:
            return tuple.__new__(self.kind, items)
        except TypeError:  # It is a result tuple that is defined in C.
            return self.kind(items)


@dataclass(eq=False)
class FrozenCall(Frozen):
    """A function with its arguments: the checkpointed call itself, or a ``partial``."""

    function: object  # frozen
    args: list[object]  # frozen
    kwargs: dict[str, object]  # frozen

    def thaw(self, current: object, replay: Replay, name: str) -> functools.partial[object]:
        function, *args = [
            thaw(value, MISSING, replay, "argument") if is_a(value, Frozen) else value
            for value in (self.function, *self.args)
        ]
        kwargs = self.kwargs and {k: thaw(v, MISSING, replay, k) for k, v in self.kwargs.items()}
        return functools.partial(function, *args, **kwargs)  # type: ignore[arg-type, operator, misc]


@dataclass(eq=False)
class FrozenMethod(Frozen):
    method: MethodType  # bound, so it holds its object
    owner: Frozen  # that object, which is rewound with it

    def thaw(self, current: object, replay: Replay, name: str) -> MethodType:
        thaw(self.owner, self.method.__self__, replay, name)
        return self.method


@dataclass(eq=False)
class FrozenEntries:
    """The items of a container, or the attributes of an object."""

    place: type[Items | Attributes]  # reads and writes them
    selects: Selection  # which of them are recorded
    values: Entries  # frozen
    written: Written = field(default_factory=dict)  # those that the forward wrote
    # A list or a dict that the forward has put something aside in, for the recompute to take back.
    stash: object = None

    def thaw_into(self, target: object, is_live: bool, replay: Replay, name: str) -> None:
        place = self.place(target, self.selects)
        today, then = place.read(), self.values.copy()
        for key, value in then.items():
            if is_a(value, Frozen):
                then[key] = thaw(value, today.get(key, MISSING), replay, name)
            elif type(value) is Contents:
                then[key] = Contents(_thaw_items(value, cast(Contents, today[WHOLE]), replay, name))
        if not is_live:
            place.write(then)
            replay.note(*([name] if self.written else []))
        elif keys := rewind_entries(place, today, then, self.written, replay):
            replay.changed(*([name] if self.place is Items else [f"{name}.{key}" for key in keys]))


@dataclass(eq=False)
class FrozenObject(Frozen):
    """A mutable container or a plain object."""

    identity: int  # of the original
    kind: type  # its class
    blank: Callable[[], object]  # makes an empty stand-in
    original: Callable[[], object] | None  # None if it is neither held nor has a weak reference
    items: FrozenEntries | None = None  # if it is a container
    attributes: FrozenEntries | None = None  # unless it is a plain list or dict

    @classmethod
    def of(cls, value: object, is_owned: bool) -> FrozenObject:
        kind = type(value)
        frozen = cls(id(value), kind, kind, None)
        if type(value) is collections.defaultdict:
            frozen.blank = functools.partial(collections.defaultdict, value.default_factory)
        elif type(value) is collections.deque:
            frozen.blank = functools.partial(collections.deque, maxlen=value.maxlen)
        elif kind not in _REBUILT:
            # An argument that has no weak reference could not be found again.
            if (blank := blank_maker(kind)) and (is_owned or kind.__weakrefoffset__):
                frozen.blank = blank
                frozen.original = weakref.ref(value) if kind.__weakrefoffset__ else None
            else:
                frozen.original = lambda: value
        return frozen

    @property
    def has_attributes(self) -> bool:
        return self.kind not in _REBUILT

    def thaw(self, current: object, replay: Replay, name: str) -> object:
        if self.original is not None:
            live = self.original()
        elif self.items is not None and self.items.stash is not None:
            live = self.items.stash
        else:
            # A list or a dict cannot be held weakly. Should another have taken its address,
            # rewinding that one for the length of the recompute does no harm.
            live = current if id(current) == self.identity and type(current) is self.kind else None
        target = replay.thawed[id(self)] = self.blank() if live is None else live
        if self.items is not None:
            self.items.thaw_into(target, live is not None, replay, name)
        if self.attributes is not None:
            self.attributes.thaw_into(target, live is not None, replay, self.kind.__name__)
        return target


def blank_maker(kind: type) -> Callable[[], object] | None:
    """A way to make an empty instance of a class, if items and attributes are all that it has."""
    if hasattr(kind, "__del__") or not all(map(_has_no_hidden_fields, kind.__mro__)):
        return None
    is_usual = any(kind.__new__ is base.__new__ for base in _PLAIN_BASES)
    return functools.partial(kind.__new__, kind) if is_usual else None


def _has_no_hidden_fields(kind: type) -> bool:
    """Any other class that is written in C has state that we cannot see."""
    return kind in _PLAIN_BASES or kind.__flags__ & (_IS_ON_HEAP | _IS_IMMUTABLE) == _IS_ON_HEAP
