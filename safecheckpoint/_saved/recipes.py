"""The operators that are cheap enough to run again, one entry for each.

Each reads its operands once and does a few operations for each element, so it costs little beside a
matrix product. A recipe need not be right for every call of its operator: it is tried against the
real tensor before it is used, and a tensor that it does not match just stays. But it may not guess
a value, since a wrong one can match in the first step and not in a later one. To add an operator,
add its entry here and a case to tests/saved/test_recipes.py.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True, slots=True)
class Recipe:
    """How to repeat an operator, given its node of the autograd graph."""

    # Called with the operands, then the saved tensors, then the settings.
    run: Callable[..., Tensor]
    # The names of the differentiable arguments, in the order of the node's edges. Each is what the
    # node saved under that name, or else is traced along its edge.
    operands: Sequence[str] = ("self",)
    # The names of other tensors that the node saves.
    saved: Sequence[str] = ()
    # The names of its other arguments. "shape" and "dtype" are the result's. An "eps" that the node
    # does not record is that of the module which owns the operand "weight".
    settings: Sequence[str] = ()
    # Those of the tensors that may be None, if the node shows that they were.
    optional: Sequence[str] = ()


def _add(first: Tensor, second: Tensor, alpha: float) -> Tensor:
    return torch.add(first, second, alpha=alpha)


def _layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int], eps: float
) -> Tensor:
    return torch.native_layer_norm(x, shape, weight, bias, eps)[0]


def _rms_norm(x: Tensor, weight: Tensor | None, shape: Sequence[int], eps: float | None) -> Tensor:
    return torch.rms_norm(x, shape, weight, eps)


def _group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float
) -> Tensor:
    return torch.group_norm(x, groups, weight, bias, eps)


def _batch_norm(uses_cudnn: bool, *settings: str) -> Recipe:
    def run(
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor | None,
        variance: Tensor | None,
        training: bool,
        eps: float,
    ) -> Tensor:
        if training:  # The running statistics must not be updated again.
            mean = variance = None
        return torch.batch_norm(x, weight, bias, mean, variance, training, 0.0, eps, uses_cudnn)

    statistics = "running_mean", "running_var"
    return Recipe(run, _NORMED, statistics, settings, (*_AFFINE, *statistics))


def _dropout(x: Tensor, mask: Tensor, probability: float) -> Tensor:
    """The backward of dropout is the same product as its forward, in one kernel."""
    scale = 0.0 if probability == 1 else 1 / (1 - probability)
    return torch.ops.aten.native_dropout_backward(x, mask, scale)


_PAIR = "self", "other"
_AFFINE = "weight", "bias"
_NORMED = "input", *_AFFINE
_RESHAPE = Recipe(torch.reshape, settings=["shape"])

RECIPES = {
    "MulBackward0": Recipe(torch.mul, _PAIR),
    "MulBackward1": Recipe(torch.mul, settings=["other"]),
    "DivBackward0": Recipe(torch.div, _PAIR),
    "AddBackward0": Recipe(_add, _PAIR, settings=["alpha"]),
    "PowBackward0": Recipe(torch.pow, settings=["exponent"]),
    "SiluBackward0": Recipe(functional.silu),
    "GeluBackward0": Recipe(
        lambda x, how: functional.gelu(x, approximate=how), settings=["approximate"]
    ),
    "ReluBackward0": Recipe(torch.relu),
    "TanhBackward0": Recipe(torch.tanh),
    "SigmoidBackward0": Recipe(torch.sigmoid),
    "NativeDropoutBackward0": Recipe(_dropout, ["input"], ["result1"], ["p"]),
    "NativeLayerNormBackward0": Recipe(
        _layer_norm, _NORMED, settings=["normalized_shape", "eps"], optional=_AFFINE
    ),
    "FusedRmsNormBackward0": Recipe(
        _rms_norm, ["input", "weight"], settings=["normalized_shape", "eps"], optional=_AFFINE
    ),
    "NativeGroupNormBackward0": Recipe(
        _group_norm, _NORMED, settings=["group", "eps"], optional=_AFFINE
    ),
    "NativeBatchNormBackward0": _batch_norm(False, "training", "eps"),
    "CudnnBatchNormBackward0": _batch_norm(True, "training", "epsilon"),
    "ToCopyBackward0": Recipe(Tensor.to, settings=["dtype"]),
    "CloneBackward0": Recipe(lambda x: x.clone(memory_format=torch.contiguous_format)),
    "ViewBackward0": _RESHAPE,
    "UnsafeViewBackward0": _RESHAPE,
    "ExpandBackward0": Recipe(Tensor.expand, settings=["shape"]),
    "TransposeBackward0": Recipe(torch.transpose, settings=["dim0", "dim1"]),
    "PermuteBackward0": Recipe(torch.permute, settings=["dims"]),
}

# The operators whose result is in the memory of their first operand.
VIEWS = frozenset(
    {"ViewBackward0", "UnsafeViewBackward0", "ReshapeAliasBackward0", "AliasBackward0",
     "ExpandBackward0", "TBackward0", "TransposeBackward0", "PermuteBackward0", "SliceBackward0",
     "SelectBackward0", "SplitBackward0", "SplitWithSizesBackward0", "UnbindBackward0",
     "UnsqueezeBackward0", "SqueezeBackward0", "SqueezeBackward1", "SqueezeBackward2"}
)  # fmt: skip
