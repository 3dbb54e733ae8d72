"""Cut a request's graph into pieces that torch's engine can run between the generator nodes.

The generator nodes are the *stops*. They run in the engine's order, newest first. The ordinary
nodes that touch each other form a *group*, which must run in a single engine call: a call that
merely ended at an ordinary node would already fire its hooks, and with part of its gradient.

There is no plan, and the request simply nests, unless every ordinary node runs once, every hook
sees its whole gradient once, and every sum is added up in the order of plain nesting.
"""

from __future__ import annotations

import bisect
import collections
from typing import Any

from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from .._torch.engine import LeafNode, sequence_number
from .._torch.tensors import tensor_hooks
from ._node import Node
from ._requests import Request

Edge = tuple[Any, int]
ROOT = 2**64  # the sequence number that puts a request's own gradients first


class Piece:
    """One engine call, which ends at stops and at leaves."""

    __slots__ = ("leaves", "nodes", "stops")

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.stops: dict[Any, None] = {}
        # For each ordinary node that feeds leaves: (which of its results, the leaf).
        self.leaves: dict[Any, list[tuple[int, Any]]] = {}


class Plan:
    __slots__ = ("deliveries", "needed", "pieces", "roots", "stops")

    def __init__(self, roots: list[Edge], stops: list[Any], needed: set[Any]) -> None:
        self.roots, self.stops, self.needed = roots, stops, needed
        # What runs before the stop with that index: a piece, then the finished leaves.
        self.pieces: dict[int, Piece] = {}
        self.deliveries: dict[int, list[Any]] = {}


def edge_of(place: Tensor | GradientEdge) -> Edge:
    if isinstance(place, Tensor):
        if (node := place.grad_fn) is not None:
            return node, place.output_nr
        place = get_gradient_edge(place)
    return place[0], place[1]


def make_plan(request: Request) -> Plan | None:
    if request.create_graph:
        return None
    roots = [edge_of(output) for output in request.outputs]
    targets = {edge_of(place)[0] for place in request.inputs}
    graph = _Graph(roots, targets)
    request.meets_stops = graph.has_stops
    if not graph.has_stops or not graph.keep_needed():
        return None
    stops = [node for node in graph.order if isinstance(node, Node)]
    if not stops or any(stop.reentrant_hooked or stop in targets for stop in stops):
        return None
    plan = Plan(roots, stops, set(graph.children))
    if len(stops) == len(graph.order) == 1:  # nothing but leaves around a single stop
        return plan
    return plan if _Scheduler(graph, plan, request.accumulates).schedule() else None


def _is_leaf(node: Any) -> bool:
    return type(node) is LeafNode


class _Graph:
    def __init__(self, roots: list[Edge], targets: set[Any]) -> None:
        self.roots, self.targets = roots, targets
        self.children: dict[Any, list[Any]] = {}
        self.has_stops = False
        stack = [node for node, _ in roots]
        while stack:
            node = stack.pop()
            if node not in self.children:
                # Nothing behind the only target matters, and a whole model may lie there.
                edges = () if len(targets) == 1 and node in targets else node.next_functions
                below = self.children[node] = [child for child, _ in edges if child is not None]
                stack += below
                self.has_stops = self.has_stops or isinstance(node, Node)

    def keep_needed(self) -> bool:
        """Drop what leads to no target, and sort. False if sequence numbers give no order."""
        children = self.children
        self.number = number = {n: sequence_number(n) for n in children if not _is_leaf(n)}
        self.order = sorted(number, key=number.__getitem__, reverse=True)
        if len(set(number.values())) < len(number):  # built on several threads
            return False
        for node in self.order:
            if any(number.get(child, -1) > number[node] for child in children[node]):
                return False
        if self.targets:
            needed: dict[Any, list[Any]] = {n: [] for n in self.targets if n in children}
            for node in reversed(self.order):
                if below := [child for child in children[node] if child in needed]:
                    needed[node] = below
            self.children = needed
            self.order = [node for node in self.order if node in needed]
        return True


class _Scheduler:
    """Gives every node a *turn*: the index of the stop that it runs before, or that it is."""

    def __init__(self, graph: _Graph, plan: Plan, accumulates: bool) -> None:
        self.graph, self.plan, self.accumulates = graph, plan, accumulates
        self.end = len(plan.stops)
        self.turn = {stop: index for index, stop in enumerate(plan.stops)}
        self.stop_numbers = [-graph.number[stop] for stop in plan.stops]
        self.feeders: dict[Any, list[Any]] = collections.defaultdict(list)
        for node in graph.order:
            for child in graph.children[node]:
                self.feeders[child].append(node)
        self.root_counts = collections.Counter(node for node, _ in plan.roots)

    def schedule(self) -> bool:
        for node in self.graph.order:
            if node not in self.turn and not self._place(self._group_of(node)):
                return False
        for node in self.graph.order:
            if not isinstance(node, Node):
                self._add_to_piece(node)
        if not all(map(self._is_fed_once, self.plan.stops)):
            return False
        if not all(map(self._keeps_sum_order, self.feeders)):
            return False
        if self.accumulates:
            self._schedule_deliveries()
        return all(self._can_run(turn, piece) for turn, piece in self.plan.pieces.items())

    def _engine_turn(self, number: int) -> int:
        """How many stops the engine has run once it is past this sequence number."""
        return bisect.bisect_right(self.stop_numbers, -number)

    def _group_of(self, first: Any) -> list[Any]:
        group, seen = [first], {first}
        for node in group:
            for other in (*self.graph.children[node], *self.feeders.get(node, ())):
                if other not in seen and not isinstance(other, Node) and not _is_leaf(other):
                    seen.add(other)
                    group.append(other)
        return group

    def _place(self, group: list[Any]) -> bool:
        graph, turn = self.graph, self.turn
        after = [turn[n] for m in group for n in self.feeders.get(m, ()) if isinstance(n, Node)]
        before = [turn[n] for m in group for n in graph.children[m] if isinstance(n, Node)]
        if graph.targets.isdisjoint(group):
            when = min([self._engine_turn(min(map(graph.number.__getitem__, group))), *before])
        elif before:  # only the last call can return a gradient from the middle of the graph
            return False
        else:
            when = self.end
        turn.update(dict.fromkeys(group, when))
        return max(after, default=-1) < when

    def _add_to_piece(self, node: Any) -> None:
        if self.turn[node] == self.end:  # the request's last call takes whatever is left
            return
        piece = self.plan.pieces.get(self.turn[node])
        if piece is None:
            piece = self.plan.pieces[self.turn[node]] = Piece()
        piece.nodes.append(node)
        for index, (child, _) in enumerate(node.next_functions):
            if child not in self.graph.children:
                continue
            if isinstance(child, Node):
                piece.stops[child] = None
            elif _is_leaf(child):
                piece.leaves.setdefault(node, []).append((index, child))

    def _is_fed_once(self, stop: Any) -> bool:
        """Whether the stop's gradient is whole at the end of the one piece that reaches it."""
        feeders = self.feeders.get(stop, ())
        turns = {self.turn[node] for node in feeders if not isinstance(node, Node)}
        if len(turns) != 1:
            return not turns
        (when,) = turns
        return all(self.turn[node] < when for node in feeders if isinstance(node, Node))

    def _keeps_sum_order(self, node: Any) -> bool:
        """Gradients that wait are added before those of the engine call. Two terms commute."""
        feeders = self.feeders[node]
        if len(feeders) + self.root_counts[node] <= 2:
            return True
        is_leaf = _is_leaf(node)
        waits = [isinstance(n, Node) or (is_leaf and self.turn[n] < self.end) for n in feeders]
        return waits == sorted(waits, reverse=True)

    def _schedule_deliveries(self) -> None:
        """Add to ``.grad`` when the engine would have: later stops may add to it too."""
        for leaf in filter(_is_leaf, self.graph.children):
            feeders = self.feeders.get(leaf, ())
            when = max((self.turn[node] for node in feeders), default=0)
            when = max(when, self._engine_turn(self.graph.number[feeders[-1]] if feeders else ROOT))
            if when < self.end:
                self.plan.deliveries.setdefault(when, []).append(leaf)

    def _can_run(self, turn: int, piece: Piece) -> bool:
        leaves = {leaf for fed in piece.leaves.values() for _, leaf in fed}
        # Ending at a leaf fires its hooks, which will fire again when it gets its gradient.
        if any(tensor_hooks(leaf.variable) for leaf in leaves):
            return False
        if not piece.stops:
            return True
        # To reach a leaf, the engine also goes through the stops in front of it. They can park,
        # but any other node on the way would get a visit without a gradient.
        later = {
            node
            for leaf in leaves
            for node in self.feeders[leaf]
            if node not in piece.stops and (self.turn[node] > turn or isinstance(node, Node))
        }
        behind, seen = list(piece.stops), set(piece.stops)
        for node in behind if later else ():
            if node in later:
                return False
            for child in self.graph.children[node]:
                if child not in seen:
                    seen.add(child)
                    behind.append(child)
        return True
