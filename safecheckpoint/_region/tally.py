"""A region's memory: which storages it holds, and what the report is told about them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from torch import Tensor

from .._base.tensors import StorageKey, storages_of, total_bytes
from .._report import WITHIN_BUDGET, Row
from .._saved.slot import Slot
from .._torch.modes import unobserved


def activations_of(slots: Iterable[Slot]) -> set[StorageKey]:
    """The memory that releasing these frees: not that of arguments, buffers and parameters."""
    return storages_of(s.tensor for s in slots if s.tensor is not None and s.anchor is None)


def packed_masks_of(slots: Iterable[Slot]) -> set[StorageKey]:
    """The memory of the masks that thinning has packed into bits."""
    rebuilds = (slot.rebuild for slot in slots if slot.rebuild is not None)
    return storages_of(rebuild.packed for rebuild in rebuilds if rebuild.packed is not None)


class Tally:
    """One region's counts in its report row. Call each method before the tensors are freed."""

    def __init__(self, row: Row, inputs: Sequence[Tensor]) -> None:
        self._row = row
        self._released_at_save: set[StorageKey] = set()
        self._is_within_budget = False  # whether the region was counted as WITHIN_BUDGET
        self._kept: set[StorageKey] = set()
        self._thinned_bytes = 0
        self._awaits_backward = True
        with unobserved():
            row.note_inputs(inputs)

    def backward_has_come(self) -> None:
        if self._awaits_backward:
            self._awaits_backward = False
            self._row.end_loss()

    def released_at_save(self, slot: Slot) -> None:
        self._released_at_save |= activations_of([slot])

    def kept(self, slots: Sequence[Slot], reason: str | None) -> None:
        """With no ``reason``, as after a failed forward, the region is not counted as kept."""
        self._kept = activations_of(slots)
        self._row.note_activations(self._kept, self._kept)
        if reason is not None:
            self._is_within_budget = reason == WITHIN_BUDGET
            self._row.count_kept(total_bytes(self._kept), reason)
            self._row.count_spared(self._is_within_budget)

    def thinned(self, dropped: Sequence[Slot]) -> None:
        storages, masks = activations_of(dropped), packed_masks_of(dropped)
        self._thinned_bytes = freed = total_bytes(storages) - total_bytes(masks)
        self._row.note_activations(set(), (self._kept - storages) | masks)
        self._row.count_kept(-freed, WITHIN_BUDGET)
        self._row.count_thinned(freed)

    def released(self, slots: Sequence[Slot], selective: Iterable[Tensor]) -> None:
        """``selective`` is what selective checkpointing has stored, which stays."""
        storages, stored = activations_of(slots) | packed_masks_of(slots), storages_of(selective)
        self._row.note_activations(storages | self._released_at_save, stored)
        if self._is_within_budget:
            self._row.count_kept(-total_bytes(storages), WITHIN_BUDGET)
            self._row.count_spared(-1)
        self._row.count_thinned(-self._thinned_bytes)
        self._row.count_selective(total_bytes(stored))
        freed = total_bytes(storages - stored) + total_bytes(self._released_at_save)
        self._row.count_released(freed + self._thinned_bytes)
