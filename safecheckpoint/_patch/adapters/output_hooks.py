"""Recognise the hooks and Functions that other libraries put on modules' inputs and outputs.

A deferred tensor has to be computed in full for any hook or Function that is not recognised.
"""

from __future__ import annotations

_ZERO = "deepspeed.runtime.zero"
_MARKERS = ("PreBackwardFunctionForModule", "PostBackwardFunctionModule")


def is_scaling_hook(hook: object) -> bool:
    """DeepSpeed's engine divides a gradient by its accumulation steps, or returns it as it is."""
    is_deepspeeds = str(getattr(hook, "__module__", "")).startswith("deepspeed.")
    return is_deepspeeds and getattr(hook, "__qualname__", "").startswith("OutputBackwardHook")


def is_gathering_hook(hook: object) -> bool:
    """ZeRO-3's forward hooks gather and release weights, and keep books on both passes.

    Some have a profiling wrapper that hides their module. Their closures lead to the whole engine.
    """
    return str(getattr(hook, "__module__", "")).startswith((_ZERO, "deepspeed.utils.nvtx"))


def is_marking_function(kind: type) -> bool:
    """ZeRO-3's markers return their argument, and gather or release weights in the backward."""
    return kind.__name__ in _MARKERS and kind.__module__.startswith(_ZERO)


def is_linear_function(kind: type) -> bool:
    """Whether this is the Function with which ZeRO-3 replaces ``torch.nn.functional.linear``."""
    return kind.__name__ == "LinearFunctionForZeroStage3" and kind.__module__.startswith(_ZERO)
