"""A Function gets a backward only if an argument needs a gradient, which frozen inputs do not."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._base.errors import Obstacle, Site
from ..._state import Record, Role
from ..._torch.modes import unobserved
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
        if not _trains_a_parameter(function, args):
            return None
        floats = [i for i, t in tensors.items() if t.is_floating_point() and not t.is_inference()]
    if not floats:
        announce(site, "its parameters get no gradient", _NO_FLOAT)
        return None
    return [alias_of(tensors[i]) if i == floats[0] else arg for i, arg in enumerate(args)]


def _trains_a_parameter(function: object, args: Sequence[object]) -> bool:
    (record := Record()).add((value, Role.OWNED) for value in (function, *args))
    return any(parameter.requires_grad for parameter in record.parameters())


def alias_of(constant: Tensor) -> Tensor:
    """The same memory in a tensor that needs a gradient, and drops it.

    It is no leaf, which could not be changed in place, or have its data swapped by a library.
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
