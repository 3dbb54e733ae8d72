"""Finding out whether a function reads certain tensors. It slows every operator, so it is rare."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence

import torch
from torch.overrides import TorchFunctionMode

from .._torch.tensors import tree_leaves


class Spy(TorchFunctionMode):
    def __init__(self, ids: Container[int]) -> None:
        super().__init__()
        self._ids = ids
        self.read: set[int] = set()  # the ids that an operator was given
        self.was_blind = False  # whether compiled code ran, which may have read any of them

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if torch.compiler.is_compiling():
            self.was_blind = True
        else:
            self.read.update(id(v) for v in tree_leaves((args, kwargs)) if id(v) in self._ids)
        return func(*args, **(kwargs or {}))

    def may_have_read(self, key: int) -> bool:
        return self.was_blind or key in self.read
