"""Holding an object that the walk does not look into, such as a ``Distribution`` or a closure.

If it has a graph, that leads to an earlier step's regions, which hold the object of the step before
that, and so on. So once the forward has ended, such an object is held only weakly, beside a copy
without the graph.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import BuiltinMethodType, CellType, FunctionType, MethodType

from torch import Tensor, nn

from ..._base.objects import is_a, referents
from ..._base.tensors import is_computed
from ..entries import MISSING, Attributes
from ..limits import MAX_NESTING
from ..replay import Replay
from .frozen import Frozen, FrozenTensor, blank_maker


@dataclass(eq=False, slots=True)
class Opaque(Frozen):
    value: object  # the original, or its copy; MISSING if it could not be copied
    original: Callable[[], object] | None = None  # gives the original, once only a copy is held

    def strip(self) -> None:
        """Call this when the forward has ended, as that may have given the object its graph."""
        if not holds_graph(value := self.value):
            return
        copy = _detached(value, MAX_NESTING, {})
        if type(value).__weakrefoffset__:
            self.original, self.value = weakref.ref(value), MISSING
        if not holds_graph(copy):
            self.value = copy

    def thaw(self, current: object, replay: Replay, name: str) -> object:
        if self.original is not None and (original := self.original()) is not None:
            return original
        if self.value is not MISSING:
            return self.value
        replay.suspect(lambda: [f"{name}, whose old value could not be copied,"])
        return None if current is MISSING else current


def holds_graph(value: object) -> bool:
    """A large object, such as a trainer, is no one step's result, and counts as holding none."""
    return any(map(is_computed, referents(value, (Tensor, nn.Module))))


def _detached(value: object, levels: int, copies: dict[int, object]) -> object:
    """A copy of a value without its graphs, as far as it can be copied."""
    if id(value) not in copies:
        copies[id(value)] = value  # An object that leads back to itself is not followed again.
        if levels and holds_graph(value):
            copies[id(value)] = _copy(value, lambda part: _detached(part, levels - 1, copies))
    return copies[id(value)]


def _copy(value: object, detach: Callable[[object], object]) -> object:
    if is_a(value, Tensor):
        frozen = FrozenTensor.of(value, value.detach)
        frozen.is_leaf = True
        return frozen.stand_in(value)
    if type(value) is dict:
        return {key: detach(item) for key, item in value.items()}
    if type(value) is list or type(value) is tuple:
        return type(value)(map(detach, value))
    if type(value) is functools.partial:
        keywords = {key: detach(item) for key, item in value.keywords.items()}
        return functools.partial(detach(value.func), *map(detach, value.args), **keywords)  # type: ignore[arg-type, operator, misc]
    if type(value) is MethodType:
        return MethodType(value.__func__, detach(value.__self__))
    if type(value) is BuiltinMethodType:
        return getattr(detach(value.__self__), value.__name__)
    if type(value) is CellType:
        return CellType(detach(value.cell_contents))
    if type(value) is FunctionType:
        parts = detach(value.__defaults__), detach(value.__closure__)
        function = FunctionType(value.__code__, value.__globals__, value.__name__, *parts)  # type: ignore[arg-type]
        function.__kwdefaults__ = value.__kwdefaults__
        return function
    if is_a(value, (dict, list, set)) or (blank := blank_maker(type(value))) is None:
        return value
    stand_in, attributes = blank(), Attributes(value).read()
    Attributes(stand_in).write({key: detach(item) for key, item in attributes.items()})
    return stand_in
