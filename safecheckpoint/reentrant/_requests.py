"""Requests: the nested calls that a generator backward yields.

``reentrant.grad`` and ``reentrant.backward`` take the arguments of their namesakes in
``torch.autograd``, and compute nothing. They check those arguments at once, so that a mistake is
raised at the user's line, and return a record for the executor to carry out.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from .._torch.engine import input_metadata, run_engine

# Somewhere in a graph at which a gradient can be given or asked for.
Place = Tensor | GradientEdge
Places = Place | Sequence[Place]
GivenGradients = Tensor | Sequence[Tensor | None] | None
# What a yield gives back: the gradients for ``grad``, and None for ``backward``.
Answer = tuple[Tensor | None, ...] | None


class _Thread(threading.local):
    # The running backward's requests that it has not yielded yet. None outside such a backward.
    unyielded: list[Request] | None = None


thread = _Thread()


@dataclass(slots=True, eq=False, repr=False)
class Request:
    """One nested call, with its arguments checked."""

    # Where the nested backward starts.
    outputs: tuple[Place, ...]
    # One gradient for each output.
    gradients: tuple[Tensor, ...]
    # Where gradients are wanted. It is empty if they are wanted at every leaf.
    inputs: tuple[Place, ...]
    # Whether the graph keeps its saved tensors for another backward.
    retain_graph: bool
    # Whether the gradients get a graph of their own.
    create_graph: bool
    # True for ``backward``, which adds to ``.grad``, and False for ``grad``, which returns.
    accumulates: bool
    # Whether an input that the graph does not use gets None, and not an error.
    allow_unused: bool = False
    # Whether such an input gets zeros.
    materialize: bool = False
    # Whether a reentrant.Function may lie in the graph. Planning finds out.
    may_have_stops: bool = True

    def run(self, roots: tuple[Place, ...], gradients: tuple[Tensor, ...]) -> Answer:
        """Have torch's engine finish this request from the given roots."""
        return run_engine(
            roots, gradients, self.retain_graph, self.create_graph, self.inputs, True,
            self.accumulates,
        )  # fmt: skip

    def answer(self, results: Answer) -> Answer:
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


def _make_request(
    outputs: Places,
    gradients: GivenGradients,
    inputs: Places | None,
    retain_graph: bool | None,
    create_graph: bool,
    accumulates: bool,
) -> Request:
    if thread.unyielded is None:
        raise RuntimeError(
            "reentrant.grad and reentrant.backward make a request that only the backward of a "
            "reentrant.Function can yield. Elsewhere, call torch.autograd.grad or backward."
        )
    roots = _as_tuple(outputs, "outputs")
    complete = _complete(roots, gradients)
    targets = () if inputs is None else _as_tuple(inputs, "inputs")
    if inputs is not None and not targets:
        raise RuntimeError("inputs is empty. Name at least one tensor.")
    retain = bool(create_graph if retain_graph is None else retain_graph)
    request = Request(roots, complete, targets, retain, bool(create_graph), accumulates)
    thread.unyielded.append(request)
    return request


def zeros_at(place: Place | tuple[Node, int]) -> Tensor:
    """Zeros in the shape of a tensor, or of the gradient that an edge takes."""
    if isinstance(place, Tensor):
        return torch.zeros_like(place)
    metadata = input_metadata(place[0])[place[1]]
    return torch.zeros(metadata.shape, dtype=metadata.dtype, device=metadata.device)


def _as_tuple(values: Places, name: str) -> tuple[Place, ...]:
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


def _complete(outputs: tuple[Place, ...], gradients: GivenGradients) -> tuple[Tensor, ...]:
    """Check the given gradients, and fill in ones for scalar outputs.

    torch has a function for this, but it imports sympy, which overflows a low recursion limit.
    """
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
    outputs: Places,
    inputs: Places,
    grad_outputs: GivenGradients = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    allow_unused: bool | None = None,
    materialize_grads: bool = False,
) -> Request:
    """``torch.autograd.grad`` as a request. Yielding it gives a tuple with each input's gradient.

    Args:
        outputs: the tensors to differentiate.
        inputs: the tensors whose gradients are wanted.
        grad_outputs: the gradient of each output. A scalar output needs none.
        retain_graph: keep the graph for another request. The default is ``create_graph``.
        create_graph: make the gradients differentiable.
        allow_unused: give None, and not an error, for an input that no output depends on.
        materialize_grads: give zeros for such an input.

    Example, in the backward of a ``reentrant.Function``::

        (gx,) = yield reentrant.grad(y, x, g)
    """
    if materialize_grads and allow_unused is False:
        raise ValueError("materialize_grads=True needs allow_unused to be True or left out.")
    if inputs is None:
        raise TypeError("reentrant.grad needs inputs. To fill .grad, yield reentrant.backward.")
    request = _make_request(outputs, grad_outputs, inputs, retain_graph, create_graph, False)
    request.allow_unused, request.materialize = bool(allow_unused), materialize_grads
    return request


def backward(
    tensors: Places,
    grad_tensors: GivenGradients = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Places | None = None,
) -> Request:
    """``torch.autograd.backward`` as a request. Yielding it adds to the leaves' ``.grad``.

    Args:
        tensors: the tensors to differentiate.
        grad_tensors: the gradient of each. A scalar needs none.
        retain_graph: keep the graph for another request. The default is ``create_graph``.
        create_graph: make the gradients differentiable.
        inputs: add only to the ``.grad`` of these tensors.

    Example, in the backward of a ``reentrant.Function``::

        yield reentrant.backward(y, g)
        return x.grad
    """
    return _make_request(tensors, grad_tensors, inputs, retain_graph, create_graph, True)
