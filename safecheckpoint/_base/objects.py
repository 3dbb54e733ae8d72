"""Looking at the user's objects without running any of their code."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING

_MOST_REFERENTS = 128

if TYPE_CHECKING:
    from builtins import isinstance as is_a
else:

    def is_a(value: object, kinds: type | tuple[type, ...]) -> bool:
        """``isinstance``, which would ask a proxy for its ``__class__``. A dead one raises."""
        return issubclass(type(value), kinds)


# Calls a weak reference, for use with ``map``.
dereference = weakref.ref.__call__

__all__ = ["dereference", "is_a", "referents"]


def referents(value: object, leaves: tuple[type, ...]) -> Iterator[object]:
    """The instances of ``leaves`` that a value keeps alive in any way, within a bound."""
    queue, seen = [value], {id(value)}
    for item in queue:
        if is_a(item, leaves):
            yield item
        elif len(queue) < _MOST_REFERENTS and not is_a(item, (type, ModuleType)):
            is_function = type(item) is FunctionType  # Its globals would lead everywhere.
            held = (item.__closure__, item.__defaults__) if is_function else gc.get_referents(item)  # type: ignore[attr-defined]
            new = {id(each): each for each in held if gc.is_tracked(each) and id(each) not in seen}
            seen.update(new)
            queue += new.values()
