"""All that stems from one call of the output layer, and when its logits can still be computed.

A loop often looks at the logits after it has updated the weights, as for an accuracy. So logits
that are still alive and deferred when the backward of their loss ends get a copy of the weights.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Protocol, TypeGuard

import torch
from torch import Tensor
from torch.nn import functional

from .. import _report
from .._base.deferred import clean_up_at_end
from .._base.errors import Site, user_line
from .._base.tensors import is_freed, owner_of
from .._torch.tensors import version_of
from .formula import Product, own_graph

WITHOUT_HEAD = "or do without --fit and apply's head argument"

TILED, REAL = "a loss in tiles", "the real logits"  # what the report says that a head went to


class Pending(Protocol):
    def make_real(self) -> None: ...


class Family:
    def __init__(self, site: Site) -> None:
        self.site = site
        self.pending: list[weakref.ref[Pending]] = []  # its deferred tensors, the oldest first
        self.has_loss = False  # whether a tiled loss has gone around the logits
        self.has_diverged = False  # whether the real ones got a write or a hook
        self.has_copies = False  # of the weights. Only the real logits are made from those.
        self._products: list[Product] = []
        self._versions: list[tuple[Tensor, int]] = []
        self._sums: list[tuple[Tensor, Tensor]] = []

    def note(self, engine: str, reason: str) -> None:
        _report.note_elsewhere(self.site, engine, reason)

    def add(self, product: Product) -> int:
        """Returns the number by which ``linear`` knows it."""
        self._products.append(product)
        self._watch(product)
        return len(self._products) - 1

    def linear(self, number: int, leading: Sequence[int]) -> Tensor:
        hidden, weight, bias = self._products[number]
        # After a tiled loss they have no log-softmax and no gradient.
        count = math.prod(leading) * len(weight)
        _report.note_logits(hidden.device, count // 3 if self.has_loss else count)
        return functional.linear(hidden.view(*leading, -1), weight, bias)

    def _watch(self, product: Product) -> None:
        self._versions += [(each, version_of(each)) for each in product if each is not None]
        weights = [each for each in (product.weight, product.bias) if each is not None]
        with own_graph(product.hidden.device):
            self._sums += [(each, _sums_of(each)) for each in weights]

    def add_loss(self, loss: Tensor) -> None:
        self.has_loss = True
        self.note(TILED, "its logits were deferred")
        copy = weakref.WeakMethod(self._copy_weights)  # The loss must not keep the operands alive.
        loss.register_hook(lambda _: clean_up_at_end(lambda: (method := copy()) and method()))

    def _copy_weights(self) -> None:
        is_needed = any(each() is not None for each in self.pending)
        is_at_risk = any(_is_trained(each) for product in self._products for each in product)
        if not (is_needed and is_at_risk) or self._has_changed(reads_values=False):
            return
        self.has_copies, copies = True, {}
        with own_graph(self._products[0].hidden.device):
            for operand in filter(_is_trained, itertools.chain(*self._products)):
                copies[id(operand)] = operand.clone()
        self._products = [Product._make(copies.get(id(t), t) for t in p) for p in self._products]
        self._versions = [(t, then) for t, then in self._versions if id(t) not in copies]
        self._sums = [(copies.get(id(t), t), then) for t, then in self._sums]

    def _has_changed(self, reads_values: bool) -> bool:
        if any(version_of(each) != then or is_freed(each) for each, then in self._versions):
            return True
        with own_graph(self._products[0].hidden.device):
            return reads_values and any(_has_other_sums(*pair) for pair in self._sums)

    def require_unchanged(self, operator: str, reads_values: bool) -> None:
        """Reading values would make the host wait for an accelerator, so the loss does not."""
        if self._has_changed(reads_values):
            raise self.site.error(
                f"{operator} needs its deferred logits, which can no longer be computed",
                "the output layer's weights or input were changed or freed after its forward, "
                "and before the end of a backward through its loss",
                f"use the logits before that, {WITHOUT_HEAD}",
            )

    def make_real(self, operator: str, device: torch.device) -> None:
        self.require_unchanged(operator, reads_values=True)
        file, line = user_line()
        self.note(REAL, f"{operator} needed them, at {file}:{line}")
        with own_graph(device):
            while self.pending:
                if (state := self.pending[0]()) is not None:
                    state.make_real()
                del self.pending[0]
        self._versions, self._sums = [], []


def _has_other_sums(weight: Tensor, then: Tensor) -> bool:
    now = _sums_of(weight)
    if (now.dtype, now.shape, now.device) != (then.dtype, then.shape, then.device):
        return True
    return not torch.allclose(now, then, rtol=0, atol=0, equal_nan=True)


def _is_trained(operand: Tensor | None) -> TypeGuard[Tensor]:
    """Whether it has a parameter's memory. A cast, or the copy of a sharded weight, has its own."""
    return operand is not None and operand.requires_grad and owner_of(operand).is_leaf


def _sums_of(weight: Tensor) -> Tensor:
    """A fused optimizer, or a write through ``.data``, moves no version but shows in these."""
    return weight.detach().reshape(len(weight), -1).sum(1)
