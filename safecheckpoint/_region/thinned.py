"""A thinned region's dropped tensors: fingerprinted when they go, and checked when they come back.

A recipe has been tried before it is used, but a later call can still differ, as when a write
through ``.data`` clamps one element. A sample would miss that. So the fingerprint is a sample and a
sum of all the storage's words, and both must agree exactly.

On the CPU a difference makes the region fall back on its whole recompute. On an accelerator,
knowing in time would mean a wait for every tensor. The fingerprints are compared when the backward
ends, and a difference is an error.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

from torch import Tensor

from .._base.deferred import check_at_end
from .._base.errors import Site
from .._base.samples import Samples, move_to_cpu
from .._saved import masks
from .._saved.rebuild import (
    CannotRebuild,
    Rebuild,
    as_words,
    rebuilding,
    unchanged,
    whole_storage,
)
from .._saved.slot import Slot
from .._saved.survey import STAYS, Proofs
from .._torch.engine import backward_retains_graph, current_backward_id


class Thinned:
    """What a region needs to drop the tensors that have a ``rebuild``, and to make them again."""

    def __init__(self, site: Site, proofs: Proofs) -> None:
        self._site, self._proofs = site, proofs
        self._then = Samples(is_exact=False)

    def prepare(self, slots: Sequence[Slot]) -> list[Slot]:
        """Returns the slots whose tensors may now be released."""
        firsts: dict[Rebuild, Tensor] = {}
        spoilt: set[Rebuild] = set()
        with rebuilding():
            for slot in slots:
                if slot.rebuild is not None:
                    try:
                        firsts.setdefault(slot.rebuild, unchanged(slot.tensor, slot.version))
                    except CannotRebuild:
                        spoilt.add(slot.rebuild)
            for rebuild, tensor in firsts.items():
                flat = whole_storage(tensor)
                try:
                    if rebuild.step is None:
                        masks.pack(rebuild, flat)
                except CannotRebuild:
                    self._proofs[rebuild.key] = STAYS
                    spoilt.add(rebuild)
                else:
                    self._then.take(_fingerprint(rebuild, flat))
            self._then.join()
        for slot in slots:
            if slot.rebuild in spoilt:
                slot.rebuild = None
        return [slot for slot in slots if slot.rebuild is not None]

    def rebuilt(self, slot: Slot) -> Tensor | None:
        """A dropped tensor, or None if only the whole recompute can give it."""
        try:
            with rebuilding():
                return self._read(slot)
        except CannotRebuild:
            return None

    def _read(self, slot: Slot) -> Tensor:
        if slot.tensor is not None or (rebuild := slot.rebuild) is None:
            return unchanged(slot.tensor, slot.version)
        if (flat := rebuild.result) is None:
            self._check(rebuild, flat := rebuild.run(self._read))
            # It goes when its last slot does. In a graph that is retained that would be never.
            if current_backward_id() != -1 and not backward_retains_graph():
                rebuild.result = flat
        return flat.as_strided(*rebuild.views[slot.index])

    def _check(self, rebuild: Rebuild, flat: Tensor) -> None:
        now = Samples(is_exact=False)
        now.take(_fingerprint(rebuild, flat))
        now.join()
        if now.batches and current_backward_id() != -1:
            check_at_end([self._then, now], functools.partial(self._enforce, rebuild.key, now))
            return
        if now.batches:
            move_to_cpu([self._then, now])
        if not self._agrees(rebuild.key, now):
            raise CannotRebuild

    def _agrees(self, key: int, now: Samples) -> bool:
        if now.on_cpu.items() <= self._then.on_cpu.items():
            return True
        self._proofs[key] = STAYS
        return False

    def _enforce(self, key: int, now: Samples) -> None:
        if not self._agrees(key, now):
            raise self._site.error(
                f"a budget dropped saved tensor {key} and rebuilt it with other values, so this "
                "step's gradients are wrong",
                "it or a tensor that it is made from was written where autograd cannot see that, "
                "such as through .data",
                "make that write on a clone(), or repeat the step: it is no longer dropped",
            )


def _fingerprint(rebuild: Rebuild, flat: Tensor) -> Iterable[tuple[int, Tensor]]:
    """A sum of integers wraps around, so it is the same in whatever order a kernel adds."""
    words = as_words(flat)
    return (rebuild.key, flat), (-1 - rebuild.key, words.sum(0, keepdim=True, dtype=words.dtype))
