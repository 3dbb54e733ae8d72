"""A budget for the peak: the user names the memory that they have, and the size is found for them.

Keeping one more byte raises a step's peak by at most one byte. So the first step keeps nothing, and
each later one may keep what the last one kept, and most of the room that was left above the
high-water mark. The mark is not reset, so it may be older than the last step. It is still an
upper bound on that step's peak, which is all that this needs.

The exception is ``cudnn.benchmark``, whose workspace would leave no room for the rest of the run.
Then the first step is not counted, and the mark is reset after it and after any overshoot.

A step begins with the first region after a backward. If its regions are larger than any before,
what it needs besides the kept activations is taken to grow in proportion, and the budget gives way.
"""

from __future__ import annotations

import math
import sys
import warnings
import weakref
from dataclasses import dataclass, field
from fractions import Fraction

import torch

from .. import _report
from .._base import memory
from .._base.errors import CheckpointWarning, Site
from .._base.sizes import format_size
from .._base.tensors import StorageKey, by_device
from .keeper import Budget
from .policy import Finished

# This share of the room between the first step's peak and the limit is never used.
_MARGIN = 0.15
# This share of the remaining room is added after a step.
_STRIDE = 0.75


@dataclass(eq=False)
class _Step:
    """What one step has done on one device so far."""

    first: weakref.ref[Finished]  # its first region
    base: int  # the bytes in use before its first region
    # The largest of each measure of its size. See ``_Course.sizes``.
    sizes: dict[object, int] = field(default_factory=dict)
    kept: int = 0  # the most that the budget has held
    mark: int = 0  # the high-water mark, as last read
    has_ended: bool = False  # whether a backward has run since


@dataclass(eq=False)
class _Course:
    """What the steps of one training loop have shown about one device."""

    limit: int  # for the peak, in bytes
    allowed: float = 0  # the budget for a step that is no larger than the largest so far
    target: float | None = None  # the limit less the margin; None until a step has been measured
    need: float = 0  # what the largest step takes above its base, if it keeps nothing
    base: int = 0  # the highest of any step
    mark: int = 0  # the high-water mark after the last step
    has_run: bool = False  # whether the loop has had a step, counted or not
    # The largest so far of each call site's activations and outputs, and of a step's total.
    sizes: dict[object, int] = field(default_factory=dict)

    def is_warm_up(self, device: torch.device) -> bool:
        return not self.has_run and memory.may_search_kernels(device)

    def scale_of(self, step: _Step) -> float:
        """How large a step is against the largest before it."""
        ratios = (size / self.sizes[key] for key, size in step.sizes.items() if self.sizes.get(key))
        return max(ratios, default=1.0)

    def budget_for(self, step: _Step) -> float:
        return max(self.allowed - max(self.scale_of(step) - 1, 0) * self.need, 0)

    def learn(self, step: _Step, next_base: int, is_exact: bool) -> None:
        """``is_exact`` is false where freed memory may still count as in use, as on the CPU."""
        if self.target is None:
            self.target = self.limit - _MARGIN * max(self.limit - step.mark, 0)
            self.need, self.base = max(step.mark - step.base, 0), step.base
        scale, used = self.scale_of(step), self.budget_for(step)
        # Growth of the base, such as the optimizer state that the first step creates as it ends.
        rise = max(next_base - self.base, 0)
        room = self.target - step.mark
        if room < 0 and step.mark > self.mark:
            self.allowed = max(min(used, step.kept) + room - rise * is_exact, 0)
        else:
            # The largest step would have had less room than a small one.
            proven = step.kept - max(1 - scale, 0) * self.need
            more = proven + _STRIDE * (room - rise) if room > rise else 0
            self.allowed = max(used - rise * is_exact, more, 0)
        self.need *= max(scale, 1)
        self.base, self.mark = self.base + rise, step.mark
        for key, size in step.sizes.items():
            self.sizes[key] = max(self.sizes.get(key, 0), size)


class PeakBudget(Budget):
    """The context manager that ``budget(peak=...)`` returns."""

    def __init__(self, peak: int | Fraction) -> None:
        super().__init__(sys.maxsize)
        self.peak = peak
        # A loop is known by the call site that begins its steps.
        self._courses: dict[tuple[torch.device, Site], _Course] = {}
        self._running: dict[torch.device, tuple[_Course, _Step]] = {}
        self._has_warned = False

    def peak_on(self, device: torch.device) -> int:
        """The limit in bytes."""
        if device in self._running:
            return self._running[device][0].limit
        return int(self.peak * (memory.capacity(device) if isinstance(self.peak, Fraction) else 1))

    def limit_on(self, device: torch.device) -> float:
        # A few bytes on another device, such as a kernel's seed on the CPU, do not count.
        if device not in self._running:
            return math.inf
        course, step = self._running[device]
        return course.budget_for(step)

    def memory_of(self, region: Finished) -> set[StorageKey]:
        return region.activations()  # The rest is in the peak of a step that keeps nothing.

    def at_exit(self, region: Finished) -> None:
        with self._lock:
            for device, _ in by_device(region.storages()).most_common(1):
                size = by_device(region.activations())[device]
                step = self._step_on(device, region, size)
                measures = {
                    (region.site, "saved"): size,
                    (region.site, "output"): region.output_bytes(),
                    "total": step.sizes.get("total", 0) + size,
                }
                for key, measure in measures.items():
                    step.sizes[key] = max(step.sizes.get(key, 0), measure)
            region.call_after_backward(self._end_step)
            super().at_exit(region)
            for device, (_, step) in self._running.items():
                step.kept = max(step.kept, self._totals[device])

    def _step_on(self, device: torch.device, region: Finished, size: int) -> _Step:
        """The running step, or a new one if a backward has ended that. ``size`` is the region's."""
        course, last = self._running.get(device, (None, None))
        if last is not None and not last.has_ended:
            if last.first() is not None:
                return last
            last = None  # That step's graph was dropped with no backward, so ignore it.
        site = region.site
        if not memory.is_measurable(device):
            raise site.error(
                f"budget(peak=...) cannot be used on {device}",
                "there is no high-water mark of its memory to follow",
                "give the budget as a size of activations, as in budget('2GiB')",
            )
        step = _Step(weakref.ref(region), max(memory.in_use(device) - size, 0))
        if course is not None and last is not None:
            self._read_mark(device, course, last)
            is_warm_up, course.has_run = course.is_warm_up(device), True
            if not is_warm_up:
                course.learn(last, step.base, is_exact=device.type != "cpu")
            if memory.may_search_kernels(device) and last.mark > (course.target or 0):
                memory.reset_high_water_mark(device)
                course.mark = 0
        if (device, site) not in self._courses:
            self._courses[device, site] = _Course(self.peak_on(device))
        self._running[device] = self._courses[device, site], step
        return step

    def _end_step(self) -> None:
        """The mark is read here too, as the user may reset it before the next step begins."""
        with self._lock:
            for device, (course, step) in self._running.items():
                step.has_ended = True
                self._read_mark(device, course, step)

    def _read_mark(self, device: torch.device, course: _Course, step: _Step) -> None:
        step.mark = max(step.mark, memory.high_water_mark(device))
        _report.note_peak(step.mark)
        is_own = course.target is None or step.mark > course.mark
        is_own &= not course.is_warm_up(device)
        if step.mark > course.limit and is_own and not (step.kept or self._has_warned):
            self._has_warned = True
            warnings.warn(
                f"The peak of memory on {device} is {format_size(step.mark)} with no activations "
                f"kept, which is over the limit of {format_size(course.limit)} in "
                "budget(peak=...). Raise the limit, use a smaller batch, or see in the report "
                "what the peak is made of. If it is from before the training loop, reset it "
                "first, as with torch.cuda.reset_peak_memory_stats().",
                CheckpointWarning,
                stacklevel=1,
            )
