"""Rule 4 for custom autograd Functions, whose kernels may take addresses and write in place.

``Function.apply`` does not go through ``__torch_function__``. So it is wrapped for as long as a
deferred tensor may exist, and gives the Function real tensors.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._patch.adapters.output_hooks import is_linear_function, is_marking_function
from .._torch.compiler import starts_no_graph
from .._torch.wrappers import is_ddp_sink, linear, set_apply
from .backward import Attach
from .calls import Call
from .deferred import Deferred, Formula
from .tensor import can_stay_deferred, is_deferred, state_of, tensor_for, without_real_tensors

_lock = threading.RLock()  # Reentrant, since a finalizer can run while the lock is held.
_owners = 0


class _Running(threading.local):
    # The callback that may defer a product, set while this thread runs a layer.
    defer: Callable[[Call], Tensor | None] | None = None


running = _Running()


def intercept_while_alive(owner: object) -> None:
    _count(1)
    weakref.finalize(owner, _count, -1).atexit = False


def _count(step: int) -> None:
    global _owners
    with _lock:
        _owners += step
        if _owners == (step > 0):  # the first, or the last
            set_apply(_apply if _owners else None)


@starts_no_graph
def _apply(apply: Callable[..., Any], kind: type[Function], /, *args: Any, **kwargs: Any) -> object:
    if is_linear_function(kind) and (result := _as_linear(Call(linear, args, kwargs))) is not None:
        return result
    if kind is Attach or not any(map(is_deferred, (*args, *kwargs.values()))):
        return apply(*args, **kwargs)
    states = [state_of(each) for each in args if is_deferred(each)]
    if (is_ddp_sink(kind) or is_marking_function(kind)) and all(map(can_stay_deferred, states)):
        return _on_tokens(apply, args, copies=is_ddp_sink(kind))

    def real(value: object) -> object:
        return state_of(value).make_real(f"{kind.__name__}.apply") if is_deferred(value) else value

    return apply(*map(real, args), **{name: real(value) for name, value in kwargs.items()})


def _as_linear(call: Call) -> object:
    if is_deferred(call.args[0]):
        return without_real_tensors(call)
    return None if running.defer is None else running.defer(call)


def _on_tokens(apply: Callable[..., Any], args: Sequence[object], copies: bool) -> object:
    """Apply a Function that returns its last arguments, or copies, only to hook the backward.

    The Function gets a scalar token in place of each deferred tensor, at that tensor's place in the
    graph.
    """
    outputs = apply(*(_token_for(each.deferred) if is_deferred(each) else each for each in args))
    results = outputs if isinstance(outputs, tuple) else (outputs,)
    pairs = zip(args[len(args) - len(results) :], results, strict=True)
    found = tuple(
        _behind(token, given, copies) if is_deferred(given) else token for given, token in pairs
    )
    return found if isinstance(outputs, tuple) else found[0]


def _token_for(state: Deferred) -> Tensor:
    token = torch.zeros((), device=state.device)
    return token if state.anchor is None else Attach.apply(state.anchor, token.clone)


def _behind(token: Tensor, tensor: Any, is_copy: bool) -> Tensor:
    if not token.requires_grad:
        return tensor  # type: ignore[no-any-return]
    wide = tensor.deferred
    formula = Formula.of(lambda tile: tile, [wide])
    replay, layout = Tensor.clone if is_copy else Tensor.detach, wide.layout
    state = Deferred(formula, layout, wide.axis, replay, wide.origin, not is_copy, after=[token])
    state.has_hooks = True
    state.use_anchor()
    return tensor_for(state)
