"""Find the layers whose results are wide: a model's output layer, and the first ones of an MLP."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from torch import Tensor, nn

_ATTENTION = re.compile("attention|attn", re.IGNORECASE)


def find_head(model: nn.Module, blocks: Collection[nn.Module]) -> nn.Module | None:
    """The widest linear layer outside the blocks, and the last among equals."""
    layers = _linear_layers(model, blocks)
    widening = {layer: outputs for layer, inputs, outputs in layers if outputs > inputs}
    return max(reversed(widening), key=widening.__getitem__, default=None)


def vocabularies_of(model: nn.Module) -> set[int]:
    return {part.num_embeddings for part in model.modules() if isinstance(part, nn.Embedding)}


def find_mlp_layers(block: nn.Module) -> list[nn.Module]:
    """The layers that at least double the width, which another layer then takes down again.

    A fused gate has twice as many outputs as that other one takes.
    Attention mixes the rows, so its projections would always have to be made real.
    A bottleneck, such as a small expert, narrows first, and widens only to the block's own width.
    """
    mixing = {part for part in block.modules() if _ATTENTION.search(type(part).__name__)}
    layers = list(_linear_layers(block, mixing - {block}))
    narrowed = {inputs for _, inputs, outputs in layers if outputs < inputs}
    sizes = [(inputs, outputs) for _, inputs, outputs in layers]
    return [
        layer
        for layer, inputs, outputs in layers
        if outputs >= 2 * inputs and narrowed & {outputs, outputs / 2} and layer is not block
        if (outputs, inputs) not in sizes[: sizes.index((inputs, outputs))]
    ]


def _linear_layers(
    module: nn.Module, skipped: Collection[nn.Module]
) -> Iterator[tuple[nn.Module, int, int]]:
    """Each with its numbers of inputs and outputs."""
    if (sizes := _sizes_of(module)) is not None:
        yield module, *sizes
    elif module not in skipped:
        for child in module.children():
            yield from _linear_layers(child, skipped)


def _sizes_of(module: nn.Module) -> tuple[int, int] | None:
    # An adapter has these attributes too, and stands for the layers inside it.
    inputs, outputs = (getattr(module, name, None) for name in ("in_features", "out_features"))
    is_layer = isinstance(module, nn.Linear) or any(
        (sizes := _sizes_of(child)) and sizes[1] == outputs
        for child in module.children()
        if outputs is not None
    )
    if is_layer and isinstance(inputs, int) and isinstance(outputs, int):
        return inputs, outputs
    # A layer that stores its weight transposed, for ``addmm``
    own: dict[str, Tensor] = dict(module.named_parameters(recurse=False))
    if own.keys() == {"weight", "bias"} and not any(map(nn.parameter.is_lazy, own.values())):
        weight, bias = own["weight"], own["bias"]
        if weight.dim() == 2 and bias.shape == weight.shape[1:]:
            return weight.shape[0], weight.shape[1]
    return None
