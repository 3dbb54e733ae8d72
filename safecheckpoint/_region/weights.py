"""A hand-written backward may look for an attribute on a saved weight, such as an accumulator."""

from __future__ import annotations

from torch import Tensor

from .._base.graph import nodes_behind
from .._saved.slot import Slot
from .._torch.nodes import hand_back_originals, is_users_function


def give_weights_back(slots: list[Slot], outputs: list[Tensor], numbers: range) -> None:
    weights: dict[int, list[Tensor]] = {}
    for slot in slots:
        weight = slot.anchor() if slot.is_parameter and slot.anchor is not None else None
        if weight is not None and any(not name.startswith("_") for name in vars(weight)):
            weights.setdefault(numbers.start + slot.saver, []).append(weight)
    for number, node in nodes_behind(outputs, numbers).items() if weights else ():
        if number in weights and is_users_function(node):
            hand_back_originals(node, weights[number])
