"""All that stems from one call of the output layer, and when its logits can still be computed.

A loop often looks at the logits after ``optimizer.step()``, as for an accuracy. So logits that are
still deferred when an optimizer is about to change their weights get a copy of those.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Container, Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import _report
from .._base.errors import Site, user_line
from .._base.tensors import is_freed, owner_of
from .._torch.compiler import never_compiled
from .._torch.tensors import version_of
from .formula import Product, own_graph

WITHOUT_HEAD = "or do without --fit and apply's head argument"

_deferred: weakref.WeakSet[Family] = weakref.WeakSet()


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
        self._columns: list[tuple[Tensor, Tensor]] = []

    def note(self, engine: str, reason: str) -> None:
        _report.note_elsewhere(self.site, engine, reason)

    def add(self, product: Product) -> int:
        """Returns the number by which ``linear`` knows it."""
        _watch_optimizers()
        _deferred.add(self)
        self._products.append(product)
        self._watch(product)
        return len(self._products) - 1

    def linear(self, number: int, leading: Sequence[int]) -> Tensor:
        hidden, weight, bias = self._products[number]
        _report.note_logits(hidden.device, math.prod(leading) * len(weight))
        return functional.linear(hidden.view(*leading, -1), weight, bias)

    def _watch(self, product: Product) -> None:
        self._versions += [(each, version_of(each)) for each in product if each is not None]
        # A fused optimizer, or one that writes through .data, moves no version.
        self._columns.append((product.weight, product.weight.detach()[:, 0].clone()))

    def copy_weights(self, changing: Container[int]) -> None:
        """``changing`` has the ids of the parameters that are about to be updated."""

        def changes(operand: Tensor | None) -> bool:
            return operand is not None and id(owner_of(operand)) in changing

        is_needed = any(each() is not None for each in self.pending)
        if not is_needed or not any(changes(each) for row in self._products for each in row):
            return
        if self._has_changed(reads_values=False):
            return
        self.has_copies, self._versions, self._columns = True, [], []
        for number, product in enumerate(self._products):
            with own_graph(product.hidden.device):
                copies = [t.clone() if t is not None and changes(t) else t for t in product]
            self._products[number] = Product._make(copies)
            self._watch(self._products[number])

    def _has_changed(self, reads_values: bool) -> bool:
        if any(version_of(each) != then or is_freed(each) for each, then in self._versions):
            return True
        return any(
            weight.dim() != 2 or (reads_values and not _are_same(weight.detach()[:, 0], column))
            for weight, column in self._columns
        )

    def require_unchanged(self, operator: str, reads_values: bool) -> None:
        """Reading values would make the host wait for an accelerator, so the loss does not."""
        if self._has_changed(reads_values):
            raise self.site.error(
                f"{operator} needs its deferred logits, which can no longer be computed",
                "the output layer's weights or input were changed or freed after its forward, as "
                "by an update that is written by hand",
                f"use the logits before that, {WITHOUT_HEAD}",
            )

    def make_real(self, operator: str, device: torch.device) -> None:
        self.require_unchanged(operator, reads_values=True)
        file, line = user_line()
        self.note("the real logits", f"{operator} needed them, at {file}:{line}")
        with own_graph(device):
            while self.pending:
                if (state := self.pending[0]()) is not None:
                    state.make_real()
                del self.pending[0]
        self._versions, self._columns = [], []


def _are_same(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and torch.allclose(
        first, second.to(first.device), rtol=0, atol=0, equal_nan=True
    )


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


@never_compiled
def _before_step(optimizer: torch.optim.Optimizer, *_arguments: object) -> None:
    if not torch.compiler.is_compiling() and _deferred:
        changing = {id(each) for group in optimizer.param_groups for each in group["params"]}
        for family in list(_deferred):
            family.copy_weights(changing)
