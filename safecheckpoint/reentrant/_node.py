"""The graph node of a ``reentrant.Function``.

It is a real node with real edges, so any backward can reach it. The executor runs it without the
engine, and so needs a few facts that the engine keeps to itself.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch.modes import unobserved
from ._requests import zeros_at

SECOND_BACKWARD = (
    "Trying to backward through the graph a second time, after its saved tensors were freed. "
    "Pass retain_graph=True to the first call."
)


class _Thread(threading.local):
    # Nodes that the engine must pass without running them, with the gradients it brought.
    parking: dict[Any, Any] | None = None


thread = _Thread()


class Node:
    """Mixed into the class of ``ctx``, whose attributes are the user's: hence the long names."""

    needs_input_grad: tuple[bool, ...]
    next_functions: tuple[tuple[Any, int], ...]

    reentrant_hooked = False
    reentrant_materializes = True
    reentrant_spent = False
    reentrant_saved: tuple[Any, ...] | None = None
    reentrant_payload: Any = None  # anything else that is to be freed with the saved tensors
    reentrant_bridges: Sequence[Any] = ()
    reentrant_non_tensor_inputs: Sequence[int] = ()
    # For a tuple of outputs: the shape, dtype and device of each tensor in it.
    reentrant_outputs: list[tuple[Any, Any, Any] | None] | None = None

    def reentrant_start(self, gradients: Sequence[Any]) -> Any:
        """Call the user's backward."""
        return super().apply(*gradients)  # type: ignore[misc]

    def register_hook(self, hook: Any) -> Any:
        self.reentrant_hooked = True
        return super().register_hook(hook)  # type: ignore[misc]

    def register_prehook(self, hook: Any) -> Any:
        self.reentrant_hooked = True
        return super().register_prehook(hook)  # type: ignore[misc]

    def set_materialize_grads(self, value: bool) -> None:
        self.reentrant_materializes = value
        super().set_materialize_grads(value)  # type: ignore[misc]

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        if self.reentrant_saved is not None:
            return self.reentrant_saved
        saved = super().saved_tensors  # type: ignore[misc]
        if saved and self.reentrant_spent:
            raise RuntimeError(SECOND_BACKWARD)
        return saved


def make_bridges(args: Iterable[Any]) -> list[Any]:
    """A spare node in front of each input that has a history.

    If the backward returns None for that input, the engine would still visit the history, and run
    any Function in it on zeros. But the engine cannot be started from a None, only from a node
    that turns its gradient into one.
    """
    inputs = [arg for arg in args if isinstance(arg, Tensor) and arg.grad_fn is not None]
    if not inputs or not torch.is_grad_enabled():
        return []
    with unobserved():
        dense = [t for t in inputs if t.layout is torch.strided and not t.is_nested]
        return [tensor.view_as(tensor).grad_fn for tensor in dense]


def bridge_to(node: Node, target: Any) -> Any:
    return next((b for b in node.reentrant_bridges if b.next_functions[0][0] is target), None)


def describe_call(args: tuple[Any, ...], output: Any, bridges: list[Any]) -> None:
    """Record on the new node what ``apply`` was given and what it returned."""
    outputs = output if isinstance(output, tuple) else (output,)
    for item in outputs:
        if isinstance(item, Tensor) and isinstance(node := item.grad_fn, Node):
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


def park(node: Node, gradients: Sequence[Any]) -> bool:
    """If the executor asked for it, keep the gradients for later and return True."""
    if thread.parking is None or node not in thread.parking:
        return False
    thread.parking[node] = gradients
    node.reentrant_saved = node.saved_tensors  # the engine is about to free them
    return True


def fill_gradients(node: Node, known: dict[int, Tensor | None]) -> list[Tensor | None]:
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


def gradients_by_edge(node: Node, result: Any) -> list[tuple[Any, Tensor | None]]:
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
    edges = [edge for edge in node.next_functions if edge[0] is not None]
    return list(zip(edges, wanted, strict=True))


def finish(node: Any, retain_graph: bool) -> None:
    """Free the node's saved tensors, as the engine does after running one."""
    if node.reentrant_saved is not None:
        node.reentrant_saved = None
    if not retain_graph:
        node.reentrant_spent, node.reentrant_payload = True, None
        node.maybe_clear_saved_tensors()
