"""``reentrant.checkpoint``: no graph in the forward, a recompute and a nested grad in the backward.

The whole call becomes one node of the graph. Every differentiable tensor that the function reads is
an input of that node, parameters included, and every result that it returns or stores is an output.
So gradients travel the ordinary way: ``autograd.grad`` finds them, and DDP sees each parameter
once.

``forward.py`` makes the node, helped by ``reads.py`` and ``stored.py``. ``backward.py`` runs it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from ..._checkpoint import call as call_on_hooks
from ..._options import Options, require_callable
from ..._route import routing
from ..._torch.compiler import is_tracing, never_compiled
from ..._torch.modes import active_transform
from .forward import run_without_graph

T = TypeVar("T")


def checkpoint(
    function: Callable[..., T],
    *args: object,
    preserve_rng_state: bool = True,
    determinism_check: str | None = None,
    **kwargs: object,
) -> T:
    """Return ``function(*args, **kwargs)`` without recording its graph.

    The backward runs the function again and differentiates it, on the stackless executor. State
    is rewound as in ``safecheckpoint.checkpoint``, and the outputs of the two passes are compared.

    Args:
        preserve_rng_state: accepted; random streams are rewound with either value.
        determinism_check: as for ``safecheckpoint.checkpoint``.

    Example::

        def advance(h, steps):
            return h if steps == 0 else reentrant.checkpoint(advance, cell(h), steps - 1)
    """
    settings = {"preserve_rng_state": preserve_rng_state, "determinism_check": determinism_check}
    return call(function, args, kwargs, settings)


def call(
    function: Callable[..., T],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    settings: Mapping[str, Any],
) -> T:
    if routing.forced is not None or is_tracing() or active_transform():
        return call_on_hooks(function, args, dict(kwargs), dict(settings))
    return _run(function, args, kwargs, settings)


@never_compiled
def _run(
    function: Callable[..., T],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    settings: Mapping[str, Any],
) -> T:
    options = Options.of(settings)
    require_callable(function)
    if options.context_fn is not None or settings.get("debug"):
        raise ValueError(
            "context_fn and debug need the graph that use_reentrant=True does not record. "
            "Pass use_reentrant=False."
        )
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    return run_without_graph(function, args, kwargs, options)
