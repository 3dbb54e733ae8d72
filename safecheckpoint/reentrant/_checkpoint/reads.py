"""Watch a forward that records no graph, to learn what the graph would have told.

That is: which differentiable tensors it read, which results depend on them, and which of those
results it stored somewhere instead of returning them.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._torch.modes import function_modes, set_grad_enabled
from ..._torch.tensors import base_of, tree_map

# Their results depend on no values, or on none in a way that a gradient follows.
_CUTS = frozenset({"detach", "detach_", "empty_like", "zeros_like", "ones_like", "full_like",
                   "rand_like", "randn_like", "new_empty", "new_zeros", "new_ones", "new_full",
                   "new_tensor", "tensor"})  # fmt: skip
_VIEW_PROPERTIES = frozenset({"T", "mT", "H", "mH", "real", "imag"})
_BACKWARDS = (Tensor.backward, torch.autograd.backward)


def _flat(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from _flat(value)


def _cuts_graph(func: Any) -> bool:
    # How a compiled graph writes to a buffer. Its detach() and no_grad are gone by now, so only
    # the recompute can tell whether a gradient follows.
    if func is torch.ops.aten.copy_.default:
        return True
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        return getattr(func.__self__, "__name__", "") not in _VIEW_PROPERTIES
    return name in _CUTS


def is_differentiable(tensor: Tensor) -> bool:
    """A view made under no_grad claims to require grad, though nothing leads from it."""
    if not tensor.requires_grad:
        return False
    base = base_of(tensor)
    return base is None or not base.requires_grad or tensor.grad_fn is not None


class Reads(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.sources: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.results: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.sources_seen = 0
        self.called_backward = False
        # The user's own no_grad blocks switch gradients off once on entry and once on exit.
        self._in_no_grad = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling():
            self._note(func, args, kwargs, output)
        return output

    def _note(self, func: Any, args: Any, kwargs: Any, output: Any) -> None:
        if func is set_grad_enabled:
            self._in_no_grad = not self._in_no_grad
        self.called_backward = self.called_backward or func in _BACKWARDS
        results = list(_flat((args[0] if func is Tensor.__setitem__ else output,)))
        if not results or _cuts_graph(func):
            return
        name = getattr(func, "__name__", "")
        if name == "to" or name.endswith("_as"):  # the other tensor only lends its dtype or shape
            args, kwargs = args[:1], None
        depends = False
        for tensor in _flat((*args, *kwargs.values()) if kwargs else args):
            if id(tensor) in self.results:
                depends = True
            elif is_differentiable(tensor):
                self.sources_seen += id(tensor) not in self.sources
                self.sources[id(tensor)] = tensor
                depends = True
        if depends and not self._in_no_grad:
            for result in results:
                can_have_grad = result.is_floating_point() or result.is_complex()
                if can_have_grad and not is_differentiable(result):
                    self.results[id(result)] = result


class Substitute(TorchFunctionMode):
    """Give operators other tensors in place of some that the function holds on to."""

    def __init__(self, replacements: dict[int, Tensor]) -> None:
        super().__init__()
        self.replacements = replacements

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(lambda v: self.replacements.get(id(v), v), (args, kwargs))
        return func(*args, **(kwargs or {}))


def substituted(tensor: Tensor) -> Tensor:
    """What an operator would get for this tensor. ``Function.apply`` bypasses modes."""
    for mode in reversed(function_modes()):
        if isinstance(mode, Substitute):
            tensor = mode.replacements.get(id(tensor), tensor)
    return tensor
