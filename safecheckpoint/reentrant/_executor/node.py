"""The graph node of a ``reentrant.Function``.

It is a real node with real edges, so any backward can reach it. But as a stop it is run by the
executor, which must then do the engine's chores: make zeros for unused outputs, check the result,
and free the saved tensors. The engine does not share the facts that those need, so a mixin on the
node's class records them as they go by.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from ..._torch.modes import unobserved
from .._requests import zeros_at

# A node, and the index of one of the gradients that it takes.
Edge = tuple[Node, int]
Gradients = Sequence[Tensor | None]

SECOND_BACKWARD = (
    "Trying to backward through the graph a second time, after its saved tensors were freed. "
    "Pass retain_graph=True to the first call."
)


class _Thread(threading.local):
    # The stops of the piece that is running. If the engine passes through one on its way to a
    # leaf, the stop does not run, and its entry here gets the gradients that the engine brought.
    parked: dict[GeneratorNode, Gradients | None] | None = None


thread = _Thread()

# At run time the mixin must not inherit from Node, which is an abstract class that is slow to test.
if TYPE_CHECKING:
    _Base = Node
else:
    _Base = object


class GeneratorNode(_Base):
    """Mixed into the class of ``ctx``. Its names are long so as not to clash with the user's."""

    needs_input_grad: tuple[bool, ...]
    maybe_clear_saved_tensors: Callable[[], None]

    # Whether someone registered a hook on the node, which only the engine can call.
    reentrant_hooked = False
    # Whether the backward gets zeros, and not None, for an output that was not used.
    reentrant_materializes = True
    # Whether the executor has run the node and freed its saved tensors.
    reentrant_spent = False
    # The saved tensors of a parked node, after the engine has freed its own references.
    reentrant_saved: tuple[Tensor, ...] | None = None
    # Anything else that is to be freed together with the saved tensors.
    reentrant_payload: object = None
    # See make_bridges.
    reentrant_bridges: Sequence[Node] = ()
    # The positions of the forward's arguments that were not tensors.
    reentrant_non_tensor_inputs: Sequence[int] = ()
    # If the forward returned a tuple: the shape, dtype and device of each tensor in it.
    reentrant_outputs: list[tuple[torch.Size, torch.dtype, torch.device] | None] | None = None

    def reentrant_start(self, gradients: Gradients) -> object:
        """Call the user's backward, which gives a generator if it has a yield."""
        return super().apply(*gradients)  # type: ignore[misc]

    def register_hook(self, hook: Callable[..., object]) -> RemovableHandle:
        self.reentrant_hooked = True
        return super().register_hook(hook)  # type: ignore[safe-super]

    def register_prehook(self, hook: Callable[..., object]) -> RemovableHandle:
        self.reentrant_hooked = True
        return super().register_prehook(hook)  # type: ignore[safe-super]

    def set_materialize_grads(self, value: bool) -> None:
        self.reentrant_materializes = value
        super().set_materialize_grads(value)  # type: ignore[misc]

    @property
    def saved_tensors(self) -> tuple[Tensor, ...]:
        if self.reentrant_saved is not None:
            return self.reentrant_saved
        saved = super().saved_tensors  # type: ignore[misc]
        if saved and self.reentrant_spent:
            raise RuntimeError(SECOND_BACKWARD)
        return saved


def make_bridges(args: Iterable[object]) -> list[Node]:
    """Make a *bridge*, which is a spare node, in front of each input that is not a leaf.

    If the backward returns None for such an input, the engine still visits the nodes that made
    it, and runs any custom Function among them on zeros. The executor must do the same, but an
    engine call cannot start from None. It can start from a bridge whose hook returns None.
    """
    inputs = [arg for arg in args if isinstance(arg, Tensor) and arg.grad_fn is not None]
    if not inputs or not torch.is_grad_enabled():
        return []
    with unobserved():
        dense = [t for t in inputs if t.layout is torch.strided and not t.is_nested]
        return [cast(Node, tensor.view_as(tensor).grad_fn) for tensor in dense]


def bridge_to(node: GeneratorNode, target: Node) -> Node | None:
    return next((b for b in node.reentrant_bridges if b.next_functions[0][0] is target), None)


def describe_call(args: tuple[object, ...], output: object, bridges: list[Node]) -> None:
    """Record on the new node what ``apply`` was given and what it returned."""
    outputs = output if isinstance(output, tuple) else (output,)
    for item in outputs:
        if isinstance(item, Tensor) and isinstance(node := item.grad_fn, GeneratorNode):
            break
    else:
        return
    if non_tensors := [index for index, arg in enumerate(args) if not isinstance(arg, Tensor)]:
        node.reentrant_non_tensor_inputs = non_tensors
    if bridges:
        node.reentrant_bridges = bridges
    if len(outputs) > 1:
        node.reentrant_outputs = [
            (item.shape, item.dtype, item.device) if isinstance(item, Tensor) else None
            for item in outputs
        ]


def park(node: GeneratorNode, gradients: Gradients) -> bool:
    """If the node is a stop of the running piece, keep its gradients for later and say so."""
    if thread.parked is None or node not in thread.parked:
        return False
    thread.parked[node] = gradients
    node.reentrant_saved = node.saved_tensors  # The engine is about to free them.
    return True


def fill_gradients(node: GeneratorNode, known: dict[int, Tensor | None]) -> list[Tensor | None]:
    """One gradient for each output, with zeros where the engine would have made them."""
    if node.reentrant_outputs is None:
        only = known.get(0)
        return [zeros_at((node, 0)) if only is None and node.reentrant_materializes else only]
    gradients = []
    for index, spec in enumerate(node.reentrant_outputs):
        gradient = known.get(index)
        if gradient is None and spec is not None and node.reentrant_materializes:
            gradient = torch.zeros(spec[0], dtype=spec[1], device=spec[2])
        gradients.append(gradient)
    return gradients


def gradients_by_edge(node: GeneratorNode, result: object) -> list[tuple[Edge, Tensor | None]]:
    """Check a backward's result as the engine would, and pair it with the node's edges."""
    results = result if isinstance(result, tuple) else (result,)
    needed, name = node.needs_input_grad, type(node).__name__
    if len(results) < len(needed) or any(r is not None for r in results[len(needed) :]):
        raise RuntimeError(
            f"function {name} returned an incorrect number of gradients "
            f"(expected {len(needed)}, got {len(results)}). Return one for each input."
        )
    for index in node.reentrant_non_tensor_inputs:
        if results[index] is not None:
            raise RuntimeError(
                f"function {name} returned a gradient at position {index + 1}, but that input "
                "of the forward was not a tensor. Return None for it."
            )
    wanted = [result for result, is_needed in zip(results, needed, strict=False) if is_needed]
    for gradient in wanted:
        if gradient is not None and not isinstance(gradient, Tensor):
            raise TypeError(f"{name} returned a {type(gradient).__name__}, not a tensor or None.")
    edges = [(child, index) for child, index in node.next_functions if child is not None]
    return list(zip(edges, wanted, strict=True))


def finish(node: GeneratorNode, retain_graph: bool) -> None:
    """Free the node's saved tensors, as the engine does after running one."""
    if node.reentrant_saved is not None:  # A needless write would cost each node a dict entry.
        node.reentrant_saved = None
    if not retain_graph:
        node.reentrant_spent, node.reentrant_payload = True, None
        node.maybe_clear_saved_tensors()
