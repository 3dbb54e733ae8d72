"""Carry out a plan: run its pieces on torch's engine, and hand out its stops one at a time."""

from __future__ import annotations

import functools
from collections.abc import Generator, Iterable
from operator import itemgetter
from typing import Any

from torch import Tensor
from torch.autograd.graph import GradientEdge

from .._torch.engine import run_engine, sequence_number
from .._torch.tensors import tensor_hooks
from . import _node
from ._guard import run_here
from ._plan import ROOT, Piece, Plan
from ._requests import Request, zeros_at


class _Run:
    __slots__ = ("bridges", "plan", "ready", "request", "waiting")

    def __init__(self, request: Request, plan: Plan) -> None:
        self.request, self.plan = request, plan
        # Gradients on their way to a node: (-sequence number of the sender, input, gradient).
        # They are handed to the engine unsummed, so that it adds them in its own order.
        self.waiting: dict[Any, list[tuple[int, int, Tensor]]] = {}
        # For nodes that were sent None: the way to start them without a gradient.
        self.bridges: dict[Any, Any] = {}
        # The stops whose whole gradients are known, and have been through their hooks.
        self.ready: dict[Any, Any] = {}

    def send(self, sender: int, edge: Any, gradient: Tensor | None) -> None:
        if gradient is not None and edge[0] in self.plan.needed:
            self.waiting.setdefault(edge[0], []).append((-sender, edge[1], gradient))

    def take_roots(self, nodes: Iterable[Any]) -> tuple[tuple[Any, ...], tuple[Tensor, ...]]:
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

    def send_result(self, stop: Any, result: Any) -> None:
        sender = sequence_number(stop)
        for edge, gradient in _node.gradients_by_edge(stop, result):
            if gradient is not None:
                self.send(sender, edge, gradient)
            elif edge[0] in self.plan.needed and (bridge := _node.bridge_to(stop, edge[0])):
                self.waiting.setdefault(edge[0], [])
                self.bridges[edge[0]] = bridge

    def run_piece(self, nodes: list[Any], stops: Iterable[Any], leaves: dict[Any, Any]) -> None:
        roots, gradients = self.take_roots((*nodes, *stops))
        ends = [
            GradientEdge(stop, index)
            for stop in stops
            for index in range(len(stop.reentrant_outputs or (None,)))
        ]
        fed = dict.fromkeys(leaf for edges in leaves.values() for _, leaf in edges)
        wanted = (*ends, *(GradientEdge(leaf, 0) for leaf in fed))
        parked: dict[Any, Any] = dict.fromkeys(stops)
        results: Any = (None,) * len(ends)
        if roots:
            results = self._call_engine(roots, gradients, wanted, parked, leaves)
        known: dict[Any, dict[int, Tensor | None]] = {stop: {} for stop in stops}
        for end, result in zip(ends, results, strict=False):
            known[end[0]][end[1]] = result
        for stop, brought in parked.items():
            self.ready[stop] = brought or _node.fill_gradients(stop, known[stop])

    def _call_engine(
        self, roots: Any, gradients: Any, wanted: Any, parked: Any, leaves: Any
    ) -> Any:
        # The engine would sum a leaf's gradients, but others may have to be added between them.
        handles = [
            node.register_hook(functools.partial(self._record, sequence_number(node), fed))
            for node, fed in leaves.items()
        ]
        outer, _node.thread.parking = _node.thread.parking, parked
        try:
            retain = self.request.retain_graph
            return run_here(run_engine, roots, gradients, retain, False, wanted, True, False)
        finally:
            _node.thread.parking = outer
            for handle in handles:
                handle.remove()

    def _record(self, sender: int, fed: list[tuple[int, Any]], results: Any, _given: Any) -> None:
        for index, leaf in fed:
            self.send(sender, (leaf, 0), results[index])

    def deliver(self, leaves: list[Any]) -> None:
        roots, gradients = self.take_roots(leaves)
        if roots:
            run_here(run_engine, roots, gradients, False, False, (), True, True)

    def skip_engine(self, stop: Any) -> bool:
        """A request's only output, made by a stop, needs the engine only if it has hooks."""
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


def carry_out(request: Request, plan: Plan) -> Generator[tuple[Any, Any], Any, Any]:
    """Yield each stop with its gradients, take its backward's result, and return the answer."""
    run = _Run(request, plan)
    for edge, gradient in zip(plan.roots, request.gradients, strict=True):
        run.send(ROOT, edge, gradient)
    plan.roots.clear()  # a million levels may be waiting at once
    for turn, stop in enumerate(plan.stops):
        piece: Piece | None = plan.pieces.pop(turn, None)
        if piece is not None:
            run.run_piece(piece.nodes, piece.stops, piece.leaves)
        if turn in plan.deliveries:
            run.deliver(plan.deliveries[turn])
        if stop not in run.ready and not run.skip_engine(stop):
            run.run_piece([], (stop,), {})
        run.send_result(stop, (yield stop, run.ready.pop(stop)))
        _node.finish(stop, request.retain_graph)
    roots, gradients = run.take_roots(list(run.waiting))
    return request.answer(run_here(request.run, roots, gradients) if roots else None)
