"""One way to read, write and compare the state of every kind of random generator."""

from __future__ import annotations

import functools
import random
import sys
import weakref
from collections.abc import Callable, Hashable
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


class _GlobalReader:
    """Python's or numpy's global generator. It gives the same object until the state changes.

    Reading their states takes 15 and 60 microseconds, a good part of a small region's cost, and
    most regions never draw from them. The bytes of the generator objects tell at once whether the
    state that was last read still holds.
    """

    def __init__(
        self, read: Callable[[], object], objects: Callable[[], tuple[object, ...]]
    ) -> None:
        self._read, self._objects = read, objects
        # The objects, views of their memory, its contents, and the state that goes with those.
        self._last: tuple[object, list[memoryview], bytes | None, object] = ((), [], None, None)

    def read(self) -> object:
        _, views, contents, state = self._last
        if b"".join(views) != contents:
            objects = self._objects()
            views = list(map(object_memory, objects))
            contents, state = b"".join(views), self._read()
            self._last = objects, views, contents, state
        return state


def _python_stream() -> Stream:
    generator = random.getstate.__self__  # type: ignore[attr-defined]
    reader = _GlobalReader(generator.getstate, lambda: (generator,))

    def read() -> object:
        # gauss() keeps every second draw in an attribute, which the object's bytes do not show.
        state: Any = reader.read()
        return state if state[2] is generator.gauss_next else (*state[:2], generator.gauss_next)

    return Stream("random", id(generator), read, generator.setstate)


def _global_streams() -> tuple[Stream, ...]:
    if (numpy_random := sys.modules.get("numpy.random")) is None:
        return (_python_stream(),)
    generator = numpy_random.get_state.__self__
    read = functools.partial(generator.get_state, legacy=False)
    reader = _GlobalReader(read, lambda: (generator, generator._bit_generator))
    return _python_stream(), Stream("numpy.random", id(generator), reader.read, generator.set_state)


CPU_STREAM = Stream(TORCH, "cpu", _CpuReader().read, torch.default_generator.set_state)
GLOBAL_STREAMS = _global_streams()


def stream_of(value: Any) -> Stream | None:
    """The stream of a generator object, and None for anything else."""
    kind, numpy_random = type(value), sys.modules.get("numpy.random")
    name = f"a {kind.__name__}"
    if issubclass(kind, torch.Generator) or (
        numpy_random and issubclass(kind, numpy_random.RandomState)
    ):
        return Stream(name, id(value), value.get_state, value.set_state)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return Stream(name, id(value), value.getstate, value.setstate)
    if numpy_random and issubclass(kind, numpy_random.Generator):
        bits = value.bit_generator
        return Stream(
            name, id(value), lambda: bits.state, functools.partial(setattr, bits, "state")
        )
    return None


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
