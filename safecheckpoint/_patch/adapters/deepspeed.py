"""``deepspeed.checkpointing``: its ``checkpoint``, ``non_reentrant_checkpoint`` and Function.

With one of its own options on, DeepSpeed's code runs, and is covered as any library's is. Otherwise
our engine runs, which can also follow a budget, retain the graph and start from integer inputs. It
keeps DeepSpeed's conventions: inputs move to the accelerator, the model-parallel random tracker is
rewound, and a sequence of one output is returned as that output.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext

import torch
from torch import Tensor

from ... import _checkpoint
from ..._route import Engine, engine_for, note_original, routing
from ..._torch.compiler import never_compiled
from ..edits import assign, missing, redirect, unlike_expected
from ..functions import alias_of, own_tensor, run_audited, run_covered, site_via

TARGET = "deepspeed.runtime.activation_checkpointing.checkpointing"
_IS_REENTRANT = {"checkpoint": True, "non_reentrant_checkpoint": False}
_OWN_OPTIONS = ("PARTITION_ACTIVATIONS", "CONTIGUOUS_CHECKPOINTING", "CPU_CHECKPOINT",
                "SYNCHRONIZE", "PROFILE_TIME")  # fmt: skip

_Function = Callable[..., object]


def surprises() -> Iterator[str]:
    library = sys.modules[TARGET]
    for name in _IS_REENTRANT:
        yield from unlike_expected(library, name, {"function", "args", "kwargs"})
    yield from missing(library, "CheckpointFunction", "get_cuda_rng_tracker", *_OWN_OPTIONS)
    yield from missing(library, "get_accelerator", "copy_to_device", "is_activation_to_checkpoint")


def install(undo: ExitStack) -> None:
    library = sys.modules[TARGET]
    for name, is_reentrant in _IS_REENTRANT.items():
        entry = functools.partial(_checkpoint_entry, is_reentrant)
        redirect(undo, inspect.unwrap(getattr(library, name)), entry)
    covered = vars(library.CheckpointFunction)["apply"]

    @never_compiled
    def apply(cls: type, function: _Function, outputs: list[object], *args: object) -> object:
        """The Function appends every output to ``outputs``, and returns only the tensors."""
        if engine_for(use_reentrant=True) is Engine.ORIGINAL:
            note_original(function, "DeepSpeed")
        if cls is not library.CheckpointFunction or _stays_with_library(is_reentrant=True):
            return covered.__get__(None, cls)(function, outputs, *_safe_to_empty(args, True))
        output = _run(function, args, {})
        outputs += (listed := _as_from_a_function(_listed(output), args))
        return listed[0] if torch.is_tensor(output) else tuple(filter(torch.is_tensor, listed))

    assign(undo, library.CheckpointFunction, "apply", classmethod(apply))


@never_compiled
def _checkpoint_entry(
    is_reentrant: bool, original: _Function, /, function: _Function, *args: object, **kwargs: object
) -> object:
    if not _stays_with_library(is_reentrant):
        outputs = _listed(_run(function, args, kwargs))
        if is_reentrant:
            outputs = _as_from_a_function(outputs, (*args, *kwargs.values()))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)
    if is_reentrant:
        return original(function, *args, **kwargs)
    if not torch.is_grad_enabled():
        return original(function, *_safe_to_empty(args, is_reentrant), **kwargs)
    library, site = functools.partial(original, **kwargs), site_via("DeepSpeed", function)
    if engine_for(is_reentrant) is not Engine.ORIGINAL:
        return run_covered(library, site, function, _safe_to_empty(args, is_reentrant))
    note_original(function, "DeepSpeed")
    if routing.is_auditing:
        return run_audited("DeepSpeed", library, site, function, args)
    return library(function, *args)


def _stays_with_library(is_reentrant: bool) -> bool:
    has_options = any(getattr(sys.modules[TARGET], flag) for flag in _OWN_OPTIONS)
    engine = engine_for(is_reentrant)
    return engine is Engine.ORIGINAL or (has_options and engine is not Engine.PLAIN)


def _safe_to_empty(args: Sequence[object], is_reentrant: bool) -> Sequence[object]:
    """Give DeepSpeed aliases, since partitioning and offloading empty its float arguments.

    It would otherwise empty the caller's own tensors, even a weight.
    """
    if engine_for(is_reentrant) is Engine.ORIGINAL:
        return args
    is_emptied = sys.modules[TARGET].is_activation_to_checkpoint
    return [own_tensor(arg) if isinstance(arg, Tensor) and is_emptied(arg) else arg for arg in args]


def _run(function: _Function, args: Sequence[object], kwargs: dict[str, object]) -> object:
    library = sys.modules[TARGET]
    device = library.get_accelerator().current_device_name()
    args, kwargs = library.copy_to_device(
        (args, kwargs), device, library.is_activation_to_checkpoint
    )
    states = library.get_cuda_rng_tracker().get_states()
    settings = {"context_fn": lambda: (nullcontext(), _TrackerAt(states))} if states else {}
    return _checkpoint.call(function, args, kwargs, settings)


class _TrackerAt(ExitStack):
    """Sets DeepSpeed's random tracker to the forward's states during a recompute.

    The same object is entered again for each backward under ``retain_graph``.
    """

    def __init__(self, states: dict[str, Tensor]) -> None:
        super().__init__()
        self._states = states

    def __enter__(self) -> _TrackerAt:
        tracker = sys.modules[TARGET].get_cuda_rng_tracker()
        self.callback(tracker.set_states, tracker.get_states())
        tracker.set_states(dict(self._states))  # A copy, since the tracker writes into its dict.
        return self


def _listed(output: object) -> list[object]:
    return list(output) if isinstance(output, (tuple, list)) else [output]


def _as_from_a_function(outputs: list[object], args: Sequence[object]) -> list[object]:
    """Make every float output need a gradient, as a Function's outputs do.

    DeepSpeed's callers rely on that, and pass all such outputs to ``backward``.
    """
    if not any(isinstance(t, Tensor) and t.requires_grad for t in (*args, *outputs)):
        return outputs
    return [
        alias_of(t)
        if isinstance(t, Tensor) and t.is_floating_point() and not t.requires_grad
        else t
        for t in outputs
    ]
