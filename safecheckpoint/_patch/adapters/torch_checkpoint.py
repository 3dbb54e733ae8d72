"""``torch.utils.checkpoint``: its function, its decorator, its sequential form and its Function.

Each is redirected to an entry here, which reads the options and runs the engine that ``_route``
names. When that is torch's own, torch's code ends in ``CheckpointFunction.apply`` or in the
generator of ``composable``. Only those two entries tell the reports, so that a call counts once.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from types import FunctionType
from typing import Any

import torch

from ... import _checkpoint
from ..._base.errors import Site
from ..._checkpoint import Settings, require_flag
from ..._options import OPTION_NAMES
from ..._route import Engine, engine_for, note_original, note_traced, routing
from ..._torch.compiler import is_tracing, never_compiled
from ..._torch.entry_points import CHECKPOINT_TARGET, DECORATOR_TARGETS, HAS_DECORATOR_FORM
from ..._torch.stock import stock_module
from ...reentrant import _checkpoint as _executor_checkpoint
from ..edits import assign, missing, redirect, unlike_expected
from ..functions import run_audited

TARGET = "torch.utils.checkpoint"
KNOWN_PARAMETERS = {"function", "fn", "args", "kwargs", "use_reentrant", *OPTION_NAMES}

_Function = Callable[..., object]


def surprises() -> Iterator[str]:
    wrapper = stock_module.checkpoint
    if not (
        isinstance(wrapper, FunctionType)
        and hasattr(wrapper, "__wrapped__")
        and CHECKPOINT_TARGET in wrapper.__code__.co_consts
    ):
        yield f"{TARGET}.checkpoint is not the wrapper that it expects"
    for name in ("checkpoint", *DECORATOR_TARGETS):
        yield from unlike_expected(stock_module, name, KNOWN_PARAMETERS)
    sequential = {"functions", "segments", "input", *KNOWN_PARAMETERS}
    yield from unlike_expected(stock_module, "checkpoint_sequential", sequential)
    yield from missing(stock_module, "CheckpointFunction")


def install(undo: ExitStack) -> None:
    original = stock_module.checkpoint.__wrapped__
    assign(undo, original, CHECKPOINT_TARGET, functools.partial(_checkpoint_entry, original))
    for name in DECORATOR_TARGETS:
        redirect(undo, getattr(stock_module, name), _decorated_entry)
    redirect(undo, inspect.unwrap(stock_module.checkpoint_sequential), _sequential_entry)
    function_class = stock_module.CheckpointFunction
    assign(undo, function_class, "apply", classmethod(_function_entry(function_class)))


def as_given(settings: Settings) -> Settings:
    """Treat torch's default ``determinism_check`` as unset, so it does not overrule ``options``."""
    if settings.get("determinism_check") == "default":
        return {**settings, "determinism_check": None}
    return settings


def note_torch(function: _Function) -> None:
    """Tell the reports that torch's own code runs this call, and why."""
    if is_tracing():
        note_traced(function)
    else:
        note_original(function, "torch")


def _our_call(use_reentrant: bool | None) -> _Function | None:
    """The function that runs this call, or None if it is torch's to run."""
    if use_reentrant is not None and use_reentrant is not False:
        require_flag("use_reentrant", use_reentrant)
    if torch.compiler.is_dynamo_compiling():
        return None if routing.is_auditing else _checkpoint.call
    engine = engine_for(use_reentrant)
    # The tracers that run after dynamo call torch's checkpoint again, and need its own code.
    if engine is Engine.ORIGINAL or is_tracing():
        return None
    return _executor_checkpoint.call if engine is Engine.EXECUTOR else _checkpoint.call


@never_compiled
def _checkpoint_entry(
    original: _Function, /, function: _Function | None = None, *args: object, **kwargs: Any
) -> object:
    if function is None and not args:
        return (original if HAS_DECORATOR_FORM else _checkpoint.checkpoint)(**kwargs)
    if (call := _our_call(kwargs.get("use_reentrant"))) is None:
        return original(function, *args, **kwargs)
    kwargs.pop("use_reentrant", None)
    settings = {name: kwargs.pop(name) for name in OPTION_NAMES if name in kwargs}
    return call(function, args, kwargs, settings)


def _decorated_entry(
    original: _Function,
    function: _Function,
    args: tuple[object, ...],
    kwargs: dict[str, object],
    use_reentrant: bool | None = None,
    **settings: object,
) -> object:
    if (call := _our_call(use_reentrant)) is None:
        return original(function, args, kwargs, use_reentrant=use_reentrant, **settings)
    return call(function, args, kwargs, as_given(settings))


def _sequential_entry(
    original: _Function,
    functions: Iterable[Callable[[object], object]],
    segments: int,
    input: object,
    use_reentrant: bool | None = None,
    **settings: object,
) -> object:
    if (call := _our_call(use_reentrant)) is None:
        return original(functions, segments, input, use_reentrant, **settings)
    return _checkpoint.run_sequential(functions, segments, input, settings, call)


def _function_entry(torchs_class: type[torch.autograd.Function]) -> _Function:
    def apply(cls: type[torch.autograd.Function], /, *args: Any, **kwargs: object) -> object:
        original = super(torchs_class, cls).apply  # type: ignore[misc]
        if cls is not torchs_class:  # A subclass may have a forward or backward of its own.
            return original(*args, **kwargs)
        function, preserve_rng_state, *inputs = args
        require_flag("preserve_rng_state", preserve_rng_state)
        if (call := _our_call(use_reentrant=True)) is not None:
            return call(function, inputs, kwargs, {"preserve_rng_state": preserve_rng_state})
        if routing.is_auditing and torch.is_grad_enabled() and not is_tracing():

            def library(stand_in: _Function, *inputs: object) -> object:
                return original(stand_in, preserve_rng_state, *inputs, **kwargs)

            return run_audited("torch", library, Site.of_call(function), function, inputs)
        note_torch(function)
        return original(*args, **kwargs)

    return apply
