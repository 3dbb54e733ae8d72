"""Which of a region's saved tensors are compared, and whether its outputs must be.

A differentiable tensor is compared, and so is any tensor that a built-in operator saved as its
input. The others are *opaque*: an LSTM's workspace and other scratch differ harmlessly. But a mask
or noise that differs also changes what is computed from it, so an opaque tensor is covered if a
compared one lies between it and the outputs. Where none does, the recompute runs to the end and the
outputs are compared.

The choice is read off the graph, never off values. So it needs no synchronisation, and every rank
of a distributed job stops at the same operator. Graphs of the same form share it.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

import torch
from torch import Tensor
from torch.autograd.graph import Node

from .._base.errors import Site
from .._base.graph import nodes_behind
from .._base.lessons import Lessons
from .._saved.slot import Slot
from .._torch.nodes import inputs_saved, is_users_function, leaves_padding

_form = attrgetter("index", "saver", "producer")
_anchor = attrgetter("anchor")


@dataclass(eq=False)
class Choice:
    """What is compared, for all the regions of one form."""

    compared: frozenset[int] = frozenset()  # the slots whose values are compared, by index
    # The slots that are compared through another, which holds the same memory.
    aliases: dict[int, int] = field(default_factory=dict)
    # The compared slots that may not have their values yet at the moment when they are saved.
    filled_later: frozenset[int] = frozenset()
    opaque: Sequence[int] = ()  # the position of one opaque slot of each dtype, among the live ones
    needs_outputs: bool = True  # whether the recompute must run to the end
    has_users_function: bool = False  # whether a hand-written backward has saved anything
    has_outputs: bool = False  # whether the region returns anything differentiable

    def excuse(self, indices: set[int]) -> None:
        """These were found to hold padding. From now on the outputs are compared in their place."""
        self.compared -= indices
        self.needs_outputs = True


_choices = Lessons[Choice]()


def choice_for(site: Site, slots: list[Slot], outputs: list[Tensor], numbers: range) -> Choice:
    """Call this at the forward's exit. ``numbers`` are those of the nodes that it has made."""
    anchored = bytes(map(bool, map(_anchor, slots)))
    forms, is_released = tuple(map(_form, slots)), slots[0].tensor is None
    key = site, forms, anchored, len(outputs), len(numbers), is_released
    if (choice := _choices.get(key)) is None:
        _choices.learn(key, choice := _choose(slots, outputs, numbers))
    return choice


def _choose(slots: list[Slot], outputs: list[Tensor], numbers: range) -> Choice:
    first = numbers.start
    nodes = {number - first: node for number, node in nodes_behind(outputs, numbers).items()}
    # From the first operator that leaves padding on, any tensor may carry that padding along.
    padded = min((number for number, node in nodes.items() if leaves_padding(node)), default=None)
    inputs = _inputs_among(slots, nodes)
    compared: list[Slot] = []
    opaque: list[Slot] = []
    for slot in slots:
        if slot.anchor is None and (padded is None or slot.saver <= padded):
            is_opaque = slot.producer is None and slot.index not in inputs
            (opaque if is_opaque else compared).append(slot)
    producers = {slot.producer for slot in compared if slot.producer is not None}
    exposed = nodes_behind(outputs, numbers, {first + producer for producer in producers})
    # RReLU fills its noise after saving it, so stopping at the last node could leave garbage.
    needs_outputs = padded is not None or any(
        slot.saver + first in exposed or slot.saver == slots[-1].saver for slot in opaque
    )
    # A result that the function stores, and does not return, is followed by nothing that is
    # compared. So what its last nodes saved is compared itself.
    newest = max(producers, default=-1)
    stored = [s for s in opaque if s.saver > newest and s.saver + first not in exposed]
    aliases = _aliases_among(compared)
    return Choice(
        frozenset(slot.index for slot in (*compared, *stored) if slot.index not in aliases),
        aliases,
        frozenset(slot.index for slot in stored),
        [slots.index(slot) for slot in {slot.metadata[0]: slot for slot in opaque}.values()],
        needs_outputs,
        any(is_users_function(nodes.get(slot.saver)) for slot in slots),
        bool(outputs),
    )


def _inputs_among(slots: list[Slot], nodes: dict[int, Node]) -> set[int]:
    """A wrong input to a layer that starts at zero shows nowhere else, but spoils its gradient."""
    by_node = collections.defaultdict(list)
    for slot in slots:
        by_node[slot.saver].append(slot.index)
    return {
        index
        for number, indices in by_node.items()
        for index in indices[: inputs_saved(nodes.get(number), len(indices))]
    }


def _aliases_among(slots: list[Slot]) -> dict[int, int]:
    """A result is often saved twice: by the operator that made it, and by the next."""
    firsts: dict[Hashable, int] = {}
    aliases = {}
    for slot in slots:
        if (extent := None if slot.tensor is None else extent_of(slot.tensor)) is not None:
            aliases[slot.index] = firsts.setdefault(extent, slot.index)
    return {index: first for index, first in aliases.items() if index != first}


def extent_of(tensor: Tensor) -> tuple[int, int] | None:
    """The address and the size of a plain, contiguous CPU tensor.

    On an accelerator a sample is only a view, so taking one twice costs little.
    """
    if type(tensor) is not Tensor or not tensor.is_cpu or tensor.layout is not torch.strided:
        return None
    try:
        return (tensor.data_ptr(), tensor.nbytes) if tensor.is_contiguous() else None
    except RuntimeError:  # It is a nested tensor, or a functional wrapper.
        return None
