"""Finding the saved tensors of a region that can be rebuilt from its others.

Memory is freed a storage at a time, so the slots are grouped by storage. The graph says which
operator filled each storage, and with what operands. If that operator has a recipe, and each
operand is saved, is a parameter or has such a recipe in turn, then the storage can be rebuilt.

The graph does not show everything: a write under ``no_grad``, the layout of a copy, a LayerNorm's
epsilon. So the first time that a region is met, each rebuild is tried while the real tensor is
still there, and must match in every bit. On an accelerator only that trial synchronises.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Container, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from .._base.errors import Site
from .._base.lessons import Lessons
from .._base.tensors import StorageKey, readable, storages_of
from .._torch.engine import LeafNode, leaf_tensor, sequence_number
from .._torch.operators import (
    operator_of,
    packed_by,
    result_count,
    result_dtype,
    result_shape,
    setting_of,
)
from .._torch.tensors import version_of
from . import masks
from .rebuild import (
    GUESS,
    CannotRebuild,
    Rebuild,
    Step,
    Weight,
    as_words,
    rebuilding,
    unchanged,
    whole_storage,
)
from .recipes import RECIPES, VIEWS
from .slot import Slot

_MOST_STEPS = 8  # for one storage; a longer chain is no longer cheap
# An operand may have been dropped too. This bounds the steps for a storage and all that it needs,
# which in a recurrence would reach back to the start, and could double with each turn.
_MOST_STEPS_IN_ALL = 32
_USUAL_NUMBERS = 1.0, 1e-5, 1e-6, 1e-12  # for one that the graph does not record

# What the trials of one region have shown, by ``Rebuild.key``: the guess with which it matched,
# which is 0 if it needs none, or None if that storage stays.
Proofs = dict[int, float | None]
_proofs = Lessons[Proofs]()


def attach_rebuilds(
    site: Site,
    slots: Sequence[Slot],
    nodes: Mapping[int, Node],
    first_node: int,
    staying: Container[StorageKey],
    modules: Collection[nn.Module],
) -> Proofs:
    """Give a ``rebuild`` to each slot that can do without its tensor.

    ``nodes`` are the region's, by their numbers. Dropping a storage in ``staying`` frees nothing.
    """
    groups: dict[StorageKey, list[Slot]] = collections.defaultdict(list)
    for slot in slots:
        if slot.tensor is not None and not slot.is_parameter:
            for storage in storages_of([slot.tensor]):
                groups[storage].append(slot)
    # Layers that share a call site may differ in their settings, so each has its own trials.
    form = tuple((s.saver, s.producer, s.metadata[:2]) for s in slots)
    weights = tuple(id(s.anchor()) for s in slots if s.is_parameter and s.anchor is not None)
    tracer = _Tracer(slots, nodes, first_node)
    layouts = bytes(
        s.tensor.is_contiguous() for s in slots if s.tensor is not None and s in tracer.usable
    )
    key = site, form, weights, layouts, tuple(map(type, nodes.values()))
    if (proofs := _proofs.get(key)) is None:
        _proofs.learn(key, proofs := {})
    candidates = [
        group
        for storage, group in groups.items()
        if storage not in staying and proofs.get(group[0].index, 0.0) is not None
    ]
    steps: dict[Rebuild, int] = {}
    with rebuilding():
        for group in sorted(candidates, key=tracer.written_at):  # Operands are settled first.
            first = group[0]
            if (rebuild := tracer.rebuild_for(group)) is not None:
                steps[rebuild] = _steps_in_all(rebuild.step, steps)
            if rebuild is None or steps[rebuild] > _MOST_STEPS_IN_ALL:
                proofs.setdefault(first.index, None)  # Later steps need not look again.
                continue
            if rebuild.key not in proofs:
                guesses = _guesses(modules) if tracer.has_guessed else {0.0}
                proofs[rebuild.key] = _try(rebuild, _held(first), guesses)
            if (guess := proofs[rebuild.key]) is not None:
                rebuild.guess = guess
                for slot in group:
                    slot.rebuild = rebuild
    return proofs


def _steps_in_all(argument: object, known: Mapping[Rebuild, int]) -> int:
    """How many recipes run to give this argument, if no rebuilt tensor is at hand."""
    if isinstance(argument, Step):
        return 1 + sum(_steps_in_all(each, known) for each in argument.arguments)
    if isinstance(argument, Slot) and argument.rebuild is not None:
        return known.get(argument.rebuild, 0)
    return 0


def _guesses(modules: Collection[nn.Module]) -> set[float]:
    named = (vars(module).get("eps") for module in modules)
    return {*_USUAL_NUMBERS, *(eps for eps in named if isinstance(eps, float))}


def _held(slot: Slot) -> Tensor:
    return unchanged(slot.tensor, slot.version)


def _try(rebuild: Rebuild, tensor: Tensor, guesses: Collection[float]) -> float | None:
    """The guess that gives the tensor's storage. Of two that do, either might be wrong later."""
    flat, matches = whole_storage(tensor), []
    if is_mask := rebuild.step is None:
        masks.pack(rebuild, flat)
    for rebuild.guess in guesses:
        try:
            made = rebuild.run(_held)
        except CannotRebuild:
            break
        if made.device == flat.device and torch.equal(as_words(made), as_words(flat)):
            matches.append(rebuild.guess)
        del made
    if is_mask:
        rebuild.step = rebuild.packed = None
    return matches[0] if len(matches) == 1 else None


def _is_usable(slot: Slot) -> bool:
    tensor = slot.tensor
    return (
        tensor is not None
        and type(tensor) in (Tensor, nn.Parameter)
        and version_of(tensor) == slot.version
        and readable(tensor) is tensor
    )


class _Tracer:
    """Follows the graph back from a saved tensor to other saved ones."""

    def __init__(self, slots: Sequence[Slot], nodes: Mapping[int, Node], first_node: int) -> None:
        self._nodes, self._first_node = nodes, first_node
        self.usable = set(filter(_is_usable, slots))
        self._results = {
            first_node + slot.producer: slot
            for slot in slots
            if slot in self.usable and slot.producer is not None and slot.producer >= 0
        }
        self._multiplied = {
            number - first_node
            for number, node in nodes.items()
            if operator_of(node) == "MulBackward0"
        }
        # These three describe the search for the latest storage.
        self._group: Container[Slot] = ()
        self._steps = 0
        self.has_guessed = False

    def written_at(self, group: list[Slot]) -> int:
        """The number of the node that filled the storage of these slots, or -1."""
        node = None if group[0].producer is None else self._writer_of(group[0].producer)
        return -1 if node is None else sequence_number(node)

    def rebuild_for(self, group: list[Slot]) -> Rebuild | None:
        """For the slots that share one storage."""
        first, dtype = group[0], group[0].metadata[0]
        if not dtype.is_floating_point or not all(
            slot in self.usable and slot.anchor is None and slot.metadata[0] == dtype
            for slot in group
        ):
            return None
        self._group, self._steps, self.has_guessed = group, 0, False
        flat, step = whole_storage(_held(first)), None
        if first.producer is not None:
            try:
                step = self._step_for(self._writer_of(first.producer))
            except CannotRebuild:
                return None
        elif first.saver not in self._multiplied or not masks.may_be_mask(flat):
            return None
        views = {
            slot.index: (tensor.shape, tensor.stride(), int(tensor.storage_offset()))
            for slot in group
            if (tensor := slot.tensor) is not None and not tensor.is_neg()
        }
        is_whole = len(views) == len(group) and flat.numel() > 0
        return Rebuild(first.index, step, dtype, flat.numel(), views) if is_whole else None

    def _writer_of(self, producer: int) -> Node | None:
        node = self._nodes.get(self._first_node + producer) if producer >= 0 else None
        while node is not None and operator_of(node) in VIEWS:
            node = node.next_functions[0][0]
        return node

    def _step_for(self, node: Node | None) -> Step:
        self._steps += 1
        recipe = RECIPES.get(operator_of(node))
        if node is None or recipe is None or self._steps > _MOST_STEPS:
            raise CannotRebuild
        if sequence_number(node) not in self._nodes:
            raise CannotRebuild  # It ran before the region did.
        sources = [edge[0] for edge in node.next_functions]
        tensors = [*zip(recipe.operands, sources, strict=False), *((n, None) for n in recipe.saved)]
        operands = [self._operand(node, name, source) for name, source in tensors]
        for position, (name, _) in enumerate(tensors):
            if operands[position] is None and name in recipe.guessed:
                operands[position], self.has_guessed = GUESS, True
            elif operands[position] is None and name not in recipe.optional:
                raise CannotRebuild
        return Step(recipe.run, [*operands, *(self._setting(node, n) for n in recipe.settings)])

    def _operand(self, node: Node, name: str, source: Node | None) -> object:
        found = packed_by(node, name, Slot)
        if found is None and source is not None:
            if isinstance(source, LeafNode):
                # Any other leaf might be freed by now, if it were not for this reference.
                if type(weight := leaf_tensor(source)) is not nn.Parameter:
                    raise CannotRebuild
                return Weight(weight, version_of(weight))
            found = self._results.get(sequence_number(source))
            if found is None or result_count(source) != 1:
                return self._step_for(source)
        if isinstance(found, Slot) and (found not in self.usable or found in self._group):
            raise CannotRebuild  # It has been overwritten, or belongs to a nested region.
        return found

    def _setting(self, node: Node, name: str) -> object:
        if name == "guess":
            self.has_guessed = True
            return GUESS
        if name == "shape":
            return result_shape(node)
        try:
            return result_dtype(node) if name == "dtype" else setting_of(node, name)
        except AttributeError:  # Releases differ in what a node records.
            if name == "eps":
                return self._setting(node, "guess")
            raise CannotRebuild from None
