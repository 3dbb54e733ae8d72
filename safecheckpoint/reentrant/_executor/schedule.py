"""Cut a request's graph into pieces that torch's engine can run between the stops.

The stops run in the engine's order, newest first. Ordinary nodes that touch each other form a
*cluster*, which must run in a single engine call: a call that merely ended at an ordinary node
would already fire that node's hooks, and with only a part of its gradient. Each cluster is given
the turn in which the engine would have finished it, and the clusters of one turn form a piece.

The result must be that of plain nesting, bit for bit. So there is a plan only if every ordinary
node runs once, every hook sees its whole gradient once, and every sum is added up in the same
order. Without a plan, the request runs as a plain nested call under the guard.
"""

from __future__ import annotations

import bisect
import collections

from torch.autograd.graph import Node

from ..._torch.engine import leaf_tensor
from ..._torch.tensors import tensor_hooks
from .._requests import Request
from .graph import Graph, edge_of, is_leaf
from .node import GeneratorNode
from .plan import REQUEST_NUMBER, Piece, Plan


def make_plan(request: Request) -> Plan | None:
    """Return None if the request has no stop, or if it cannot be cut with the same result."""
    if request.create_graph:
        return None
    roots = [edge_of(output) for output in request.outputs]
    targets = {edge_of(place)[0] for place in request.inputs}
    graph = Graph(roots, targets)
    request.may_have_stops = graph.has_stops
    if not graph.has_stops or not graph.sort():
        return None
    if targets:
        graph.drop_unneeded()
    stops = [node for node in graph.order if isinstance(node, GeneratorNode)]
    # Only the engine can call a node's hooks, or return the gradient that arrives at a node.
    if not stops or any(stop.reentrant_hooked or stop in targets for stop in stops):
        return None
    plan = Plan(roots, stops, set(graph.children), {}, {})
    if len(stops) == len(graph.order) == 1:  # A single stop among leaves needs no cutting.
        return plan
    return plan if _Scheduler(graph, plan, request.accumulates).schedule() else None


class _Scheduler:
    """Gives every node its turn, and fills in the plan's pieces and deliveries."""

    def __init__(self, graph: Graph, plan: Plan, accumulates: bool) -> None:
        self.graph, self.plan, self.accumulates = graph, plan, accumulates
        # The turn after the last stop, in which the request's final engine call runs.
        self.final_turn = len(plan.stops)
        self.turn: dict[Node, int] = {stop: index for index, stop in enumerate(plan.stops)}
        # Negated, because bisect needs a list in rising order.
        self.stop_numbers = [-graph.number[stop] for stop in plan.stops]
        # The nodes that send gradients to each node, in the engine's order.
        self.senders: dict[Node, list[Node]] = collections.defaultdict(list)
        for node in graph.order:
            for child in graph.children[node]:
                self.senders[child].append(node)
        self.root_counts = collections.Counter(node for node, _ in plan.roots)

    def schedule(self) -> bool:
        """Return whether the plan gives the result of plain nesting."""
        for node in self.graph.order:
            if node not in self.turn and not self._place(self._cluster_of(node)):
                return False
        for node in self.graph.order:
            if not isinstance(node, GeneratorNode):
                self._add_to_piece(node)
        if not all(map(self._gets_whole_gradient, self.plan.stops)):
            return False
        if not all(map(self._keeps_sum_order, self.senders)):
            return False
        if self.accumulates:
            self._schedule_deliveries()
        return all(self._can_run(turn, piece) for turn, piece in self.plan.pieces.items())

    def _engine_turn(self, number: int) -> int:
        """How many stops the engine has run once it is past this sequence number."""
        return bisect.bisect_right(self.stop_numbers, -number)

    def _cluster_of(self, first: Node) -> list[Node]:
        cluster, seen = [first], {first}
        for node in cluster:
            for other in (*self.graph.children[node], *self.senders.get(node, ())):
                if not (other in seen or isinstance(other, GeneratorNode) or is_leaf(other)):
                    seen.add(other)
                    cluster.append(other)
        return cluster

    def _place(self, cluster: list[Node]) -> bool:
        """Give a cluster a turn after the stops that feed it and before those that it feeds."""
        graph, turn, senders = self.graph, self.turn, self.senders
        earlier = [
            turn[n] for m in cluster for n in senders.get(m, ()) if isinstance(n, GeneratorNode)
        ]
        later = [
            turn[n] for m in cluster for n in graph.children[m] if isinstance(n, GeneratorNode)
        ]
        if graph.targets.isdisjoint(cluster):
            oldest = min(map(graph.number.__getitem__, cluster))
            chosen = min([self._engine_turn(oldest), *later])
        elif later:  # Only the final call can return a gradient from the middle of the graph.
            return False
        else:
            chosen = self.final_turn
        turn.update(dict.fromkeys(cluster, chosen))
        return max(earlier, default=-1) < chosen

    def _add_to_piece(self, node: Node) -> None:
        if self.turn[node] == self.final_turn:  # The final call takes whatever is left.
            return
        piece = self.plan.pieces.get(self.turn[node])
        if piece is None:
            piece = self.plan.pieces[self.turn[node]] = Piece()
        piece.nodes.append(node)
        for index, (child, _) in enumerate(node.next_functions):
            if child is None or child not in self.graph.children:
                continue
            if isinstance(child, GeneratorNode):
                piece.stops[child] = None
            elif is_leaf(child):
                piece.leaves.setdefault(node, []).append((index, child))

    def _gets_whole_gradient(self, stop: GeneratorNode) -> bool:
        """Whether at most one piece reaches the stop, and all other gradients are there by then.

        The engine fires the hooks on the stop's outputs whenever a piece reaches it.
        """
        senders = self.senders.get(stop, ())
        turns = {self.turn[node] for node in senders if not isinstance(node, GeneratorNode)}
        if len(turns) != 1:
            return not turns
        (turn,) = turns
        return all(self.turn[node] < turn for node in senders if isinstance(node, GeneratorNode))

    def _keeps_sum_order(self, node: Node) -> bool:
        """Whether the gradients that arrive at a node are added in the order of plain nesting.

        Those that waited for an engine call are added before those that the call computes, so
        they must be the first ones in the engine's order too. Two terms add up alike either way.
        """
        senders = self.senders[node]
        if len(senders) + self.root_counts[node] <= 2:
            return True
        to_leaf = is_leaf(node)
        waits = [
            isinstance(sender, GeneratorNode) or (to_leaf and self.turn[sender] < self.final_turn)
            for sender in senders
        ]
        return waits == sorted(waits, reverse=True)

    def _schedule_deliveries(self) -> None:
        """Add to each ``.grad`` when the engine would have, as later stops may add to it too."""
        for leaf in filter(is_leaf, self.graph.children):
            senders = self.senders.get(leaf, ())
            last_sender = self.graph.number[senders[-1]] if senders else REQUEST_NUMBER
            turn = max([self._engine_turn(last_sender), *map(self.turn.__getitem__, senders)])
            if turn < self.final_turn:
                self.plan.deliveries.setdefault(turn, []).append(leaf)

    def _can_run(self, turn: int, piece: Piece) -> bool:
        """Whether the engine can be asked for this piece without touching anything else."""
        leaves = {leaf for edges in piece.leaves.values() for _, leaf in edges}
        # Ending at a leaf fires its hooks, which will fire again when it gets its gradient.
        if any(tensor_hooks(leaf_tensor(leaf)) for leaf in leaves):
            return False
        if not piece.stops:
            return True
        # The engine takes every path to a leaf, also those through the piece's stops. A stop can
        # put its work off, but any other node on such a path would be run without a gradient.
        not_yet = {
            node
            for leaf in leaves
            for node in self.senders[leaf]
            if node not in piece.stops
            and (self.turn[node] > turn or isinstance(node, GeneratorNode))
        }
        if not not_yet:
            return True
        behind: list[Node] = list(piece.stops)
        seen = set(behind)
        for node in behind:
            if node in not_yet:
                return False
            for child in self.graph.children[node]:
                if child not in seen:
                    seen.add(child)
                    behind.append(child)
        return True
