"""How to compute any rows of a wide tensor, seen as a matrix with one row for each token.

A node holds no operand, so a graph can hold it after its backward. The operands go beside it in a
dict, and through ``save_for_backward``.
"""

from __future__ import annotations

import collections
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._torch.hooks import hooks_are_active
from .._torch.wrappers import linear

Rows = slice | Tensor
ALL = slice(None)

# Every tile reads the whole weight and adds to its whole gradient. With fewer rows than these, that
# takes longer than its products.
_EFFICIENT_ROWS_ON_CPU, _EFFICIENT_ROWS, _FEWEST_ROWS = 64, 1024, 64
_FEWEST_TILES, _MOST_TILES = 8, 32
_LARGEST_TILE = 2**27  # elements


@dataclass(eq=False)
class Node:
    """An operand if it has no inputs. Otherwise ``compute`` takes the same rows of each input."""

    compute: Callable[..., Tensor] = lambda value: value
    inputs: Sequence[Node] = ()
    selection: Tensor | None = None  # for each of the node's rows, the row of its input
    has_rows: bool = True  # False for an operand that every row uses whole, as a weight
    is_constant: bool = False  # whether no gradient flows through it

    # Of a deferred tensor: its shape, and the dimension that has the columns.
    shape: Sequence[int] | None = None
    axis: int = -1
    is_watched: bool = False  # whether a hook needs its whole gradient (rule 4)
    # The hooks that only scale the gradient. Held weakly, so that a removed hook drops out.
    scalings: list[weakref.ref[Callable[[Tensor], Tensor]]] = field(default_factory=list)

    @property
    def is_product(self) -> bool:
        """Whether the node is a ``linear`` of hidden states, a weight and perhaps a bias."""
        return self.compute is linear

    def as_matrix(self, tensor: Tensor) -> Tensor:
        return tensor if self.shape is None else as_matrix(tensor, self.axis)

    def in_shape(self, matrix: Tensor) -> Tensor:
        if self.shape is None:
            return matrix
        leading = without(self.shape, self.axis)
        return matrix.reshape(*leading, matrix.shape[1]).movedim(-1, self.axis)

    def uses(self) -> Mapping[Node, int]:
        """Itself and all that it stems from, each with the number of its consumers."""
        counts, queue = collections.Counter([self]), [self]
        for node in queue:
            queue += [each for each in dict.fromkeys(node.inputs) if each not in counts]
            counts.update(node.inputs)
        return counts


Operands = Mapping[Node, Tensor]


def without(shape: Sequence[int], axis: int) -> list[int]:
    return [size for dim, size in enumerate(shape) if dim != axis]


def as_matrix(tensor: Tensor, axis: int) -> Tensor:
    rows = math.prod(without(tensor.shape, axis))
    return tensor.movedim(axis, -1).reshape(rows, tensor.shape[axis])


def tile_height(rows: int, weight: Tensor) -> int:
    """A tile of the product with this weight is about as large as all its hidden states."""
    columns, width = weight.shape
    efficient = _EFFICIENT_ROWS_ON_CPU if weight.is_cpu else _EFFICIENT_ROWS
    height = max(rows * width / columns, rows / _MOST_TILES, efficient)
    height = max(min(height, rows / _FEWEST_TILES), min(_FEWEST_ROWS, width))
    return math.ceil(min(height, _LARGEST_TILE / columns))


def widest_weight(node: Node, operands: Operands) -> Tensor:
    return max((operands[each.inputs[1]] for each in node.uses() if each.is_product), key=len)


def tiles_of(count: int, weight: Tensor) -> list[slice]:
    """The row slices. Zero rows still make one tile, so that gradients are zeros and not None."""
    height = tile_height(count, weight)
    return [slice(start, start + height) for start in range(0, max(count, 1), height)]


class Tile:
    """Computes some rows of a node. What several nodes use is computed once."""

    def __init__(self, operands: Operands, uses: Mapping[Node, int]) -> None:
        self.operands, self._uses = operands, uses
        # By the id of the rows, which the entry keeps alive.
        self._shared: dict[tuple[Node, int], tuple[Tensor, Rows]] = {}

    def of(self, node: Node, rows: Rows) -> Tensor:
        value = self._value(node, rows)
        self._shared.clear()
        return value

    def _value(self, node: Node, rows: Rows) -> Tensor:
        if (known := self._shared.get((node, id(rows)))) is not None:
            return known[0]
        value = self._compute(node, rows)
        value = value.detach() if node.is_constant else value
        if self._uses[node] > 1:
            self._shared[node, id(rows)] = value, rows
        return value

    def _compute(self, node: Node, rows: Rows) -> Tensor:
        if not node.inputs:
            return self.operands[node][rows] if node.has_rows else self.operands[node]
        rows = rows if node.selection is None else node.selection[rows]
        return node.compute(*[self._value(each, rows) for each in node.inputs])


@contextmanager
def as_recorded(device: torch.device, saves_privately: bool = True) -> Iterator[None]:
    """Run operators that belong to an earlier moment, whatever the caller has switched on since."""
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if autocast_dtype(device) is not None:
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if saves_privately and hooks_are_active():
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, _as_is))
        yield


def _as_is(tensor: Tensor) -> Tensor:
    return tensor


def with_autocast(function: Callable[..., Tensor], device: torch.device) -> Callable[..., Tensor]:
    """The function under the autocast that is on now, to be called inside ``as_recorded``."""
    if (dtype := autocast_dtype(device)) is None:
        return function

    def run(*tensors: Tensor) -> Tensor:
        with torch.autocast(device.type, dtype, cache_enabled=False):
            return function(*tensors)

    return run


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def float32_or_wider(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
