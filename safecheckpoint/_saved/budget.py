"""What to keep: regions keep their activations while the total fits, and the oldest go first.

The newest are the ones to keep, because the backward needs them first and frees them before it
recomputes anything.
"""

from __future__ import annotations

import collections
import threading
import weakref
from collections.abc import Iterable
from typing import Protocol

import torch
from torch import Tensor

from .._base.scope import Scope
from .._base.sizes import parse_size
from .._torch.distributed import collectives_started, is_distributed
from .._torch.hooks import hooks_are_active
from .._torch.tensors import parts_of, storage_key
from .slot import Slot

# Bytes by (device, storage, bytes). A freed storage's key may be reused, but with the size in the
# key the total is still right.
Sizes = dict[tuple[torch.device, int, int], int]


class Evictable(Protocol):
    def evict(self) -> None: ...


class Budget:
    """The context manager that ``budget`` returns."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._kept: dict[weakref.ref[Evictable], Sizes] = {}
        self._holders: collections.Counter[tuple[torch.device, int, int]] = collections.Counter()
        self._totals: collections.Counter[torch.device] = collections.Counter()
        # Filled by weak reference callbacks, which may fire in the middle of an update.
        self._finished: list[weakref.ref[Evictable]] = []
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        scope.enter(self)

    def __exit__(self, *exc_info: object) -> None:
        scope.leave()

    def admit(self, region: Evictable, sizes: Sizes) -> bool:
        """Make room for a region's storages. Refuse one that would not fit on its own."""
        needed: collections.Counter[torch.device] = collections.Counter()
        for (device, _, _), size in sizes.items():
            needed[device] += size
        if any(total > self.limit for total in needed.values()):
            return False
        with self._lock:
            while self._finished:
                self._forget(self._finished.pop())
            self._kept[weakref.ref(region, self._finished.append)] = sizes
            for key, size in sizes.items():
                self._holders[key] += 1
                self._totals[key[0]] += size if self._holders[key] == 1 else 0
            for device in needed:
                while self._totals[device] > self.limit:
                    self._evict_oldest_on(device)
        return True

    def _evict_oldest_on(self, device: torch.device) -> None:
        oldest = next(
            ref for ref, sizes in self._kept.items() if any(k[0] == device for k in sizes)
        )
        self._forget(oldest)
        if (region := oldest()) is not None:
            region.evict()

    def _forget(self, region: weakref.ref[Evictable]) -> None:
        for key, size in self._kept.pop(region, {}).items():
            self._holders[key] -= 1
            if not self._holders[key]:
                del self._holders[key]
                self._totals[key[0]] -= size


scope: Scope[Budget] = Scope("safecheckpoint.budget")
active = scope.innermost


def budget(size: str | int | float) -> Budget:
    """Inside the ``with`` block, keep up to ``size`` of activations on each device.

    ``size`` is a number of bytes, or text such as ``"2GiB"``, ``"2 GB"`` or ``"1.5g"``. What is
    kept is not recomputed. Results are the same at every size.
    """
    return Budget(parse_size(size))


def storages(slots: Iterable[Slot]) -> Sizes:
    """The memory behind the tensors that slots hold, parameters aside."""
    sizes: Sizes = {}
    for slot in slots:
        if slot.tensor is not None and not slot.is_parameter:
            _add_storage(slot.tensor, sizes)
    return sizes


def _add_storage(tensor: Tensor, sizes: Sizes) -> None:
    if parts := parts_of(tensor):
        for part in parts:
            _add_storage(part, sizes)
        return
    try:
        storage = tensor.untyped_storage()
        key, size = storage_key(storage), storage.nbytes()
    except RuntimeError:  # a layout or a backend without one
        key, size = id(tensor), tensor.numel() * tensor.element_size()
    sizes[tensor.device, key, size] = size


class CollectiveWatch:
    """Tells whether the ranks of a job may decide about a region each for itself.

    If one rank recomputed a region that communicates and another did not, the job would hang. So
    such regions are always released. So are nested ones: they can set off the outer's recompute.
    """

    def __init__(self) -> None:
        self._is_alone = not is_distributed()
        if not self._is_alone:
            self._before = None if hooks_are_active() else collectives_started()

    def ranks_may_differ(self) -> bool:
        if self._is_alone:
            return True
        return self._before is not None and self._before == collectives_started()
