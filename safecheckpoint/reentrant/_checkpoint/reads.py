"""Watch a forward that records no graph, to learn what the graph would have told.

A function mode sees each operator. It notes the differentiable tensors that are read, the results
that depend on them, and the *constants*, which are sure not to. It cannot see into compiled code,
TorchScript or a custom Function, so what comes out of those is unknown, and is never a constant.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._base.tensors import owner_of
from ..._torch.modes import function_modes, is_inside_function, no_grad_step, set_grad_enabled
from ..._torch.tensors import base_of, tree_map

_Operator = Callable[..., object]
_Keywords = Mapping[str, object] | None

# The operators through which no gradient flows from an argument to the result.
_CUTS = frozenset({"detach", "detach_", "empty_like", "zeros_like", "ones_like", "full_like",
                   "rand_like", "randn_like", "new_empty", "new_zeros", "new_ones", "new_full",
                   "new_tensor", "tensor"})  # fmt: skip
_VIEW_PROPERTIES = frozenset({"T", "mT", "H", "mH", "real", "imag"})
_BACKWARDS = (Tensor.backward, torch.autograd.backward)


def flat_tensors(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from flat_tensors(value)


def operands_of(func: _Operator, args: Sequence[object], kwargs: _Keywords) -> list[Tensor]:
    """The tensor arguments to which the operator would pass a gradient."""
    name = getattr(func, "__name__", "")
    if name == "to" or name.endswith("_as"):  # The other tensor only lends its dtype or shape.
        args, kwargs = args[:1], None
    return [] if _cuts_graph(func, name) else list(flat_tensors((*args, *(kwargs or {}).values())))


def results_of(func: _Operator, args: Sequence[object], output: object) -> list[Tensor]:
    """The tensors that the operator has made or written, and that can have a gradient."""
    results = flat_tensors((args[0] if func is Tensor.__setitem__ else output,))
    return list(filter(can_have_gradient, results))


def _cuts_graph(func: _Operator, name: str) -> bool:
    if name in ("__get__", "__set__"):
        return getattr(getattr(func, "__self__", None), "__name__", "") not in _VIEW_PROPERTIES
    return name in _CUTS


def can_have_gradient(tensor: Tensor) -> bool:
    return (tensor.is_floating_point() or tensor.is_complex()) and not tensor.is_inference()


def is_differentiable(tensor: Tensor) -> bool:
    """A view made under no_grad claims to require grad, though nothing leads from it."""
    if not tensor.requires_grad:
        return False
    base = base_of(tensor)
    return base is None or not base.requires_grad or tensor.grad_fn is not None


class Reads(TorchFunctionMode):
    def __init__(self, existing: Container[int]) -> None:
        super().__init__()
        self.existing = existing  # the ids of the tensors that were there before the forward
        self.sources: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.results: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._constants: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._overwritten: set[int] = set()  # the ids of former constants
        self.sources_seen = 0  # counts the sources, including those that have died since
        self.called_backward = self.met_unknown = self.met_function = False
        self._no_grad_blocks = 0  # the function's own no_grad blocks that are open
        # Whether the function used set_grad_enabled, whose argument may differ once gradients are
        # on.
        self._mode_is_unknown = False

    def is_constant(self, tensor: Tensor) -> bool:
        # A view of a constant stops being constant once other values are written into its base.
        return id(tensor) in self._constants and id(owner_of(tensor)) not in self._overwritten

    def is_known(self, tensor: Tensor) -> bool:
        return id(tensor) in self.results or self.is_constant(tensor)

    def __torch_function__(
        self, func: _Operator, types: object, args: Sequence[object] = (), kwargs: _Keywords = None
    ) -> object:
        output = func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling():
            self._note(func, args, kwargs, output)
        return output

    def _note(
        self, func: _Operator, args: Sequence[object], kwargs: _Keywords, output: object
    ) -> None:
        if func is set_grad_enabled:
            step = no_grad_step()
            self._no_grad_blocks += step or 0
            self._mode_is_unknown |= step is None and not torch.is_grad_enabled()
        self.called_backward = self.called_backward or func in _BACKWARDS
        self.met_function = self.met_function or is_inside_function()
        if not (made := results_of(func, args, output)):
            return
        name = getattr(func, "__name__", "")
        depends, is_unknown = self._look_at(operands_of(func, args, kwargs))
        if self._no_grad_blocks:
            depends = is_unknown = False
        elif func is torch.ops.aten.copy_.default or (depends and self._mode_is_unknown):
            # aten.copy_ is how a compiled graph writes to a buffer. Its detach() and no_grad are
            # gone by now, so only the recompute can tell whether a gradient follows.
            depends, is_unknown = False, True
        # A kernel that we cannot see may yet fill an empty tensor.
        is_unknown = is_unknown or is_inside_function() or "empty" in name
        for tensor in made:
            is_in_place = bool(args) and tensor is args[0] and not is_differentiable(tensor)
            if not (depends or is_unknown):
                if not is_in_place:
                    self._constants[id(tensor)] = tensor
                    self._overwritten.discard(id(tensor))
                continue
            # A write through a view changes the tensor that it is a view of.
            is_write = is_in_place and (name.endswith("_") or name.endswith("_.default"))
            for each in (tensor, owner_of(tensor)) if is_write else (tensor,):
                if self._constants.pop(id(each), None) is not None:
                    self._overwritten.add(id(each))
                if depends and not is_differentiable(each):
                    self.results[id(each)] = each

    def _look_at(self, inputs: list[Tensor]) -> tuple[bool, bool]:
        """Whether any of an operator's inputs needs a gradient, and whether any is unknown."""
        depends = is_unknown = False
        for tensor in inputs:
            key = id(tensor)
            if key in self.results:
                depends = True
            elif is_differentiable(tensor):
                self.sources_seen += key not in self.sources
                self.sources[key] = tensor
                # Optimised TorchScript builds a graph even with gradients off.
                self.met_unknown |= key not in self.existing and tensor.grad_fn is not None
                depends = True
            elif key not in self.existing and can_have_gradient(tensor):
                is_unknown |= not self.is_constant(tensor)
        self.met_unknown |= is_unknown
        return depends, is_unknown


class Substitute(TorchFunctionMode):
    """Give operators other tensors in place of some that the function holds on to."""

    def __init__(self, replacements: dict[int, Tensor]) -> None:
        super().__init__()
        self.replacements = replacements

    def __torch_function__(
        self, func: _Operator, types: object, args: Sequence[object] = (), kwargs: _Keywords = None
    ) -> object:
        args, kwargs = tree_map(lambda v: self.replacements.get(id(v), v), (args, kwargs))
        return func(*args, **(kwargs or {}))


def substituted(tensor: Tensor) -> Tensor:
    """What an operator would get for this tensor. ``Function.apply`` bypasses modes."""
    for mode in reversed(function_modes()):
        if isinstance(mode, Substitute):
            tensor = mode.replacements.get(id(tensor), tensor)
    return tensor
