"""Finding the saved tensors of a region that can be rebuilt from its others.

Memory is freed a storage at a time, so the slots are grouped by storage. The graph says which
operator filled each storage, and with what operands. If that operator has a recipe, and each
operand is saved, is a parameter or has such a recipe in turn, then the storage can be rebuilt.

The graph does not show everything: a write under ``no_grad``, the layout of a copy. So the first
time that a region is met, each rebuild is tested while the real tensor is still there, and must
match in every bit. On an accelerator only that test synchronises.

A match can be luck, as that of ``h + 0 * noise`` with ``h`` is. So the test is never used to find a
value: each operand and setting comes from this call's graph or modules, or the tensor stays.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Collection, Container, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from .._base.cache import Cache
from .._base.errors import Site
from .._base.tensors import StorageKey, readable, storages_of
from .._torch.engine import LeafNode, leaf_tensor, sequence_number
from .._torch.operators import (
    operator_of,
    packed_by,
    result_count,
    result_dtype,
    result_shape,
    setting_of,
    was_given_none,
)
from .._torch.tensors import version_of
from . import masks
from .rebuild import (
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

# The results of testing one region's rebuilds, with a byte for each ``Rebuild.key``.
Proofs = bytearray
_UNTRIED, _MATCHED, STAYS = range(3)
_proofs = Cache[Proofs]()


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
    # Layers that share a call site may differ in their settings, so each is tested separately.
    form = tuple((s.index, s.saver, s.producer, s.metadata[:2]) for s in slots)
    weights = tuple(id(s.anchor()) for s in slots if s.is_parameter and s.anchor is not None)
    tracer = _Tracer(slots, nodes, first_node, modules)
    layouts = bytes(
        s.tensor.is_contiguous() for s in slots if s.tensor is not None and s in tracer.usable
    )
    # Only a hash is kept, since a recurrence brings a new and long form with each length.
    count = max((slot.index for slot in slots), default=-1) + 1
    key = site, count, hash((form, weights, layouts, tuple(map(type, nodes.values()))))
    if (proofs := _proofs.get(key)) is None:
        _proofs.put(key, proofs := Proofs(count))
    candidates = [
        group
        for storage, group in groups.items()
        if storage not in staying and proofs[group[0].index] != STAYS
    ]
    steps: dict[Rebuild, int] = {}
    with rebuilding():
        for group in sorted(candidates, key=tracer.written_at):  # Operands are settled first.
            first = group[0]
            if (rebuild := tracer.rebuild_for(group)) is not None:
                steps[rebuild] = _steps_in_all(rebuild.step, steps)
            if rebuild is None or steps[rebuild] > _MOST_STEPS_IN_ALL:
                if proofs[first.index] == _UNTRIED:
                    proofs[first.index] = STAYS  # Later steps need not look again.
                continue
            if proofs[rebuild.key] == _UNTRIED:
                proofs[rebuild.key] = (
                    _MATCHED if _matches_when_rebuilt(rebuild, _held(first)) else STAYS
                )
            if proofs[rebuild.key] == _MATCHED:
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


def _held(slot: Slot) -> Tensor:
    return unchanged(slot.tensor, slot.version)


def _matches_when_rebuilt(rebuild: Rebuild, tensor: Tensor) -> bool:
    """Whether ``rebuild`` reproduces the tensor's storage, on values that make the match count."""
    flat = whole_storage(tensor)
    try:
        if rebuild.step is None:
            masks.pack(dataclasses.replace(rebuild), flat)  # The bits are not kept yet.
            return True
        made = rebuild.run(_held)
    except CannotRebuild:
        return False
    if made.device != flat.device or not torch.equal(as_words(made), as_words(flat)):
        return False
    # Elements that are all the same, as behind a layer that starts at zero, match in any layout.
    return not torch.equal(flat[1:], flat[:-1])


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

    def __init__(
        self,
        slots: Sequence[Slot],
        nodes: Mapping[int, Node],
        first_node: int,
        modules: Collection[nn.Module],
    ) -> None:
        self._nodes, self._first_node, self._modules = nodes, first_node, modules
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
        # The state of the current ``rebuild_for`` call.
        self._group: Container[Slot] = ()
        self._steps = 0

    def written_at(self, group: list[Slot]) -> int:
        """The number of the node that filled the storage of these slots, or -1."""
        node = None if group[0].producer is None else self._writer_of(group[0].producer)
        return -1 if node is None else sequence_number(node)

    def rebuild_for(self, group: list[Slot]) -> Rebuild | None:
        """A way to rebuild the storage that these slots share, or None."""
        first, dtype = group[0], group[0].metadata[0]
        if not dtype.is_floating_point or not all(
            slot in self.usable and slot.anchor is None and slot.metadata[0] == dtype
            for slot in group
        ):
            return None
        self._group, self._steps = group, 0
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
            raise CannotRebuild  # The node is from before the region.
        sources = [edge[0] for edge in node.next_functions]
        tensors = [*zip(recipe.operands, sources, strict=False), *((n, None) for n in recipe.saved)]
        operands = [self._operand(node, name, source) for name, source in tensors]
        for operand, (name, _) in zip(operands, tensors, strict=True):
            if operand is None and not (name in recipe.optional and was_given_none(node, name)):
                raise CannotRebuild  # The operand needs no gradient and was not saved.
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
            raise CannotRebuild  # The operand was overwritten, or belongs to a nested region.
        return found

    def _setting(self, node: Node, name: str) -> object:
        if name == "shape":
            return result_shape(node)
        try:
            return result_dtype(node) if name == "dtype" else setting_of(node, name)
        except AttributeError:  # Releases differ in what a node records.
            if name == "eps":
                return self._epsilon_of_owner(packed_by(node, "weight", Slot))
            raise CannotRebuild from None

    def _epsilon_of_owner(self, weight: object) -> float | None:
        """The ``eps`` of the norm that has this weight. None is RMSNorm's default."""
        anchor = weight.anchor if isinstance(weight, Slot) else None
        found = self._epsilons.get(id(anchor()), ()) if anchor else ()
        if len(found) != 1:
            raise CannotRebuild
        (epsilon,) = found
        return epsilon

    @functools.cached_property
    def _epsilons(self) -> Mapping[int, Collection[float | None]]:
        """By the id of each parameter: the ``eps`` of the modules that own it."""
        found = collections.defaultdict(set)
        for module in self._modules:
            if "eps" in vars(module) and isinstance(epsilon := module.eps, float | None):
                for parameter in module.parameters(recurse=False):
                    found[id(parameter)].add(epsilon)
        return found
