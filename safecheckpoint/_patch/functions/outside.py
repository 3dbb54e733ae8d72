"""Gradients for the tensors that a callable reads without its library's knowledge.

The library's node has no edge to a tensor in a closure or a keyword, such as ``memory`` in
``checkpoint(lambda x: layer(x, memory), x)``, where ``memory`` is an encoder's output. Its nested
backward either drops that gradient, or runs the encoder's backward once for each layer. So each
recompute gets a copy that is cut off from that graph, and a node with the missing edges replaces
the library's.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ..._base.graph import nodes_behind
from ..._base.tensors import owner_of, tensors_in
from ..._state import tables
from ..._torch.engine import LeafNode, function_of, next_sequence_number, run_node
from ..._torch.modes import unobserved
from ..._torch.sharding import is_flat_parameter
from ..._torch.tensors import is_parameter
from ...reentrant._checkpoint.reads import Substitute, substituted
from .variables import variables_of

# Plain autograd adds the gradients of a tensor's uses one by one, and another order would round
# differently. So this many uses in one call get an edge each, and the last edge takes the rest.
_EDGES = 4
_Gradients = Sequence[Tensor | None]


def needs_an_edge(tensor: Tensor) -> bool:
    """Whether a tensor needs an added edge. Libraries handle weights and FSDP's views of them."""
    return tensor.requires_grad and not (
        is_parameter(tensor) or is_flat_parameter(owner_of(tensor))
    )


class Outside:
    """The tensors that one call reads, and to which the library's node may lack an edge."""

    def __init__(self) -> None:
        # The references are weak, because a library may offload its arguments to free their memory.
        self._tensors: list[weakref.ref[Tensor]] = []
        self._read: Sequence[Tensor] = ()
        # Compiled code gets no ``Substitute`` mode, whose comparison of ids would make dynamo
        # recompile on each call.
        self._is_compiled = False
        self._gradients: list[list[Tensor]] | None = None  # while the library's backward runs

    def note(self, passed: Iterable[Tensor], read: Sequence[Tensor], is_compiled: bool) -> None:
        """Record the tensors: ``passed`` are arguments, and ``read`` are found in other ways."""
        self._is_compiled = is_compiled
        unique = {id(tensor): tensor for tensor in (*passed, *read)}
        self._tensors, self._read = list(map(weakref.ref, unique.values())), read

    def attach(self, result: object, args: Sequence[object]) -> object:
        """Give ``result``, which the Function returned for ``args``, a node with the new edges."""
        if not self._tensors:
            return result
        tensors = [tensor for reference in self._tensors if (tensor := reference()) is not None]
        self._tensors = list(map(weakref.ref, tensors))
        if not _comes_straight_from_a_function(result, args):
            return result
        owner = _Owner.apply(next(t for t in tensors_in(result) if t.requires_grad))
        edges = [substituted(tensor) for tensor in tensors for _ in range(_EDGES)]
        return _WithEdges.apply(self, [owner, result], *args, *edges)

    def differentiate(self, node: Node, gradients: _Gradients) -> tuple[Tensor | None, ...]:
        collected: list[list[Tensor]] = [[] for _ in self._tensors]
        self._gradients = collected
        try:
            returned = run_node(node, gradients)
        finally:
            self._gradients = None
        return *returned, *(g for uses in collected for g in (*uses, *[None] * _EDGES)[:_EDGES])

    def recompute(
        self, call: functools.partial[object], inputs: Sequence[Tensor]
    ) -> tuple[object, bool]:
        """Run ``call`` with detached copies in place of the outside tensors.

        Returns the output, and whether its graph still leads into one from before the recompute.
        """
        with unobserved():
            first_node = next_sequence_number()
            alive = {n: t for n, each in enumerate(self._tensors) if (t := each()) is not None}
            copies = self._cut_off(alive, inputs) if self._gradients is not None else {}
            call = _with_copies(call, copies)
        with ExitStack() as undo:
            if copies and self._read:
                _swap_variables(undo, call, copies)
                if not self._is_compiled:
                    undo.enter_context(Substitute(copies))
            output = call()
        with unobserved():
            output = map_results(lambda tensor: copies.get(id(tensor), tensor), output)
            made = range(first_node, next_sequence_number())
            nodes = nodes_behind(tensors_in(output), made).values()
            if copies:
                self._take_each_use(nodes, next(iter(copies.values())).grad_fn, list(alive))
            known = {None, *nodes, *(t.grad_fn for t in inputs if id(t) not in copies)}
            ends = {child for node in nodes for child, _ in node.next_functions} - known
        return output, not all(map(_is_leaf_or_its_view, ends))  # type: ignore[arg-type]

    def _cut_off(self, alive: Mapping[int, Tensor], inputs: Sequence[Tensor]) -> dict[int, Tensor]:
        originals = set(map(id, alive.values()))
        # A library that calls grad() runs only the nodes that lead to the inputs which it names.
        ties = [t for t in inputs if t.requires_grad and id(t) not in originals]
        ties = ties or [torch.empty(0, requires_grad=True)]
        collect = functools.partial(self._collect, list(alive))
        copies = _CutOff.apply(collect, list(alive.values()), *ties) if alive else ()
        return dict(zip(map(id, alive.values()), copies, strict=True))

    def _take_each_use(self, nodes: Iterable[Node], cut: Node | None, numbers: list[int]) -> None:
        def take(uses: dict[int, int], gradients: _Gradients, _incoming: _Gradients) -> _Gradients:
            for edge, position in uses.items():
                self._collect(numbers, position, gradients[edge])
            return tuple(None if edge in uses else g for edge, g in enumerate(gradients))

        for node in nodes:
            edges = enumerate(node.next_functions)
            if uses := {edge: position for edge, (child, position) in edges if child is cut}:
                node.register_hook(functools.partial(take, uses))

    def _collect(self, numbers: list[int], position: int, gradient: Tensor | None) -> None:
        if gradient is not None and self._gradients is not None:
            uses = self._gradients[numbers[position]]
            uses.append(gradient if len(uses) < _EDGES else uses.pop() + gradient)


def _comes_straight_from_a_function(result: object, args: Sequence[object]) -> bool:
    """Whether ``result`` is the direct output of a Function that was given ``args``.

    A class may have an ``apply`` of its own, which changes the arguments or the results.
    """
    outputs = enumerate(result if type(result) is tuple else (result,))
    trained = {n: t for n, t in outputs if isinstance(t, Tensor) and t.requires_grad}
    node: Any = next((tensor.grad_fn for tensor in trained.values()), None)
    if function_of(node) is None:
        return False
    needs = tuple(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
    is_direct = all(t.grad_fn is node and t.output_nr == n for n, t in trained.items())
    return is_direct and node.needs_input_grad == needs


def _with_copies(value: Any, copies: Mapping[int, Tensor]) -> Any:
    """Put the copies into partials and tuples, but not lists or dicts, which may be written to."""
    if not copies:
        return value
    if type(value) is functools.partial:
        keywords = {key: _with_copies(item, copies) for key, item in value.keywords.items()}
        function, *args = _with_copies((value.func, *value.args), copies)
        return functools.partial(function, *args, **keywords)
    if type(value) is tuple:
        return tuple(_with_copies(item, copies) for item in value)
    return copies.get(id(value), value)


def _swap_variables(undo: ExitStack, function: object, copies: Mapping[int, Tensor]) -> None:
    """Put the copies into the function's closure and globals, until ``undo`` closes.

    The ``Substitute`` mode misses a tensor that goes straight to a Function, as under FSDP, or to
    compiled code.
    """

    def put_back(table: object, key: Hashable, tensor: Tensor) -> None:
        if tables.read(table).get(key) is copies[id(tensor)]:
            tables.write(table, key, tensor)

    for table, key, tensor in variables_of(function):
        if id(tensor) in copies:
            undo.callback(put_back, table, key, tensor)
            tables.write(table, key, copies[id(tensor)])


def map_results(convert: Callable[[Tensor], Tensor], output: Any) -> object:
    """Convert a tensor, or those in a flat sequence. Returns ``output`` itself if none changes."""
    if isinstance(output, Tensor):
        return convert(output)
    if type(output) not in (tuple, list):
        return output
    items = [convert(item) if isinstance(item, Tensor) else item for item in output]
    return output if all(map(operator.is_, items, output)) else type(output)(items)


def _is_leaf_or_its_view(node: Node) -> bool:
    while node.name().startswith(("View", "Split")) and (child := node.next_functions[0][0]):
        node = child
    return type(node) is LeafNode


class _Owner(torch.autograd.Function):
    """Keeps the library's node alive without its outputs, which holding its ``ctx`` does not do."""

    @staticmethod
    def forward(ctx: Any, output: Tensor) -> Tensor:
        return torch.empty(0, device="cpu")


class _WithEdges(torch.autograd.Function):
    """Replaces the library's node with one that also has edges to the outside tensors.

    The results are passed inside a list. Autograd makes this node the ``grad_fn`` of the very
    tensors that ``forward`` returns, but only if they are not among its tensor inputs.
    """

    @staticmethod
    def forward(ctx: Any, outside: Outside, held: list[Any], *args: object) -> object:
        ctx.outside, (ctx.owner, result) = outside, held
        outputs = result if type(result) is tuple else (result,)
        ctx.mark_non_differentiable(
            *(t for t in outputs if isinstance(t, Tensor) and not t.requires_grad)
        )
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> _Gradients:
        ((node, _),) = ctx.owner.grad_fn.next_functions
        return None, None, *ctx.outside.differentiate(node, gradients)


class _CutOff(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        collect: Callable[[int, Tensor | None], None],
        tensors: list[Tensor],
        *ties: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.collect = collect
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> _Gradients:
        # A gradient arrives here only for a copy that the callable returned.
        for position, gradient in enumerate(gradients):
            ctx.collect(position, gradient)
        return (None,) * len(ctx.needs_input_grad)
