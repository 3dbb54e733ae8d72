"""The part of the autograd graph that one call has built.

Each node gets the next number of its thread when it is made. So the nodes of a call are those that
can be reached from its outputs and whose numbers were given out while it ran.
"""

from __future__ import annotations

from collections.abc import Container, Iterable

from torch import Tensor
from torch.autograd.graph import Node

from .._torch.engine import sequence_number


def nodes_behind(
    outputs: Iterable[Tensor], numbers: range, barriers: Container[int | None] = ()
) -> dict[int, Node]:
    """The call's nodes that lead to an output without passing a barrier, by their numbers."""
    return nodes_from([tensor.grad_fn for tensor in outputs], numbers, barriers)


def nodes_from(
    roots: Iterable[Node | None], numbers: range, barriers: Container[int | None] = ()
) -> dict[int, Node]:
    """Like ``nodes_behind``, but starting from nodes instead of tensors."""
    found: dict[int, Node] = {}
    stack = list(roots)
    while stack:
        if (node := stack.pop()) is None:
            continue
        number = sequence_number(node)
        if number in numbers and number not in found and number not in barriers:
            found[number] = node
            stack += [edge[0] for edge in node.next_functions]
    return found
