"""Read a request's graph: which nodes it needs, and in which order the engine would run them.

torch's engine keeps both facts to itself. It runs the ready node with the highest sequence number,
which is the newest one. In a graph that one thread built, every node is newer than the nodes that
it sends gradients to, so sorting by that number gives the engine's order.
"""

from __future__ import annotations

from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from ..._torch.engine import LeafNode, sequence_number
from .node import Edge, GeneratorNode


def edge_of(place: Tensor | GradientEdge) -> Edge:
    """The node that takes the gradient of a tensor, and which of its inputs that is."""
    if isinstance(place, Tensor):
        if (node := place.grad_fn) is not None:
            return node, place.output_nr
        place = get_gradient_edge(place)
    return place[0], place[1]


def is_leaf(node: Node) -> bool:
    """Whether this is the node that adds to a leaf tensor's ``.grad``."""
    return type(node) is LeafNode


class Graph:
    """The nodes that can be reached from the roots. A node's children get its results."""

    def __init__(self, roots: list[Edge], targets: set[Node]) -> None:
        # The nodes of the request's ``inputs``. It is empty if every leaf is to get a gradient.
        self.targets = targets
        self.children: dict[Node, list[Node]] = {}
        self.has_stops = False
        stack = [node for node, _ in roots]
        while stack:
            node = stack.pop()
            if node not in self.children:
                # Nothing behind the only target matters, and a whole model may lie there.
                edges = () if len(targets) == 1 and node in targets else node.next_functions
                below = self.children[node] = [child for child, _ in edges if child is not None]
                stack += below
                self.has_stops = self.has_stops or isinstance(node, GeneratorNode)

    def sort(self) -> bool:
        """Set ``number`` and ``order`` for all but the leaves. False if there is no such order."""
        children = self.children
        self.number = number = {n: sequence_number(n) for n in children if not is_leaf(n)}
        self.order = sorted(number, key=number.__getitem__, reverse=True)
        # Each thread counts for itself, so a graph that several threads built can fail either test.
        if len(set(number.values())) < len(number):
            return False
        for node in self.order:
            if any(number.get(child, -1) > number[node] for child in children[node]):
                return False
        return True

    def drop_unneeded(self) -> None:
        """Forget the nodes that lead to no target, as the engine would not run them."""
        needed: dict[Node, list[Node]] = {n: [] for n in self.targets if n in self.children}
        for node in reversed(self.order):
            if below := [child for child in self.children[node] if child in needed]:
                needed[node] = below
        self.children = needed
        self.order = [node for node in self.order if node in needed]
