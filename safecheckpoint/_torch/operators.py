"""What a built-in node of the autograd graph tells about the call of its operator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

_autograd: Any = torch._C._autograd
# Older releases, such as 2.6, show a saved tensor only by unpacking it.
SHOWS_PACKED = hasattr(_autograd.SavedTensor, "data")


def operator_of(node: object) -> str:
    """The node's name, such as ``MulBackward0``. It is empty for a custom Function."""
    return "" if isinstance(node, torch._C._FunctionBase) else type(node).__name__


def packed_by(node: object, name: str, kind: type[T]) -> T | float | None:
    """The tensor that a node saved under this name, if a pack hook has made a ``kind`` of it.

    A Python number, as in ``x * 0.5``, passes no hook. It is returned as a number.
    """
    saved = getattr(node, f"_raw_saved_{name}", None) if SHOWS_PACKED else None
    if saved is None:
        return None
    data = saved.data
    if saved.unpack_hook is not None:
        return data if isinstance(data, kind) else None
    return data.item() if type(data) is Tensor and data.is_cpu and not data.dim() else None


def was_given_none(node: object, name: str) -> bool:
    """Whether a node shows that an optional tensor, which it would have saved, was left out."""
    saved = getattr(node, f"_raw_saved_{name}", None) if SHOWS_PACKED else None
    return saved is not None and saved.unpack_hook is None and saved.data is None


def setting_of(node: object, name: str) -> Any:
    """An argument that is not a tensor. A node shows a negative integer as an unsigned one."""
    return _signed(getattr(node, f"_saved_{name}"))


def _signed(value: object) -> object:
    if isinstance(value, tuple):
        return tuple(map(_signed, value))
    return value - 2**64 if isinstance(value, int) and value >= 2**63 else value


def result_count(node: Any) -> int:
    """How many differentiable results its operator has."""
    return len(node._input_metadata)


def result_dtype(node: Any) -> torch.dtype:
    return node._input_metadata[0].dtype


def result_shape(node: Any, index: int = 0) -> Sequence[int]:
    """Empty for a nested tensor, whose sizes are not numbers, and where there is no such result."""
    results = () if node is None else node._input_metadata
    if index >= len(results) or results[index].is_nested_tensor:
        return ()
    return results[index].shape
