"""Which of some tensors a result depends on, if it is computed without a graph.

A tensor must not get an edge merely because the callable can reach it. A block may log the last
step's loss from its closure, and an edge to that loss would run a backward that has already ended.
"""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from ..._base.objects import is_a
from ..._base.tensors import owner_of
from ..._torch.modes import function_modes, no_grad_step, set_grad_enabled
from ...reentrant._checkpoint.reads import flat_tensors, operands_of, results_of


def telling_sources(mark_non_differentiable: Callable[..., None]) -> Callable[..., None]:
    """Wrap that method of a Function's ``ctx``. It is no operator, so no mode would hear of it."""

    @functools.wraps(mark_non_differentiable)
    def mark(ctx: object, *results: Tensor) -> None:
        mark_non_differentiable(ctx, *results)
        for mode in () if torch.compiler.is_compiling() else function_modes():
            if isinstance(mode, Sources):
                mode.forget(flat_tensors(results))

    return mark


class Sources(TorchFunctionMode):
    def __init__(self, candidates: Iterable[Tensor]) -> None:
        super().__init__()
        self._candidates = {id(tensor): tensor for tensor in candidates}
        # For each result's memory, the ids of the candidates that it depends on.
        self._behind = WeakTensorKeyDictionary()
        # The ids of the candidates behind any tensor whose ``data_ptr()`` a Function has taken, as
        # for a custom kernel. Every result is assumed to depend on them.
        self._in_kernels: set[int] = set()
        self._no_grad_blocks = 0

    def run(self, function: Callable[[], object]) -> object:
        with self:
            return function()

    def of(self, results: Iterable[Tensor]) -> list[Tensor]:
        found = self._ids_behind(results) | self._in_kernels
        return [tensor for key, tensor in self._candidates.items() if key in found]

    def forget(self, results: Iterable[Tensor]) -> None:
        for tensor in results:
            self._behind.pop(tensor, None)

    def _ids_behind(self, tensors: Iterable[Tensor]) -> set[int]:
        found: set[int] = set()
        for tensor in tensors:
            if id(tensor) in self._candidates:
                found.add(id(tensor))
            found.update(self._behind.get(tensor, ()), self._behind.get(owner_of(tensor), ()))
        return found

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        output = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling():
            return output
        if func is set_grad_enabled and not self._is_inside_another_function():
            self._no_grad_blocks += no_grad_step(counts_any_block=True) or 0
        if self._no_grad_blocks:
            return output
        if func is Tensor.data_ptr and self._is_inside_another_function():
            self._in_kernels |= self._ids_behind(flat_tensors(args))
        elif func is Tensor.detach_:
            self.forget(flat_tensors(args))
        made = results_of(func, args, output)
        if made and (found := self._ids_behind(operands_of(func, args, kwargs))):
            for tensor in made:
                is_written = bool(args) and tensor is args[0]
                self._behind[owner_of(tensor) if is_written else tensor] = found
        return output

    def _is_inside_another_function(self) -> bool:
        """Whether the callable is inside the forward of another autograd Function.

        That Function has its own backward, so what it computes under ``no_grad`` still has
        gradients.
        """
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_code is Sources.run.__code__:
                break
            code = frame.f_code
            first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
            if is_a(first, FunctionCtx):
                return True
        return False
