"""Random streams of every sort, behind one pair of functions that read and set their state."""

from __future__ import annotations

import functools
import hashlib
import pickle
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .._torch.devices import accelerator_module, accelerator_type
from .records import Sketch


@dataclass(frozen=True, slots=True)
class Stream:
    """One source of random numbers."""

    # Returns a copy of the state.
    get: Callable[[], object]
    # Takes what ``get`` returned.
    set: Callable[[Any], object]

    def sketch(self) -> Sketch:
        state = self.get()
        data = pickle.dumps(state.tolist() if isinstance(state, torch.Tensor) else state)
        return Sketch(hashlib.sha256(data).hexdigest()[:16])


def global_streams() -> dict[str, Stream]:
    """The streams that a program uses without making a generator, by name."""
    streams = {
        "torch": Stream(torch.get_rng_state, torch.set_rng_state),
        "random": Stream(random.getstate, random.setstate),
    }
    if numpy := sys.modules.get("numpy"):  # torch imports it if it is installed.
        streams["numpy.random"] = Stream(numpy.random.get_state, numpy.random.set_state)
    device = accelerator_module()
    # Reading the state of a device that the program has not used would start that device up.
    if device is not None and getattr(device, "is_initialized", device.is_available)():
        for index in range(device.device_count()):
            streams[f"torch on {accelerator_type()}:{index}"] = Stream(
                functools.partial(device.get_rng_state, index),
                functools.partial(device.set_rng_state, device=index),
            )
    return streams


def stream_of(value: Any) -> Stream | None:
    """The stream of a generator object, or None for any other value."""
    kind, numpy_random = type(value), sys.modules.get("numpy.random")
    if kind is torch.Generator or (numpy_random and kind is numpy_random.RandomState):
        return Stream(value.get_state, value.set_state)
    if kind is random.Random:
        return Stream(value.getstate, value.setstate)
    if numpy_random and kind is numpy_random.Generator:
        bits = value.bit_generator
        return Stream(lambda: bits.state, functools.partial(setattr, bits, "state"))
    return None
