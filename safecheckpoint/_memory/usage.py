"""Follow each part of the memory through a program's steps, and remember its largest size."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from .._base import memory
from .._base.tensors import StorageKey, by_device, storages_of
from .census import take_census
from .parts import MemoryData, Part, Phase, beside_python
from .phases import Phases

# The loss holds the logits, their log-softmax and its gradient, usually all in float32.
_BYTES_PER_LOGIT = 12
# With smaller regions than this, a census would cost more than a whole step.
_WORTH_A_CENSUS = 2**20

_CPU = torch.device("cpu")
_ONLY_IF_SEEN = Part.KV_CACHE, Part.EVALUATION, Part.PYTHON

_Holding = dict[Part, set[StorageKey]]


class Usage:
    """The memory figures of one report. Not thread-safe: the caller must hold a lock."""

    def __init__(self) -> None:
        # Whether the summary is read only at exit, when the models may be gone.
        self.is_read_late = False
        self.has_regions = False
        self._largest: collections.Counter[tuple[torch.device, Part]] = collections.Counter()
        self._now: collections.Counter[tuple[torch.device, Part]] = collections.Counter()
        self._users: collections.Counter[tuple[StorageKey, Part]] = collections.Counter()
        self._holdings: dict[weakref.ref[object], _Holding] = {}
        # Filled by weak reference callbacks, which may fire in the middle of an update.
        self._finished: list[weakref.ref[object]] = []
        self._steps = 0
        self._tokens: dict[tuple[torch.device, int], int] = {}  # the most rows of each width
        self._vocabularies: dict[int, int] = {}
        self._python: int | None = None  # the process's memory that is in no tensor
        self.phases = Phases()

    def begin(self, region: object, inputs: Sequence[Tensor]) -> None:
        """A region counts until it is freed. What the earlier ones keep is settled by now."""
        while self._finished:
            holding = self._holdings.pop(self._finished.pop())
            for part in list(holding):
                self._replace(holding, part, set())
        if not self._holdings:
            self._begin_step()
        self.has_regions = True
        self._holdings[weakref.ref(region, self._finished.append)] = {}
        self.hold(region, Part.REGION_INPUTS, storages_of(inputs))
        self._largest |= self._now
        if inputs and (hidden := inputs[0]).dim() and not hidden.is_nested and hidden.numel():
            key = hidden.device, hidden.shape[-1]
            self._tokens[key] = max(self._tokens.get(key, 0), hidden.numel() // key[1])

    def hold(self, region: object, part: Part, storages: set[StorageKey]) -> None:
        self._replace(self._holdings[weakref.ref(region)], part, storages)

    def note(self, part: Part, storages: set[StorageKey]) -> None:
        """For a part that exists once, and is not added up over the regions."""
        for device, size in by_device(storages).items():
            self._raise(device, part, size)

    def note_logits(self, device: torch.device, count: int) -> None:
        if self.phases.current is not Phase.EVALUATION:
            self._raise(device, Part.LOGITS, count * _BYTES_PER_LOGIT)

    def enter_phase(self, phase: Phase, device: torch.device | None) -> None:
        is_in_step = self.phases.current in (Phase.FORWARD, Phase.LOSS)
        # The loss's backward counts as Phase.LOSS, until the first region's backward begins.
        if not (phase is Phase.BACKWARD and is_in_step and self._has_regions_waiting()):
            self.phases.enter(phase, device)

    def end_loss(self) -> None:
        if self.phases.current is not Phase.BETWEEN_STEPS:
            self.phases.enter(Phase.BACKWARD, None)

    def _has_regions_waiting(self) -> bool:
        return len(self._holdings) > len(self._finished)

    def count_weights(self, has_run: bool = True) -> None:
        try:
            census = take_census(has_run)
        except MemoryError:  # Keep the figures of the last census.
            return
        self._vocabularies |= census.vocabularies
        # A graph's tensors and the allocator's gaps can only add to this, so the least is the best.
        if memory.is_measurable(_CPU) and (rest := memory.in_use(_CPU) - census.cpu_bytes) > 0:
            self._python = min(rest, self._python or rest)
        for part, storages in census.storages.items():
            self.note(part, storages)

    def summary(self) -> MemoryData:
        """For the device that holds the most."""
        self.count_weights()
        totals = collections.Counter({_CPU: 0})
        for (device, _), size in self._largest.items():
            totals[device] += size * (device.type != "meta")
        ((device, _),) = totals.most_common(1)
        parts = {part.key: self._largest[device, part] for part in Part if part is not Part.REST}
        parts[Part.LOGITS.key] = parts[Part.LOGITS.key] or self._estimated_logits(device)
        parts[Part.PYTHON.key] = (self._python or 0) * (device == _CPU)
        (phases := self.phases).read_mark()
        phase = phases.of_peak if phases.device == device else None
        if phase is not None:
            parts[Part.LOGITS.key] = phases.growth.get(Phase.LOSS, parts[Part.LOGITS.key])
            parts[Part.EVALUATION.key] = phases.growth.get(Phase.EVALUATION, 0)
        # Only regions show the activations and the tokens.
        optional = [part.key for part in (_ONLY_IF_SEEN if self.has_regions else Part)]
        parts = {key: size for key, size in parts.items() if size or key not in optional}
        peak = memory.high_water_mark(device) if memory.is_measurable(device) else None
        if peak is not None:
            if Part.PYTHON.key in parts:  # Python's share may have grown since the peak.
                left = peak - sum(parts.get(part.key, 0) for part in beside_python(phase))
                parts[Part.PYTHON.key] = max(min(parts[Part.PYTHON.key], left), 0)
            parts[Part.REST.key] = max(peak - sum(parts.values()), 0)
        name = None if phase is None else phase.name.lower()
        return MemoryData(device=str(device), peak_bytes=peak, parts=parts, peak_phase=name)

    def _estimated_logits(self, device: torch.device) -> int:
        """An output layer that is not deferred is never seen, but the regions show its tokens."""
        shapes = self._vocabularies.items()
        counts = [self._tokens.get((device, width), 0) * words for width, words in shapes]
        return max(counts, default=0) * _BYTES_PER_LOGIT

    def _begin_step(self) -> None:
        """Optimizers make their state late, so there is a census in steps 1, 2, 4 and so on."""
        self._steps += 1
        sizes = [size for (_, part), size in self._largest.items() if part is Part.LARGEST_REGION]
        is_worth_it = self.is_read_late or max(sizes, default=0) >= _WORTH_A_CENSUS
        if is_worth_it and self._steps.bit_count() == 1:
            self.count_weights(has_run=self._steps > 1)

    def _raise(self, device: torch.device, part: Part, size: int) -> None:
        self._largest[device, part] = max(self._largest[device, part], size)

    def _replace(self, holding: _Holding, part: Part, storages: set[StorageKey]) -> None:
        """A storage that several regions hold, such as a mask, counts once."""
        before, holding[part] = holding.get(part, set()), storages
        for key in storages - before:
            self._users[key, part] += 1
            self._now[key[0], part] += key[2] if self._users[key, part] == 1 else 0
        for key in before - storages:
            self._users[key, part] -= 1
            if not self._users[key, part]:
                del self._users[key, part]
                self._now[key[0], part] -= key[2]
