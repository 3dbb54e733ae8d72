"""torch.utils.checkpoint itself: its switches and its selective cache."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from .hooks import hooks_are_active, save_through_hooks
from .tensors import tree_leaves, version_of

_C: Any = torch._C
stock_module: Any = torch.utils.checkpoint

SELECTIVE_KNOWS_HOOKS = hasattr(stock_module, "_current_user_saved_tensors_hooks")  # torch 2.14
# Before the early_stop argument existed, the switch was True by default, not None.
_HAS_EARLY_STOP_ARGUMENT = "early_stop" in inspect.signature(stock_module.checkpoint).parameters


def stock_switches() -> tuple[bool | None, bool | None]:
    """What ``set_checkpoint_early_stop`` and ``set_checkpoint_debug_enabled`` have set."""
    return stock_module._enable_checkpoint_early_stop, stock_module._checkpoint_debug_enabled


def early_stop_setting(argument: bool) -> bool:
    switch = stock_module._enable_checkpoint_early_stop
    if _HAS_EARLY_STOP_ARGUMENT:
        return argument if switch is None else switch
    return argument and switch


def debug_setting(argument: bool) -> bool:
    switch = stock_module._checkpoint_debug_enabled
    return argument if switch is None else switch


def selective_cache(context: object) -> dict[Any, Any] | None:
    """What selective checkpointing has stored, by operator, if this is one of its two contexts."""
    modes = stock_module._CachingTorchDispatchMode, stock_module._CachedTorchDispatchMode
    return getattr(context, "storage", None) if isinstance(context, modes) else None


def selective_tensors(cache: dict[Any, Any]) -> list[Tensor]:
    entries = tree_leaves([list(_results(results)) for results in cache.values()])
    stored = [entry.val for entry in entries if isinstance(entry, stock_module._VersionWrapper)]
    return [value for value in stored if isinstance(value, Tensor)]


def _results(results: Any) -> Any:
    """One operator's stored results: a list, which later releases turned into a dict."""
    return results.values() if isinstance(results, dict) else results


def route_selective_cache(context: Any, respect: bool | None) -> AbstractContextManager[Any]:
    """Apply ``respect_saved_tensors_hooks``. Enter the result outside the region's own hooks."""
    if not isinstance(context, stock_module._CachingTorchDispatchMode):
        return nullcontext()
    if SELECTIVE_KNOWS_HOOKS:
        context.respect_saved_tensors_hooks = respect
        return nullcontext()
    return _pack_selective_cache(context) if respect and hooks_are_active() else nullcontext()


@contextmanager
def _pack_selective_cache(context: Any) -> Iterator[None]:
    yield
    for entry in tree_leaves(list(context.storage.values())):
        if not (isinstance(entry, stock_module._VersionWrapper) and isinstance(entry.val, Tensor)):
            continue
        # A tensor that was modified in place is not packed, so that torch still reports the change.
        if entry.version in (None, version_of(entry.val)):
            unpack, entry.val = save_through_hooks(entry.val), None
            entry.get_val = lambda _allow_mutation, unpack=unpack: unpack()


if hasattr(stock_module, "GraphExecGroup"):  # torch 2.10
    GraphExecGroup = stock_module.GraphExecGroup
    current_group: Callable[[], object] = _C._get_graph_exec_group
else:
    # The group is kept in torch's thread-local state, which the engine passes to its device
    # threads.
    _GROUP_KEY = "safecheckpoint.GraphExecGroup"

    def current_group() -> object:
        return _C._get_obj_in_tls(_GROUP_KEY) if _C._is_key_in_tls(_GROUP_KEY) else None

    class GraphExecGroup:  # type: ignore[no-redef]
        """Backward calls inside one group share each region's recompute."""

        def __enter__(self) -> Any:
            if current_group() is not None:
                raise RuntimeError("GraphExecGroup cannot be nested. Leave the outer group first.")
            _C._stash_obj_in_tls(_GROUP_KEY, self)
            return self

        def __exit__(self, *exc_info: object) -> None:
            _C._stash_obj_in_tls(_GROUP_KEY, None)


def mark_as_checkpoint_hook(pack: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    """From 2.14, selective checkpointing looks past marked hooks to find the user's."""
    if not SELECTIVE_KNOWS_HOOKS:
        return pack
    marked: Any = functools.partial(pack)
    marked._checkpoint_internal = True
    marked._user_hooks = stock_module._current_user_saved_tensors_hooks()
    return marked
