"""``torch.autograd.Function``: cover the subclasses that are libraries' own checkpoints."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack

from .. import functions

TARGET = "torch.autograd"
# Their layers keep state from one pass for the other, which rewinding would undo.
_LEFT_ALONE = {
    "megatron": "Megatron manages both passes itself",
    "transformer_engine": "Transformer Engine manages both passes itself",
}
_OWNERS = {"deepspeed": "DeepSpeed", "fairscale": "fairscale"}


def surprises() -> Iterator[str]:
    """There are none but the one that the adapter of ``torch.autograd`` looks for."""
    return iter(())


def install(undo: ExitStack) -> None:
    functions.choices.packages, functions.choices.owners = _LEFT_ALONE, _OWNERS
    functions.install(undo)
