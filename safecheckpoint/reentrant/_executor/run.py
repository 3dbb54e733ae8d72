"""Carry out a plan: run its pieces on torch's engine, and hand out its stops one at a time.

Inside one engine call, the engine holds the gradients that are on their way to a node. Between
the calls they wait here, unsummed and marked with their sender, so that the next call can add them
up in the order in which a single call would have.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Generator, Iterable
from dataclasses import dataclass
from operator import itemgetter

from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from ..._torch.engine import run_engine, sequence_number
from ..._torch.tensors import tensor_hooks
from .._guard.nesting import run_here
from .._requests import Answer, Request, zeros_at
from . import node as _node
from .node import Edge, GeneratorNode, Gradients
from .plan import REQUEST_NUMBER, LeafEdges, Plan

# Yields each stop with its gradients, is sent what that stop's backward returned, and returns the
# request's answer.
RunningPlan = Generator[tuple[GeneratorNode, Gradients], object, Answer]


def carry_out(request: Request, plan: Plan) -> RunningPlan:
    """Go through the plan's turns, and then make the request's final engine call."""
    run = _Run(request, plan, {}, {}, {})
    for edge, gradient in zip(plan.roots, request.gradients, strict=True):
        run.send(REQUEST_NUMBER, edge, gradient)
    plan.roots.clear()  # Every byte counts when a million levels are waiting at once.
    for turn, stop in enumerate(plan.stops):
        if (piece := plan.pieces.pop(turn, None)) is not None:
            run.run_piece(piece.nodes, piece.stops, piece.leaves)
        if turn in plan.deliveries:
            run.deliver(plan.deliveries[turn])
        if stop not in run.ready and not run.make_ready_without_engine(stop):
            run.run_piece([], (stop,), {})  # The engine sums its gradients and fires their hooks.
        run.send_result(stop, (yield stop, run.ready.pop(stop)))
        _node.finish(stop, request.retain_graph)
    roots, gradients = run.take_waiting(list(run.waiting))
    return request.answer(run_here(request.run, roots, gradients) if roots else None)


@dataclass(slots=True, eq=False)
class _Run:
    """The gradients of one request, between its engine calls."""

    # The nested call that is being answered.
    request: Request
    # The order of its work.
    plan: Plan
    # The gradients on their way to each node, as (minus the sender's sequence number, the index of
    # the node's input, the gradient). Sorting by the first item gives the engine's order.
    waiting: dict[Node, list[tuple[int, int, Tensor]]]
    # For each node that was sent None: the bridge through which the engine can be started there.
    bridges: dict[Node, Node]
    # The stops whose gradients are complete and have been through their hooks.
    ready: dict[GeneratorNode, Gradients]

    def send(self, sender: int, edge: Edge, gradient: Tensor | None) -> None:
        if gradient is not None and edge[0] in self.plan.needed:
            self.waiting.setdefault(edge[0], []).append((-sender, edge[1], gradient))

    def send_result(self, stop: GeneratorNode, result: object) -> None:
        """Pass on what a stop's backward returned."""
        sender = sequence_number(stop)
        for edge, gradient in _node.gradients_by_edge(stop, result):
            if gradient is not None:
                self.send(sender, edge, gradient)
            elif edge[0] in self.plan.needed and (bridge := _node.bridge_to(stop, edge[0])):
                self.waiting.setdefault(edge[0], [])
                self.bridges[edge[0]] = bridge

    def take_waiting(
        self, nodes: Iterable[Node]
    ) -> tuple[tuple[GradientEdge, ...], tuple[Tensor, ...]]:
        """Turn what waits for these nodes into the roots and gradients of an engine call."""
        edges, gradients = [], []
        for node in nodes:
            waiting = self.waiting.pop(node, [])
            if not waiting and node in self.bridges:
                node = self.bridges.pop(node)
                node.register_prehook(lambda _zeros: (None,))
                waiting = [(0, 0, zeros_at((node, 0)))]
            for _, index, gradient in sorted(waiting, key=itemgetter(0)):
                edges.append(GradientEdge(node, index))
                gradients.append(gradient)
        return tuple(edges), tuple(gradients)

    def run_piece(
        self, nodes: list[Node], stops: Collection[GeneratorNode], leaves: dict[Node, LeafEdges]
    ) -> None:
        """Run the nodes in one engine call, which makes the stops ready."""
        roots, gradients = self.take_waiting((*nodes, *stops))
        ends = [
            GradientEdge(stop, index)
            for stop in stops
            for index in range(len(stop.reentrant_outputs or (None,)))
        ]
        reached = dict.fromkeys(leaf for edges in leaves.values() for _, leaf in edges)
        wanted = (*ends, *(GradientEdge(leaf, 0) for leaf in reached))
        parked: dict[GeneratorNode, Gradients | None] = dict.fromkeys(stops)
        results: Gradients = (None,) * len(ends)
        if roots:
            results = self._call_engine(roots, gradients, wanted, parked, leaves)
        arrived: dict[Node, dict[int, Tensor | None]] = {stop: {} for stop in stops}
        for end, result in zip(ends, results, strict=False):
            arrived[end[0]][end[1]] = result
        for stop, brought in parked.items():
            self.ready[stop] = brought or _node.fill_gradients(stop, arrived[stop])

    def _call_engine(
        self,
        roots: tuple[GradientEdge, ...],
        gradients: tuple[Tensor, ...],
        wanted: tuple[GradientEdge, ...],
        parked: dict[GeneratorNode, Gradients | None],
        leaves: dict[Node, LeafEdges],
    ) -> Gradients:
        # The engine would return a leaf's gradients summed, but a later turn may have a term that
        # belongs between them. So a hook on each sender takes them one by one.
        handles = [
            node.register_hook(functools.partial(self._send_to_leaves, sequence_number(node), to))
            for node, to in leaves.items()
        ]
        outer, _node.thread.parked = _node.thread.parked, parked
        try:
            retain = self.request.retain_graph
            return run_here(run_engine, roots, gradients, retain, False, wanted, True, False)
        finally:
            _node.thread.parked = outer
            for handle in handles:
                handle.remove()

    def _send_to_leaves(
        self, sender: int, edges: LeafEdges, results: Gradients, _given: Gradients
    ) -> None:
        for index, leaf in edges:
            self.send(sender, (leaf, 0), results[index])

    def deliver(self, leaves: list[Node]) -> None:
        """Have the engine add the waiting gradients to the ``.grad`` of these leaves."""
        roots, gradients = self.take_waiting(leaves)
        if roots:
            run_here(run_engine, roots, gradients, False, False, (), True, True)

    def make_ready_without_engine(self, stop: GeneratorNode) -> bool:
        """Save an engine call if the stop made the request's only output, which has no hooks."""
        outputs, has_many_outputs = self.request.outputs, stop.reentrant_outputs is not None
        output = outputs[0]
        if len(outputs) > 1 or not isinstance(output, Tensor) or output.grad_fn is not stop:
            return False
        gradient = self.request.gradients[0]
        if has_many_outputs or output.retains_grad or tensor_hooks(output):
            return False
        if gradient.dtype != output.dtype or gradient.device != output.device:
            return False
        self.ready[stop] = (gradient,)
        del self.waiting[stop]
        return True
