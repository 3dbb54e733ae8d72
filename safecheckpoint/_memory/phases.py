"""Which stretch of a step has set the peak, and how much that stretch added to the memory.

The high-water mark is read wherever one phase ends and the next begins. It is never reset, so a
phase is measured only when it raises the mark.
"""

from __future__ import annotations

import torch

from .._base import memory
from .parts import Phase

# Any phase can raise the mark a little, as on the CPU by running code for the first time.
_CREEP = 1.02


class Phases:
    def __init__(self) -> None:
        self.current, self.device = Phase.SET_UP, torch.device("cpu")
        self.of_peak: Phase | None = None
        self.growth: dict[Phase, int] = {}  # the most that each has added, in bytes
        self._is_followed = False
        self._mark = self._at_start = 0
        self._peak = 0  # the mark when ``of_peak`` was last set

    def enter(self, phase: Phase, device: torch.device | None) -> None:
        """Begin a phase. ``device=None`` means the same device as before."""
        if device is not None and device != self.device:
            self.current, self.device, self.growth = Phase.SET_UP, device, {}
            self._mark = self._peak = 0
        self._is_followed |= device is not None
        if phase is not self.current and self._is_followed and memory.is_measurable(self.device):
            self.read_mark()
            self.current, self._at_start = phase, memory.in_use(self.device)

    def read_mark(self) -> None:
        if not (self._is_followed and memory.is_measurable(self.device)):
            return
        mark = memory.high_water_mark(self.device)
        if mark > self._mark:
            self.growth[self.current] = max(self.growth.get(self.current, 0), mark - self._at_start)
        if mark > self._peak * _CREEP:
            self.of_peak, self._peak = self.current, mark
        self._mark = mark  # The program may have reset the high-water mark.
