"""Which of some tensors a result depends on, if it is computed without a graph.

Being in reach is not enough. An edge to the last step's loss, which a closure may name and a block
may log, would run a backward that has already ended.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from ..._base.tensors import owner_of
from ..._torch.modes import no_grad_step, set_grad_enabled
from ...reentrant._checkpoint.reads import can_have_gradient, flat_tensors, operands_of


class Sources(TorchFunctionMode):
    def __init__(self, candidates: Iterable[Tensor]) -> None:
        super().__init__()
        self._candidates = {id(tensor): tensor for tensor in candidates}
        self._behind = WeakTensorKeyDictionary()  # the candidates' ids, for each result's memory
        self._read: set[int] = set()
        self._no_grad_blocks = 0

    def of(self, results: Iterable[Tensor]) -> list[Tensor]:
        found = self._ids_behind(results)
        return [tensor for key, tensor in self._candidates.items() if key in found]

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
        if func is set_grad_enabled:
            self._no_grad_blocks += no_grad_step() or 0
        results = flat_tensors((args[0] if func is Tensor.__setitem__ else output,))
        if self._no_grad_blocks or not (made := list(filter(can_have_gradient, results))):
            return output
        found = self._ids_behind(operands_of(func, args, kwargs))
        self._read |= found
        if "empty" in getattr(func, "__name__", ""):  # A kernel that we cannot see may fill it.
            found = self._read.copy()
        for tensor in made if found else ():
            is_written = bool(args) and tensor is args[0]
            self._behind[owner_of(tensor) if is_written else tensor] = found
        return output
