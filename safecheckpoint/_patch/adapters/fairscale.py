"""fairscale's ``checkpoint_wrapper``, whose modules all run one function as their forward.

That function has a reentrant Function of its own, which updates buffers twice, BatchNorm's aside,
and does not rewind Python's random stream. Under the patch it runs our engine, and keeps
fairscale's conventions: ``disable_checkpointing()``, its own ``is_checkpointing()`` and
``is_recomputing()``, and a list of outputs returned as a tuple. Its hooks stop BatchNorm's
statistics only where gradients are off, so our forward updates them, and the recompute is undone.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import MethodType

import torch
from torch import nn

from ..._route import Engine, engine_for, note_original, note_plain
from ..._torch.compiler import never_compiled
from ..edits import missing, redirect, unlike_expected
from ..libraries import call_in_contexts, leave_to_library

TARGET = "fairscale.nn.checkpoint.checkpoint_activations"
_OWNER = "fairscale"
_FORWARD = "_checkpointed_forward"

_Function = Callable[..., object]


def surprises() -> Iterator[str]:
    library = sys.modules[TARGET]
    parameters = {"original_forward", "weak_self", "offload_to_cpu", "args", "kwargs"}
    yield from unlike_expected(library, _FORWARD, parameters)
    yield from missing(library, "thread_local", "enable_checkpointing", "enable_recomputing")


def install(undo: ExitStack) -> None:
    redirect(undo, getattr(sys.modules[TARGET], _FORWARD), _forward_entry)


@never_compiled
def _forward_entry(
    original: _Function,
    forward: _Function,
    weak_module: Callable[[], nn.Module],
    offload_to_cpu: bool,
    /,
    *args: object,
    **kwargs: object,
) -> object:
    # At a graph break, dynamo passes on the module in the place of the weak reference to it.
    if isinstance(weak_module, nn.Module):
        weak_module = weakref.ref(weak_module)  # type: ignore[assignment]
    library, module = sys.modules[TARGET], weak_module()
    function = MethodType(forward, module)
    is_off = not torch.is_grad_enabled() or library.thread_local.is_checkpointing_disabled
    if is_off or _stays_with_library(function, module, offload_to_cpu):
        return original(forward, weak_module, offload_to_cpu, *args, **kwargs)
    if engine_for(use_reentrant=True) is Engine.PLAIN:
        note_plain(function)
        output = function(*args, **kwargs)
    else:
        contexts = library.enable_checkpointing, library.enable_recomputing
        output = call_in_contexts(function, args, kwargs, *contexts)
    return tuple(output) if isinstance(output, list) else output


def _stays_with_library(function: _Function, module: nn.Module, offload_to_cpu: bool) -> bool:
    """Decide who runs the call, and say so if it is fairscale."""
    engine = engine_for(use_reentrant=True)
    if engine is Engine.PLAIN:
        return False
    if engine is Engine.ORIGINAL:
        note_original(function, _OWNER)
        return True
    if offload_to_cpu:
        reason, fix = "offload_to_cpu is on", "use torch.autograd.graph.save_on_cpu instead"
    # This is how fairscale marks a layer that deals with the two passes itself.
    elif any(hasattr(layer, "disable_patch_batchnorm") for layer in module.modules()):
        reason = "a layer such as its SyncBatchNorm runs different operators in the two passes"
        fix = "use torch's own BatchNorm layers"
    else:
        return False
    leave_to_library(function, sys.modules[TARGET], _OWNER, reason, fix)
    return True
