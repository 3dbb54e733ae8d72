"""Finding the writes that no version counter shows, such as those through ``.data``."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence

import torch
from torch import Tensor

from .._base.deferred import check_at_end
from .._base.elements import Sample, sample_of
from .._base.raw import memory_of
from .._base.samples import Samples, move_to_cpu
from .._base.tensors import is_dense, memory_key, readable, safely_readable
from .._torch.tensors import is_shared, version_of


class Watch:
    """The values of some tensors, at its start and at its end. They are known by their positions.

    Most are only sampled. Those in ``copied`` are held whole, on their own device, and those in
    ``moved`` whole on the CPU.
    """

    def __init__(
        self, tensors: Sequence[Tensor], copied: Container[int] = (), moved: Container[int] = ()
    ) -> None:
        self._tensors, self._copied, self._moved = tensors, copied, moved
        self._forms: dict[int, object] = {}
        self.before, self.after = Samples(is_exact=False), Samples(is_exact=False)
        self._look(self.before)

    def _look(self, samples: Samples) -> None:
        for position, tensor in enumerate(self._tensors):
            if (data := safely_readable(tensor)) is None or is_shared(data):
                continue
            # Sharding swaps a tensor's data, and another thread's optimizer moves its version.
            form = data.shape, data.dtype, data.device, version_of(tensor)
            if self._forms.setdefault(position, form) != form:
                continue
            if position in self._moved or position in self._copied:
                if samples is self.after and _is_still(self.before, position, data):
                    samples.on_cpu[position] = self.before.on_cpu[position]  # No second copy.
                    continue
                samples.take_whole(position, data.data, position in self._moved)
            else:
                samples.take([(position, data.data)])
        samples.join()

    def end(self) -> None:
        """Take the second look, unless that is done."""
        self._look(self.after)
        self._tensors = ()

    def changed(self) -> list[int]:
        """Call this after ``end``. On an accelerator it waits for the device."""
        before, after = self.before, self.after
        if before.on_cpu == after.on_cpu and _have_equal_batches(before, after):
            return []  # Whole tensors are spared the way to the CPU.
        move_to_cpu((before, after))
        return [key for key, now in after.on_cpu.items() if before.on_cpu.get(key, now) != now]

    def report_after_backward(self, report: Callable[[list[int]], None]) -> None:
        """The same with no wait of its own: the running backward's one transfer brings them."""
        check_at_end((self.before, self.after), lambda: report(self.changed()))


def _is_still(before: Samples, position: int, data: Tensor) -> bool:
    sample, memory = before.on_cpu.get(position), memory_of(data.data)
    return sample is not None and memory is not None and sample[1].startswith(memory)


def _have_equal_batches(first: Samples, second: Samples) -> bool:
    return len(first.batches) == len(second.batches) and all(
        a.keys == b.keys and torch.equal(a.joined.view(torch.uint8), b.joined.view(torch.uint8))
        for a, b in zip(first.batches, second.batches, strict=True)
    )


def watch_values(tensor: Tensor) -> Callable[[], bool] | None:
    """A test for a write that bypasses the version counter of a tensor too large to copy.

    There is none on an accelerator, where it would synchronise.
    """
    if not tensor.is_cpu or (before := _fingerprint(tensor)) is None:
        return None
    shape = tensor.shape
    return lambda: tensor.shape == shape and _fingerprint(tensor) not in (None, before)


def watch_weight(weight: Tensor) -> Callable[[], bool] | None:
    """The same for a frozen parameter, which may also be given other memory with equal values.

    Sharding empties a weight and fills it again. That shows in its shape, and is no write.
    """
    has_changed = watch_values(weight)
    if not is_dense(weight) or not weight.numel():
        return has_changed
    shape, address = weight.shape, weight.data_ptr()

    def is_written() -> bool:
        is_elsewhere = weight.data_ptr() not in (address, 0) and weight.shape == shape
        return is_elsewhere or (has_changed is not None and has_changed())

    return is_written


def _fingerprint(tensor: Tensor) -> Sample | None:
    if (data := safely_readable(tensor)) is None or is_shared(data):
        return None
    sample = sample_of(data if type(data) is Tensor else data.detach())
    return sample if isinstance(sample, tuple) else None


def watch_for_overwrite(tensor: Tensor) -> Callable[[], bool]:
    """A test for whether a tensor has been written, or given other memory, since now."""

    def form() -> object:
        return memory_key(tensor), tensor.shape, version_of(tensor), readable(tensor) is None

    before, has_changed = form(), watch_values(tensor)
    return lambda: form() != before or (has_changed is not None and has_changed())
