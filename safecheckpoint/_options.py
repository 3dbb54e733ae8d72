"""The options of a checkpointed call, checked once, with torch's global switches applied."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch.utils.checkpoint import noop_context_fn

from ._torch.stock import debug_setting, early_stop_setting

ContextFn = Callable[[], tuple[AbstractContextManager[Any], AbstractContextManager[Any]]]
LEVELS = ("default", "metadata", "exact", "none")
OPTION_NAMES = ("preserve_rng_state", "context_fn", "determinism_check", "debug", "early_stop",
                "respect_saved_tensors_hooks")  # fmt: skip


class Options:
    __slots__ = (
        "context_fn", "debug", "early_stop", "level", "preserve_rng_state",
        "respect_saved_tensors_hooks",
    )  # fmt: skip

    def __init__(
        self,
        preserve_rng_state: bool = True,
        context_fn: ContextFn | None = None,
        determinism_check: str | None = None,
        debug: bool = False,
        early_stop: bool = True,
        respect_saved_tensors_hooks: bool | None = None,
    ) -> None:
        if determinism_check is None:
            determinism_check = "default"
        if determinism_check not in LEVELS:
            raise ValueError(
                f"determinism_check must be one of {', '.join(map(repr, LEVELS))}, "
                f"not {determinism_check!r}."
            )
        if context_fn is not None and not callable(context_fn):
            raise TypeError(
                f"context_fn must be a function that returns two context managers, not a "
                f"{type(context_fn).__name__}. For selective checkpointing, pass "
                "functools.partial(create_selective_checkpoint_contexts, policy)."
            )
        self.preserve_rng_state = preserve_rng_state
        self.context_fn = None if context_fn is noop_context_fn else context_fn
        self.level = determinism_check
        self.debug = debug_setting(debug)
        self.early_stop = early_stop_setting(early_stop)
        self.respect_saved_tensors_hooks = respect_saved_tensors_hooks

    def make_contexts(self) -> tuple[Any, Any]:
        """The user's contexts for the forward and for the recompute; None without a context_fn."""
        if self.context_fn is None:
            return None, None
        contexts: Any = self.context_fn()
        try:
            forward, recompute = contexts
        except (TypeError, ValueError):
            forward = recompute = None
        if not (hasattr(forward, "__enter__") and hasattr(recompute, "__enter__")):
            raise TypeError(
                "context_fn must return two context managers, one for the forward and one for the "
                f"recompute, but it returned {contexts!r}."
            )
        return forward, recompute


def require_callable(function: Any) -> None:
    if not callable(function):
        raise TypeError(
            f"checkpoint needs a function or a module first, but got a {type(function).__name__}. "
            "Write checkpoint(fn, *args), not checkpoint(fn(*args))."
        )
