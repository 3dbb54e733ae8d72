"""What is known of one deferred tensor, and how it becomes real (rule 4)."""

from __future__ import annotations

import copy
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.errors import user_line
from .backward import Attach, anchor_for
from .nodes import Node, Operands, Tile, as_recorded, tiles_of, widest_weight, without
from .origin import Origin, current_checkpoint


class Operand(NamedTuple):
    """A real tensor that a node uses."""

    tensor: Tensor
    has_rows: bool = True

    def no_rows(self) -> Tensor:
        return self.tensor[:0] if self.has_rows else self.tensor


class Formula(NamedTuple):
    """A node with all that it needs."""

    node: Node
    operands: dict[Node, Tensor]
    parents: Sequence[Deferred]

    @classmethod
    def of(
        cls,
        compute: Callable[..., Tensor],
        inputs: Sequence[Deferred | Operand],
        selection: Tensor | None = None,
    ) -> Formula:
        nodes, operands = [], dict[Node, Tensor]()
        for each in inputs:
            if isinstance(each, Operand):
                nodes.append(Node(has_rows=each.has_rows))
                operands[nodes[-1]] = each.tensor
            else:
                nodes.append(each.node)
                # ``logits - logits.detach()`` has each operand in two forms.
                own = each.operands.items()
                operands |= {key: t for key, t in own if t.requires_grad or key not in operands}
        parents = [each for each in inputs if isinstance(each, Deferred)]
        return cls(Node(compute, nodes, selection), operands, parents)

    @property
    def anchors(self) -> dict[Node, Tensor]:
        return {each.node: each.anchor for each in self.parents if each.anchor is not None}


def _detached(operands: Operands) -> dict[Node, Tensor]:
    return {node: operand.detach() for node, operand in operands.items()}


class Deferred:
    real: Tensor | None = None
    anchor: Tensor | None = None  # None if it needs no gradient
    is_anchored = False  # whether some gradient may come to its anchor
    has_hooks = False  # on its anchor
    _is_joined = False  # whether the real tensor's gradient goes to the anchor too
    is_adopted = False  # see ``adopt``
    _node_when_made: object = None  # the real tensor's ``grad_fn``, which a write replaces
    # See ``_without_graph``.
    _twin: weakref.ref[Deferred] | None = None
    _original: weakref.ref[Deferred] | None = None

    def __init__(
        self,
        formula: Formula,
        layout: Tensor,
        axis: int,
        replay: Callable[..., Tensor],
        origin: Origin,
        is_view: bool = False,
        is_detached: bool = False,
        after: Sequence[Tensor] = (),
    ) -> None:
        """
        Args:
            layout: a tensor on the meta device, with the real one's shape, strides and dtype.
            replay: makes the real tensor from those of the parents.
            after: see ``anchor_for``.
        """
        self.node, self.operands, self.parents = formula
        self.layout, self.axis, self.origin, self.is_view = layout, axis, origin, is_view
        self.node.shape, self.node.axis = layout.shape, axis
        self.device = next(t for t in self.operands.values() if t.dim()).device
        self.depth: int = 1 + max((parent.depth for parent in self.parents), default=0)
        # The number of elements of the product that this tensor stems from.
        self.whole_size: int = max((p.whole_size for p in self.parents), default=layout.numel())
        # The tensors that stand for its memory, so that a write knows who else would see it.
        self.aliases: list[weakref.ref[Tensor]] = self.parents[0].aliases if is_view else []
        self._replay: Callable[..., Tensor] | None = replay
        self._had_gradients_on = torch.is_grad_enabled()
        self._related: list[weakref.ref[Deferred]] = []  # apart from its parents
        is_tracked = self._had_gradients_on and layout.is_floating_point() and not is_detached
        if is_tracked and any(operand.requires_grad for operand in self.operands.values()):
            origin.is_trained = True
            self.anchor = anchor_for(
                self.node, self.operands, formula.anchors, layout, self.device, after
            )
        else:
            self.node.is_constant = True
            self.operands = _detached(self.operands)
            if is_view:
                self.parents = [self.parents[0]._without_graph()]
            elif self.parents and (self._follows_a_graph() or not layout.is_floating_point()):
                # ``logits < top`` must see the values that ``topk`` saw, to the last bit.
                self.parents, self._replay = (), None
        self._set_parents(self.parents)

    def _follows_a_graph(self) -> bool:
        return any(parent.anchor is not None for parent in self.parents)

    def _set_parents(self, parents: Sequence[Deferred]) -> None:
        self.parents = parents
        for parent in parents:
            self.depth = max(self.depth, parent.depth + 1)
            parent._related.append(weakref.ref(self))

    def _without_graph(self) -> Deferred:
        """A twin for the same memory, so that a kept ``logits.detach()`` holds no graph."""
        if self.anchor is None:
            return self
        if (twin := self._twin() if self._twin else None) is None:
            twin = copy.copy(self)
            twin.anchor, twin.is_anchored, twin.has_hooks = None, False, False
            twin.operands, twin._related, twin.depth = _detached(self.operands), [], self.depth + 1
            if self.is_view:
                twin._set_parents([self.parents[0]._without_graph()])
            else:
                twin.parents, twin._replay, twin._related = (), None, [weakref.ref(self)]
                twin._original = weakref.ref(self)
                self._related.append(weakref.ref(twin))
            self._twin = weakref.ref(twin)
        return twin

    @property
    def leading(self) -> list[int]:
        """The shape without the dimension of the columns."""
        return without(self.layout.shape, self.axis)

    @property
    def count(self) -> int:
        """The number of rows."""
        return math.prod(self.leading)

    @property
    def has_columns_last(self) -> bool:
        return self.axis == self.layout.dim() - 1

    @property
    def was_written(self) -> bool:
        """Whether a write has given the real tensor another place in the graph."""
        return self.real is not None and self.real.grad_fn is not self._node_when_made

    @property
    def is_at_its_anchor(self) -> bool:
        """Whether all of the tensor's gradient reaches its anchor, even after it became real."""
        return self.is_anchored and (
            self.real is None or (self._is_joined and not self.was_written)
        )

    @property
    def is_small(self) -> bool:
        """Rule 5: whether it is only a part of its product, and smaller than its operands."""
        is_part = not self.is_view and 2 * self.layout.numel() <= self.whole_size
        return is_part and self.layout.nbytes < sum(t.nbytes for t in self.operands.values())

    def is_axis(self, dim: object) -> bool:
        """Whether an operator's ``dim`` is that of the columns."""
        return type(dim) is int and dim in (self.axis, self.axis - self.layout.dim())

    def no_rows(self) -> Tensor:
        """An empty tile, on which an operator shows its result's dtype, or refuses to run."""
        columns = self.layout.shape[self.axis]
        return torch.empty(0, columns, dtype=self.layout.dtype, device=self.device)

    def values(self) -> Tensor:
        """Compute all the values, with no graph. The tensor stays deferred."""
        if self.real is not None:
            return self.real.detach()
        tile, weight = (
            Tile(self.operands, self.node.uses()),
            widest_weight(self.node, self.operands),
        )
        with as_recorded(self.device), torch.no_grad():
            matrix = self.no_rows().new_empty(self.count, self.layout.shape[self.axis])
            for rows in tiles_of(self.count, weight):
                matrix[rows] = tile.of(self.node, rows)
            return self.node.in_shape(matrix).detach()

    def use_anchor(self) -> Tensor:
        """Return the anchor. Real tensors will send their gradients there too, for its hooks."""
        assert self.anchor is not None
        if not self.is_anchored:
            self.is_anchored = True
            for parent in self.parents:
                if parent.anchor is not None:
                    parent.use_anchor()
        return self.anchor

    def make_real(self, operator: str) -> Tensor:
        """Make the tensor and its relatives real, so that a write reaches exactly its views."""
        if self.real is None:
            file, line = user_line()
            self.origin.note_real(f"{operator} needed it, at {file}:{line}")
            # The report counts three tensors per logit. After a tiled loss there is no log-softmax
            # and no gradient, which leaves one.
            elements = self.layout.numel() // (3 if self.origin.has_tiles else 1)
            self.origin.note_size(self.device, elements)
            # Another checkpoint's recompute will find them real, and must save the same.
            is_elsewhere = self.origin.checkpoint != current_checkpoint()
            with as_recorded(self.device, saves_privately=is_elsewhere):
                pending = sorted(self._relatives(), key=lambda each: -each.depth)
                while pending:  # An intermediate result is freed, as it would have been.
                    pending.pop()._run()
        assert self.real is not None
        return self.real

    def adopt(self, tensor: Tensor) -> None:
        """Become real at the place in the graph that a custom Function has given ``tensor``."""
        values, self.is_adopted = self.make_real("a custom Function"), True
        with as_recorded(self.device):
            self.real = Attach.apply(tensor, values.detach)

    def _relatives(self) -> Iterator[Deferred]:
        found = {self: None}
        for each in (queue := [self]):
            related = (other for reference in each._related if (other := reference()))
            new = [other for other in (*each.parents, *related) if other not in found]
            found |= dict.fromkeys(new)
            queue += dict.fromkeys(new)
        return (each for each in found if each.real is None)

    def _run(self) -> None:
        # A view takes its gradient from its base, which a later write may give another node.
        joins = self.has_hooks or (self.is_anchored and not self.is_view)
        # Stay in tiles: one whole product may round differently from the tiles that have run.
        is_tiled = self.node.is_product and self.origin.has_tiles and (joins or self.anchor is None)
        if self._replay is None or is_tiled:
            real = ((self._original and self._original()) or self).values()
        else:
            with torch.set_grad_enabled(self._had_gradients_on and not joins):
                real = self._replay(*(parent.real for parent in self.parents))
        if joins:
            real = Attach.apply(self.anchor, real.detach)
        self._is_joined, self._node_when_made = joins, real.grad_fn
        self.real, self._replay, self.parents, self.operands = real, None, (), {}
        if not self.is_anchored:
            self.anchor = None
