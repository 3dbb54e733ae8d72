"""Make a decorator's settings hold for the whole of a generator backward.

``torch.amp.custom_bwd`` calls the backward inside ``with autocast(...)``. Calling a generator
function runs none of its body, so that block has ended before the body starts, and the gradients
would silently be computed in another precision. The same goes for ``@torch.autocast(...)``,
``@sdpa_kernel(...)`` and their like.

So the decorator is given a stand-in for the generator function. It notes the settings under which
it is called, and brings them back for as long as the body runs.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator
from contextlib import suppress

import torch

from .._state import Ambient

Body = Generator[object, object, object]


def hold_decorated_settings(backward: object) -> None:
    """If ``backward`` is an ordinary function that wraps a generator function, add the stand-in."""
    while not inspect.isgeneratorfunction(backward):
        wrapped = getattr(backward, "__wrapped__", None)  # staticmethod sets this too.
        if wrapped is None:
            return
        if inspect.isgeneratorfunction(wrapped):
            for cell in getattr(backward, "__closure__", None) or ():
                with suppress(ValueError):  # The cell is empty.
                    if cell.cell_contents is wrapped:
                        cell.cell_contents = _stand_in_for(wrapped)
        backward = wrapped


def _stand_in_for(function: Callable[..., Body]) -> Callable[..., Body]:
    @functools.wraps(function)
    def start(*args: object, **kwargs: object) -> Body:
        return _run_under(Ambient.now(), function(*args, **kwargs))

    return start


def _run_under(settings: Ambient, body: Body) -> Body:
    before = Ambient.now()
    torch.autocast_increment_nesting()  # The leave() below ends this autocast block.
    try:
        settings.apply()
        return (yield from body)
    finally:
        before.leave()
