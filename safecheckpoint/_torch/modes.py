"""Function modes, dispatch modes and transforms: what stands between a call and its kernel."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.utils.checkpoint
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

_C: Any = torch._C
_autograd: Any = _C._autograd
TorchDispatchMode = _python_dispatch.TorchDispatchMode

function_modes: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack
count_function_modes: Callable[[], int] = _C._len_torch_function_stack
dispatch_modes: Callable[[], list[Any]] = _python_dispatch._get_current_dispatch_mode_stack
set_grad_enabled: Callable[[bool], None] = _C._set_grad_enabled


def active_transform() -> str | None:
    """Name what makes saved-tensor hooks unusable here, if anything does."""
    if _C._are_functorch_transforms_active():
        return "a torch.func transform"
    if forward_ad._current_level >= 0:
        return "forward-mode AD"
    if not _autograd._saved_tensors_hooks_is_enabled():
        return "disable_saved_tensors_hooks"
    return None


def set_function_modes(modes: list[Any]) -> None:
    for _ in range(count_function_modes()):
        _C._pop_torch_function_stack()
    for mode in modes:
        _C._push_on_torch_function_stack(mode)


def set_dispatch_modes(modes: list[Any]) -> None:
    for _ in range(_C._len_torch_dispatch_stack()):
        _python_dispatch._pop_mode()
    for mode in modes:
        _python_dispatch._push_mode(mode)


def torch_function_switch() -> Callable[[], AbstractContextManager[None]]:
    """The guard that sets ``__torch_function__`` as it is now: on, off, or off for subclasses."""
    if _C._is_torch_function_enabled():
        return _C._EnableTorchFunction
    if _C._is_torch_function_all_disabled():
        return _C.DisableTorchFunction
    return _C.DisableTorchFunctionSubclass


def _keys_above_kernels() -> Any:
    names = [name for name in _C.DispatchKey.__members__ if name.startswith("Autocast")]
    keys = _C.DispatchKeySet(_C.DispatchKey.ADInplaceOrView)
    for name in (*names, "AutogradFunctionality", "AutogradOther", "AutogradNestedTensor"):
        keys = keys.add(getattr(_C.DispatchKey, name))
    return keys


# Operators without autograd, view tracking and autocast. On small tensors that halves their cost.
bare_kernels: Callable[[], AbstractContextManager[None]] = functools.partial(
    _C._ExcludeDispatchKeyGuard, _keys_above_kernels()
)


def unobserved() -> AbstractContextManager[None]:
    """Hide our own bookkeeping from the user's function modes, dispatch modes and subclasses."""
    return _without_modes() if _C._len_torch_dispatch_stack() else _C.DisableTorchFunction()


@contextmanager
def _without_modes() -> Iterator[None]:
    modes = dispatch_modes()
    set_dispatch_modes([])
    try:
        with _C.DisableTorchFunction():
            yield
    finally:
        set_dispatch_modes(modes)


def is_inside_function() -> bool:
    """Whether the ``forward`` of a custom autograd Function is running.

    ``Function.apply`` switches forward-mode gradients off, which hardly anything else does.
    """
    return not _C._is_fwd_grad_enabled()


def no_grad_step(counts_any_block: bool = False) -> int | None:
    """Called during a switch of grad mode, return 1 on entering ``no_grad`` and -1 on leaving it.

    The result is 0 for ``enable_grad``, and None for a switch that is made in any other way. With
    ``counts_any_block``, a block of ``set_grad_enabled(False)`` counts as ``no_grad``.
    """
    frame: Any = sys._getframe(1)
    outermost, grad_mode = None, vars(torch.autograd.grad_mode)
    while frame is not None and (outermost is None or frame.f_globals is grad_mode):
        if frame.f_globals is grad_mode:
            outermost = frame
        elif not frame.f_globals.get("__name__", "").startswith(("safecheckpoint.", "torch.")):
            break
        frame = frame.f_back
    block = None if outermost is None else outermost.f_locals.get("self")
    is_off = isinstance(block, torch.set_grad_enabled) and not block.mode and counts_any_block
    if outermost is not None and (is_off or isinstance(block, torch.no_grad)):
        return {"__enter__": 1, "__exit__": -1}.get(outermost.f_code.co_name, 0)
    return 0 if isinstance(block, torch.enable_grad) else None
