"""A few values from each of several tensors, and whether two such sets agree."""

from __future__ import annotations

import hashlib
import io
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.elements import Found, Piece, bytes_of
from .._base.tensors import readable
from .._torch.modes import bare_kernels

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


def digest(tensor: Tensor) -> Piece | None:
    """What stands for a tensor when every element counts."""
    if (data := readable(tensor)) is None:
        return None
    return torch.uint8, hashlib.sha256(bytes_of(data)).digest()


class Difference(NamedTuple):
    key: int
    description: str


class _Batch(NamedTuple):
    """Pieces that are still on an accelerator, joined into one tensor."""

    keys: list[int]
    sizes: list[int]
    joined: Tensor


class Samples:
    """Pieces by key, and batches of those that have yet to be moved to the CPU."""

    __slots__ = ("batches", "pieces")

    def __init__(self, found: dict[int, Found]) -> None:
        self.pieces: dict[int, Piece] = {k: p for k, p in found.items() if type(p) is tuple}
        self.batches = () if len(self.pieces) == len(found) else _batches(found)

    def tolerance(self) -> float:
        """That of the coarsest dtype: a float32 result inherits the wobble of a bfloat16 step."""
        dtypes = [d for d, _ in self.pieces.values() if d.is_floating_point or d.is_complex]
        return max((TOLERANCE.get(dtype, _EIGHT_BIT_TOLERANCE) for dtype in dtypes), default=0.0)

    def first_difference(self, other: Samples, tolerance: float) -> Difference | None:
        """Compare the keys that both have. Both must be on the CPU."""
        ours, theirs = (
            {key: as_tensor(piece) for key, piece in side.pieces.items()} for side in (self, other)
        )
        sizes = sorted(_magnitude(piece) for piece in ours.values())
        floor = _NOISE_FLOOR * sizes[len(sizes) // 2] if sizes and tolerance else 0.0
        for key in sorted(ours.keys() & theirs.keys()):
            if description := describe_difference(ours[key], theirs[key], tolerance, floor):
                return Difference(key, description)
        return None


def _batches(found: dict[int, Found]) -> Sequence[_Batch]:
    """One for each device and dtype."""
    groups: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = {}
    for key, piece in found.items():
        if isinstance(piece, Tensor):
            groups.setdefault((piece.device, piece.dtype), {})[key] = piece
    with bare_kernels():
        return [
            _Batch(list(group), [p.nbytes for p in group.values()], torch.cat([*group.values()]))
            for group in groups.values()
        ]


def as_tensor(piece: Piece) -> Tensor:
    dtype, raw = piece
    if not raw:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(bytearray(raw), dtype=dtype)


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
    places: dict[torch.device, list[tuple[Samples, _Batch]]] = {}
    for samples in dict.fromkeys(many):
        for batch in samples.batches:
            places.setdefault(batch.joined.device, []).append((samples, batch))
    for group in places.values():
        joined = torch.cat([batch.joined.view(torch.uint8) for _, batch in group])
        stream = io.BytesIO(bytes_of(joined))
        for samples, batch in group:
            for key, size in zip(batch.keys, batch.sizes, strict=True):
                samples.pieces[key] = batch.joined.dtype, stream.read(size)
    for samples in many:
        samples.batches = ()
