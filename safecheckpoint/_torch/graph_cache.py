"""The list in which dynamo keeps the graphs of one function, and how it is searched."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

_frames: Any = torch._C._dynamo.eval_frame
CONVERTER = "torch._dynamo.convert_frame"
CAN_FIX_ORDER = hasattr(_frames, "_set_lru_cache") and hasattr(
    _frames, "set_guard_complete_hook"
)  # torch 2.10

SearchHook = Callable[[bool], bool]


def fix_order() -> None:
    """From now on, search each function's graphs oldest first, and not most recently used first."""
    _frames._set_lru_cache(False)


def swap_search_hook(hook: SearchHook | None) -> SearchHook | None:
    """Set what dynamo calls after it has searched a function's graphs, and return the old hook.

    The hook is told whether a graph's guards passed, and returns that value. It runs before any
    recompile.
    """
    return _frames.set_guard_complete_hook(hook)


def count_compiled_functions() -> int:
    return getattr(sys.modules.get(CONVERTER), "FRAME_COUNTER", 0)
