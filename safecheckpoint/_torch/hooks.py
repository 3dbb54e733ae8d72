"""Saved-tensor hooks: the stack of (pack, unpack) pairs that autograd consults at each save."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]

_autograd: Any = torch._C._autograd

push_hooks: Callable[..., None] = _autograd._push_saved_tensors_default_hooks
pop_hooks: Callable[[], None] = _autograd._pop_saved_tensors_default_hooks
HOOKS_REFUSED = "don't yet support saved tensor hooks"  # in torch.func's error
PROBE = "safecheckpoint asks whether any hooks are active"
_CAN_READ_HOOKS = hasattr(_autograd, "_top_saved_tensors_default_hooks")  # torch 2.8


def current_hooks() -> Hooks | None:
    """The innermost saved-tensor hooks, on releases that can tell."""
    return _autograd._top_saved_tensors_default_hooks(False) if _CAN_READ_HOOKS else None


def hooks_are_active() -> bool:
    if _CAN_READ_HOOKS:
        return current_hooks() is not None
    try:
        # torch raises here if any hooks are active.
        with torch.autograd.graph.disable_saved_tensors_hooks(PROBE):
            return False
    except RuntimeError:
        return True


def hooks_are_hidden() -> bool:
    """Whether saved-tensor hooks are active on a release that cannot tell which."""
    return not _CAN_READ_HOOKS and hooks_are_active()


@contextmanager
def hooks_set_aside(hooks: Hooks) -> Iterator[bool]:
    """Pop ``hooks`` for the block if they are the innermost pair, and yield whether they were.

    Before torch 2.8 the stack cannot be read, so any active pair is assumed to be ``hooks``.
    """
    innermost = current_hooks()
    are_innermost = hooks_are_active() if innermost is None else innermost[1] is hooks[1]
    if are_innermost:
        pop_hooks()
    try:
        yield are_innermost
    finally:
        if are_innermost:
            push_hooks(*(innermost or hooks))


class _Save(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensors: list[Tensor]) -> Tensor:
        ctx.save_for_backward(*tensors)
        return anchor.clone()


def save_through_hooks(tensor: Tensor) -> Callable[[], Tensor]:
    """Pack a tensor with the active hooks, and return the call that unpacks it."""
    if hooks := current_hooks():
        # Autograd runs both hooks with gradients off.
        with torch.no_grad():
            return functools.partial(torch.no_grad()(hooks[1]), hooks[0](tensor))
    holder = _Save.apply(torch.empty(0, requires_grad=True), [tensor.detach()])
    return lambda: holder.grad_fn.saved_tensors[0]
