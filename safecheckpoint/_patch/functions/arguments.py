"""The arguments that a library's checkpoint is given in place of the caller's.

A Function gets a backward only if an argument needs a gradient, which frozen inputs do not. And
some libraries empty their arguments to save memory, although the caller may use them again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._base.errors import Obstacle, Site
from ..._base.tensors import has_graph, is_dense, owner_of
from ..._state import Record, Role
from ..._torch.modes import unobserved
from ..._torch.tensors import is_parameter
from ...reentrant._checkpoint.reads import substituted
from .passes import announce

_NO_FLOAT = Obstacle(
    "none of its arguments is a floating-point tensor",
    "pass it one, as by moving the embedding out of it",
)


def with_a_gradient(site: Site, function: object, args: list[object]) -> list[object] | None:
    """The arguments with which a Function gets a backward, or None if it is to have none."""
    with unobserved():
        tensors = {index: arg for index, arg in enumerate(args) if isinstance(arg, Tensor)}
        if any(tensor.requires_grad for tensor in tensors.values()):
            return args
        if not _reaches_a_trained_tensor(function, args):
            return None
        floats = [i for i, t in tensors.items() if t.is_floating_point() and not t.is_inference()]
    if not floats:
        announce(site, "its parameters get no gradient", _NO_FLOAT)
        return None
    return [alias_of(tensors[i]) if i == floats[0] else arg for i, arg in enumerate(args)]


def _reaches_a_trained_tensor(function: object, args: Sequence[object]) -> bool:
    (record := Record()).add((value, Role.OWNED) for value in (function, *args))
    return any(tensor.requires_grad for tensor in (*record.parameters(), *record.tensors()))


def with_own_activations(args: Sequence[object]) -> list[object]:
    """Replace each activation with its ``own_tensor``, so the library cannot empty the caller's.

    A leaf or a view of a weight is passed unchanged, as the library may give it to ``grad()``.
    """
    with unobserved():
        chosen = [
            isinstance(t, Tensor) and has_graph(t) and not is_parameter(owner_of(t)) for t in args
        ]
    return [own_tensor(arg) if is_so else arg for arg, is_so in zip(args, chosen, strict=True)]  # type: ignore[arg-type]


def own_tensor(tensor: Tensor) -> Tensor:
    """The same memory and graph in another object, whose ``.data`` the library may replace.

    A view would not do, as it keeps its base's memory alive.
    """
    tensor = substituted(tensor)
    with unobserved():
        if not is_dense(tensor) or tensor.is_inference():
            return tensor
        own = _Same.apply(tensor)
    vars(own).update(vars(tensor))
    return own


class _Same(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return gradient


def alias_of(constant: Tensor) -> Tensor:
    """The same memory in a tensor that needs a gradient, and drops it.

    The result is not a leaf, because a leaf that needs a gradient could not be changed in place, or
    have its data swapped by a library.
    """
    return _Alias.apply(constant, torch.empty(0, device=constant.device, requires_grad=True))


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, constant: Tensor, anchor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return constant.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None]:
        return None, None
