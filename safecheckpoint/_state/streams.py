"""Random streams: torch's on every device in use, generators in reach, Python's and numpy's.

``preserve_rng_state=False`` does not switch this off. Libraries pass it around dropout, and the
gradients would be wrong.
"""

from __future__ import annotations

import ctypes
import functools
import random
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from .._base.elements import bytes_of, same_values
from .._base.errors import Obstacle
from .._base.tensors import is_capturing
from .._torch.devices import accelerator_module, accelerator_type
from .base import Replay, State
from .reach import Reach

_TORCH = "torch's random stream"


class _Stream(NamedTuple):
    name: str
    read: Callable[[], Any]
    write: Callable[[Any], Any]


class _CpuReader:
    """The state takes 5 KB, so regions between which nothing was drawn share one copy."""

    def __init__(self) -> None:
        self._last: tuple[bytes, Callable[[], torch.Tensor | None]] = (b"", lambda: None)

    def read(self) -> torch.Tensor:
        state, (last_contents, find_last) = torch.default_generator.get_state(), self._last
        contents = bytes_of(state)
        if contents == last_contents and (last := find_last()) is not None:
            return last
        self._last = contents, weakref.ref(state)
        return state


class _GlobalReader:
    """Python's or numpy's global generator.

    Reading their states takes 15 and 60 microseconds, a good part of a small region's cost, and
    most regions never draw from them. The bytes of the generator objects tell at once whether the
    state that was last read still holds.
    """

    def __init__(self, read: Callable[[], Any], objects: Callable[[], tuple[Any, ...]]) -> None:
        self._read, self._objects = read, objects
        # The objects, views of their memory, its contents, and the state that goes with those.
        self._last: tuple[Any, list[Any], bytes | None, Any] = ((), [], None, None)

    def read(self) -> Any:
        _, views, contents, state = self._last
        if b"".join(views) != contents:
            objects = self._objects()
            views = list(map(_memory_of, objects))
            contents, state = b"".join(views), self._read()
            self._last = objects, views, contents, state
        return state


def _memory_of(value: Any) -> Any:
    header = object.__basicsize__  # the reference count changes all the time
    return (ctypes.c_char * (type(value).__basicsize__ - header)).from_address(id(value) + header)


def _python_stream() -> _Stream:
    generator = random.getstate.__self__  # type: ignore[attr-defined]
    reader = _GlobalReader(lambda: generator.getstate()[:2], lambda: (generator,))
    # gauss() keeps every second draw in an attribute.
    return _Stream(
        "random",
        lambda: (reader.read(), generator.gauss_next),
        lambda state: generator.setstate((*state[0], state[1])),
    )


_CPU = (_Stream(_TORCH, _CpuReader().read, torch.default_generator.set_state),)
_PYTHON = _python_stream()


@functools.cache
def _global_streams(numpy_random: Any) -> tuple[_Stream, ...]:
    if numpy_random is None:
        return (_PYTHON,)
    generator = numpy_random.get_state.__self__
    read = functools.partial(generator.get_state, legacy=False)
    reader = _GlobalReader(read, lambda: (generator, generator._bit_generator))
    return _PYTHON, _Stream("numpy.random", reader.read, generator.set_state)


def _stream_of(generator: Any) -> _Stream:
    name = f"a {type(generator).__name__}"
    if hasattr(generator, "get_state"):
        return _Stream(name, generator.get_state, generator.set_state)
    if isinstance(generator, random.Random):
        return _Stream(name, generator.getstate, generator.setstate)
    bits = generator.bit_generator
    return _Stream(name, lambda: bits.state, functools.partial(setattr, bits, "state"))


def _is_started(module: Any) -> bool:
    return module.is_initialized() if hasattr(module, "is_initialized") else module.is_available()


def _device_streams(reach: Reach, kind: str, module: Any) -> list[_Stream]:
    devices = {tensor.device for tensor, _ in reach.tensors.values()}
    devices.update(tensor.device for tree, _ in reach.trees for tensor in tree.parameters)
    current = module.current_device() if hasattr(module, "current_device") else 0
    devices.add(torch.device(kind, current))
    return [
        _Stream(
            _TORCH,
            functools.partial(module.get_rng_state, device),
            functools.partial(module.set_rng_state, device=device),
        )
        for device in devices
        if device.type == kind
    ]


def _same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, torch.Tensor):
        return same_values(first, second)
    if isinstance(first, dict):
        return all(_same(first[key], second[key]) for key in first)
    if isinstance(first, tuple) and isinstance(first[0], str):  # numpy's, with an array in it
        return all(map(_same, first, second))
    equal = first == second
    return equal if isinstance(equal, bool) else bool(equal.all())


def _rewind(stream: _Stream, state: Any, replay: Replay) -> None:
    today = stream.read()
    replay.restores.append((stream.write, today))
    if not _same(today, state):
        replay.shared = True
        stream.write(state)


class TorchStreams(State):
    """Always rewound: under ``fork_rng`` a region draws, and yet leaves them as they were."""

    __slots__ = ("idle_module", "is_news", "states", "streams")

    def __init__(self, reach: Reach) -> None:
        self.streams: Sequence[_Stream] = _CPU
        self.idle_module = None
        if (kind := accelerator_type()) is not None:
            self._add_accelerator(reach, kind, accelerator_module())
        self.states = [stream.read() for stream in self.streams]
        # Whether the report should name them: torch rewinds them too, unless told not to.
        self.is_news = not reach.preserve_rng_state

    def _add_accelerator(self, reach: Reach, kind: str, module: Any) -> None:
        if not hasattr(module, "get_rng_state"):
            return
        if not _is_started(module):
            self.idle_module = module
        # Some releases refuse to read the state during a capture. The option avoids that.
        elif reach.preserve_rng_state or not is_capturing():
            self.streams = [*_CPU, *_device_streams(reach, kind, module)]

    @classmethod
    def capture(cls, reach: Reach) -> Iterable[State]:
        return (cls(reach),)

    def seal(self) -> Obstacle | None:
        if self.is_news:
            now = [stream.read() for stream in self.streams]
            self.is_news = not all(map(_same, now, self.states))
        if self.idle_module is not None and _is_started(self.idle_module):
            return Obstacle(
                "the accelerator was first used inside it, so its random state is unknown",
                "move a tensor to the accelerator before the first checkpointed call",
            )
        return None

    def rewind(self, replay: Replay) -> None:
        for stream, state in zip(self.streams, self.states, strict=True):
            _rewind(stream, state, replay)
        if self.is_news:
            replay.rewound.append(_TORCH)


class OtherStreams(State):
    """Rewound only if the forward drew from them: a data-loading thread may be using them."""

    __slots__ = ("pairs",)

    def __init__(self, streams: Iterable[_Stream]) -> None:
        self.pairs = tuple([(stream, stream.read()) for stream in streams])

    @classmethod
    def capture(cls, reach: Reach) -> Iterable[State]:
        streams = _global_streams(sys.modules.get("numpy.random"))
        return (cls((*streams, *map(_stream_of, reach.generators))),)

    def seal(self) -> None:
        self.pairs = tuple([pair for pair in self.pairs if not _same(pair[0].read(), pair[1])])

    def rewind(self, replay: Replay) -> None:
        for stream, state in self.pairs:
            _rewind(stream, state, replay)
            replay.rewound.append(stream.name)
