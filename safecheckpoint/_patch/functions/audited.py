"""A checkpoint that calls its function in both passes, left as it is and shown to the audit."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ... import _report
from ..._audit import Passes
from ..._base.errors import Site
from ..._torch.compiler import never_compiled
from ..._torch.engine import current_node
from ..._torch.modes import unobserved
from .passes import SEEN, inputs_among
from .stand_in import StandIn

_Function = Callable[..., object]


def run_audited(
    owner: str, library: _Function, site: Site, function: _Function, args: Sequence[object]
) -> object:
    """Return ``library(stand_in, *args)``, where the library calls the function in both passes.

    ``owner`` names that library in reports.
    """
    _report.note_elsewhere(site, owner, _report.AUDITED)
    passes, is_in_forward = Passes(site, function, args, {}), True
    forwards: list[object] = []  # the shapes of the inputs, for each call in the library's forward

    @never_compiled
    def run(*inputs: object, **kwargs: object) -> object:
        with unobserved():
            given = inputs_among((*inputs, *kwargs.values()))
            shapes = [None if tensor.is_nested else tensor.shape for tensor in given]
        if is_in_forward:
            forwards.append(shapes)
        elif (node := current_node()) is not None:
            node.metadata[SEEN] = True
        if forwards != [shapes]:
            if not is_in_forward:
                _report.note_left_alone(site, "it does not make one call, the same in both passes")
            return function(*inputs, **kwargs)
        passes.begin()
        output = None
        try:
            return (output := function(*inputs, **kwargs))
        finally:
            passes.end(output)

    try:
        result = library(StandIn(function, run), *args)
    finally:
        is_in_forward = False
    if forwards:
        passes.check_result(result)
    return result
