"""Checkpoint the blocks of a model that has no such calls of its own.

Wrapping a block in another module would change its ``state_dict`` keys and its class. So each block
stays where it is, and gets an attribute ``forward`` that checkpoints its real one. ``select`` finds
the blocks, ``forward`` has that attribute, and ``region`` runs a block's call. The output layer
gets such an attribute too, which defers its logits.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from torch import nn

from .._tiles import find_head, vocabularies_of
from .forward import CheckpointedForward, Forward, HeadForward, ModelForward
from .select import Where, select, select_head


@dataclass(frozen=True, slots=True)
class Applied:
    """What ``apply`` returns."""

    names: list[str]  # of the checkpointed blocks, as in ``model.named_modules()``
    _forwards: list[Forward] = field(repr=False)

    def remove(self) -> None:
        """Stop checkpointing these blocks and deferring the head. A second call does nothing."""
        for forward in self._forwards:
            forward.uninstall()


def apply(model: nn.Module, where: Where | None = None, head: bool | nn.Module = False) -> Applied:
    """Checkpoint blocks of ``model``, in place.

    The blocks keep their classes, hooks and ``state_dict`` keys. Regions are never nested: of two
    matches inside one another the outer is taken, and blocks that are checkpointed already stay.
    A block that the program or a library checkpoints too is recomputed only once.

    Args:
        model: the module whose submodules are searched.
        where: a class or its name, a name pattern such as ``"layers.*"``, a submodule, a predicate
            of ``(module)`` or ``(name, module)``, or a list of those. By default, the repeated
            blocks.
        head: the output layer, or True to find it. A loss of its logits then runs in
            tiles, and never holds them all. The results are the plain ones up to rounding.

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
    if not isinstance(head, (bool, nn.Module)):
        raise TypeError(
            f"head must be True, False or the output layer itself, not {head!r}. For a name, pass "
            "model.get_submodule(name)."
        )
    blocks = select(model, where, may_be_empty=head is not False)
    forwards = []
    if head is True and not find_head(model, set(blocks.values())) and vocabularies_of(model):
        forwards.append(ModelForward.install(model))
    elif head is not False:
        layer = select_head(model, head, blocks.values())
        blocks = {name: block for name, block in blocks.items() if block not in layer.modules()}
        forwards.append(HeadForward.install(layer))
    forwards += [CheckpointedForward.install(block) for block in blocks.values()]
    return Applied(list(blocks), forwards)
