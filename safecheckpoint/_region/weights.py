"""The weights that a region's graph holds, also those that only a hand-written backward knows."""

from __future__ import annotations

from collections.abc import Container

from torch import Tensor

from .._base.graph import nodes_behind
from .._base.tensors import memory_keys, tensors_in
from .._saved.slot import Slot
from .._torch.nodes import hand_back_originals, is_users_function


def give_weights_back(slots: list[Slot], outputs: list[Tensor], numbers: range) -> None:
    """Give a hand-written backward the original weights: it may read attributes set on them."""
    weights: dict[int, list[Tensor]] = {}
    for slot in slots:
        weight = slot.anchor() if slot.is_parameter and slot.anchor is not None else None
        if weight is not None and any(not name.startswith("_") for name in vars(weight)):
            weights.setdefault(numbers.start + slot.saver, []).append(weight)
    for number, node in nodes_behind(outputs, numbers).items() if weights else ():
        if number in weights and is_users_function(node):
            hand_back_originals(node, weights[number])


def held_memory(slots: list[Slot], outputs: list[Tensor], numbers: range) -> Container[int]:
    """The ``memory_key`` of all that the backward will read: what was saved, or put on a ctx."""
    nodes = nodes_behind(outputs, numbers).values()
    on_contexts = tensors_in([vars(node) for node in nodes if is_users_function(node)])
    saved = [slot.tensor if slot.anchor is None else slot.anchor() for slot in slots]
    return memory_keys(tensor for tensor in (*saved, *on_contexts) if tensor is not None)
