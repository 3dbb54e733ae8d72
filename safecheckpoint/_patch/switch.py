"""Install and remove the monkeypatch.

Replacing ``torch.utils.checkpoint.checkpoint`` would miss every library that bound it earlier,
and dynamo and pickle know it by identity. So torch's functions stay the same objects, and only
what they run is changed.
"""

from __future__ import annotations

import atexit
import functools
import inspect
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from types import FunctionType
from typing import Any

import torch

from .. import _checkpoint
from .._base.errors import CheckpointError
from .._options import OPTION_NAMES
from .._torch.compiler import is_tracing, never_compiled
from .._torch.devices import accelerator_type
from .._torch.engine import ENGINE_ENTRY
from .._torch.entry_points import (
    CHECKPOINT_TARGET,
    GENERATORS,
    HAS_DECORATOR_FORM,
    swapped_privates,
)
from .._torch.stock import stock_module
from ..reentrant import _checkpoint as _executor_checkpoint
from ..reentrant._guard import guarded
from .composable import around_forward

_MODES = ("hooks", "executor")
_KNOWN_PARAMETERS = {"function", "fn", "args", "kwargs", "use_reentrant", *OPTION_NAMES}
_ABSENT: Any = object()
_EXIT_GRACE_SECONDS = 0.05


class _Installation:
    mode: str | None = None
    undo = ExitStack()
    lock = threading.RLock()


class _Patched(AbstractContextManager[None]):
    """Leaving the ``with`` block brings back what was there before ``patch`` was called."""

    def __init__(self, before: str | None, mode: str) -> None:
        self._before, self._mode = before, mode

    def __enter__(self) -> None:
        _switch_to(self._mode)

    def __exit__(self, *exc_info: object) -> None:
        _switch_to(self._before)


def patch(reentrant: str | None = None) -> AbstractContextManager[None]:
    """Make ``torch.utils.checkpoint`` run safecheckpoint, and guard nested backward calls.

    It takes effect at once, in the whole process, also for references bound earlier. It can be
    repeated, and used as a ``with`` block.

    Args:
        reentrant: where calls with ``use_reentrant=True`` go. ``"hooks"`` is ``checkpoint``, and
            ``"executor"`` is ``reentrant.checkpoint``. The default is ``"hooks"``, or the choice
            of a patch that is already on.
    """
    if reentrant is not None and reentrant not in _MODES:
        raise ValueError(f"reentrant must be 'hooks' or 'executor', not {reentrant!r}.")
    with _Installation.lock:
        before = _Installation.mode
        mode = reentrant or before or "hooks"
        _switch_to(mode)
    return _Patched(before, mode)


def unpatch() -> None:
    """Give torch back its own code, however often ``patch`` was called."""
    _switch_to(None)


def is_patched() -> bool:
    """Whether ``torch.utils.checkpoint`` runs safecheckpoint."""
    return _Installation.mode is not None


def _switch_to(mode: str | None) -> None:
    with _Installation.lock:
        if mode is None:
            _Installation.undo.close()
        elif _Installation.mode is None:
            _require_known_torch()
            with ExitStack() as undo:
                _install(undo)
                _Installation.undo = undo.pop_all()
        _Installation.mode = mode


def _require_known_torch() -> None:
    if problem := next(_surprises(), None):
        raise CheckpointError(
            f"safecheckpoint.patch() does not recognise torch {torch.__version__}: {problem}. "
            "Nothing was changed. Upgrade safecheckpoint, patch before any other library that "
            "replaces torch's checkpoint, or call safecheckpoint.checkpoint directly."
        )


def _surprises() -> Iterator[str]:
    stock = stock_module
    outer = stock.checkpoint
    inner = getattr(outer, "__wrapped__", None)
    if not (
        isinstance(outer, FunctionType)
        and isinstance(inner, FunctionType)
        and CHECKPOINT_TARGET in outer.__code__.co_consts
    ):
        yield "torch.utils.checkpoint.checkpoint is not the wrapper that it expects"
        return
    functions = {"checkpoint": inner}
    for name in ("checkpoint_sequential", *swapped_privates()):
        function = getattr(stock, name, None)
        if not isinstance(function, FunctionType) or function.__closure__:
            yield f"torch.utils.checkpoint.{name} is missing or has been replaced"
        elif name != "checkpoint_sequential":
            functions[name] = function
    for name, function in functions.items():
        if unknown := inspect.signature(function).parameters.keys() - _KNOWN_PARAMETERS:
            yield f"torch.utils.checkpoint.{name} has new parameters ({', '.join(sorted(unknown))})"
    if not isinstance(getattr(stock, "CheckpointFunction", None), type):
        yield "torch.utils.checkpoint.CheckpointFunction is missing"
    if not callable(getattr(torch.autograd, ENGINE_ENTRY, None)):
        yield f"torch.autograd.{ENGINE_ENTRY} is missing"


def _install(undo: ExitStack) -> None:
    stock = stock_module
    inner = stock.checkpoint.__wrapped__
    _assign(undo, inner, CHECKPOINT_TARGET, functools.partial(_checkpoint_entry, inner))
    _redirect(undo, stock.checkpoint_sequential, _sequential_entry)
    for name in swapped_privates():
        function = getattr(stock, name)
        is_generator = name in GENERATORS
        _redirect(undo, function, _generator_entry if is_generator else _decorated_entry)
    _assign(undo, stock.CheckpointFunction, "apply", classmethod(_function_entry))
    engine = getattr(torch.autograd, ENGINE_ENTRY)
    _assign(undo, torch.autograd, ENGINE_ENTRY, guarded(engine))
    atexit.register(_let_device_threads_finish)
    undo.callback(atexit.unregister, _let_device_threads_finish)


def _assign(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    if before is _ABSENT:
        undo.callback(delattr, owner, name)
    else:
        undo.callback(setattr, owner, name, before)


def _jump(*args: Any, _entry: Any, _stock: Any, **kwargs: Any) -> Any:
    return _entry(_stock, *args, **kwargs)


def _jump_in_generator(*args: Any, _entry: Any, _stock: Any, **kwargs: Any) -> Any:
    return (yield from _entry(_stock, *args, **kwargs))


def _redirect(undo: ExitStack, function: FunctionType, entry: Callable[..., Any]) -> None:
    """Make a function call ``entry`` with a copy of its old self and its arguments."""
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    _assign(undo, function, "__signature__", inspect.signature(function))
    vars(copy)["__signature__"] = inspect.signature(function)
    for name in ("__code__", "__defaults__", "__kwdefaults__"):
        undo.callback(setattr, function, name, getattr(function, name))
    jump = _jump_in_generator if inspect.isgeneratorfunction(function) else _jump
    function.__kwdefaults__ = {"_entry": entry, "_stock": copy}
    function.__code__, function.__defaults__ = jump.__code__, None


def _is_traced_below_dynamo() -> bool:
    """AOT tracing calls torch's checkpoint again, and needs torch's own code there."""
    return not torch.compiler.is_dynamo_compiling() and is_tracing()


def _route(use_reentrant: bool | None) -> Callable[..., Any]:
    if use_reentrant and _Installation.mode == "executor":
        return _executor_checkpoint.call
    return _checkpoint.call


@never_compiled
def _checkpoint_entry(stock: Any, /, function: Any = None, *args: Any, **kwargs: Any) -> Any:
    is_decorator = function is None and not args
    if is_tracing() or (is_decorator and HAS_DECORATOR_FORM):
        return stock(function, *args, **kwargs)
    if is_decorator:
        return _checkpoint.checkpoint(**kwargs)
    use_reentrant = kwargs.pop("use_reentrant", None)
    settings = {name: kwargs.pop(name) for name in OPTION_NAMES if name in kwargs}
    return _route(use_reentrant)(function, args, kwargs, settings)


def _decorated_entry(
    stock: Any, function: Any, args: Any, kwargs: Any, use_reentrant: Any = None, **settings: Any
) -> Any:
    if _is_traced_below_dynamo():
        return stock(function, args, kwargs, use_reentrant=use_reentrant, **settings)
    return _route(use_reentrant)(function, args, kwargs, settings)


def _sequential_entry(
    stock: Any,
    functions: Any,
    segments: int,
    input: Any,
    use_reentrant: Any = None,
    **settings: Any,
) -> Any:
    return _checkpoint.run_sequential(functions, segments, input, settings, _route(use_reentrant))


def _generator_entry(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    if is_tracing():
        return stock(*args, **kwargs)
    # By name, because the positions differ between releases.
    settings = stock.__signature__.bind(*args, **kwargs).arguments
    module, args, kwargs = settings.pop("fn"), settings.pop("args", ()), settings.pop("kwargs", {})
    return around_forward(module, args, kwargs, settings)


def _function_entry(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    stock = stock_module.CheckpointFunction
    if cls is not stock or _is_traced_below_dynamo():  # a subclass has its own ideas
        return super(stock, cls).apply(*args, **kwargs)
    function, preserve_rng_state, *rest = args
    return _route(True)(function, rest, kwargs, {"preserve_rng_state": preserve_rng_state})


def _let_device_threads_finish() -> None:
    """A device's thread frees a backward's Python objects just after ``backward()`` returns.

    If the interpreter has begun to shut down by then, taking the GIL aborts the process. The
    engine offers no way to wait for its threads, so give them a moment with the GIL released.
    """
    if accelerator_type() is not None:
        time.sleep(_EXIT_GRACE_SECONDS)
