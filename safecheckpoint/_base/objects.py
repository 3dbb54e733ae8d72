"""Looking at the user's objects without running any of their code."""

from __future__ import annotations

import gc
import itertools
import weakref
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, TypeVar

T = TypeVar("T")

_MOST_REFERENTS = 128
_SIZED = frozenset({list, tuple, dict, set})

if TYPE_CHECKING:
    from builtins import isinstance as is_a
else:

    def is_a(value: object, kinds: type | tuple[type, ...]) -> bool:
        """``isinstance``, which would ask a proxy for its ``__class__``. A dead one raises."""
        return issubclass(type(value), kinds)


# Calls a weak reference, for use with ``map``.
dereference = weakref.ref.__call__

__all__ = ["dereference", "instances_of", "is_a", "referents"]


def instances_of(*kinds: type[T]) -> list[T]:
    """All that the collector knows, of these classes and of their subclasses."""
    classes = list(kinds)
    for kind in classes:
        classes += type.__subclasses__(kind)
    is_wanted = set(map(id, classes)).__contains__
    # The list of all objects is filled, searched and emptied inside the last call, which runs no
    # Python code. If another thread ran meanwhile, it could not finish a tuple that it is building.
    everything: list[T] = []
    fill = map(everything.extend, itertools.starmap(gc.get_objects, [()]))
    search = itertools.compress(everything, map(is_wanted, map(id, map(type, everything))))
    empty = itertools.starmap(everything.clear, [()])
    return list(itertools.chain(filter(None, fill), search, filter(None, empty)))


def referents(value: object, leaves: tuple[type, ...]) -> list[object]:
    """The instances of ``leaves`` that a value keeps alive in any way, unless it is large."""
    found, queue, seen = [], [value], {id(value)}
    for item in queue:
        if is_a(item, leaves):
            found.append(item)
        elif not is_a(item, (type, ModuleType)):
            if type(item) in _SIZED and len(item) > _MOST_REFERENTS:  # type: ignore[arg-type]
                return []
            is_function = type(item) is FunctionType  # Its globals would lead everywhere.
            held = (item.__closure__, item.__defaults__) if is_function else gc.get_referents(item)  # type: ignore[attr-defined]
            new = {id(each): each for each in held if gc.is_tracked(each) and id(each) not in seen}
            seen.update(new)
            queue += new.values()
            if len(queue) > _MOST_REFERENTS:
                return []
    return found
