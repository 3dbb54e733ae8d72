"""The engine on saved-tensor hooks: one ``Region`` for each call of ``checkpoint``.

``region.py`` packs each saved tensor into a slot, and hands it back to autograd. ``recompute.py``
makes the released ones anew, and ``thinned.py`` those that a budget has dropped.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from .. import _report
from .._base.errors import Obstacle, Site
from .._call import Call
from .._options import Options, require_callable
from .._state import is_recomputing
from .._torch.compiler import never_compiled
from .._torch.modes import active_transform
from .keeping import announce_kept
from .region import Region

T = TypeVar("T")


@never_compiled
def run_region(
    function: Callable[..., T],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    settings: Mapping[str, Any],
) -> T:
    region = open_region(function, args, kwargs, Options.of(settings))
    return function(*args, **kwargs) if region is None else region.run(function, args, kwargs)


def open_region(
    function: object, args: Sequence[object], kwargs: Mapping[str, object], options: Options
) -> Region | None:
    """The region for a call, or None where the call must run as it is."""
    require_callable(function)
    if not torch.is_grad_enabled():
        return None
    site = Site.of_call(function)
    if not (transform := active_transform()):
        return Region(Call(function, args, kwargs, options, site))
    obstacle = Obstacle(f"{transform} is active around it", "checkpoint outside of that")
    if not is_recomputing() and (row := _report.row_for(site)):
        row.count_kept(0, obstacle.cause)
    announce_kept(site, options, obstacle)
    return None
