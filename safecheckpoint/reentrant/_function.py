"""``reentrant.Function``: an autograd Function whose backward may yield nested calls."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd.function import FunctionMeta

from .._torch.compiler import never_compiled
from .._torch.engine import backward_retains_graph, extend_node_class
from ._executor import execute
from ._node import Node, describe_call, make_bridges, park


class _EngineEntry(Node):
    """What torch's engine calls when it reaches the node."""

    @never_compiled
    def apply(self, *gradients: Any) -> Any:
        if park(self, gradients):
            return (None,) * len(self.needs_input_grad)
        result = execute(self, gradients)
        if not backward_retains_graph():
            self.reentrant_payload = None
        return result

    def apply_boxed(self, gradients: list[Any]) -> Any:
        return self.apply(*gradients)


class _Meta(FunctionMeta):
    def __init__(cls, *args: Any) -> None:
        super().__init__(*args)
        extend_node_class(cls, _EngineEntry)


class Function(torch.autograd.Function, metaclass=_Meta):
    """A ``torch.autograd.Function`` whose ``backward`` may be a generator.

    Where it would call ``torch.autograd.grad`` or ``backward``, it yields ``reentrant.grad(...)``
    or ``reentrant.backward(...)``. The results are the same, and the stack does not grow.
    """

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        bridges = make_bridges((*args, *kwargs.values()))
        output = super().apply(*args, **kwargs)
        describe_call(args, output, bridges)
        return output
