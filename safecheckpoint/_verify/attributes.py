"""The numbers, tensors, arrays and lengths that a module keeps in plain attributes.

A warm-up counter or a router's load is state as much as a buffer is, though torch does not know it.
"""

from __future__ import annotations

import array
import math
import numbers
import sys
from collections.abc import Iterator

import torch
from torch import Tensor, fx, nn

from .._base.objects import is_a
from .._base.parts import CONTAINERS, length_of
from . import variables
from .records import Sketch
from .sketch import sketch_of

# The attributes that every module has, such as its tables of parameters and hooks.
_TORCHS = frozenset(vars(nn.Module()))
_MOST_ARRAY_BYTES = 2**20


def attribute_sketches(module: nn.Module) -> Iterator[tuple[str, Sketch]]:
    """Sketch each attribute by name, and also its items one level down, as in ``stats['seen']``."""
    # The compiler generates these modules, and they differ with the kind of checkpointing.
    if is_a(module, fx.GraphModule):
        return
    for name, value in list(vars(module).items()):
        if name not in _TORCHS:
            for suffix, part in [("", value), *variables.named_parts(value)]:
                if (sketch := _sketch(part)) is not None:
                    yield name + suffix, sketch


def _sketch(value: object) -> Sketch | None:
    if is_a(value, Tensor):  # A trainable tensor is compared as a parameter instead.
        is_left_out = variables.is_trainable(value) or nn.parameter.is_lazy(value)
        return None if is_left_out else sketch_of(value)
    if is_a(value, (tuple, *CONTAINERS)):
        return Sketch(f"of length {length_of(value)}")
    if is_a(value, (array.array, bytearray)) or type(value).__name__ == "ndarray":
        return _sketch_of_array(value)
    if is_a(value, numbers.Integral):
        whole = int(value)  # A large integer, such as a seed, may not fit a float exactly.
        return Sketch("a number", (whole,)) if abs(whole) < 2**53 else Sketch(hex(whole))
    if is_a(value, numbers.Real):
        real = float(value)
        if math.isfinite(real):
            return Sketch("a number", (real,), sys.float_info.epsilon)
        return Sketch(str(real))
    return None


def _sketch_of_array(value: object) -> Sketch | None:
    try:
        view = memoryview(value)  # type: ignore[arg-type]
        if view.nbytes > _MOST_ARRAY_BYTES:
            return None
        dtype = {"d": torch.float64, "f": torch.float32}.get(view.format)
        return sketch_of(torch.tensor(view.tolist(), dtype=dtype, device="cpu"))
    except (ValueError, RuntimeError):  # torch cannot convert the array's items.
        return None
