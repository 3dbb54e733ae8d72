"""Finding out whether a function reads certain tensors. It slows every operator, so it is rare.

A layer may keep its last attention map. To rewind that attribute, a record must hold the old map,
which the plain call would have freed. That is needed if the forward has read it, as with a KV
cache, and is waste if it has not.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._torch.tensors import tree_leaves

# The operators that read only the metadata of their first argument.
_ASKS_FOR_METADATA = frozenset(
    {"shape", "size", "dim", "ndim", "numel", "__len__", "dtype", "device", "requires_grad"}
)


class Reads(TorchFunctionMode):
    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()
        self.unread = set(map(id, tensors))

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if torch.compiler.is_compiling():  # Compiled code may read any tensor unseen.
            self.unread = set()
        elif self.unread:
            given = args[1:] if _name_of(func) in _ASKS_FOR_METADATA else args
            self.unread.difference_update(map(id, tree_leaves((given, kwargs))))
        return func(*args, **(kwargs or {}))


def _name_of(func: Callable[..., object]) -> str:
    name = getattr(func, "__name__", "")
    return getattr(getattr(func, "__self__", None), "__name__", "") if name == "__get__" else name
