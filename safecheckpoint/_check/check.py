"""What a forward leaves for the comparison with its recompute.

A sample's key is its slot's index for a saved tensor, and ``-1 - n`` for the n-th output. The
arguments that went through the user's saved-tensor hooks have keys below those.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor

from .._base.errors import Site
from .._base.samples import NUMBERS_END, SCRATCH, TOLERANCE, Samples, autocast_tolerance
from .._base.site_memory import SiteMemory
from .._base.tensors import is_capturing
from .._options import Options
from .._saved.slot import Slot
from .._torch.tensors import version_of
from .choose import Choice, extent_of
from .trace import Trace

_FIRST_ARGUMENT = -(2**32)


def is_saved(key: int) -> bool:
    return 0 <= key < NUMBERS_END


def is_output(key: int) -> bool:
    return _FIRST_ARGUMENT < key < 0


def is_argument(key: int) -> bool:
    return key <= _FIRST_ARGUMENT


def of_outputs(outputs: Iterable[Tensor]) -> Iterable[tuple[int, Tensor]]:
    return zip(itertools.count(-1, -1), outputs)


def of_arguments(arguments: Iterable[Tensor | None]) -> Iterable[tuple[int, Tensor]]:
    keys = itertools.count(_FIRST_ARGUMENT, -1)
    return [
        (key, tensor) for key, tensor in zip(keys, arguments, strict=False) if tensor is not None
    ]


class Check:
    """The forward's side of the comparison."""

    # The slots that were sampled as they were saved. The recompute samples them at that point too.
    sampled_at_save: frozenset[int] = frozenset()
    # Whether the forward ran without gradients, for which an LSTM or attention has other kernels.
    expects_rounding = False

    def __init__(
        self, site: Site, memory: SiteMemory, options: Options, accelerator: str | None
    ) -> None:
        self.site, self.memory, self.options = site, memory, options
        level = options.determinism_check
        self.trace = Trace(level == "exact") if options.debug else None
        self.compares_metadata = level != "none"
        can_read = not (accelerator and is_capturing())
        # Whether the user asked for values to be compared. They are compared in any case where
        # that chooses between attempts, but then a difference is no error.
        self.values_count = can_read and level in ("default", "exact")
        self._may_capture = accelerator is not None
        is_wanted = self.values_count or (can_read and options.rewind)
        self.samples = Samples(level == "exact") if is_wanted else None
        self.choice = _NOT_CHOSEN
        self.tolerance = autocast_tolerance(accelerator)

    @property
    def needs_outputs(self) -> bool:
        return self.choice.needs_outputs or (self.samples is not None and self.samples.is_exact)

    def sample_arguments(self, packed: Iterable[Tensor]) -> None:
        """Sample packed arguments, to detect a lossy pack hook, which changes all later values."""
        if self.samples is not None:
            self.samples.take(of_arguments(packed))
            self.samples.join()

    def sample_at_save(self, slot: Slot) -> None:
        """Sample a tensor that is released as it is saved, before ``choice`` is known."""
        if self.samples is not None and slot.anchor is None and slot.tensor is not None:
            self.sampled_at_save |= {slot.index}
            self.samples.take([(slot.index, slot.tensor)])
            self.samples.take_checksums([(slot.index, slot.tensor)])
            self.samples.join()

    def follow(self, choice: Choice, slots: Sequence[Slot], outputs: Sequence[Tensor]) -> None:
        """Adopt ``choice`` at the forward's exit. Call ``sample`` before the outputs can change."""
        self.choice = choice
        if self.samples is not None:
            self.take_outputs(self.samples, outputs)
            # Compiled code saves nothing differentiable, but its dtypes still tell its precision.
            for index in choice.opaque:
                self.tolerance = max(self.tolerance, TOLERANCE.get(slots[index].metadata[0], 0.0))

    def sample(self, slots: Iterable[Slot]) -> None:
        """Sample the slots' tensors. Call this just before they are released."""
        if self.samples is not None:
            # Skip a tensor that was changed in place: that is an error only if the backward uses
            # it.
            saved = {
                slot.index: slot.tensor
                for slot in slots
                if slot.tensor is not None and version_of(slot.tensor) == slot.version
            }
            self.samples.take([(i, saved[i]) for i in self.choice.compared if i in saved])
            self._take_marks(self.samples, saved, self.choice.last, has_choice=True)
            self.samples.join()

    def take_outputs(self, samples: Samples, outputs: Sequence[Tensor]) -> None:
        samples.take(of_outputs(outputs))
        if self.choice.needs_outputs:
            samples.take_checksums(of_outputs(outputs))

    def _take_marks(
        self, samples: Samples, saved: Mapping[int, Tensor], last: Iterable[int], has_choice: bool
    ) -> None:
        samples.take_checksums([(i, saved[i]) for i in last if i in saved])
        if has_choice and self.choice.scratch:
            samples.take([(SCRATCH + i, saved[i]) for i in self.choice.scratch if i in saved])

    def takes_samples(self) -> bool:
        """Whether a recompute that ran now would have its values compared."""
        is_ready = self.samples is not None and self.choice is not _NOT_CHOSEN
        return is_ready and not (self._may_capture and is_capturing())

    def blank(self) -> Samples | None:
        """Where a recompute collects its samples, if it is to take any."""
        return Samples(self.samples.is_exact) if self.samples and self.takes_samples() else None

    def is_same(self, now: Samples | None) -> bool:
        """Whether a recompute's samples are all at hand, and are the forward's bit for bit."""
        if now is None or self.samples is None:
            return True
        return not now.batches and now.on_cpu.items() <= self.samples.on_cpu.items()

    def take_saved(self, samples: Samples, saved: Mapping[int, Tensor], has_choice: bool) -> None:
        """Sample a recompute's tensors when it ends, unless that was done as they were saved."""
        self._take_marks(samples, saved, self.choice.last - self.sampled_at_save, has_choice)
        found = [(i, saved[i]) for i in self.choice.compared - self.sampled_at_save if i in saved]
        then = {} if self.samples is None else self.samples.on_cpu
        for index, first in self.choice.aliases.items():
            if index not in saved or first not in then or first in self.sampled_at_save:
                continue
            if first in self.choice.compared and (
                first not in saved or extent_of(saved[index]) != extent_of(saved[first])
            ):
                then[index] = then[first]
                found.append((index, saved[index]))
        samples.take(found)


_NOT_CHOSEN = Choice()
