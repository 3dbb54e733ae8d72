"""Finding out whether a function reads certain tensors. It slows every operator, so it is rare."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence

import torch
from torch.overrides import TorchFunctionMode

from .._torch.tensors import tree_leaves

# These ask their first argument only for its shape, its dtype or its device.
_ASKS_FOR_METADATA = frozenset(
    {"shape", "size", "dim", "ndim", "numel", "nelement", "__len__", "dtype", "element_size",
     "is_floating_point", "device", "is_cpu", "is_cuda", "requires_grad", "new_empty", "new_zeros",
     "new_ones", "new_full", "new_tensor", "zeros_like", "ones_like", "empty_like", "full_like",
     "stride", "is_contiguous", "nbytes", "is_meta", "layout", "grad", "grad_fn", "is_leaf",
     "requires_grad_", "requires_grad=", "record_stream"}
)  # fmt: skip
# And these ask their second.
_TAKES_METADATA = frozenset({"to", "type_as", "view_as", "expand_as", "reshape_as"})


class Spy(TorchFunctionMode):
    def __init__(self, ids: Container[int]) -> None:
        super().__init__()
        self._ids = ids
        self.read: set[int] = set()  # the ids of those whose values an operator was given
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
            given = tree_leaves((with_values(func, args), kwargs))
            self.read.update(id(value) for value in given if id(value) in self._ids)
        return func(*args, **(kwargs or {}))

    def may_have_read(self, key: int) -> bool:
        return self.was_blind or key in self.read


def name_of(func: Callable[..., object]) -> str:
    """A property has its own name when it is read, and that with ``=`` when it is set."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        return getattr(getattr(func, "__self__", None), "__name__", "") + "=" * (name == "__set__")
    return name


def with_values(func: Callable[..., object], args: Sequence[object]) -> Sequence[object]:
    """Those of an operator's arguments whose values it may read."""
    name = name_of(func)
    if name in _ASKS_FOR_METADATA:
        return args[1:]
    return args[:1] if name in _TAKES_METADATA else args
