"""What a node of the autograd graph tells about the tensors that it has saved."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

_PREFIX = "_raw_saved_"
# The names that torch's derivative formulas give to an operator's inputs. Its results have many
# other names, and some of those are workspaces that are only partly written.
_INPUT_NAMES = frozenset(
    {"self", "other", "input", "weight", "mat", "mat1", "mat2", "vec", "vec1", "vec2", "batch1",
     "batch2", "tensor", "tensor1", "tensor2", "condition", "mask", "index", "indices", "target",
     "query", "key", "value", "exponent", "end", "grid"}
)  # fmt: skip


@functools.cache
def saved_names(kind: type) -> tuple[str, ...]:
    """The names of the tensors that a built-in node can save."""
    if issubclass(kind, torch._C._FunctionBase):
        return ()
    return tuple(name.removeprefix(_PREFIX) for name in dir(kind) if name.startswith(_PREFIX))


def inputs_saved(node: object, count: int) -> int:
    """How many of the ``count`` tensors that a node has saved are sure to be its operator's inputs.

    They come first, because an operator saves its inputs before it runs and its results after.
    """
    kind: type = type(node)
    names = set(saved_names(kind))
    if names.isdisjoint(_INPUT_NAMES) or "noise" in names:  # RReLU fills its noise after saving it.
        return 0
    return count if names <= {*_INPUT_NAMES, "result"} else 1


def leaves_padding(node: object) -> bool:
    """Whether a node's operator leaves part of its result uninitialised."""
    return "GroupedMm" in type(node).__name__


def is_users_function(node: object) -> bool:
    """Whether a node runs a ``backward`` that someone wrote by hand."""
    function = getattr(node, "_forward_cls", None)
    return function is not None and not function.__module__.startswith("torch.")


def hand_back_originals(node: Any, originals: list[Tensor]) -> None:
    """Make ``ctx.saved_tensors`` give these very objects, as it does without hooks.

    Autograd wraps whatever an unpack hook returns in a new tensor, which has no attributes.
    """
    node.safecheckpoint_originals = originals
    if not isinstance(node, _GivesOriginals):
        kind = type(node)
        if "_safecheckpoint_cls" not in vars(kind):
            kind._safecheckpoint_cls = type(kind.__name__, (_GivesOriginals, kind), {})
        node.__class__ = kind._safecheckpoint_cls


class _GivesOriginals:
    __slots__ = ()  # Only then can a node change its class to one with this base.
    safecheckpoint_originals: list[Tensor]

    @property
    def saved_tensors(self) -> tuple[Tensor | None, ...]:
        originals = self.safecheckpoint_originals
        return tuple(
            next((original for original in originals if _is_alias(saved, original)), saved)
            for saved in super().saved_tensors  # type: ignore[misc]
        )


def _is_alias(saved: Tensor | None, original: Tensor) -> bool:
    if type(saved) is not Tensor or saved.grad_fn is not None or saved.layout is not torch.strided:
        return False
    is_alike = saved.requires_grad == original.requires_grad and saved.dtype == original.dtype
    return is_alike and _place(saved) == _place(original)


def _place(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()
