"""Random streams: one way to read, write and compare the state of every kind of generator."""

from __future__ import annotations

import functools
import random
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.elements import same_values
from .._base.raw import bytes_of_new, object_memory

TORCH = "torch's random stream"

# numpy loads its generators on first use. If that were inside a region, there would be no earlier
# state to go back to. torch has imported numpy if it is installed.
if "numpy" in sys.modules:
    import numpy.random  # noqa: F401


class Stream(NamedTuple):
    name: str  # for the report
    key: Hashable  # the same for all the calls that use this generator
    read: Callable[[], object]
    write: Callable[[Any], object]


class _CpuReader:
    """The state takes 5 KB, so regions between which nothing was drawn share one copy."""

    def __init__(self) -> None:
        self._last: tuple[bytes, Callable[[], Tensor | None]] = (b"", lambda: None)

    def read(self) -> Tensor:
        state, (last_contents, find_last) = torch.default_generator.get_state(), self._last
        contents = bytes_of_new(state)
        if contents == last_contents and (last := find_last()) is not None:
            return last
        self._last = contents, weakref.ref(state)
        return state


def _global_generators() -> list[Any]:
    numpy_random = sys.modules.get("numpy.random")
    owners = random, *([numpy_random] if numpy_random else [])
    return [(getattr(owner, "getstate", None) or owner.get_state).__self__ for owner in owners]


class _GlobalReader:
    """Python's and numpy's global generators. It gives the same tuple until a state changes.

    Reading their states takes 15 and 60 microseconds, a good part of a small region's cost, and
    most regions never draw from them. The bytes of the generator objects tell at once whether the
    states that were last read still hold.
    """

    def __init__(self) -> None:
        # The generator objects, views of their memory, those bytes, and the matching states.
        self._last: tuple[object, list[memoryview], object, tuple[object, ...]] = ((), [], None, ())

    def read(self) -> tuple[object, ...]:
        _, views, contents, states = self._last
        # gauss() keeps every second draw in an attribute, which the object's bytes do not show.
        if (b"".join(views), _PYTHON.gauss_next) != contents:
            objects = [_PYTHON, *_NUMPY, *(each._bit_generator for each in _NUMPY)]
            views = list(map(object_memory, objects))
            contents = b"".join(views), _PYTHON.gauss_next
            states = tuple(stream.read() for stream in GLOBAL_STREAMS)
            self._last = objects, views, contents, states
        return states


_PYTHON, *_NUMPY = _global_generators()
CPU_STREAM = Stream(TORCH, "cpu", _CpuReader().read, torch.default_generator.set_state)
GLOBAL_STREAMS = (
    Stream("random", id(_PYTHON), _PYTHON.getstate, _PYTHON.setstate),
    *(
        Stream(
            "numpy.random",
            id(each),
            functools.partial(each.get_state, legacy=False),
            each.set_state,
        )
        for each in _NUMPY
    ),
)
_global_states = _GlobalReader().read


def states_of(streams: Sequence[Stream]) -> Sequence[object]:
    return _global_states() if streams is GLOBAL_STREAMS else [stream.read() for stream in streams]


def device_stream(module: ModuleType, device: torch.device) -> Stream:
    """``module`` is ``torch.cuda`` or the like."""
    read = functools.partial(module.get_rng_state, device)
    return Stream(TORCH, device, read, functools.partial(module.set_rng_state, device=device))


def is_generator(kind: type) -> bool:
    numpy_random = sys.modules.get("numpy.random")
    numpys = (numpy_random.RandomState, numpy_random.Generator) if numpy_random else ()
    is_known = issubclass(kind, (torch.Generator, random.Random, *numpys))
    return is_known and not issubclass(kind, random.SystemRandom)


def stream_of(value: Any) -> Stream | None:
    """The stream of a generator object, and None for anything else."""
    if not is_generator(kind := type(value)):
        return None
    name = f"a {kind.__name__}"
    if issubclass(kind, random.Random):
        return Stream(name, id(value), value.getstate, value.setstate)
    if hasattr(kind, "get_state"):
        return Stream(name, id(value), value.get_state, value.set_state)
    bits = value.bit_generator
    return Stream(name, id(value), lambda: bits.state, functools.partial(setattr, bits, "state"))


def same_state(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, Tensor):
        return same_values(first, second)
    if isinstance(first, dict):
        return all(same_state(first[key], second[key]) for key in first)
    # The old form of numpy's state is a name followed by an array.
    if isinstance(first, tuple) and isinstance(first[0], str):
        return all(map(same_state, first, second))
    equal = first == second
    return equal if isinstance(equal, bool) else bool(equal.all())
