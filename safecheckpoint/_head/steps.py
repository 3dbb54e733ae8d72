"""The operators that leave logits deferred: those that treat each row alone and keep it whole."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .._torch.tensors import tree_leaves
from .formula import Formula


def functions_named(names: str) -> set[object]:
    """As ``__torch_function__`` is given them: torch's functions, methods and properties."""
    found = [getattr(owner, name, None) for name in names.split() for owner in (torch, Tensor)]
    return {each if callable(each) else getattr(each, "__get__", None) for each in found} - {None}


_CASTS = functions_named("to type float double half bfloat16")
_ARITHMETIC = functions_named(
    "add sub mul div true_divide neg tanh sigmoid clamp clip clone "
    "__add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __neg__"
)
_RESHAPES = functions_named("view reshape flatten unflatten squeeze unsqueeze contiguous")
_VIEWS = functions_named("__getitem__ narrow transpose swapaxes permute movedim mT")
_CONSTANTS = (int, float, slice, str, torch.dtype, torch.device, torch.memory_format, type(...))


class Plan(NamedTuple):
    """All that is known of deferred logits."""

    formula: Formula
    layout: Tensor  # on the meta device, with the shape, strides and dtype of the real ones
    is_rearranged: bool = False  # whether the rows may have left the order of the hidden states


@dataclass(frozen=True, slots=True)
class Step:
    """A call whose first arguments are logits. It does not hold those."""

    function: Callable[..., Tensor]
    constants: Sequence[object]
    keywords: Mapping[str, object]

    def __call__(self, *logits: Tensor) -> Tensor:
        return self.function(*logits, *self.constants, **self.keywords)

    def plan(self, inputs: Sequence[Plan]) -> Plan | None:
        """The plan of the result, if that can be deferred. A step that changes nothing returns its
        input's plan itself."""
        if not _are_constant(tree_leaves([list(self.constants), dict(self.keywords)])):
            return None
        if self.function in _ARITHMETIC or self.function in _CASTS:
            return self._pointwise(inputs)
        if len(inputs) == 1 and self.function in _RESHAPES:
            return self._reshaped(inputs[0])
        if len(inputs) == 1 and self.function in _VIEWS:
            return self._viewed(inputs[0])
        return None

    def _pointwise(self, inputs: Sequence[Plan]) -> Plan | None:
        first, formulas = inputs[0], [each.formula for each in inputs]
        if len(inputs) > 1 and (
            self.function in _CASTS
            or any(each.is_rearranged or each.layout.shape != first.layout.shape for each in inputs)
        ):
            return None
        device = first.formula.rows.device
        probes = [torch.empty(0, dtype=each.layout.dtype, device=device) for each in inputs]
        result = self(*probes) if "memory_format" not in self.keywords else None
        if result is probes[0]:
            return first
        if not (isinstance(result, Tensor) and result.is_floating_point()):
            return None
        if result.device != device:
            return None
        # The function outlives the operands, so it may not refer to the formulas.
        shares = [(formula.combine, len(formula.products)) for formula in formulas]

        def combine(parts: Sequence[Tensor]) -> Tensor:
            rest = iter(parts)
            return self(*(inner([next(rest) for _ in range(count)]) for inner, count in shares))

        operands = [operand for formula in formulas for operand in formula.operands]
        formula = Formula(operands, combine, first.formula.rows, first.formula.axis)
        return Plan(formula, first.layout.to(result.dtype, copy=True), first.is_rearranged)

    def _reshaped(self, plan: Plan) -> Plan | None:
        (operands, combine, rows, axis), before = plan.formula, plan.layout
        if (after := self(before)) is before:
            return plan
        if after.dtype != before.dtype:
            return None
        if after.shape != before.shape:
            if axis != rows.dim() or after.shape[-1:] != before.shape[-1:]:
                return None
            rows, axis = rows.reshape(after.shape[:-1]), after.dim() - 1
        return Plan(Formula(operands, combine, rows, axis), after, plan.is_rearranged)

    def _viewed(self, plan: Plan) -> Plan | None:
        """The same view is taken of the row numbers, repeated along the classes with stride 0."""
        (operands, combine, rows, axis), before = plan.formula, plan.layout
        # A list or a bool as an index would copy them, and so take more memory than the logits.
        indices = self.constants[0] if self.function is Tensor.__getitem__ else ()
        if any(isinstance(each, (list, tuple, bool)) for each in _as_tuple(indices)):
            return None
        numbers = self(rows.unsqueeze(axis).expand(before.shape))
        for dim, (size, stride) in enumerate(zip(numbers.shape, numbers.stride(), strict=True)):
            if (size, stride) == (before.shape[axis], 0):
                formula = Formula(operands, combine, numbers.select(dim, 0), dim)
                return Plan(formula, self(before), is_rearranged=True)
        return None


def _as_tuple(value: object) -> tuple[object, ...]:
    return value if isinstance(value, tuple) else (value,)


def _are_constant(values: Iterable[object]) -> bool:
    """A tensor could change before the step is run, also as the bound of a slice."""
    return all(
        _are_constant([value.start, value.stop, value.step])
        if isinstance(value, slice)
        else value is None or isinstance(value, (*_CONSTANTS, torch.Size))
        for value in values
    )
