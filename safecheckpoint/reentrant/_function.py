"""``reentrant.Function``: an autograd Function whose backward may yield nested calls.

torch's engine expects gradients from a backward, and would get a generator. So the metaclass gives
the Function's graph nodes another ``apply``, which starts the executor on that generator.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionMeta

from .._torch.compiler import never_compiled
from .._torch.engine import backward_retains_graph, extend_node_class
from ._decorators import hold_decorated_settings
from ._executor.loop import execute
from ._executor.node import GeneratorNode, describe_call, make_bridges, park


class _EngineEntry(GeneratorNode):
    """What torch's engine calls when it reaches the node."""

    @never_compiled
    def apply(self, *gradients: Tensor | None) -> object:
        if park(self, gradients):
            return (None,) * len(self.needs_input_grad)
        result = execute(self, gradients)
        if not backward_retains_graph():
            self.reentrant_payload = None
        return result

    def apply_boxed(self, gradients: list[Tensor | None]) -> object:
        """Newer releases call this for a Function that takes its gradients as one list."""
        return self.apply(*gradients)


class _Meta(FunctionMeta):
    def __init__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, object]) -> None:
        super().__init__(name, bases, namespace)
        hold_decorated_settings(namespace.get("backward", namespace.get("vjp")))
        extend_node_class(cls, _EngineEntry)


class Function(torch.autograd.Function, metaclass=_Meta):
    """A ``torch.autograd.Function`` whose ``backward`` may be a generator.

    Where it would call ``torch.autograd.grad`` or ``backward``, it yields ``reentrant.grad(...)``
    or ``reentrant.backward(...)``. The results are the same, and the stack does not grow.

    Example:
        >>> class Recompute(reentrant.Function):
        ...     @staticmethod
        ...     def forward(ctx, x):
        ...         ctx.save_for_backward(x)
        ...         return block(x)
        ...
        ...     @staticmethod
        ...     def backward(ctx, g):
        ...         x = ctx.saved_tensors[0].detach().requires_grad_()
        ...         with torch.enable_grad():
        ...             y = block(x)
        ...         (gx,) = yield reentrant.grad(y, x, g)
        ...         return gx
    """

    @classmethod
    def apply(cls, *args: object, **kwargs: object) -> Any:
        bridges = make_bridges((*args, *kwargs.values()))
        output = super().apply(*args, **kwargs)
        describe_call(args, output, bridges)
        return output
