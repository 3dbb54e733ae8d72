"""Checkpoint the blocks of a model that has no such calls of its own.

Wrapping a block in another module would change its ``state_dict`` keys and its class. So each block
stays where it is, and gets an attribute ``forward`` that checkpoints its real one. ``select`` finds
the blocks, and ``forward`` has that attribute.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from torch import nn

from .forward import CheckpointedForward
from .select import Where, select


@dataclass(frozen=True, slots=True)
class Applied:
    """What ``apply`` returns."""

    names: list[str]  # of the checkpointed blocks, as in ``model.named_modules()``
    _forwards: list[CheckpointedForward] = field(repr=False)  # one for each name

    def remove(self) -> None:
        """Stop checkpointing these blocks. It can be repeated."""
        for forward in self._forwards:
            forward.uninstall()


def apply(model: nn.Module, where: Where | None = None) -> Applied:
    """Checkpoint blocks of ``model``, in place.

    The blocks keep their classes, hooks and ``state_dict`` keys. Regions are never nested: of two
    matches inside one another the outer is taken, and blocks that are checkpointed already stay.

    Args:
        model: the module whose submodules are searched.
        where: a class, a name pattern such as ``"layers.*"``, a submodule, a predicate of
            ``(module)`` or ``(name, module)``, or a list of those. By default, the repeated blocks.

    Returns:
        A handle with the blocks' ``names``, and ``remove()``.

    Example::

        handle = safecheckpoint.apply(model)
        print(handle.names)  # ['layers.0', 'layers.1', ...]
        handle.remove()
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"apply needs an nn.Module, not a {type(model).__name__}. For a function, call "
            "checkpoint(function, *args)."
        )
    blocks = select(model, where)
    forwards = [CheckpointedForward.of(block) or CheckpointedForward.install(block)
                for block in blocks.values()]  # fmt: skip
    return Applied(list(blocks), forwards)
