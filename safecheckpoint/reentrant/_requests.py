"""The nested calls that a generator backward yields."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from .._torch.engine import input_metadata, run_engine

Tensors = Tensor | GradientEdge | Sequence[Tensor | GradientEdge]
Gradients = Tensor | Sequence[Tensor | None] | None


class _Thread(threading.local):
    # The running backward's requests that it has not yielded yet.
    unyielded: list[Request] | None = None


thread = _Thread()


class Request:
    __slots__ = (
        "accumulates", "allow_unused", "create_graph", "gradients", "inputs", "materialize",
        "meets_stops", "outputs", "retain_graph",
    )  # fmt: skip

    def __init__(
        self,
        outputs: Tensors,
        gradients: Gradients,
        inputs: Tensors | None,
        retain_graph: bool | None,
        create_graph: bool,
        accumulates: bool,
    ) -> None:
        if thread.unyielded is None:
            raise RuntimeError(
                "reentrant.grad and reentrant.backward make a request that only the backward of a "
                "reentrant.Function can yield. Elsewhere, call torch.autograd.grad or backward."
            )
        self.outputs = _as_tuple(outputs, "outputs")
        self.gradients = _complete(self.outputs, gradients)
        self.inputs = () if inputs is None else _as_tuple(inputs, "inputs")
        if inputs is not None and not self.inputs:
            raise RuntimeError("inputs is empty. Name at least one tensor.")
        self.retain_graph = bool(create_graph if retain_graph is None else retain_graph)
        self.create_graph, self.accumulates = bool(create_graph), accumulates
        self.allow_unused = self.materialize = False
        # Whether a reentrant.Function may lie in its graph. Planning finds out.
        self.meets_stops = True
        thread.unyielded.append(self)

    def run(self, roots: Any, gradients: Any) -> Any:
        """Have torch's engine finish this request from the given roots."""
        return run_engine(
            roots, gradients, self.retain_graph, self.create_graph, self.inputs, True,
            self.accumulates,
        )  # fmt: skip

    def answer(self, results: Any) -> tuple[Tensor | None, ...] | None:
        """What the yield gives back, from what the engine returned."""
        if self.accumulates:
            return None
        answer = list(results or (None,) * len(self.inputs))
        for index, result in enumerate(answer):
            if result is None and self.materialize:
                answer[index] = zeros_at(self.inputs[index]).requires_grad_(self.create_graph)
            elif result is None and not self.allow_unused:
                raise RuntimeError(
                    f"The differentiated Tensor at index {index} appears to not have been used in "
                    "the graph. Pass allow_unused=True if that is expected."
                )
        return tuple(answer)


def zeros_at(place: Any) -> Tensor:
    """Zeros in the shape of a tensor, or of the gradient that an edge takes."""
    if isinstance(place, Tensor):
        return torch.zeros_like(place)
    metadata = input_metadata(place[0])[place[1]]
    return torch.zeros(metadata.shape, dtype=metadata.dtype, device=metadata.device)


def _as_tuple(values: Any, name: str) -> tuple[Any, ...]:
    if isinstance(values, (Tensor, GradientEdge)):
        values = (values,)
    elif isinstance(values, Iterable):
        values = tuple(values)
    else:
        values = (values,)
    for index, value in enumerate(values):
        if isinstance(value, Tensor):
            if not value.requires_grad:
                raise RuntimeError(
                    f"Element {index} of {name} does not require grad. A backward runs with "
                    "gradients off, so build the nested graph under torch.enable_grad()."
                )
        elif not isinstance(value, GradientEdge):
            raise TypeError(f"{name} must be tensors, but one is a {type(value).__name__}.")
    return values


def _complete(outputs: tuple[Any, ...], gradients: Gradients) -> tuple[Tensor, ...]:
    """torch's own version of this imports sympy, which is too deep for a low recursion limit."""
    if gradients is None:
        gradients = (None,) * len(outputs)
    given = (gradients,) if isinstance(gradients, Tensor) else tuple(gradients)
    if len(given) != len(outputs):
        raise RuntimeError(f"Got {len(outputs)} outputs but {len(given)} gradients for them.")
    complete = []
    for index, (output, gradient) in enumerate(zip(outputs, given, strict=True)):
        if gradient is None:
            gradient = zeros_at(output).fill_(1)
            if gradient.numel() != 1 or not gradient.is_floating_point():
                raise RuntimeError(
                    "grad can be implicitly created only for scalar outputs. "
                    f"Pass a gradient for output {index}."
                )
        elif not isinstance(gradient, Tensor):
            raise TypeError(f"Gradient {index} is a {type(gradient).__name__}, not a tensor.")
        elif isinstance(output, Tensor) and not output.is_nested and output.shape != gradient.shape:
            raise RuntimeError(
                f"Mismatch in shape: gradient {index} has shape {list(gradient.shape)}, "
                f"and its output has shape {list(output.shape)}."
            )
        complete.append(gradient)
    return tuple(complete)


def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Gradients = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    allow_unused: bool | None = None,
    materialize_grads: bool = False,
) -> Request:
    """``torch.autograd.grad`` as a request: ``(gx,) = yield reentrant.grad(y, x, g)``."""
    if materialize_grads and allow_unused is False:
        raise ValueError("materialize_grads=True needs allow_unused to be True or left out.")
    if inputs is None:
        raise TypeError("reentrant.grad needs inputs. To fill .grad, yield reentrant.backward.")
    request = Request(outputs, grad_outputs, inputs, retain_graph, create_graph, False)
    request.allow_unused, request.materialize = bool(allow_unused), materialize_grads
    return request


def backward(
    tensors: Tensors,
    grad_tensors: Gradients = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Tensors | None = None,
) -> Request:
    """``torch.autograd.backward`` as a request: ``yield reentrant.backward(y, g)``."""
    return Request(tensors, grad_tensors, inputs, retain_graph, create_graph, True)
