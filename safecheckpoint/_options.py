"""The options of a checkpointed call.

They come from three places: the call's own arguments, the ``options`` blocks around it, and torch's
global switches. ``Options`` merges and checks them once, when the call begins.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from operator import is_
from typing import Any

from torch.utils.checkpoint import noop_context_fn

from ._base.scope import Scope
from ._torch.stock import debug_setting, early_stop_setting, stock_switches

Context = AbstractContextManager[object]
ContextFn = Callable[[], tuple[Context, Context]]

LEVELS = ("default", "metadata", "exact", "none")
OPTION_NAMES = ("preserve_rng_state", "context_fn", "determinism_check", "debug", "early_stop",
                "respect_saved_tensors_hooks")  # fmt: skip
_CHOICES = {
    "determinism_check": LEVELS,
    "on_mismatch": ("raise", "warn"),
    "on_keep": ("warn", "raise"),
}


@dataclass(frozen=True)
class Options:
    """What one call was asked to do. The arguments are those of ``checkpoint``."""

    # Streams are rewound with either value. False only says that torch would not have done so.
    preserve_rng_state: bool = True
    # Gives the contexts for the two passes. torch's do-nothing default becomes None.
    context_fn: ContextFn | None = None
    # One of LEVELS. None takes the level from the ``options`` blocks around the call.
    determinism_check: str | None = None
    # Whether to record every operator, so that an error can show where the passes part.
    debug: bool = False
    # Whether the recompute may end at the last tensor that the backward needs.
    early_stop: bool = True
    # Whether what selective checkpointing stores goes through the hooks around the call.
    respect_saved_tensors_hooks: bool | None = None
    # "raise" or "warn": what to do if the recompute disagrees with the forward.
    on_mismatch: str = field(default="raise", init=False)
    # "warn" or "raise": what to do if the call cannot be replayed.
    on_keep: str = field(default="warn", init=False)
    # False rewinds and restores only what torch's checkpoint does.
    rewind: bool = field(default=True, init=False)

    def __post_init__(self) -> None:
        merged: dict[str, object] = {"determinism_check": "default"}
        for defaults in scope.all():
            merged.update(defaults.values)
        if self.determinism_check is not None:
            _require_choice("determinism_check", self.determinism_check)
            del merged["determinism_check"]
        if self.context_fn is noop_context_fn:
            merged["context_fn"] = None
        elif self.context_fn is not None and not callable(self.context_fn):
            raise TypeError(
                f"context_fn must be a function that returns two context managers, not a "
                f"{type(self.context_fn).__name__}. For selective checkpointing, pass "
                "functools.partial(create_selective_checkpoint_contexts, policy)."
            )
        merged["debug"] = debug_setting(self.debug)
        merged["early_stop"] = early_stop_setting(self.early_stop)
        vars(self).update(merged)  # the way to finish a frozen dataclass

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Options:
        """Most calls ask for the same as the call before, and so share its options."""
        given = (*settings, *settings.values(), *scope.all(), *stock_switches())
        last_given, options = _last[0]
        if options is None or len(given) != len(last_given) or not all(map(is_, given, last_given)):
            options = cls(**settings)
            if options.context_fn is None:  # That function may hold a whole model.
                _last[0] = given, options
        return options

    def make_contexts(self) -> tuple[Context, Context] | tuple[None, None]:
        """The user's contexts for the forward and for the recompute; None without a context_fn."""
        if self.context_fn is None:
            return None, None
        contexts = self.context_fn()
        try:
            forward, recompute = contexts
            if hasattr(forward, "__enter__") and hasattr(recompute, "__enter__"):
                return forward, recompute
        except (TypeError, ValueError):
            pass
        raise TypeError(
            "context_fn must return two context managers, one for the forward and one for the "
            f"recompute, but it returned {contexts!r}."
        )


_last: list[tuple[tuple[object, ...], Options | None]] = [((), None)]


@dataclass(frozen=True)
class Defaults:
    """The context manager that ``options`` returns."""

    values: Mapping[str, object]  # the options that were given, by name

    def __enter__(self) -> None:
        scope.enter(self)

    def __exit__(self, *exc_info: object) -> None:
        scope.leave()


scope: Scope[Defaults] = Scope("safecheckpoint.options")


def options(
    *,
    determinism_check: str | None = None,
    on_mismatch: str | None = None,
    on_keep: str | None = None,
    rewind: bool | None = None,
) -> Defaults:
    """Set defaults for the checkpointed calls that are made inside the ``with`` block.

    It is meant for calls inside a library, which you cannot give arguments. The block must hold the
    forward; the backward may come later. An explicit argument of a call wins, and what a block
    leaves out comes from the block around it.

    Args:
        determinism_check: ``"default"``, ``"metadata"``, ``"exact"`` or ``"none"``.
        on_mismatch: ``"raise"`` (the default), or ``"warn"`` to go on with a recompute that
            differs from its forward.
        on_keep: ``"warn"`` (the default), or ``"raise"`` to make it an error that a call cannot be
            replayed and would keep its activations.
        rewind: ``False`` to recompute as torch's checkpoint does, for a program that is written for
            two passes. Only torch's random streams and autocast are then rewound, nothing else is
            restored, and a budget keeps nothing. The recompute is still checked.

    Example::

        with safecheckpoint.options(on_mismatch="warn"):
            trainer.train()
    """
    given = {"determinism_check": determinism_check, "on_mismatch": on_mismatch, "on_keep": on_keep}
    values = {name: value for name, value in given.items() if value is not None}
    for name, value in values.items():
        _require_choice(name, value)
    if rewind is not None and not isinstance(rewind, bool):
        raise TypeError(f"rewind must be True or False, not {rewind!r}.")
    return Defaults(values if rewind is None else {**values, "rewind": rewind})


def _require_choice(name: str, value: object) -> None:
    if not isinstance(value, str) or value not in _CHOICES[name]:
        choices = ", ".join(map(repr, _CHOICES[name]))
        raise ValueError(f"{name} must be one of {choices}, not {value!r}.")


def require_callable(function: object) -> None:
    if not callable(function):
        raise TypeError(
            f"checkpoint needs a function or a module first, but got a {type(function).__name__}. "
            "Write checkpoint(fn, *args), not checkpoint(fn(*args))."
        )
