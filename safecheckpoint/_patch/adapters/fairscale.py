"""fairscale's ``checkpoint_wrapper``. Its Function is covered as any library's is.

It needs an adapter because it takes the callable second, and because it has arrangements of its own
for BatchNorm.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from ..._route import Engine, engine_for
from ..._state import leave_alone
from ..._torch.compiler import never_compiled
from ..edits import assign, missing
from ..functions import cover

TARGET = "fairscale.nn.checkpoint.checkpoint_activations"
_HOOKS = "fairscale.nn.checkpoint.checkpoint_utils"
# The list in which its SyncBatchNorm leaves the forward's statistics for the recompute.
_STASH = "saved_for_2nd_fwd"
_exempted = weakref.WeakSet[nn.Module]()


def surprises() -> Iterator[str]:
    return missing(sys.modules[TARGET], "CheckpointFunction", "is_checkpointing", "patch_batchnorm")


def install(undo: ExitStack) -> None:
    function_class = cover(sys.modules[TARGET].CheckpointFunction)
    covered = vars(function_class)["apply"]

    @never_compiled
    def apply(cls: type, /, *args: Any) -> object:
        for module in (arg for arg in args if isinstance(arg, nn.Module)):
            for layer in module.modules():
                if _STASH in vars(layer) and layer not in _exempted:
                    leave_alone(layer, _STASH)
                    _exempted.add(layer)
        return covered.__get__(None, cls)(*args)

    assign(undo, function_class, "apply", classmethod(apply))
    # Its hooks put off BatchNorm's update until the recompute, which counts a retained graph twice
    # and reverses the order of two calls. They ask torch nothing but whether gradients are on.
    assign(undo, sys.modules[_HOOKS], "torch", SimpleNamespace(is_grad_enabled=_updates_statistics))


def _updates_statistics() -> bool:
    is_covered = engine_for(use_reentrant=True) is not Engine.ORIGINAL
    return torch.is_grad_enabled() or (is_covered and sys.modules[TARGET].is_checkpointing())
