"""What happens when dynamo meets a region, whether it was imported from us or patched.

This runs once for each trace, and leaves nothing in the graph, so compiled code pays nothing for
it. It decides whether the compiler can have the region, and if so wraps that graph's backend.
"""

from __future__ import annotations

import os

import torch

from .._base.errors import Site, user_line, warn_once
from .._torch.dynamo import TracedCall, break_graph
from .._torch.modes import TorchDispatchMode
from .backend import RegionBackend, warn_unprotected

_NOT_THE_USERS = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(torch.__file__) + os.sep,
)


def meet_region(call: TracedCall) -> None:
    """Prepare the graph for this region, or break it, so that our engine runs the region."""
    if surprise := next(call.surprises(), None):
        warn_unprotected(surprise)
        return
    if call.is_exported():  # An exported graph has no backward, and must not be broken.
        return
    if not _compiler_can_run_contexts(call):
        break_graph(
            "A compiled graph cannot enter this context_fn's contexts around a region's two "
            "passes, so safecheckpoint runs the region outside the graph.",
            "To compile the region, drop context_fn, or use functools.partial("
            "create_selective_checkpoint_contexts, policy), made outside the compiled code.",
        )
    site = site_of(call)
    if modes := call.function_modes():
        _avoid_dropping_modes(call, site, ", ".join(mode.__name__ for mode in modes))
    if not isinstance(backend := call.backend(), RegionBackend):
        call.replace_backend(backend := RegionBackend(backend))
    if torch.is_grad_enabled():
        backend.sites.append(site)


def site_of(call: TracedCall) -> Site:
    lines = (line for line in call.lines() if not line[0].startswith(_NOT_THE_USERS))
    return Site(*(next(lines, None) or user_line()), call.function_name())


def _avoid_dropping_modes(call: TracedCall, site: Site, names: str) -> None:
    """Dynamo shows a function mode the region as one call, and none of the operators in it."""
    why = f"The compiler may not apply the function mode {names} to the operators in a region."
    fix = "Enter the mode inside the checkpointed function."
    if not call.must_not_break():
        break_graph(f"{why} So safecheckpoint runs the region outside the graph.", fix)
    # The mode may well leave this region's operators alone, so it is not made an error.
    warn_once(site, why, f"{site}: {why} {fix}")


def _compiler_can_run_contexts(call: TracedCall) -> bool:
    """The compiler runs only dispatch modes, which it enters once, while it traces."""
    try:
        context_fn = call.real_context_fn()
    except NotImplementedError:
        return False
    if context_fn is None:
        return True
    contexts = context_fn() if callable(context_fn) else None
    return isinstance(contexts, (tuple, list)) and all(
        isinstance(context, TorchDispatchMode) for context in contexts
    )
