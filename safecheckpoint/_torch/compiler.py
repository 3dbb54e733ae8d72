"""The compiler: whether it is tracing, and how to keep it out of a function."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import torch.utils.checkpoint

F = TypeVar("F", bound=Callable[..., Any])

_C: Any = torch._C
# TorchScript is being taken out of torch.
is_jit_tracing: Callable[[], bool] = getattr(torch.jit, "is_tracing", lambda: False)


def is_tracing() -> bool:
    """Whether the compiler, export or make_fx is recording, so that tensors hold no values."""
    if torch.compiler.is_compiling():
        return True
    keys = _C._TorchDispatchModeKey
    return _C._len_torch_dispatch_stack() > 0 and any(
        _C._get_dispatch_mode(key) is not None for key in (keys.PROXY, keys.FAKE)
    )


def never_compiled(function: F) -> F:
    """Keep dynamo from starting a graph in ``function`` or in anything that it calls.

    Unlike ``torch.compiler.disable``, this needs no two-second import, and a trace that began in a
    caller goes on through the function.
    """
    frames = _C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):  # torch 2.7
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
        return function

    @functools.wraps(function)
    def uncompiled(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        previous = frames.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            frames.set_eval_frame(previous)

    frames.skip_code(cast(Any, uncompiled).__code__)
    return cast(F, uncompiled)


def starts_no_graph(function: F) -> F:
    """Keep dynamo from starting a graph in ``function``, but not in the functions that it calls."""
    frames = _C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):  # torch 2.7
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)
    else:
        frames.skip_code(function.__code__)
    return function
