"""Which of a region's saved tensors are compared, and whether its outputs must be.

A differentiable tensor is compared, and so is any tensor that a built-in operator saved as its
input. The others are *opaque*: an LSTM's workspace and other scratch differ harmlessly. But a mask
or noise that differs also changes what is computed from it, so an opaque tensor is covered if a
compared one lies between it and the outputs.

Where none does, it depends on who saved it. What a built-in operator saves follows from its inputs,
or can be compared itself. Of other code nothing is known, so the recompute runs to the end and the
outputs are compared. That is avoided wherever it can be, because the code after the last save,
such as a forward hook, runs only once under torch's checkpoint.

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

from .._base.cache import Cache
from .._base.errors import Site
from .._base.graph import nodes_behind, nodes_from
from .._saved.slot import Slot
from .._torch.nodes import (
    fills_its_saves,
    inputs_saved,
    is_custom,
    is_understood,
    is_users_function,
    saves_too_early,
)

_form = attrgetter("index", "saver", "producer", "operator")
_anchor = attrgetter("anchor")


@dataclass(eq=False)
class Choice:
    """What is compared, for all the regions of one form."""

    compared: frozenset[int] = frozenset()  # the slots whose values are compared, by index
    # The slots that are compared through another, which holds the same memory.
    aliases: dict[int, int] = field(default_factory=dict)
    # The compared slots that may not have their values yet at the moment when they are saved.
    filled_later: frozenset[int] = frozenset()
    # The slots at which a recompute must not stop, as their operator has yet to fill one.
    unfinished: frozenset[int] = frozenset()
    # The compared slots that lead to no output, such as a stored loss's.
    aside: frozenset[int] = frozenset()
    # The last compared slots on each path to an output. Any difference flows into one of them, so
    # a checksum of each misses no element of the region.
    last: frozenset[int] = frozenset()
    # The opaque slots of hand-written or compiled code. Its backward may read them or not, so they
    # are compared only to choose between attempts.
    scratch: frozenset[int] = frozenset()
    opaque: Sequence[int] = ()  # the position of one opaque slot of each dtype, among the live ones
    needs_outputs: bool = True  # whether the recompute must run to the end
    has_users_function: bool = False  # whether the graph has a hand-written backward
    ends_built_in: bool = False  # whether a built-in operator is known to have made the last save


_choices = Cache[Choice]()


def choice_for(site: Site, slots: list[Slot], outputs: list[Tensor], numbers: range) -> Choice:
    """Call this at the forward's exit. ``numbers`` are those of the nodes that it has made."""
    anchored = bytes(map(bool, map(_anchor, slots)))
    ends = tuple([type(output.grad_fn) for output in outputs])
    # Only a hash is kept, because a recurrence has another long form for each of its lengths.
    form = hash((tuple(map(_form, slots)), anchored, ends))
    key = site, form, len(numbers), slots[0].tensor is None
    if (choice := _choices.get(key)) is None:
        _choices.put(key, choice := _choose(slots, outputs, numbers), len(slots))
    return choice


def _choose(slots: list[Slot], outputs: list[Tensor], numbers: range) -> Choice:
    first, last_saver = numbers.start, slots[-1].saver
    nodes = {number - first: node for number, node in nodes_behind(outputs, numbers).items()}
    inputs = _inputs_among(slots, nodes)
    compared: list[Slot] = []
    opaque: list[Slot] = []
    for slot in slots:
        if slot.anchor is None:
            is_opaque = slot.producer is None and slot.index not in inputs
            (opaque if is_opaque else compared).append(slot)
    producers = {slot.producer for slot in compared if slot.producer is not None}
    exposed = nodes_behind(outputs, numbers, {first + producer for producer in producers})
    uncovered = [slot for slot in opaque if slot.saver + first in exposed]
    aliases = _aliases_among(compared)
    compared += [slot for slot in uncovered if fills_its_saves(nodes[slot.saver])]
    # A result that the function stores, and does not return, is followed by nothing that is
    # compared. So what its last nodes saved is compared itself.
    newest = max(producers, default=-1)
    stored = [slot for slot in opaque if slot.saver > newest and slot.saver not in nodes]
    compared += stored
    return Choice(
        frozenset(slot.index for slot in compared if slot.index not in aliases),
        aliases,
        frozenset(slot.index for slot in stored),
        frozenset(slot.index for slot in slots if saves_too_early(nodes.get(slot.saver))),
        frozenset(slot.index for slot in compared if slot.saver not in nodes),
        _last_among(compared, aliases, nodes, numbers),
        frozenset(s.index for s in opaque if s.saver in nodes and is_custom(nodes[s.saver])),
        [slots.index(slot) for slot in {slot.metadata[0]: slot for slot in opaque}.values()],
        not all(is_understood(nodes[slot.saver]) for slot in uncovered),
        any(map(is_users_function, nodes.values())),
        is_understood(nodes.get(last_saver)),
    )


def _last_among(
    compared: list[Slot], aliases: dict[int, int], nodes: dict[int, Node], numbers: range
) -> frozenset[int]:
    producers = {slot.producer for slot in compared if slot.producer in nodes}
    inputs = [edge[0] for number in producers for edge in nodes[number].next_functions]
    earlier = {number - numbers.start for number in nodes_from(inputs, numbers)}
    last_aside = max((slot.saver for slot in compared if slot.saver not in nodes), default=None)

    def is_last(slot: Slot) -> bool:
        if slot.saver not in nodes:
            return slot.saver == last_aside
        if slot.producer in nodes:
            return slot.producer not in earlier
        return slot.saver not in earlier and slot.saver not in producers

    last = {slot.index for slot in compared if is_last(slot)}
    return frozenset(index for index in last if aliases.get(index) not in last)


def _inputs_among(slots: list[Slot], nodes: dict[int, Node]) -> set[int]:
    """The slots that a built-in operator saved as its inputs.

    A wrong input to a zero-initialised layer shows in no later value, but spoils its gradient.
    """
    by_node = collections.defaultdict(list)
    for slot in slots:
        by_node[slot.saver].append(slot.index)
    return {
        index
        for number, indices in by_node.items()
        for index in indices[: inputs_saved(nodes.get(number), len(indices))]
    }


def _aliases_among(slots: list[Slot]) -> dict[int, int]:
    """Map each slot to the first with the same memory: two operators often save one result."""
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
    except RuntimeError:  # a nested tensor, or a functional wrapper
        return None
