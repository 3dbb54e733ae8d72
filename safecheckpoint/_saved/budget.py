"""The budget: regions keep their activations while the total fits, and the oldest go first.

The newest are the ones to keep, because the backward needs them first and frees them before it
recomputes anything.
"""

from __future__ import annotations

import collections
import threading
import weakref

import torch

from .._base.sizes import parse_size
from .._base.tensors import StorageKey
from .._report import WITHIN_BUDGET
from .policy import Finished, Policy, scope
from .slot import Slot

__all__ = ["Budget", "budget", "scope"]


class Budget(Policy):
    """The context manager that ``budget`` returns."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        # The regions that hold memory, oldest first, and those of them that cannot be released.
        self._held: dict[weakref.ref[Finished], set[StorageKey]] = {}
        self._pinned: set[weakref.ref[Finished]] = set()
        # How many of them hold each storage, and the bytes on each device.
        self._holders: collections.Counter[StorageKey] = collections.Counter()
        self._totals: collections.Counter[torch.device] = collections.Counter()
        # Filled by weak reference callbacks, which may fire in the middle of an update.
        self._finished: list[weakref.ref[Finished]] = []
        self._lock = threading.RLock()

    def holds(self, slot: Slot) -> bool:
        return self.limit > 0

    def at_exit(self, region: Finished) -> None:
        with self._lock:
            while self._finished:
                self._forget(self._finished.pop())
            if not (self.limit and not region.must_recompute and self._admit(region)):
                region.release()
            elif region.is_selective:
                # Its stored results would be held twice. Without them a later recompute would cost
                # more than with no budget, so it is never released.
                region.keep(WITHIN_BUDGET)
            else:
                region.hold()

    def _admit(self, region: Finished) -> bool:
        """Make room for a region. One that could not fit does not push the others out."""
        storages = region.storages()
        staying = self._held if region.is_selective else self._pinned
        needed: collections.Counter[torch.device] = collections.Counter()
        for device, _, size in storages.union(*(self._held[other] for other in staying)):
            needed[device] += size
        if any(total > self.limit for total in needed.values()):
            return False
        reference = weakref.ref(region, self._finished.append)
        self._held[reference] = storages
        if region.is_selective:
            self._pinned.add(reference)
        for key in storages:
            self._holders[key] += 1
            self._totals[key[0]] += key[2] if self._holders[key] == 1 else 0
        for device in needed:
            while self._totals[device] > self.limit:
                self._release_oldest_on(device)
        return True

    def _release_oldest_on(self, device: torch.device) -> None:
        oldest = next(
            reference
            for reference, storages in self._held.items()
            if reference not in self._pinned and any(key[0] == device for key in storages)
        )
        self._forget(oldest)
        if (region := oldest()) is not None:
            region.release()

    def _forget(self, region: weakref.ref[Finished]) -> None:
        self._pinned.discard(region)
        for key in self._held.pop(region, ()):
            self._holders[key] -= 1
            if not self._holders[key]:
                del self._holders[key]
                self._totals[key[0]] -= key[2]


def budget(size: str | int | float) -> Budget:
    """Inside the ``with`` block, keep up to ``size`` of activations on each device.

    What is kept is not recomputed. Results are the same at every size.

    Args:
        size: a number of bytes, or text such as ``"2GiB"``, ``"2 GB"`` or ``"1.5g"``.

    Example::

        with safecheckpoint.budget("2GiB"):
            loss = model(batch)
        loss.backward()
    """
    return Budget(parse_size(size))
