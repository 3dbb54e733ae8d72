"""A callable that passes for another, since a library may also use it as a module."""

from __future__ import annotations

import operator
from collections.abc import Callable


class StandIn:
    """Calling it calls ``run``. Everything else goes to ``original``, even ``isinstance``."""

    def __init__(self, original: object, run: Callable[..., object]) -> None:
        object.__setattr__(self, "original", original)
        object.__setattr__(self, "run", run)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return object.__getattribute__(self, "run")(*args, **kwargs)


def _passed_on(operation: Callable[..., object]) -> Callable[..., object]:
    return lambda self, *args: operation(object.__getattribute__(self, "original"), *args)


# Python looks special methods up on the type, so each must be forwarded explicitly.
for _operation in (setattr, delattr, bool, len, iter, reversed, hash, repr):
    setattr(StandIn, f"__{_operation.__name__}__", _passed_on(_operation))
for _name in ("eq", "getitem", "contains"):
    setattr(StandIn, f"__{_name}__", _passed_on(getattr(operator, _name)))
StandIn.__getattribute__ = _passed_on(getattr)  # type: ignore[method-assign]
