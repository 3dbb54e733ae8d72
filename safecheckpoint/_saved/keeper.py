"""The policy behind a budget: regions keep their activations while the total fits.

When it does not, regions are thinned, the oldest first. Once all are thin, whole regions are
released: first those that are cheapest to recompute for each byte, and the oldest among equals. The
newest are the ones to keep, because the backward needs them first and frees them before it
recomputes anything.

The forward peaks when a region has nearly ended, on top of all that is kept. Most regions are like
the one before, so once one has shown that, the room that it will need is made at once.
"""

from __future__ import annotations

import collections
import math
import threading
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

from .._base.tensors import StorageKey, by_device
from .._report import WITHIN_BUDGET
from .policy import Finished, Policy
from .slot import Metadata, Slot

# A region is taken to be like the last when half of its saves have matched, and at least this many.
_FEWEST_MATCHES = 6


@dataclass(eq=False, slots=True)
class _Holder:
    """A region that holds memory."""

    region: weakref.ref[Finished]  # It goes when its graph does.
    storages: set[StorageKey]  # what it holds now
    rank: int | None  # Lower ranks are released first. None if it cannot be released.


@dataclass(eq=False, slots=True)
class _Forecast:
    """The last region that was kept, as a guide to the one that is running."""

    saves: Mapping[int, Metadata]  # see ``Survey.saves``
    added: collections.Counter[torch.device]  # the bytes that it adds to the totals when thinned
    matches: int = 0  # how many of the running region's first saves are like its own

    def is_confirmed_by(self, slot: Slot) -> bool:
        """True for one save of a region, at most."""
        if slot.index == 0:
            self.matches = 0
        if slot.index != self.matches or self.saves.get(slot.index, slot.metadata) != slot.metadata:
            return False
        self.matches += 1
        return self.matches == max(len(self.saves) // 2, _FEWEST_MATCHES)


class Budget(Policy):
    """The context manager that ``budget`` returns."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._holders: dict[weakref.ref[Finished], _Holder] = {}
        # Ordered sets, oldest first: those that can still be thinned, and those of each rank.
        self._thick: dict[_Holder, None] = {}
        self._ranks: dict[int | None, dict[_Holder, None]] = collections.defaultdict(dict)
        # How many of them hold each storage, and the bytes on each device.
        self._users: collections.Counter[StorageKey] = collections.Counter()
        self._totals: collections.Counter[torch.device] = collections.Counter()
        # Filled by weak reference callbacks, which may fire in the middle of an update.
        self._finished: list[weakref.ref[Finished]] = []
        self._forecast: _Forecast | None = None
        self._lock = threading.RLock()

    def limit_on(self, device: torch.device) -> float:
        return self.limit

    def memory_of(self, region: Finished) -> set[StorageKey]:
        """What counts against the limit."""
        return region.storages()

    def holds(self, slot: Slot) -> bool:
        if (forecast := self._forecast) is not None and forecast.is_confirmed_by(slot):
            with self._lock:
                self._forget_finished()
                for device, size in forecast.added.items():
                    self._make_room_on(device, size)
        return self.limit > 0

    def at_exit(self, region: Finished) -> None:
        with self._lock:
            self._forget_finished()
            self._forecast = None
            if not self.limit or region.must_recompute:
                region.release()
            elif region.is_selective:
                self._pin(region)
            else:
                self._admit(region)
            for device in list(self._totals):
                self._make_room_on(device)
            if weakref.ref(region) not in self._holders:
                self._forecast = None

    def _forget_finished(self) -> None:
        while self._finished:
            if (holder := self._holders.get(self._finished.pop())) is not None:
                self._forget(holder)

    def _pin(self, region: Finished) -> None:
        """A selective region's stored results would be held twice, so it lets go of them.

        A later recompute would then cost more than with no budget, so it is never released.
        """
        if self._fits(storages := self.memory_of(region)):
            region.keep(WITHIN_BUDGET)
            self._add(region, storages, None)
        else:
            region.release()

    def _admit(self, region: Finished) -> None:
        storages = self.memory_of(region)
        if not all(self.limit_on(device) for device, _, _ in storages):
            region.release()  # There is no need to walk its graph.
            return
        survey = region.survey()
        if not self._fits(storages - survey.droppable):
            region.release()
            return
        region.hold()
        added = by_device(key for key in storages - survey.droppable if key not in self._users)
        self._forecast = _Forecast(survey.saves, added)
        # The estimate is rough, so costs that round to the same power of two count as equal.
        rank = round(math.log2((survey.cost + 1) / (survey.essential_bytes + 1)))
        holder = self._add(region, storages, rank)
        if survey.droppable:
            self._thick[holder] = None

    def _fits(self, storages: set[StorageKey]) -> bool:
        """A region that could not fit must not push the others out."""
        needed = by_device(storages.union(*(each.storages for each in self._ranks[None])))
        return all(total <= self.limit_on(device) for device, total in needed.items())

    def _make_room_on(self, device: torch.device, size: int = 0) -> None:
        while self._totals[device] + size > self.limit_on(device):
            if (holder := _first_on(device, self._thick)) is not None:
                self._thin(holder)
                continue
            ranks = sorted(rank for rank in self._ranks if rank is not None)
            holder = _first_on(device, (each for rank in ranks for each in self._ranks[rank]))
            if holder is None:
                return  # The limit has shrunk below what selective regions keep.
            self._forget(holder)
            if (region := holder.region()) is not None:
                region.release()

    def _thin(self, holder: _Holder) -> None:
        del self._thick[holder]
        if (region := holder.region()) is not None:
            region.thin()
        self._record(holder, set() if region is None else self.memory_of(region))

    def _add(self, region: Finished, storages: set[StorageKey], rank: int | None) -> _Holder:
        holder = _Holder(weakref.ref(region, self._finished.append), set(), rank)
        self._holders[holder.region] = holder
        self._ranks[rank][holder] = None
        self._record(holder, storages)
        return holder

    def _forget(self, holder: _Holder) -> None:
        del self._holders[holder.region], self._ranks[holder.rank][holder]
        self._thick.pop(holder, None)
        self._record(holder, set())

    def _record(self, holder: _Holder, storages: set[StorageKey]) -> None:
        """Bring the totals up to date with what a region holds now."""
        for key in storages - holder.storages:
            self._users[key] += 1
            self._totals[key[0]] += key[2] if self._users[key] == 1 else 0
        for key in holder.storages - storages:
            self._users[key] -= 1
            if not self._users[key]:
                del self._users[key]
                self._totals[key[0]] -= key[2]
        holder.storages = storages


def _first_on(device: torch.device, holders: Iterable[_Holder]) -> _Holder | None:
    return next((each for each in holders if any(key[0] == device for key in each.storages)), None)
