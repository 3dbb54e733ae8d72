"""The public calls, with the signatures of ``torch.utils.checkpoint``.

Each separates its options from the function's arguments and ends in ``call``, which chooses the
path: an eager call becomes a region of ours, and a call that is being traced goes to ``_compiled``.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, SupportsIndex, TypeVar, overload

import torch
import torch.utils.checkpoint
from torch import nn
from torch.utils.checkpoint import noop_context_fn

from . import _compiled
from ._compiled import graph_order
from ._compiled.handover import Settings
from ._options import OPTION_NAMES, ContextFn, Options, require_callable
from ._region import run_region
from ._route import Engine, note_plain, routing
from ._torch.compiler import is_jit_tracing, is_tracing, never_compiled

P = ParamSpec("P")
T = TypeVar("T")


@overload
def checkpoint(
    function: Callable[..., T],
    *args: object,
    use_reentrant: bool | None = ...,
    preserve_rng_state: bool = ...,
    context_fn: ContextFn = ...,
    determinism_check: str | None = ...,
    debug: bool = ...,
    early_stop: bool = ...,
    respect_saved_tensors_hooks: bool | None = ...,
    **kwargs: object,
) -> T: ...


@overload
def checkpoint(
    function: None = ...,
    *,
    use_reentrant: bool | None = ...,
    preserve_rng_state: bool = ...,
    context_fn: ContextFn = ...,
    determinism_check: str | None = ...,
    debug: bool = ...,
    early_stop: bool = ...,
    respect_saved_tensors_hooks: bool | None = ...,
) -> Callable[[Callable[P, T]], Callable[P, T]]: ...


def checkpoint(
    function: Callable[..., object] | None = None,
    *args: object,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    context_fn: ContextFn = noop_context_fn,
    determinism_check: str | None = None,
    debug: bool = False,
    early_stop: bool = True,
    respect_saved_tensors_hooks: bool | None = None,
    **kwargs: object,
) -> object:
    """Return ``function(*args, **kwargs)``, and recompute its activations in the backward.

    The outputs, gradients, buffers and random streams are those of the plain call. Where that
    cannot be, the activations are kept with a ``CheckpointWarning``, or the backward raises a
    ``CheckpointError``.

    Args:
        function: a function or a module. Without it, a decorator is returned.
        use_reentrant: accepted and ignored; every value runs the same engine.
        preserve_rng_state: accepted; random streams are rewound with either value.
        context_fn: returns two context managers, for the forward and for the recompute.
        determinism_check: ``"default"`` (metadata, samples and a checksum), ``"metadata"``,
            ``"exact"`` or ``"none"``. ``None`` follows ``safecheckpoint.options``.
        debug: make an error show the first operator at which the two passes differ.
        early_stop: end the recompute once it has everything that the backward needs.
        respect_saved_tensors_hooks: send what selective checkpointing stores through the
            saved-tensor hooks around the call.

    Example::

        out = checkpoint(block, x, mask=mask)

        @checkpoint(determinism_check="exact")
        def head(h):
            return (h @ weight).logsumexp(-1)
    """
    if use_reentrant is not None and use_reentrant is not False:
        require_flag("use_reentrant", use_reentrant)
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
    return call(function, args, kwargs, settings)  # type: ignore[arg-type]


# ``never_compiled`` does not stop dynamo from tracing through this function from its caller. It
# matters after a graph break in the region: dynamo then runs this frame eagerly, and so reaches our
# engine.
@never_compiled
def call(
    function: Callable[..., T],
    args: Sequence[object],
    kwargs: dict[str, object],
    settings: Settings,
) -> T:
    """Checkpoint ``function(*args, **kwargs)`` on the path that suits the moment."""
    if routing.forced is not None:
        return _call_forced(function, args, kwargs, settings)
    if is_tracing():
        return _compiled.hand_to_tracer(function, args, kwargs, settings)
    if is_jit_tracing():
        # Such a trace holds no recompute, and would record our own copies and samples as the model.
        return function(*args, **kwargs)
    if graph_order.may_change and graph_order.DYNAMO in sys.modules:
        with graph_order.Watch():
            return run_region(function, args, kwargs, settings)
    return run_region(function, args, kwargs, settings)


def _call_forced(
    function: Callable[..., T],
    args: Sequence[object],
    kwargs: dict[str, object],
    settings: Settings,
) -> T:
    if routing.forced is Engine.ORIGINAL:
        return _compiled.call_torch(function, args, kwargs, settings)
    if not torch.compiler.is_dynamo_compiling():
        note_plain(function)
    return function(*args, **kwargs)


def require_flag(name: str, value: object) -> None:
    """Refuse an input that has landed in the place of a flag, where it would be dropped."""
    if isinstance(value, torch.Tensor) or hasattr(value, "__len__") or value not in (None, 0, 1):
        raise TypeError(
            f"{name} must be True or False, not a {type(value).__name__}. If that is an input of "
            "the function, pass it as in checkpoint(function, first, second): "
            "checkpoint_sequential takes only one input."
        )


# ---------------------------------------------------------------- the decorator


class CheckpointedModule(nn.Module):
    """What the decorator makes of a module.

    A mere function would hide the weights from the parent that it is assigned to, and so from the
    optimizer and from ``state_dict``.
    """

    def __init__(self, module: nn.Module, settings: Settings) -> None:
        super().__init__()
        self.module, self.settings, self.training = module, settings, module.training

    def forward(self, /, *args: object, **kwargs: object) -> object:
        return call(self.module, args, kwargs, self.settings)


def _decorator(settings: Settings, unexpected: dict[str, object]) -> Callable[..., object]:
    if unexpected:
        raise ValueError(
            f"Unexpected keyword arguments: {', '.join(unexpected)}. As a decorator, checkpoint "
            "takes only its own options; pass the function's arguments when you call it."
        )
    if not torch.compiler.is_compiling():
        Options(**settings)  # A bad option is reported where it was written, not at the first call.

    def decorate(function: Callable[..., object]) -> Callable[..., object]:
        require_callable(function)

        def checkpointed(*args: object, **kwargs: object) -> object:
            return call(function, args, kwargs, settings)

        if torch.compiler.is_compiling():
            return checkpointed
        if isinstance(function, nn.Module):
            return CheckpointedModule(function, settings)
        return functools.wraps(function)(checkpointed)

    return decorate


# ---------------------------------------------------------------- torch's other two forms


class CheckpointFunction(torch.utils.checkpoint.CheckpointFunction):
    """For code that calls torch's ``CheckpointFunction.apply``. It runs ``checkpoint``.

    Example::

        out = CheckpointFunction.apply(block, True, x)  # True is preserve_rng_state
    """

    @classmethod
    def apply(cls, *args: Any, **kwargs: object) -> Any:
        if cls is not CheckpointFunction:  # A subclass may have a forward or backward of its own.
            return super().apply(*args, **kwargs)
        function, preserve_rng_state, *inputs = args
        require_flag("preserve_rng_state", preserve_rng_state)
        return call(function, inputs, kwargs, {"preserve_rng_state": preserve_rng_state})


def checkpoint_sequential(
    functions: Iterable[Callable[..., Any]],
    segments: SupportsIndex,
    input: object,
    use_reentrant: bool | None = None,
    **kwargs: object,
) -> Any:
    """Run ``functions`` one after another, in ``segments`` parts, checkpointing all but the last.

    Args:
        functions: an ``nn.Sequential``, or a list of modules or functions of one argument.
        segments: between 1 and the number of functions.
        input: the argument of the first function.
        use_reentrant: accepted and ignored.
        kwargs: options of ``checkpoint``.

    Example::

        out = checkpoint_sequential(nn.Sequential(*blocks), 4, x)
    """
    require_flag("use_reentrant", use_reentrant)
    return run_sequential(functions, segments, input, kwargs, call)


def run_sequential(
    functions: Iterable[Callable[[object], object]],
    segments: SupportsIndex,
    value: object,
    settings: Settings,
    call: Callable[..., object],
) -> object:
    """``checkpoint_sequential``, with ``call`` as the way to checkpoint a segment."""
    # Not children(), which leaves out a module's second appearance.
    steps = list(functions)
    if unexpected := [name for name in settings if name not in OPTION_NAMES]:
        raise ValueError(
            f"Unexpected keyword arguments: {', '.join(unexpected)}. checkpoint_sequential passes "
            f"one input along, and takes only these options: {', '.join(OPTION_NAMES)}."
        )
    if isinstance(segments, bool) or not hasattr(segments, "__index__"):
        raise TypeError(f"segments must be an integer, not {segments!r}.")
    count = operator.index(segments)
    if not 1 <= count <= len(steps):
        raise ValueError(
            f"segments must be between 1 and the number of functions, {len(steps)}, "
            f"but it is {count}."
        )
    size = len(steps) // count
    last = size * (count - 1)
    for start in range(0, last, size):
        value = call(_segment(steps[start : start + size]), (value,), {}, settings)
    return _segment(steps[last:])(value)


def _segment(steps: list[Callable[[object], object]]) -> Callable[[object], object]:
    def segment(value: object) -> object:
        for step in steps:
            value = step(value)
        return value

    return segment
