"""One call of ``checkpoint``, on saved-tensor hooks."""

from __future__ import annotations

from typing import Any

import torch

from .. import _report
from .._base.errors import Obstacle, Site, warn_kept
from .._options import Options, require_callable
from .._state import TOO_MANY_MODULES, TooManyModules, is_recomputing
from .._torch.compiler import never_compiled
from .._torch.modes import active_transform
from .forward import Region


@never_compiled
def run_region(function: Any, args: Any, kwargs: dict[str, Any], settings: dict[str, Any]) -> Any:
    region = open_region(function, args, kwargs, Options(**settings))
    return function(*args, **kwargs) if region is None else region.run(function, args, kwargs)


def open_region(
    function: Any, args: Any, kwargs: dict[str, Any], options: Options
) -> Region | None:
    """The region for a call, or None where the call must run as it is."""
    require_callable(function)
    if not torch.is_grad_enabled():
        return None
    site = Site.of_call(function)
    if transform := active_transform():
        obstacle = Obstacle(f"{transform} is active around it", "checkpoint outside of that")
    else:
        try:
            return Region(function, args, kwargs, options, site)
        except TooManyModules:
            obstacle = TOO_MANY_MODULES
    if not is_recomputing() and (row := _report.row_for(site)):
        row.count_kept(0, obstacle.cause)
    warn_kept(site, obstacle)
    return None
