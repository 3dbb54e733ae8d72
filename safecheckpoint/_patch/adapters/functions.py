"""``torch.autograd.Function``: cover the subclasses that are libraries' own checkpoints."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack

from .. import functions

TARGET = "torch.autograd"
# The layers of these packages keep state from one pass for the other, which rewinding would undo.
_LEFT_ALONE = {
    "megatron": "Megatron manages both passes itself",
    "transformer_engine": "Transformer Engine manages both passes itself",
}
_OWNERS = {"deepspeed": "DeepSpeed", "fairscale": "fairscale"}


def surprises() -> Iterator[str]:
    """Report nothing: the ``autograd`` adapter already checks the one name that is needed here."""
    return iter(())


def install(undo: ExitStack) -> None:
    functions.choices.packages, functions.choices.owners = _LEFT_ALONE, _OWNERS
    functions.install(undo)
