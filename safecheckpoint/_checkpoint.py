"""The public calls: read the options, and choose the path."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn
from torch.utils.checkpoint import noop_context_fn

from ._options import OPTION_NAMES, ContextFn, Options, require_callable
from ._region import run_region
from ._torch.compiler import is_tracing


def checkpoint(
    function: Callable[..., Any] | None = None,
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    context_fn: ContextFn = noop_context_fn,
    determinism_check: str = "default",
    debug: bool = False,
    early_stop: bool = True,
    respect_saved_tensors_hooks: bool | None = None,
    **kwargs: Any,
) -> Any:
    """Return ``function(*args, **kwargs)``, and recompute its activations in the backward.

    The outputs, gradients, buffers and random streams are those of the plain call. Where that
    cannot be, the activations are kept with a ``CheckpointWarning``, or the backward raises a
    ``CheckpointError``. Without ``function``, returns a decorator.

    Args:
        use_reentrant: accepted and ignored; every value runs the same engine.
        preserve_rng_state: accepted; random streams are rewound with either value.
        context_fn: returns two context managers, for the forward and for the recompute.
        determinism_check: ``"default"`` (metadata and sampled values), ``"metadata"``,
            ``"exact"`` or ``"none"``.
        debug: make an error show the first operator at which the passes part.
        early_stop: end the recompute once it has everything that the backward needs.
        respect_saved_tensors_hooks: send what selective checkpointing stores through the
            saved-tensor hooks around the call.
    """
    settings = {
        "preserve_rng_state": preserve_rng_state,
        "context_fn": context_fn,
        "determinism_check": determinism_check,
        "debug": debug,
        "early_stop": early_stop,
        "respect_saved_tensors_hooks": respect_saved_tensors_hooks,
    }
    if function is None and not args:
        return _decorator(settings, kwargs)
    return call(function, args, kwargs, settings)


def call(function: Any, args: Any, kwargs: dict[str, Any], settings: dict[str, Any]) -> Any:
    if is_tracing():
        return _hand_to_torch(function, args, kwargs, settings)
    return run_region(function, args, kwargs, settings)


def _hand_to_torch(function: Any, args: Any, kwargs: Any, settings: dict[str, Any]) -> Any:
    """The compiler knows torch's checkpoint, and plans the recomputation itself."""
    options: dict[str, Any] = {"use_reentrant": False}
    context_fn = settings.get("context_fn")
    if context_fn is not None and context_fn is not noop_context_fn:
        # A fresh partial, because dynamo refuses a function that it has only passed along.
        options["context_fn"] = functools.partial(context_fn)
    return torch.utils.checkpoint.checkpoint(function, *args, **options, **kwargs)


def _decorator(settings: dict[str, Any], unexpected: dict[str, Any]) -> Callable[..., Any]:
    if unexpected:
        raise ValueError(
            f"Unexpected keyword arguments: {', '.join(unexpected)}. As a decorator, checkpoint "
            "takes only its own options; pass the function's arguments when you call it."
        )
    if not torch.compiler.is_compiling():
        Options(**settings)

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        require_callable(function)

        def checkpointed(*args: Any, **kwargs: Any) -> Any:
            return call(function, args, kwargs, settings)

        if isinstance(function, nn.Module) or torch.compiler.is_compiling():
            return checkpointed
        return functools.wraps(function)(checkpointed)

    return decorate


class CheckpointFunction(torch.utils.checkpoint.CheckpointFunction):
    """For code that calls torch's ``CheckpointFunction.apply``. It runs ``checkpoint``."""

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not CheckpointFunction:  # a subclass has its own ideas
            return super().apply(*args, **kwargs)
        function, preserve_rng_state, *rest = args
        return call(function, rest, kwargs, {"preserve_rng_state": preserve_rng_state})


def checkpoint_sequential(
    functions: Iterable[Callable[[Any], Any]],
    segments: int,
    input: Any,
    use_reentrant: bool | None = None,
    **kwargs: Any,
) -> Any:
    """Run ``functions`` one after another, in ``segments`` parts, checkpointing all but the last.

    ``kwargs`` are options of ``checkpoint``.
    """
    return run_sequential(functions, segments, input, kwargs, call)


def run_sequential(
    functions: Any, segments: int, value: Any, settings: dict[str, Any], call: Callable[..., Any]
) -> Any:
    # Not children(), which leaves out a module's second appearance.
    steps = list(functions)
    if unexpected := [name for name in settings if name not in OPTION_NAMES]:
        raise ValueError(
            f"Unexpected keyword arguments: {', '.join(unexpected)}. checkpoint_sequential passes "
            f"one input along, and takes only these options: {', '.join(OPTION_NAMES)}."
        )
    if isinstance(segments, bool) or not hasattr(segments, "__index__"):
        raise TypeError(f"segments must be an integer, not {segments!r}.")
    segments = operator.index(segments)
    if not 1 <= segments <= len(steps):
        raise ValueError(
            f"segments must be between 1 and the number of functions, {len(steps)}, "
            f"but it is {segments}."
        )
    size = len(steps) // segments
    last = size * (segments - 1)
    for start in range(0, last, size):
        value = call(_segment(steps[start : start + size]), (value,), {}, settings)
    return _segment(steps[last:])(value)


def _segment(steps: list[Callable[[Any], Any]]) -> Callable[[Any], Any]:
    def segment(value: Any) -> Any:
        for step in steps:
            value = step(value)
        return value

    return segment
