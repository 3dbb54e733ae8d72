"""Letting go of the recorded values that lead to an autograd graph.

The graph holds the region, and the region holds its record. If the record held a list that collects
the region's outputs, that would be a cycle, and Python's collector cannot see through a graph. If
it held last step's loss, each step would keep the one before it alive. So such a value is *frozen*:
held weakly, beside a copy that has no graph. *Thawing* gives the original if the program still has
it, and else builds a stand-in.
"""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from operator import is_, or_
from types import BuiltinMethodType, CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from .._base.objects import is_a
from .._base.tensors import has_graph, readable
from .._torch.tensors import is_wrapper
from .change import ITEMS, MISSING
from .kinds import is_plain
from .tables import Contents, read, write
from .walk import parts_of

_Build = Callable[[Sequence[Any]], object]  # makes a value from its ``parts_of``
_PLAIN_BASES = object, dict, collections.OrderedDict, list, set, SimpleNamespace
# These bits of ``__flags__`` identify a class that was made by a ``class`` statement.
_IS_ON_HEAP, _IS_IMMUTABLE = 1 << 9, 1 << 8


@dataclass(eq=False, slots=True)
class FrozenTensor:
    """A tensor without its graph. A stand-in has its class and its attributes."""

    fetch: Callable[[], Tensor]  # brings back the data
    identity: int
    kind: type[Tensor]
    requires_grad: bool
    is_leaf: bool  # whether the stand-in is to be a leaf, as autocast caches only those
    attributes: dict[str, object]
    original: Callable[[], Tensor | None] | None = None  # None if a stand-in is always to be used

    @classmethod
    def of(cls, tensor: Tensor, fetch: Callable[[], Tensor]) -> FrozenTensor:
        attributes = {} if is_wrapper(tensor) else vars(tensor).copy()
        is_leaf = not has_graph(tensor)
        return cls(fetch, id(tensor), type(tensor), tensor.requires_grad, is_leaf, attributes)

    @classmethod
    def weak(cls, tensor: Tensor, needs_values: bool) -> FrozenTensor:
        """Without its values, a stand-in still has the shape, the dtype and the device."""
        if needs_values:
            frozen = cls.of(tensor, tensor.detach().detach)
        else:
            form = tensor.shape, tensor.dtype, tensor.device
            frozen = cls.of(tensor, functools.partial(_zeros, *form))
        frozen.original = weakref.ref(tensor)
        return frozen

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


def _zeros(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros((), dtype=dtype, device=device).expand(shape)


@dataclass(eq=False, slots=True)
class FrozenObject:
    """A table, or something that holds one or a tensor: an object, a tuple, a closure."""

    identity: int
    kind: type
    build: _Build
    original: Callable[[], object] | None  # None if it can have no weak reference
    parts: Sequence[object] = ()  # frozen
    contents: Contents | None = None  # frozen, if it is a table


FROZEN = frozenset({FrozenTensor, FrozenObject})


class Freezer:
    def __init__(
        self,
        tensors: Mapping[int, FrozenTensor],
        leading: Container[int],
        tables: Mapping[int, Contents],
        takes_modules: bool,
    ) -> None:
        """By id: the tensors to let go, what leads to a graph, and the recorded tables."""
        self._takes_modules = takes_modules
        self.frozen: dict[int, object] = dict(tensors)
        self._leading, self._tables = leading, tables

    def freeze(self, value: Any, inside: Container[int] = ()) -> object:
        """Freeze a value that leads to a graph, and also its parts whose ids are in ``inside``."""
        if (key := id(value)) in self.frozen:
            return self.frozen[key]
        if key not in self._leading:
            return value
        if self._takes_modules and is_a(value, nn.Module):
            return self._freeze(value, functools.partial(_make_module, type(value)), ())
        build = _builder_of(value)
        return value if build is None else self._freeze(value, build, inside)

    def _freeze(self, value: Any, build: _Build, inside: Container[int]) -> FrozenObject:
        def freeze_part(part: Any) -> object:
            is_new = id(part) in inside and id(part) not in self.frozen
            if is_new and (build := _builder_of(part)) is not None:
                return self._freeze(part, build, inside)
            return self.freeze(part, inside)

        original = weakref.ref(value) if type(value).__weakrefoffset__ else None
        frozen = self.frozen[id(value)] = FrozenObject(id(value), type(value), build, original)
        frozen.parts = list(map(freeze_part, parts_of(value)))
        if (contents := self._tables.get(id(value))) is not None:
            frozen.contents = _mapped(contents, freeze_part)
        return frozen

    def freeze_contents(self, contents: Contents) -> Contents:
        if ITEMS in contents:
            return _mapped(contents, self.freeze)
        ids = list(map(id, contents.values()))
        is_changed = map(
            or_, map(self._leading.__contains__, ids), map(self.frozen.__contains__, ids)
        )
        return contents | {
            key: self.freeze(contents[key]) for key in compress(contents, is_changed)
        }


def _mapped(contents: Contents, function: Callable[[Any], object]) -> Contents:
    if (items := contents.get(ITEMS)) is not None:
        return {ITEMS: tuple(map(function, items))}  # type: ignore[call-overload]
    return dict(zip(contents, map(function, contents.values()), strict=True))


class Thawer:
    def __init__(self, unpacked: Mapping[int, Tensor]) -> None:
        """``unpacked`` has the data of some frozen tensors already, by their identity."""
        self.thawed: dict[int, object] = {}  # by identity
        # The live tables, with their recorded contents.
        self.tables: list[tuple[object, Contents]] = []
        self.owners: list[object] = []  # the objects whose ``__dict__`` may be among ``tables``
        self.substitutes: set[int] = set()  # the ids of the stand-ins that must replace an original
        self._unpacked = unpacked

    def thaw(self, value: object, today: object = MISSING) -> object:
        """The recorded value. ``today`` is whatever stands in its place now."""
        if type(value) is not FrozenTensor and type(value) is not FrozenObject:
            return value
        if value.identity not in self.thawed:
            thaw = self._tensor if isinstance(value, FrozenTensor) else self._object
            self.thawed[value.identity] = thaw(value, today)  # type: ignore[arg-type]
        return self.thawed[value.identity]

    def _tensor(self, frozen: FrozenTensor, _today: object) -> Tensor:
        if frozen.original is not None and (original := frozen.original()) is not None:
            return original
        data = self._unpacked.get(frozen.identity)
        tensor = frozen.stand_in(frozen.fetch() if data is None else data)
        if frozen.original is None:
            self.substitutes.add(id(tensor))
        return tensor

    def _object(self, frozen: FrozenObject, today: object) -> object:
        if frozen.original is not None:
            live = frozen.original()
        else:  # Should another list have taken its address, rewinding that one does no harm.
            live = today if id(today) == frozen.identity and type(today) is frozen.kind else None
        # Register the table first: its contents may refer back to it.
        if frozen.contents is not None:
            self.thawed[frozen.identity] = frozen.build(()) if live is None else live
        todays = () if live is None else parts_of(live)
        parts = self._all(frozen.parts, todays)
        if frozen.contents is None:
            if live is not None and len(parts) == len(todays) and all(map(is_, parts, todays)):
                self.owners += [live] * (is_plain(frozen.kind) or is_a(live, nn.Module))
                return live
            made = frozen.build(parts)
            if not self.substitutes.isdisjoint(map(id, parts)):
                self.substitutes.add(id(made))
            return made
        if live is not None:
            self.thaw_table(live, frozen.contents)
            return live
        made = self.thawed[frozen.identity]
        for attributes in parts:
            object.__getattribute__(made, "__dict__").update(attributes)
        for key, value in self._contents(frozen.contents, {}).items():
            write(made, key, value)
        return made

    def thaw_table(self, table: object, contents: Contents) -> None:
        self.tables.append(
            (table, self._contents(contents, table if type(table) is dict else read(table)))
        )

    def _contents(self, contents: Any, today: Any) -> Contents:
        if ITEMS in contents:
            return {ITEMS: tuple(self._all(contents[ITEMS], today.get(ITEMS, ())))}
        keys = compress(contents, map(FROZEN.__contains__, map(type, contents.values())))
        return {**contents, **{key: self.thaw(contents[key], today.get(key)) for key in keys}}

    def _all(self, values: Iterable[object], todays: Iterable[object]) -> list[object]:
        # Items move, so each one's original is found by its identity and not by its position.
        live = {id(item): item for item in todays}
        return [
            self.thaw(value, live.get(value.identity) if type(value) is FrozenObject else None)
            for value in values
        ]


def _builder_of(value: Any) -> _Build | None:
    """A function that builds a similar object and holds no reference to ``value``, or None."""
    kind = type(value)
    if issubclass(kind, tuple):
        return functools.partial(_make_tuple, kind)
    if kind is MethodType:
        return lambda parts: MethodType(*parts)
    if kind is BuiltinMethodType:
        return functools.partial(_bind, value.__name__)
    if kind is functools.partial:
        return lambda parts: functools.partial(parts[0], *parts[1], **parts[2])
    if kind is FunctionType:
        return functools.partial(_make_function, value.__code__, value.__globals__)
    if kind is CellType:
        return lambda _parts: CellType()
    if kind is collections.defaultdict or kind is collections.deque:
        option = value.default_factory if kind is collections.defaultdict else value.maxlen
        options = (option,) if kind is collections.defaultdict else ((), option)
        return lambda _parts: kind(*options)
    return functools.partial(_make_object, kind) if _is_all_visible(value) else None


def _is_all_visible(value: object) -> bool:
    """Whether the value can be rebuilt from its items and attributes.

    A class written in C may have hidden fields, and a sentinel has nothing but its identity.
    """
    kind = type(value)
    if kind is object or hasattr(kind, "__del__") or is_a(value, (nn.Module, Tensor, type)):
        return False
    return all(
        base in _PLAIN_BASES or base.__flags__ & (_IS_ON_HEAP | _IS_IMMUTABLE) == _IS_ON_HEAP
        for base in kind.__mro__
    )


def _make_object(kind: type, parts: Sequence[object]) -> object:
    base: Any = next(base for base in kind.__mro__ if base in _PLAIN_BASES)
    made = base.__new__(kind)
    for attributes in parts:
        object.__getattribute__(made, "__dict__").update(attributes)
    return made


def _make_module(kind: type, parts: Sequence[object]) -> object:
    """Share the dict instead of copying it: in a cycle through a hook it is not filled yet."""
    made: object = object.__new__(kind)
    object.__setattr__(made, "__dict__", parts[0])
    return made


def _make_tuple(kind: Any, items: Sequence[object]) -> object:
    try:
        return tuple.__new__(kind, items)
    except TypeError:  # a result tuple that is defined in C, as in torch.return_types
        return kind(items)


def _bind(name: str, parts: Sequence[object]) -> object:
    return getattr(parts[0], name)


def _make_function(code: Any, namespace: dict[str, object], parts: Sequence[Any]) -> object:
    defaults, keyword_defaults, *cells = parts
    function = FunctionType(code, namespace, None, defaults, tuple(cells))
    function.__kwdefaults__ = keyword_defaults
    return function
