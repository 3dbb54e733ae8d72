"""The backend of a graph that holds regions.

Dynamo hands each graph to a backend, such as inductor. For a graph with regions, ``RegionBackend``
stands in between. It changes torch's partitioner only while that one graph is being compiled, so
every other graph is compiled, and cached, exactly as it is without safecheckpoint.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import fx

from .. import _report
from .._base.errors import Site, warn_once
from .._region import run_region
from .._torch import partitioner
from .._torch.dynamo import Backend, context_fn_of, is_region, tagged_caches
from .overwritten import save_copies_of_overwritten_inputs

# The compiler's cache is keyed by dynamo's graph, which is the same for us as for torch. Without a
# tag, it would hand us what torch compiled from it. Change the number when ``overwritten`` changes.
_CACHE_TAG = "+safecheckpoint.1"


class RegionBackend:
    """Calls the user's backend so that the graph's regions give the plain result."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.sites: list[Site] = []  # of the regions in the graph
        self.__name__ = getattr(backend, "__name__", "backend")  # Dynamo shows it in its errors.

    def __call__(self, graph: fx.GraphModule, inputs: list[object]) -> Callable[..., object]:
        if not self.sites:  # Gradients are off.
            return self.backend(graph, inputs)
        if surprise := next(partitioner.surprises(), None):
            warn_unprotected(surprise)
            compiled = self.backend(graph, inputs)
        else:
            with tagged_caches(_CACHE_TAG), partitioner.after_each_split(_protect):
                compiled = self.backend(graph, inputs)
        # A backend such as "eager" compiles nothing, and would run torch's checkpoint in each step.
        if getattr(compiled, "__self__", compiled) is graph:
            return _with_our_regions(graph)
        for site in dict.fromkeys(self.sites):
            reason = "torch.compile traced it, and plans its recompute"
            _report.note_elsewhere(site, "the compiler", reason)
        return compiled


def _protect(forward: fx.GraphModule, backward: fx.GraphModule, results: int) -> None:
    try:
        save_copies_of_overwritten_inputs(forward, backward, results)
    except (AttributeError, LookupError) as error:
        warn_unprotected(f"the compiler's graphs are not as expected ({error!r})")


def warn_unprotected(surprise: str) -> None:
    warn_once(
        Site(__file__, 1, "torch.compile"),
        surprise,
        f"safecheckpoint does not recognise the compiler of torch {torch.__version__}: {surprise}. "
        "Inside compiled code the guarantees are torch's: a region that reads a tensor which the "
        "same graph writes may get wrong gradients. Upgrade safecheckpoint, or compile inside the "
        "regions, as in checkpoint(torch.compile(block), x).",
    )


def _with_our_regions(graph: fx.GraphModule) -> Callable[..., object]:
    def compiled_region(*inputs: object) -> object:
        return _RegionInterpreter(graph).run(*inputs)

    return compiled_region


class _RegionInterpreter(fx.Interpreter):
    """Runs dynamo's graph node by node, with our engine for each region."""

    def __init__(self, graph: fx.GraphModule) -> None:
        super().__init__(graph)
        self.extra_traceback = False  # Leave the messages of exceptions as they are.

    def call_function(self, target: fx.node.Target, args: tuple, kwargs: dict) -> object:
        if not is_region(target):
            return super().call_function(target, args, kwargs)
        body, *inputs = args
        return run_region(_with_our_regions(body), inputs, {}, {"context_fn": context_fn_of(body)})
