"""``deepspeed.checkpointing``: its ``checkpoint``, ``non_reentrant_checkpoint`` and Function.

These never call torch's checkpoint, and share its faults: the reentrant one gives no gradients when
its inputs are frozen, and all of them update buffers twice. Under the patch they run our engine,
and keep DeepSpeed's conventions: inputs move to the accelerator, the model-parallel random tracker
is rewound, and a sequence of one output is returned as that output.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from ... import _checkpoint
from ..._route import Engine, engine_for, note_original
from ..._torch.compiler import never_compiled
from ..edits import assign, missing, redirect, unlike_expected
from ..libraries import call_in_contexts, leave_to_library

TARGET = "deepspeed.runtime.activation_checkpointing.checkpointing"
_OWNER = "DeepSpeed"
_IS_REENTRANT = {"checkpoint": True, "non_reentrant_checkpoint": False}
# What only DeepSpeed's own code can do: the module's switch, and its name in the configuration.
_OWN_OPTIONS = {
    "PARTITION_ACTIVATIONS": "partition_activations",
    "CONTIGUOUS_CHECKPOINTING": "contiguous_memory_optimization",
    "CPU_CHECKPOINT": "cpu_checkpointing",
    "SYNCHRONIZE": "synchronize_checkpoint_boundary",
    "PROFILE_TIME": "profile",
}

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
    assign(undo, library.CheckpointFunction, "apply", classmethod(_function_entry))


@never_compiled
def _checkpoint_entry(
    is_reentrant: bool, original: _Function, /, function: _Function, *args: object, **kwargs: object
) -> object:
    if _stays_with_library(function, is_reentrant):
        return original(function, *args, **kwargs)
    outputs = _listed(_run(function, args, kwargs))
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


@never_compiled
def _function_entry(cls: Any, function: _Function, outputs: list[object], *args: object) -> object:
    """The Function appends every output to ``outputs``, and returns only the tensors."""
    library = sys.modules[TARGET]
    # A call from DeepSpeed's own checkpoint() has been left to it already.
    is_from_library = _caller_module() == TARGET
    is_subclass = cls is not library.CheckpointFunction
    if is_from_library or is_subclass or _stays_with_library(function, is_reentrant=True):
        return super(library.CheckpointFunction, cls).apply(function, outputs, *args)
    output = _run(function, args, {})
    outputs += (listed := _listed(output))
    return output if torch.is_tensor(output) else tuple(filter(torch.is_tensor, listed))


def _caller_module() -> str:
    """The module of the nearest frame that is not ours."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("safecheckpoint."):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))


def _stays_with_library(function: _Function, is_reentrant: bool) -> bool:
    """Decide who runs the call, and say so if it is DeepSpeed."""
    library, engine = sys.modules[TARGET], engine_for(is_reentrant)
    if engine is Engine.ORIGINAL:
        note_original(function, _OWNER)
        return True
    options = ", ".join(name for flag, name in _OWN_OPTIONS.items() if getattr(library, flag))
    if not options or engine is Engine.PLAIN:
        return False
    reason = f"its activation_checkpointing configuration turns on {options}"
    leave_to_library(function, library, _OWNER, reason, "turn that off")
    return True


def _run(function: _Function, args: Sequence[object], kwargs: dict[str, object]) -> object:
    library = sys.modules[TARGET]
    device = library.get_accelerator().current_device_name()
    args, kwargs = library.copy_to_device(
        (args, kwargs), device, library.is_activation_to_checkpoint
    )
    if not (states := library.get_cuda_rng_tracker().get_states()):
        return _checkpoint.call(function, args, kwargs, {})
    return call_in_contexts(function, args, kwargs, nullcontext, lambda: _tracker_at(states))


@contextmanager
def _tracker_at(states: dict[str, torch.Tensor]) -> Iterator[None]:
    tracker = sys.modules[TARGET].get_cuda_rng_tracker()
    current = tracker.get_states()
    tracker.set_states(dict(states))  # A copy, since the tracker writes into the dict that it has.
    try:
        yield
    finally:
        tracker.set_states(current)


def _listed(output: object) -> list[object]:
    return list(output) if isinstance(output, (tuple, list)) else [output]
