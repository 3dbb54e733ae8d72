"""Rule 4 for all that asks for a deferred tensor's gradient, or for its node's."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._patch.adapters.output_hooks import is_scaling_hook
from .._torch.sharding import is_sharding_hook
from .._torch.wrappers import without_subclasses
from .calls import functions_named
from .deferred import Deferred
from .origin import WAY_OUT

_READS = functions_named("grad retains_grad")
FUNCTIONS = functions_named("register_hook retain_grad") | _READS


def run(function: Callable[..., object], state: Deferred, *args: Any, **kwargs: Any) -> object:
    """Call one of ``FUNCTIONS``."""
    if function in _READS:
        has_gradient = state.anchor is not None and (
            state.real is None or state.anchor.retains_grad
        )
        return function(state.anchor if has_gradient else state.make_real("grad"))
    hook = args[0] if function is Tensor.register_hook and args else None
    # Sharding and scaling hooks need no whole gradient, and run even if the anchor gets none.
    is_known = is_sharding_hook(hook) or is_scaling_hook(hook)
    if is_known and state.real is None and state.anchor is not None:
        if is_scaling_hook(hook):
            state.node.scalings.append(weakref.ref(args[0]))
        state.has_hooks = True
        return function(state.use_anchor(), hook)
    return function(place_of_gradient(state, function.__name__), *args, **kwargs)


def refuse_if_retained_unseen(tensor: Tensor, state: Deferred) -> None:
    """Before torch 2.13, ``backward(inputs=[logits])`` tells no subclass, and no tile serves it."""
    with without_subclasses():
        is_retained = tensor.retains_grad
    if is_retained:
        raise state.origin.site.error(
            "its deferred result has got no gradient from backward(inputs=...)",
            "this release of torch does not say which tensors that call asks for",
            f"call torch.autograd.grad(loss, logits), or {WAY_OUT}",
        )


def place_of_gradient(state: Deferred, operator: str) -> Tensor:
    """The tensor, real or anchor, that will receive the deferred tensor's whole gradient."""
    if not state.is_anchored or state.was_written:
        state.origin.has_real_hooks = True
        return state.make_real(operator)
    if not state.is_at_its_anchor:
        raise state.origin.site.error(
            f"{operator} asks for the gradient of a view of its deferred result, in two parts",
            "a loss has run on that view in tiles, and other code has then made it real",
            f"ask for the gradient before the loss, or {WAY_OUT}",
        )
    state.origin.note_real(f"{operator} needed its whole gradient")
    state.node.is_watched = state.has_hooks = True
    return state.use_anchor()


def redirect(node: Any, tensor: Any) -> None:
    """Send the hooks that go on a deferred tensor's ``grad_fn`` to the node that will run."""
    reference = weakref.ref(tensor)  # The tensor holds the node, so avoid a cycle.

    def register(name: str, hook: Callable[..., object]) -> object:
        if (tensor := reference()) is None:
            raise RuntimeError(
                "This grad_fn is that of a tensor which safecheckpoint has deferred, and which is "
                f"gone. Keep the tensor until the hook is registered, or {WAY_OUT}."
            )
        return getattr(place_of_gradient(tensor.deferred, name).grad_fn, name)(hook)

    for name in ("register_hook", "register_prehook"):
        setattr(node, name, functools.partial(register, name))
