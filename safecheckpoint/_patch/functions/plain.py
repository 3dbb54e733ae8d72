"""A library's checkpoint with checkpointing off, for comparing runs.

Only the Function's forward knows how to call the callable and what to return. So that runs as an
ordinary function, and autograd records the callable's graph in place of the Function's node.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, FunctionCtx

from ..._base.errors import Site
from ..._base.tensors import tensors_in
from ..._route import note_plain
from ..._torch.tensors import is_parameter
from .stand_in import StandIn


class NotPlain(Exception):
    """The forward has cut an input off from its graph. The callable has not run."""


def run_plain(cls: type[Function], args: Sequence[Any], position: int) -> object:
    """``args[position]`` is the callable."""
    function: Callable[..., object] = args[position]
    # The forward gets copies, since it may empty its inputs and count on its backward to fill them.
    given = [arg.clone() if _is_activation(arg) else arg for arg in args]
    originals = dict(zip(map(id, given), args, strict=True))
    known = {*originals, *map(id, tensors_in(args))}
    had_gradient: list[bool] = []  # for each call so far

    def run(*inputs: object, **kwargs: object) -> object:
        floats = filter(_is_activation, (*inputs, *kwargs.values()))
        if not had_gradient and not known.issuperset(map(id, floats)):
            raise NotPlain
        inputs = tuple(originals.get(id(value), value) for value in inputs)
        kwargs = {key: originals.get(id(value), value) for key, value in kwargs.items()}
        with torch.enable_grad():
            output = function(*inputs, **kwargs)
        had_gradient.append(_has_gradient(output))
        return output

    given[position] = StandIn(function, run)
    context: Any = FunctionCtx()
    context.needs_input_grad = tuple(isinstance(a, Tensor) and a.requires_grad for a in args)
    takes_context = cls.setup_context is Function.setup_context
    result = cls.forward(context, *given) if takes_context else cls.forward(*given)
    if any(had_gradient) and not _has_gradient(result):
        raise Site.of_call(function).error(
            "it cannot be run with checkpointing off",
            f"the forward of {cls.__name__} detaches its results",
            "compare with a run in which the library's own checkpointing is switched off",
        )
    note_plain(function)
    return result


def _is_activation(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and not is_parameter(value)


def _has_gradient(value: object) -> bool:
    return any(tensor.requires_grad for tensor in tensors_in(value))
