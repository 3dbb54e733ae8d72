"""A few values from each of several tensors, and whether two such sets agree."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from . import _torch
from ._tensors import as_bytes, readable, same_values

PieceOf = Callable[[Tensor], Tensor | None]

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


def digest(tensor: Tensor) -> Tensor | None:
    """What stands for a tensor when every element counts. ``pick`` does when a sample is enough."""
    if (data := readable(tensor)) is None:
        return None
    contents = bytearray(data.nbytes)
    if contents:
        torch.frombuffer(contents, dtype=torch.uint8).copy_(as_bytes(data).cpu())
    return torch.frombuffer(bytearray(hashlib.sha256(contents).digest()), dtype=torch.uint8)


class Difference(NamedTuple):
    key: int
    description: str


class Samples:
    """Pieces by key, joined into one tensor for each device and dtype."""

    __slots__ = ("is_on_cpu", "joined", "layout")

    def __init__(self, tensors: dict[int, Tensor], piece_of: PieceOf) -> None:
        groups: dict[tuple[torch.dtype, torch.device], tuple[list[int], list[Tensor]]] = {}
        # For each joined tensor: a key, the length of its piece, the next key, and so on.
        self.layout: tuple[tuple[int, ...], ...] = ()
        self.joined: list[Tensor] = []
        self.is_on_cpu = True
        with _torch.bare_kernels():
            for key, tensor in tensors.items():
                if (piece := piece_of(tensor)) is not None:
                    if (group := groups.get(kind := (piece.dtype, piece.device))) is None:
                        group = groups[kind] = [], []
                    group[0].extend((key, piece.numel()))
                    group[1].append(piece)
            for layout, parts in groups.values():
                self.layout += (tuple(layout),)
                self.joined.append(torch.cat(parts))
                self.is_on_cpu &= parts[0].is_cpu

    def tolerance(self) -> float:
        """That of the coarsest dtype: a float32 result inherits the wobble of a bfloat16 step."""
        dtypes = [t.dtype for t in self.joined if t.is_floating_point() or t.is_complex()]
        return max((TOLERANCE.get(dtype, _EIGHT_BIT_TOLERANCE) for dtype in dtypes), default=0.0)

    def is_identical(self, other: Samples) -> bool:
        return self.layout == other.layout and all(map(same_values, self.joined, other.joined))

    def _by_key(self) -> dict[int, Tensor]:
        return {
            key: piece
            for layout, joined in zip(self.layout, self.joined, strict=True)
            for key, piece in zip(layout[::2], joined.split(layout[1::2]), strict=True)
        }

    def first_difference(self, other: Samples, tolerance: float) -> Difference | None:
        """Compare the keys that both have. Both must be on the CPU."""
        ours, theirs = self._by_key(), other._by_key()
        sizes = sorted(_magnitude(piece) for piece in ours.values())
        floor = _NOISE_FLOOR * sizes[len(sizes) // 2] if sizes and tolerance else 0.0
        for key in sorted(ours.keys() & theirs.keys()):
            if description := describe_difference(ours[key], theirs[key], tolerance, floor):
                return Difference(key, description)
        return None


def _widen(piece: Tensor) -> Tensor:
    return piece.to(torch.complex128 if piece.is_complex() else torch.float64)


def _magnitude(piece: Tensor) -> float:
    """The root mean square of the finite values."""
    values = _widen(piece).abs().nan_to_num(0.0, 0.0, 0.0)
    peak = values.max().item() if values.numel() else 0.0
    return peak * (values / peak).square().mean().sqrt().item() if peak else 0.0


def describe_difference(a: Tensor, b: Tensor, tolerance: float, floor: float = 0.0) -> str | None:
    if a.shape != b.shape:
        return "its size differs"
    is_float = a.is_floating_point() or a.is_complex()
    first, second = (_widen(a), _widen(b)) if is_float else (a, b)
    same = (first == second) | (first.isnan() & second.isnan())
    if same.all():
        return None
    if not is_float:
        return "its elements differ"
    gap = (first - second).masked_fill(same, 0)
    if gap.isfinite().all() and _magnitude(gap) <= tolerance * _magnitude(first) + floor:
        return None
    worst = int(gap.abs().nan_to_num(torch.inf).argmax())
    return f"an element was {first[worst].item():.8g} and is now {second[worst].item():.8g}"


def move_to_cpu(many: list[Samples]) -> None:
    """Bring samples to the CPU with one transfer, and so one synchronisation, a device."""
    places: dict[torch.device, list[tuple[Samples, int]]] = {}
    for samples in dict.fromkeys(many):
        for index, tensor in enumerate(samples.joined):
            if not tensor.is_cpu:
                places.setdefault(tensor.device, []).append((samples, index))
    for group in places.values():
        raw = [samples.joined[index].view(torch.uint8) for samples, index in group]
        parts = torch.cat(raw).cpu().split([tensor.numel() for tensor in raw])
        for (samples, index), part in zip(group, parts, strict=True):
            samples.joined[index] = part.clone().view(samples.joined[index].dtype)
