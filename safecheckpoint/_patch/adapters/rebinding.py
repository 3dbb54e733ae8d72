"""Notice when another library replaces torch's checkpoint while the patch is on.

Some, such as Unsloth, assign their own function to ``torch.utils.checkpoint.checkpoint``. Calls
then bypass the patch, and no code of ours runs that could say so. Python lets a module's class be
changed, so for as long as the patch is on, the module has a class that watches assignments.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import ExitStack
from types import ModuleType

from ... import _checkpoint
from ..._base.errors import Site, user_line, warn_once
from ..._torch.stock import stock_module

TARGET = "torch.utils.checkpoint"
_WATCHED = ("checkpoint", "checkpoint_sequential", "CheckpointFunction")


def surprises() -> Iterator[str]:
    """Report nothing, since assignments can be watched on any module."""
    return iter(())


def install(undo: ExitStack) -> None:
    covered = [getattr(home, name) for home in (stock_module, _checkpoint) for name in _WATCHED]
    unwatched: type[ModuleType] = type(stock_module)

    class Watched(unwatched):  # type: ignore[valid-type, misc]
        def __setattr__(self, name: str, value: object) -> None:
            super().__setattr__(name, value)
            target = value.func if isinstance(value, functools.partial) else value
            if name in _WATCHED and not any(target is known for known in covered):
                _warn(name)

    stock_module.__class__ = Watched
    undo.callback(setattr, stock_module, "__class__", unwatched)


def _warn(name: str) -> None:
    site = Site(*user_line(), name)
    warn_once(
        site,
        f"{name} was replaced",
        f"{TARGET}.{name} has been replaced at {site.file}:{site.line}, over "
        "safecheckpoint.patch(). Unless the replacement calls the original, its calls are not "
        "rewound or checked, and no report shows them. To have them covered, turn off that "
        "library's own checkpointing.",
    )
