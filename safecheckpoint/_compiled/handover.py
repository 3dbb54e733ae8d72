"""A region that is being traced goes to torch's checkpoint.

Our engine compares and copies values, and a tracer's tensors hold none. The tracers do know torch's
checkpoint: dynamo turns a call of it into one node, whose operators the backward will run again.
Dynamo traces the functions here as it does the user's, so they use only Python that it can follow.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch.utils.checkpoint import noop_context_fn

from .._route import note_traced, routing
from .._torch.dynamo import breaks_at_the_caller, traced_locals, while_tracing
from .tracing import meet_region

T = TypeVar("T")
# The options that a caller gave, by name. ``Options`` checks them.
Settings = dict[str, Any]


def hand_to_tracer(
    function: Callable[..., T],
    args: Sequence[object],
    kwargs: dict[str, object],
    settings: Settings,
) -> T:
    """Checkpoint a call that dynamo, export or ``make_fx`` is recording."""
    if not torch.compiler.is_dynamo_compiling():
        if not routing.is_patched:  # Else the patch sees the call, and tells the reports.
            note_traced(function)
        return call_torch(function, args, kwargs, settings)
    with breaks_at_the_caller():
        while_tracing(_meet_region, function, _context_fn(settings))
        return call_torch(function, args, kwargs, settings)


def _meet_region(context: object) -> None:
    meet_region(traced_locals(context, "function", "context_fn"))


def call_torch(
    function: Callable[..., T],
    args: Sequence[object],
    kwargs: dict[str, object],
    settings: Settings,
) -> T:
    """Run torch's checkpoint, with the one option that means the same to it as to us."""
    if kwargs:  # Bound here, or torch would take a keyword such as ``debug`` for its own.
        function = functools.partial(function, **kwargs)
    context_fn = _context_fn(settings)
    options: Settings = {} if context_fn is None else {"context_fn": context_fn}
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False, **options)


def _context_fn(settings: Settings) -> Callable[..., object] | None:
    context_fn = settings.get("context_fn")
    if context_fn is None or context_fn is noop_context_fn:
        return None
    # A partial may carry the ``cache_hash`` that lets its graph be cached, so it stays as it is.
    if isinstance(context_fn, functools.partial) or hasattr(context_fn, "cache_hash"):
        return context_fn
    # In a partial, dynamo also accepts a method or a function that was defined in traced code.
    return functools.partial(context_fn)
