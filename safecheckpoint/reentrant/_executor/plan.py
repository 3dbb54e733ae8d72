"""What the scheduler decides for one request, as plain records.

The stops run one after another, in the engine's order. A stop's index in that order is a *turn*.
In each turn, first a piece may run, then some leaves may get their gradients, and then the stop
runs. Whatever is left after the last turn goes to the engine in the request's final call.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from torch.autograd.graph import Node

from .node import Edge, GeneratorNode

# Stands for the sequence number of the request itself, whose gradients come before any node's.
REQUEST_NUMBER = 2**64

# Which results of a node go straight to a leaf: (the index of the result, the leaf's node).
LeafEdges = list[tuple[int, Node]]


@dataclass(slots=True, eq=False)
class Piece:
    """The part of a graph that one engine call runs. It ends at stops and at leaves."""

    # The ordinary nodes that run.
    nodes: list[Node] = field(default_factory=list)
    # The stops that those nodes send gradients to. The dict serves as an ordered set.
    stops: dict[GeneratorNode, None] = field(default_factory=dict)
    # For each of those nodes that sends gradients to leaves: which results go where.
    leaves: dict[Node, LeafEdges] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Plan:
    """The order of work for one request."""

    # Where the request's own gradients enter the graph.
    roots: list[Edge]
    # The stops, in the order in which they run.
    stops: list[GeneratorNode]
    # Every node that leads to a gradient that the request asks for.
    needed: set[Node]
    # The piece that runs in each turn, for the turns that have one.
    pieces: dict[int, Piece]
    # The leaves whose gradients are complete in each turn, and are then added to ``.grad``.
    deliveries: dict[int, list[Node]]
