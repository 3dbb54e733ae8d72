"""How to compute any rows of the logits: matrix products, and a pointwise function of them.

A plain output layer has one product, and one with a low-rank adapter has two.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .._torch.hooks import hooks_are_active

Combine = Callable[[Sequence[Tensor]], Tensor]  # takes the same rows of each product


class Product(NamedTuple):
    """The operands of one ``linear``, as autocast has cast them."""

    hidden: Tensor  # one row for each token
    weight: Tensor
    bias: Tensor | None

    def at(self, rows: Tensor) -> Tensor:
        return functional.linear(self.hidden[rows], self.weight, self.bias)


class Formula(NamedTuple):
    # The products' fields in one row, which is how an autograd Function takes and saves them.
    operands: Sequence[Tensor | None]
    combine: Combine
    rows: Tensor  # For each position in the other dimensions, its row of the hidden states.
    axis: int  # the dimension of the classes

    @property
    def products(self) -> list[Product]:
        hidden, weights, biases = (self.operands[field::3] for field in range(3))
        return [Product(*fields) for fields in zip(hidden, weights, biases, strict=True)]  # type: ignore[arg-type]

    def whole(self) -> Tensor:
        logits = self.combine([product.at(self.rows) for product in self.products])
        return logits.movedim(-1, self.axis)

    def pull_back(
        self, gradient: Tensor, then: Callable[[Tensor], Tensor] = lambda logits: logits
    ) -> list[Tensor | None]:
        """Inside a backward: the operands' gradients, given that of ``then(logits)``."""
        creates_graph = torch.is_grad_enabled()
        with own_graph(self.rows.device):
            # With tied weights the hidden states depend on the weight. Aliases keep that path out.
            aliases = [None if each is None else each.view_as(each) for each in self.operands]
            wanted = {i: t for i, t in enumerate(aliases) if t is not None and t.requires_grad}
            result = then(Formula(aliases, self.combine, self.rows, self.axis).whole())
            found = torch.autograd.grad(
                result, list(wanted.values()), gradient, create_graph=creates_graph
            )
        by_place = dict(zip(wanted, found, strict=True))
        return [by_place.get(place) for place in range(len(aliases))]


@contextmanager
def own_graph(device: torch.device) -> Iterator[None]:
    """Record operators that belong to an earlier moment, whatever the caller has switched on."""
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if autocast_dtype(device) is not None:
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if hooks_are_active():
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, _as_is))
        yield


def _as_is(tensor: Tensor) -> Tensor:
    return tensor


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None
