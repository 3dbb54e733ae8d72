"""Changes to other people's objects, each with its undo.

Assigning a new function to a module's attribute would miss every reference that was bound earlier,
as by ``from module import function``, and dynamo and pickle know functions by identity. So
``redirect`` keeps the function object, and swaps only the code that it runs.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from types import FunctionType, ModuleType

_ABSENT = object()


def assign(undo: ExitStack, owner: object, name: str, value: object) -> None:
    """Set an attribute until ``undo`` is closed."""
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    if before is _ABSENT:
        undo.callback(delattr, owner, name)
    else:
        undo.callback(setattr, owner, name, before)


def redirect(undo: ExitStack, function: FunctionType, entry: Callable[..., object]) -> None:
    """Make ``function(...)`` run ``entry(original, ...)``, where ``original`` has its old code."""
    original = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    vars(original)["__signature__"] = signature = inspect.signature(function)
    assign(undo, function, "__signature__", signature)
    for name in ("__code__", "__defaults__", "__kwdefaults__"):
        undo.callback(setattr, function, name, getattr(function, name))
    jump = _jump_in_generator if inspect.isgeneratorfunction(function) else _jump
    # The new code runs with the function's own globals, so it finds the entry in a default.
    function.__kwdefaults__ = {"_entry": entry, "_original": original}
    function.__code__, function.__defaults__ = jump.__code__, None


def _jump(
    *args: object, _entry: Callable[..., object], _original: object, **kwargs: object
) -> object:
    return _entry(_original, *args, **kwargs)


def _jump_in_generator(
    *args: object, _entry: Callable[..., Generator[None]], _original: object, **kwargs: object
) -> Generator[None]:
    return (yield from _entry(_original, *args, **kwargs))


def unlike_expected(module: ModuleType, name: str, parameters: set[str]) -> Iterator[str]:
    """Say why ``module.name`` cannot be redirected to an entry that knows only ``parameters``."""
    function = getattr(module, name, None)
    if callable(function):
        function = inspect.unwrap(function)
    if not isinstance(function, FunctionType) or function.__closure__:
        yield f"{module.__name__}.{name} is missing or has been replaced"
    elif unknown := inspect.signature(function).parameters.keys() - parameters:
        yield f"{module.__name__}.{name} has new parameters ({', '.join(sorted(unknown))})"


def missing(module: ModuleType, *names: str) -> Iterator[str]:
    """Say which of ``names`` the module lacks."""
    return (f"{module.__name__}.{name} is missing" for name in names if not hasattr(module, name))
