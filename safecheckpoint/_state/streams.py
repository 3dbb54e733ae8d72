"""Random streams: torch's on every device in use, generators in reach, Python's and numpy's.

``preserve_rng_state=False`` does not switch this off. Libraries pass it around dropout, and the
gradients would be wrong.
"""

from __future__ import annotations

import ctypes
import functools
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .. import _torch
from .._errors import Obstacle
from .._tensors import is_capturing
from .base import Replay, State
from .reach import Reach


class _Stream(NamedTuple):
    name: str
    read: Callable[[], Any]
    write: Callable[[Any], Any]


class _GlobalStream:
    """Python's or numpy's global generator.

    Reading their states takes 15 and 60 microseconds, a good part of a small region's cost, and
    most regions never draw from them. Reading the generator's bytes tells in under one
    microsecond whether the last state that was read still holds.
    """

    def __init__(self, read: Callable[[], Any], objects: Callable[[], tuple[Any, ...]]) -> None:
        self._read, self._objects = read, objects
        self._last: tuple[Any, Any] = (None, None)

    def read(self) -> Any:
        contents, last = list(map(_bytes_of, self._objects())), self._last
        if contents != last[0]:
            last = self._last = (contents, self._read())
        return last[1]


def _bytes_of(value: Any) -> bytes:
    header = object.__basicsize__  # the reference count changes all the time
    return ctypes.string_at(id(value) + header, type(value).__basicsize__ - header)


_CPU = _Stream(
    "torch's random stream", torch.default_generator.get_state, torch.default_generator.set_state
)
_python_generator: Any = random.getstate.__self__  # type: ignore[attr-defined]
_PYTHON = _Stream(
    "random",
    _GlobalStream(random.getstate, lambda: (_python_generator,)).read,
    random.setstate,
)


@functools.cache
def _numpy_stream(module: Any) -> _Stream:
    generator = module.get_state.__self__
    read = functools.partial(generator.get_state, legacy=False)
    cached = _GlobalStream(read, lambda: (generator, generator._bit_generator))
    return _Stream("numpy.random", cached.read, generator.set_state)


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
    groups = (reach.inputs, reach.owned, reach.named)
    devices = {tensor.device for group in groups for tensor, _ in group.values()}
    devices.update(tensor.device for tree, _ in reach.trees for tensor in tree.parameters)
    devices.add(
        torch.device(kind, module.current_device() if hasattr(module, "current_device") else 0)
    )
    return [
        _Stream(
            _CPU.name,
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
        return torch.equal(first, second)
    if isinstance(first, dict):
        return all(_same(first[key], second[key]) for key in first)
    if isinstance(first, tuple) and isinstance(first[0], str):  # numpy's, with an array in it
        return all(map(_same, first, second))
    equal = first == second
    return equal if isinstance(equal, bool) else bool(equal.all())


class Streams(State):
    __slots__ = ("drew_unpreserved", "idle_module", "optional", "preserve", "torchs")

    def __init__(self, reach: Reach) -> None:
        self.preserve, self.drew_unpreserved = reach.preserve_rng_state, False
        self.idle_module = None
        streams = [_CPU]
        kind = _torch.accelerator_type()
        module = _torch.accelerator_module() if kind else None
        if kind and hasattr(module, "get_rng_state"):
            if not _is_started(module):
                self.idle_module = module
            # Some releases refuse to read the state during a capture; the option avoids that.
            elif self.preserve or not is_capturing():
                streams += _device_streams(reach, kind, module)
        # Always rewound: under fork_rng a region draws and yet leaves them as they were.
        self.torchs = [(stream, stream.read()) for stream in streams]
        streams = [_PYTHON, *map(_stream_of, reach.generators)]
        if (numpy_random := sys.modules.get("numpy.random")) is not None:
            streams.append(_numpy_stream(numpy_random))
        # Rewound only if the forward drew: a data-loading thread may be using them.
        self.optional = [(stream, stream.read()) for stream in streams]

    def seal(self) -> Obstacle | None:
        self.optional = [pair for pair in self.optional if not _same(pair[0].read(), pair[1])]
        if not self.preserve:
            self.drew_unpreserved = not all(_same(s.read(), state) for s, state in self.torchs)
        if self.idle_module is not None and _is_started(self.idle_module):
            return Obstacle(
                "the accelerator was first used inside it, so its random state is unknown",
                "move a tensor to the accelerator before the first checkpointed call",
            )
        return None

    def rewind(self, replay: Replay) -> None:
        for stream, state in (*self.torchs, *self.optional):
            today = stream.read()
            replay.on_restore(stream.write, today)
            if not _same(today, state):
                replay.shared = True
                stream.write(state)
        replay.rewound += [stream.name for stream, _ in self.optional]
        if self.drew_unpreserved:
            replay.rewound.append(_CPU.name)
