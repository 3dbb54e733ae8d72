"""What a node of the autograd graph tells about the tensors that it has saved."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

_PREFIX = "_raw_saved_"
# The Functions in ``_tiles`` save only their inputs, and read all of their elements.
_TILES = "safecheckpoint._tiles."
# The names that torch's derivative formulas give to an operator's inputs. Its results have many
# other names, and some of those are workspaces that are only partly written.
_INPUT_NAMES = frozenset(
    {"self", "other", "input", "weight", "mat", "mat1", "mat2", "vec", "vec1", "vec2", "batch1",
     "batch2", "tensor", "tensor1", "tensor2", "condition", "mask", "index", "indices", "target",
     "query", "key", "value", "exponent", "end", "grid", "bias", "pos_weight", "min", "max",
     "source", "src", "x1", "x2", "real", "imag", "scale", "zero_point", "offsets", "log_probs",
     "targets", "input_lengths", "target_lengths", "offs"}
)  # fmt: skip
# The operators that are known to write every element of the results that they save.
_FILLING = "LayerNorm", "GroupNorm", "RmsNorm", "MaxPool", "Dropout"


@functools.cache
def saved_names(kind: type) -> tuple[str, ...]:
    """The names of the tensors that a built-in node can save."""
    if issubclass(kind, torch._C._FunctionBase):
        return ()
    return tuple(name.removeprefix(_PREFIX) for name in dir(kind) if name.startswith(_PREFIX))


def inputs_saved(node: object, count: int) -> int:
    """How many of the ``count`` tensors that a node has saved are sure to be its operator's inputs.

    The inputs come first, because an operator saves its inputs before it runs and its results
    after.
    """
    if _is_of_tiles(node):
        return count
    kind: type = type(node)
    names = set(saved_names(kind))
    if names.isdisjoint(_INPUT_NAMES) or not is_understood(node):
        return 0
    results = names - _INPUT_NAMES - {"result"}
    if not all(name.startswith(("result", "total_weight")) for name in results):
        return 1  # An unknown name may be an input that changes, as running statistics do.
    return max(count - len(results), 1)


def saves_too_early(node: object) -> bool:
    """Whether the node saves a tensor before writing it, as RReLU does with its noise."""
    kind: type = type(node)
    return "noise" in saved_names(kind)


def is_understood(node: object) -> bool:
    """Whether a node is a built-in operator's, whose saves are complete when it makes the last."""
    kind: type = type(node)
    return (bool(saved_names(kind)) and not saves_too_early(node)) or _is_of_tiles(node)


def _is_of_tiles(node: object) -> bool:
    return is_custom(node) and getattr(node, "_forward_cls", type).__module__.startswith(_TILES)


def fills_its_saves(node: object) -> bool:
    """Whether all that a node has saved can be compared, as none of it is scratch."""
    return is_understood(node) and any(part in type(node).__name__ for part in _FILLING)


def is_custom(node: object) -> bool:
    """Whether a node is an autograd Function's, written by hand or by the compiler."""
    return isinstance(node, torch._C._FunctionBase)


def is_users_function(node: object) -> bool:
    """Whether a node runs a ``backward`` that someone wrote by hand."""
    function = getattr(node, "_forward_cls", None)
    return function is not None and not function.__module__.startswith(("torch.", _TILES))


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
