"""What a region would cost to recompute, estimated from the shapes on its graph.

A timing would differ between runs and between ranks, and on an accelerator it would have to wait.
The estimate only has to put regions in order, so it is rough. Work that needs no gradient is not on
the graph, and is not counted.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from torch.autograd.graph import Node

from .._base.cache import Cache
from .._base.errors import Site
from .._torch.operators import operator_of, result_shape
from .recipes import VIEWS
from .slot import Slot

# An operator that only streams through memory takes about as long, for each element, as this many
# of a matrix product's operations.
_STREAMING = 16
# For each matrix product, the position of its left factor among the node's edges.
_PRODUCTS = {"MmBackward0": 0, "BmmBackward0": 0, "AddmmBackward0": 1, "BaddbmmBackward0": 1}

_estimates = Cache[int]()


def estimate(site: Site, nodes: Mapping[int, Node], slots: Sequence[Slot], first_node: int) -> int:
    """In floating-point operations. ``nodes`` are the region's, by their numbers."""
    key = site, hash((*map(type, nodes.values()), *(slot.metadata for slot in slots)))
    if (total := _estimates.get(key)) is None:
        _estimates.put(key, total := _add_up(nodes, slots, first_node))
    return total


def _add_up(nodes: Mapping[int, Node], slots: Sequence[Slot], first_node: int) -> int:
    last_saved = {first_node + slot.saver: slot.metadata[2] for slot in slots}
    total = 0
    for number, node in nodes.items():
        if (name := operator_of(node)) not in VIEWS:
            shape = result_shape(node)
            total += math.prod(shape) * _for_each_element(name, node, shape, last_saved.get(number))
    return total


def _for_each_element(
    name: str, node: Node, shape: Sequence[int], last_saved: Sequence[object] | None
) -> int:
    if not shape:
        return 0
    if name in _PRODUCTS:
        left, right = (result_shape(*edge) for edge in node.next_functions[_PRODUCTS[name] :])
        return 2 * (left[-1] if left else right[-2] if right else 0) + _STREAMING
    if name.startswith("Convolution") and last_saved:  # The weight is the last save.
        return 2 * math.prod(n for n in last_saved[1:] if isinstance(n, int)) + _STREAMING
    if name.startswith("ScaledDotProduct"):
        keys = result_shape(*node.next_functions[1]) or shape
        return 4 * keys[-2] + _STREAMING
    if not name or "Rnn" in name or "GroupedMm" in name:
        # A custom Function or a compiled block may hide anything. Take it for one square product.
        return 2 * shape[-1] + _STREAMING
    return _STREAMING
