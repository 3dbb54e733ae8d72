"""A few values from each of several tensors, and whether two such sets agree.

On the CPU a sample is a few bytes. On an accelerator the samples of a pass are joined into one
tensor for each dtype, which costs one kernel launch, and stay there until they are judged.
"""

from __future__ import annotations

import hashlib
import io
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .._torch.devices import autocast_devices, keep_for_current_stream
from .._torch.modes import bare_kernels
from .elements import Sample, bytes_of, checksum_of, read_sample, sample_of, sampling_order
from .tensors import readable

# The relative difference that rounding can explain. Kernels that add in no fixed order wobble in
# the last digit, and later operators magnify that.
TOLERANCE = {
    torch.float64: 1e-9,
    torch.complex128: 1e-9,
    torch.float32: 2e-4,
    torch.complex64: 2e-4,
    torch.float16: 1e-2,
    torch.bfloat16: 5e-2,
}
# Accelerators may multiply float32 in a shorter format, and do so by default in convolutions.
TF32_TOLERANCE = 2e-3
_EIGHT_BIT_TOLERANCE = 0.25
# A tensor that is all rounding error, such as the difference of two equal sums, is measured
# against this share of the region's typical magnitude instead of its own.
_NOISE_FLOOR = 2e-6
_OUTLIER = 100  # times the median

# Keys below this hold values, which are compared within a tolerance. Samples under higher keys are
# compared only for equality.
NUMBERS_END = 2**40
# Key offsets for scratch tensors and checksums.
SCRATCH, CHECKSUM = 2 * NUMBERS_END, 4 * NUMBERS_END


def autocast_tolerance(accelerator: str | None) -> float:
    tolerance = 0.0
    for device in autocast_devices(accelerator):
        if torch.is_autocast_enabled(device):
            tolerance = max(tolerance, TOLERANCE[torch.get_autocast_dtype(device)])
    return tolerance


def digest(tensor: Tensor) -> Sample | None:
    """A SHA-256 of all the tensor's elements, for ``determinism_check="exact"``."""
    if (data := readable(tensor)) is None:
        return None
    return torch.uint8, hashlib.sha256(bytes_of(data)).digest()


class Difference(NamedTuple):
    """How two samples of one tensor differ."""

    description: str  # for the message
    is_widespread: bool  # whether most elements differ, leaving aside those that are 0 in both


class _Batch(NamedTuple):
    """Samples of one dtype that are still on an accelerator."""

    keys: list[int]  # one for each sample
    sizes: list[int]  # of each sample, in bytes
    joined: Tensor  # one after another


@dataclass(eq=False, slots=True)
class Samples:
    """The samples of one pass, by key."""

    is_exact: bool  # whether they are digests of every element
    on_cpu: dict[int, Sample] = field(default_factory=dict)
    # Samples on an accelerator: first views of their tensors, and after ``join`` copies.
    views: dict[int, Tensor] = field(default_factory=dict)
    batches: list[_Batch] = field(default_factory=list)
    orders: dict[int, tuple[int, ...]] = field(default_factory=dict)  # see ``sampling_order``

    @property
    def is_from_accelerator(self) -> bool:
        return bool(self.orders)

    def take(self, tensors: Iterable[tuple[int, Tensor]]) -> None:
        """Sample some tensors. Call ``join`` before any of them changes, or is to be freed."""
        on_cpu, is_exact = self.on_cpu, self.is_exact
        for key, tensor in tensors:
            sample = digest(tensor) if is_exact else read_sample(tensor) or sample_of(tensor)
            if type(sample) is tuple:
                on_cpu[key] = sample
            elif isinstance(sample, Tensor):
                data = tensor if type(tensor) is Tensor else readable(tensor)
                self.views[key] = sample
                self.orders[key] = sampling_order(tensor if data is None else data)

    def take_checksums(self, tensors: Iterable[tuple[int, Tensor]]) -> None:
        """Like ``take``, but store checksums, under keys offset by multiples of ``CHECKSUM``."""
        for key, tensor in tensors:
            if type(checksum := checksum_of(tensor)) is tuple:
                self.on_cpu[CHECKSUM + key] = checksum
            elif isinstance(checksum, list):
                self.views[CHECKSUM + key], self.views[2 * CHECKSUM + key] = checksum

    def unequal(self, other: Samples) -> set[int]:
        """The keys that both have on the CPU, and that differ in any bit."""
        ours = self.on_cpu
        return {key for key, sample in other.on_cpu.items() if ours.get(key, sample) != sample}

    def take_whole(self, key: int, data: Tensor, to_cpu: bool) -> None:
        """Like ``take``, but store every element of one dense tensor."""
        if to_cpu:
            self.on_cpu[key] = data.dtype, bytes_of(data)
        else:
            self.views[key] = data.reshape(-1)

    def join(self) -> None:
        if not self.views:
            return
        groups: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = {}
        for key, view in self.views.items():
            groups.setdefault((view.device, view.dtype), {})[key] = view
        self.views = {}
        with bare_kernels():
            for (device, _), group in groups.items():
                keep_for_current_stream(device, group.values())
                sizes = [view.nbytes for view in group.values()]
                self.batches.append(_Batch(list(group), sizes, torch.cat([*group.values()])))

    def tolerance(self, at_least: float = 0.0) -> float:
        """The coarsest dtype's tolerance: a float32 result inherits a bfloat16 step's rounding."""
        dtypes = [d for d, _ in self._values() if d.is_floating_point or d.is_complex]
        tolerance = max([at_least, *(TOLERANCE.get(d, _EIGHT_BIT_TOLERANCE) for d in dtypes)])
        is_float32 = tolerance == TOLERANCE[torch.float32]
        return TF32_TOLERANCE if is_float32 and self.is_from_accelerator else tolerance

    def _values(self) -> list[Sample]:
        return [sample for key, sample in self.on_cpu.items() if key < NUMBERS_END]

    def differences(self, other: Samples, tolerance: float) -> dict[int, Difference]:
        """Compare the keys that both have. Both must be on the CPU."""
        ours, theirs = self.on_cpu, other.on_cpu
        keys = [
            key
            for key in self.unequal(other)
            if key < NUMBERS_END and self.orders.get(key) == other.orders.get(key)
        ]
        if not keys:
            return {}
        sizes = sorted(_magnitude(as_tensor(sample)) for sample in self._values())
        floor = _NOISE_FLOOR * sizes[len(sizes) // 2] if tolerance else 0.0
        found = {
            k: compare(as_tensor(ours[k]), as_tensor(theirs[k]), tolerance, floor) for k in keys
        }
        return {key: difference for key, difference in found.items() if difference is not None}


def as_tensor(sample: Sample) -> Tensor:
    dtype, raw = sample
    if not raw:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(bytearray(raw), dtype=dtype)


def _widen(sample: Tensor) -> Tensor:
    return sample.to(torch.complex128 if sample.is_complex() else torch.float64)


def _magnitude(sample: Tensor) -> float:
    """The root mean square of the finite values."""
    values = _widen(sample).abs().nan_to_num(0.0, 0.0, 0.0)
    peak = values.max().item() if values.numel() else 0.0
    return peak * (values / peak).square().mean().sqrt().item() if peak else 0.0


def compare(a: Tensor, b: Tensor, tolerance: float, floor: float = 0.0) -> Difference | None:
    if a.shape != b.shape:
        return Difference("its size differs", True)
    is_float = a.is_floating_point() or a.is_complex()
    first, second = (_widen(a), _widen(b)) if is_float else (a, b)
    same = (first == second) | (first.isnan() & second.isnan())
    if same.all():
        return None
    half = int(((first != 0) | (second != 0)).sum()) / 2
    if not is_float:
        return Difference("its elements differ", int((~same).sum()) > half)
    gap = (first - second).masked_fill(same, 0)
    # Clamp outliers, such as a mask's -1e9 or garbage in padding, which would inflate the tolerance
    # for the other elements.
    sizes = first.abs().nan_to_num(0.0, 0.0, 0.0)
    limit = max(float(sizes[~same].max()), _OUTLIER * float(sizes.median()))
    size = _magnitude(sizes.clamp(max=limit) if sizes.median() else sizes)
    if gap.isfinite().all() and _magnitude(gap) <= tolerance * size + floor:
        return None
    distance = gap.abs().nan_to_num(torch.inf)
    worst, apart = int(distance.argmax()), distance > tolerance * first.abs().nan_to_num(0.0, 0.0)
    description = f"an element was {first[worst].item():.8g} and is now {second[worst].item():.8g}"
    return Difference(description, int(apart.sum()) > half)


def move_to_cpu(many: Iterable[Samples]) -> None:
    """Move samples to the CPU with one transfer, and so one synchronisation, per device."""
    places: dict[torch.device, list[tuple[Samples, _Batch]]] = {}
    for samples in (unique := dict.fromkeys(many)):
        for batch in samples.batches:
            places.setdefault(batch.joined.device, []).append((samples, batch))
    for device, group in places.items():
        keep_for_current_stream(device, [batch.joined for _, batch in group])
        joined = torch.cat([batch.joined.view(torch.uint8) for _, batch in group])
        stream = io.BytesIO(bytes_of(joined))
        for samples, batch in group:
            for key, size in zip(batch.keys, batch.sizes, strict=True):
                samples.on_cpu[key] = batch.joined.dtype, stream.read(size)
    for samples in unique:
        samples.batches = []
