"""Find a model's output layer, and run it so that its logits are deferred.

The layer's own code runs once, as written, and only its widening calls of ``linear`` are put off.
So hooks, parametrizations and an adapter's dropout need no care of their own.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .._base.errors import Site
from .._route import routing
from .._torch.checkpoints import is_inside_checkpoint
from .._torch.compiler import is_tracing, never_compiled
from .._torch.modes import active_transform
from .._torch.sharding import is_sharded
from .family import REAL, Family
from .formula import Product, autocast_dtype
from .logits import defer

# TorchScript is being taken out of torch.
_is_jit_tracing: Callable[[], bool] = getattr(torch.jit, "is_tracing", lambda: False)


def find_head(model: nn.Module, blocks: Collection[nn.Module]) -> nn.Module:
    """The widest linear layer outside the blocks, and the last among equals."""
    layers = list(_widening_layers(model, blocks))
    if not layers:
        raise ValueError(
            f"apply found no output layer in this {type(model).__name__}: outside its blocks, no "
            "linear layer has more outputs than inputs. Pass the module that makes the logits as "
            "head, or leave head out."
        )
    return max(reversed(layers), key=lambda found: found[0])[1]


def _widening_layers(
    module: nn.Module, blocks: Collection[nn.Module]
) -> Iterator[tuple[int, nn.Module]]:
    # An adapter has these attributes too, and stands for the layers inside it.
    inputs, outputs = (getattr(module, name, None) for name in ("in_features", "out_features"))
    is_layer = isinstance(module, nn.Linear) or any(
        isinstance(child, nn.Linear) and child.out_features == outputs
        for child in module.children()
    )
    if is_layer and isinstance(inputs, int) and isinstance(outputs, int):
        if outputs > inputs:
            yield outputs, module
    elif module not in blocks:
        for child in module.children():
            yield from _widening_layers(child, blocks)


@never_compiled
def run_head(
    head: nn.Module,
    forward: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> object:
    """``forward(*args, **kwargs)``, with gradients on."""
    # Runs that are being compared have to agree in every bit.
    if is_tracing() or _is_jit_tracing() or routing.forced is not None or active_transform():
        return forward(*args, **kwargs)
    family = Family(Site.of_call(head))
    if is_inside_checkpoint():
        family.note(REAL, "it ran inside a checkpoint")
        return forward(*args, **kwargs)
    with _Deferring(family, copies_weights=is_sharded(head)) as mode:
        output = forward(*args, **kwargs)
    if not mode.has_deferred:
        family.note(REAL, mode.why_not)
    return output


class _Deferring(TorchFunctionMode):
    def __init__(self, family: Family, copies_weights: bool) -> None:
        super().__init__()
        self.family, self.copies_weights, self.has_deferred = family, copies_weights, False
        self.why_not = "it made no widening call of linear on ordinary tensors that need a gradient"

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if function is functional.linear and (logits := self._linear(*args, **kwargs)) is not None:
            self.has_deferred = True
            return logits
        return function(*args, **kwargs)

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        """None leaves the call to torch, also so that it can refuse operands that do not fit."""
        operands = [input, weight] if bias is None else [input, weight, bias]
        if not (
            torch.is_grad_enabled()
            and all(_is_ordinary(each) and each.device == input.device for each in operands)
            and any(each.requires_grad for each in operands)
            and input.dim() >= weight.dim() == 2
            and len(weight) > weight.shape[1] == input.shape[-1]
            and input.numel() > 0
            and (bias is None or bias.shape == weight.shape[:1])
            and len({_dtype_in_linear(each) for each in operands}) == 1
            and not is_inside_checkpoint()
        ):
            return None
        # The loss holds three numbers for each logit. Deferring may hold one for each weight.
        tokens, width = input.numel() // input.shape[-1], input.shape[-1]
        if weight.requires_grad and 3 * tokens < width:
            self.why_not = "with so few tokens they are smaller than the layer's weight"
            return None
        dtype, copy = _dtype_in_linear(input), self.copies_weights
        product = Product(
            input.reshape(-1, input.shape[-1]).to(dtype),
            weight.to(dtype, copy=copy),
            None if bias is None else bias.to(dtype, copy=copy),
        )
        return defer(self.family, product, input.shape[:-1])


def _is_ordinary(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout is torch.strided
        and tensor.is_floating_point()
        and not (tensor.is_nested or tensor.is_meta or tensor.is_inference())
    )


def _dtype_in_linear(tensor: Tensor) -> torch.dtype:
    lower = None if tensor.dtype is torch.float64 else autocast_dtype(tensor.device)
    return lower or tensor.dtype
