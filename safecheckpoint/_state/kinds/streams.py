"""Random streams: torch's on every device in use, generators in reach, Python's and numpy's.

``preserve_rng_state=False`` does not switch this off. Libraries pass it around dropout, and the
gradients would be wrong.

A stream may have moved because a loader thread drew from it, and rewinding would then make that
thread repeat its numbers. So if another thread has run during the forward, the stream is *doubtful*
unless torch's checkpoint would rewind it too, or the code in reach names it. A doubtful stream is
rewound only once a recompute has shown that it is used.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from types import FunctionType, ModuleType

import torch

from ..._base.errors import Obstacle, Site, warn_once
from ..._base.tensors import is_capturing
from ..._torch.devices import accelerator_module, accelerator_type
from .. import exempt
from ..forward import Forward
from ..generators import (
    CPU_STREAM,
    GLOBAL_STREAMS,
    TORCH,
    Stream,
    global_states,
    same_state,
    stream_of,
)
from ..locks import has_other_forwards
from ..names import is_torchs, uses_of
from ..reach import Reach
from ..reach.found import Variable
from ..replay import Replay
from ..threads import Clocks, have_others_run, other_clocks
from .kind import State

_CALLS_FOLLOWED = 3  # in the search for code that draws
_STATE_UNKNOWN = Obstacle(
    "the accelerator was first used inside it, so its random state is unknown",
    "move a tensor to the accelerator before the first checkpointed call",
)
_CAPTURE_REFUSES = Obstacle(
    "this torch cannot read the random state while it captures a graph",
    "pass preserve_rng_state=False if the function draws no random numbers, or use torch 2.14",
)


def _set(stream: Stream, state: object) -> None:
    # cuDNN seeds its RNN dropout anew after every write, even of the same state.
    if stream is CPU_STREAM or not same_state(stream.read(), state):
        stream.write(state)


def _rewind(stream: Stream, state: object, was_drawn: bool, replay: Replay) -> None:
    if was_drawn and stream is CPU_STREAM:  # Setting this one is quicker than comparing it.
        replay.undo(functools.partial(stream.write, torch.default_generator.get_state()))
        replay.occupy(stream.key)
        stream.write(state)
        return
    today = stream.read()
    is_same, restore = same_state(today, state), functools.partial(_set, stream, today)
    if is_same and not was_drawn:
        replay.undo_if_failed(restore)
        return
    replay.undo(restore)
    replay.occupy(stream.key)
    if not is_same:
        stream.write(state)


def _states_of(streams: Sequence[Stream]) -> Sequence[object]:
    return global_states() if streams is GLOBAL_STREAMS else [stream.read() for stream in streams]


def _moved(streams: Sequence[Stream], states: Sequence[object]) -> list[tuple[Stream, object]]:
    """Those that no longer have these states, each with its own."""
    if (now := _states_of(streams)) is states:
        return []
    triples = zip(streams, states, now, strict=True)
    return [(stream, then) for stream, then, today in triples if not same_state(then, today)]


class _Left:
    """Streams that are not rewound. One that moves while no other thread runs was used."""

    def __init__(self, streams: Sequence[Stream], replay: Replay) -> None:
        self._streams, self._states, self._clocks = streams, _states_of(streams), other_clocks()
        replay.undo(self._restore_used)

    def _used(self) -> list[tuple[Stream, object]]:
        moved = _moved(self._streams, self._states)
        return [] if not moved or have_others_run(self._clocks) else moved

    def _restore_used(self) -> None:
        for stream, today in self._used():
            stream.write(today)

    def doubt(self, replay: Replay) -> None:
        """They may be needed after all, which a failure or a use will show."""
        replay.skip()
        for stream, today in zip(self._streams, self._states, strict=True):
            replay.undo_if_failed(functools.partial(_set, stream, today))
        if replay.can_retry:
            replay.after_run(functools.partial(self._object_to_a_use, replay.site))

    def _object_to_a_use(self, site: Site) -> None:
        for stream, _ in self._used():
            raise site.error(
                f"the recompute drew other numbers from {stream.name} than the forward",
                "another thread ran during the forward, so the draws were taken for that thread's",
                "give the function a generator of its own, as an argument",
            )


@dataclass(eq=False)
class TorchStreams(State):
    """Rewound even if they have not moved: under ``fork_rng`` a region draws and leaves no sign."""

    is_data = False

    streams: list[Stream]
    states: list[object]  # theirs, before the forward
    drawn: Sequence[bool]  # whether the forward has moved each
    is_reported: bool  # only where torch's checkpoint would not have rewound them
    clocks: Clocks | None  # the other threads', if there are any and it is reported
    is_doubtful: bool = False
    obstacle: Obstacle | None = None  # why the accelerator's state could not be read

    @property
    def resources(self) -> Sequence[Hashable]:  # type: ignore[override]
        return [stream.key for stream in self.streams]

    @classmethod
    def capture(cls, reach: Reach, forward: Forward) -> Iterable[State]:
        if not (forward.rewinds or forward.preserve_rng_state):
            return ()
        clocks = None if forward.preserve_rng_state else other_clocks() or None
        state = cls([CPU_STREAM], [CPU_STREAM.read()], (), not forward.preserve_rng_state, clocks)
        if forward.accelerator and hasattr(module := accelerator_module(), "get_rng_state"):
            state._add_accelerator(reach, forward, module)
        state.drawn = [True] * len(state.streams)
        return (state,)

    def _add_accelerator(self, reach: Reach, forward: Forward, module: ModuleType) -> None:
        if not _is_started(module):
            self.obstacle = _STATE_UNKNOWN
            return
        streams = _device_streams(reach, module)
        try:
            self.states += [stream.read() for stream in streams]
            self.streams += streams
        except RuntimeError:
            if not is_capturing():
                raise
            if forward.preserve_rng_state:
                self.obstacle = _CAPTURE_REFUSES
            else:
                _warn_not_rewound(forward.site)

    def seal(self, forward: Forward) -> Obstacle | None:
        # On the CPU, finding out whether it drew is slow, and only spares other threads a wait.
        if forward.accelerator is None and not self.is_reported and not has_other_forwards():
            return None
        pairs = zip(self.streams, self.states, strict=True)
        self.drawn = [not same_state(stream.read(), state) for stream, state in pairs]
        if self.clocks is not None and (not any(self.drawn) or have_others_run(self.clocks)):
            self.is_doubtful = True
            forward.may_have_written()
        if self.obstacle is _STATE_UNKNOWN and not _is_started(accelerator_module()):
            return None
        return self.obstacle

    def rewind(self, replay: Replay) -> None:
        # With no second attempt, a dropout's gradient counts for more than a loader's numbers.
        is_needed = replay.attempt.everything or not replay.can_retry
        if self.is_doubtful and not is_needed:
            _Left(self.streams, replay).doubt(replay)
            return
        for stream, state, was_drawn in zip(self.streams, self.states, self.drawn, strict=True):
            _rewind(stream, state, was_drawn, replay)
        if self.is_reported and any(self.drawn):
            replay.note(TORCH)


def _is_started(module: ModuleType) -> bool:
    return module.is_initialized() if hasattr(module, "is_initialized") else module.is_available()


def _device_streams(reach: Reach, module: ModuleType) -> list[Stream]:
    kind = str(accelerator_type())
    devices = {found.tensor.device for found in reach.tensors.values()}
    devices.update(*(visit.devices() for visit in reach.visits))
    current = module.current_device() if hasattr(module, "current_device") else 0
    devices.add(torch.device(kind, current))
    return [
        Stream(
            TORCH,
            device,
            functools.partial(module.get_rng_state, device),
            functools.partial(module.set_rng_state, device=device),
        )
        for device in devices
        if device.type == kind
    ]


def _warn_not_rewound(site: Site) -> None:
    message = (
        f"{site}, cannot have its random stream rewound, because {_CAPTURE_REFUSES.cause}. If it "
        "draws random numbers on the device, as dropout does, its gradients are wrong."
    )
    warn_once(site, _CAPTURE_REFUSES.cause, message)


@dataclass(eq=False)
class OtherStreams(State):
    """Rewound only if they moved during the forward."""

    is_data = False

    # At first all of them. After the forward, those that it did not move: a function that seeds
    # one may still draw from it.
    streams: Sequence[Stream]
    states: Sequence[object]  # theirs, before the forward
    reach: Reach | None  # until the forward ends
    clocks: Clocks  # the other threads', before the forward
    moved: Sequence[tuple[Stream, object]] = ()  # each with its state before the forward
    doubtful: Sequence[Stream] = ()  # those of them that another thread may have moved

    @property
    def resources(self) -> Sequence[Hashable]:  # type: ignore[override]
        return [stream.key for stream, _ in self.moved]

    @classmethod
    def capture(cls, reach: Reach, forward: Forward) -> Iterable[State]:
        streams: Sequence[Stream] = GLOBAL_STREAMS
        if reach.others or exempt.whole:
            found = (*filter(None, (stream_of(value) for value, _, _ in reach.others)), *streams)
            wanted = tuple({s.key: s for s in found if s.key not in exempt.whole}.values())
            streams = streams if wanted == streams else wanted
        return (cls(streams, _states_of(streams), reach, other_clocks()),)

    def seal(self, forward: Forward) -> None:
        reach, self.reach = self.reach, None
        if not (pairs := _moved(self.streams, self.states)) or reach is None:
            return
        self.moved, moved = pairs, [stream for stream, _ in pairs]
        self.streams, self.states = [stream for stream in self.streams if stream not in moved], ()
        if have_others_run(self.clocks):
            self.doubtful = [stream for stream in moved if not _is_named(stream, reach)]
            if self.doubtful:
                forward.may_have_written()

    def rewind(self, replay: Replay) -> None:
        # Before the forward has ended, any of them may have moved.
        moved = self.moved if self.reach is None else zip(self.streams, self.states, strict=True)
        doubtful = () if replay.attempt.everything else self.doubtful
        for stream, state in moved:
            if stream not in doubtful:
                _rewind(stream, state, True, replay)
                replay.note(stream.name)
        if doubtful:
            _Left(doubtful, replay).doubt(replay)
        if self.reach is None:
            _Left(self.streams, replay)


def _is_named(stream: Stream, reach: Reach) -> bool:
    if stream in GLOBAL_STREAMS:
        return _is_called(stream, reach.functions)
    given = (*reach.call.args, *reach.call.kwargs.values(), *map(Variable.read, reach.variables))
    if any(id(value) == stream.key for value in given):
        return True
    attributes = {
        name.partition(".")[2] for value, name, _ in reach.others if id(value) == stream.key
    }
    return any(not attributes.isdisjoint(uses_of(f.__code__).names) for f in reach.functions)


def _is_called(stream: Stream, functions: Iterable[FunctionType]) -> bool:
    """Whether some code, or what it calls by a global name, names a global stream's functions."""
    seen: set[FunctionType] = set()
    for _ in range(_CALLS_FOLLOWED):
        new = set(functions) - seen
        seen |= new
        values = [value for function in new for value in _named_by(function)]
        if any(id(getattr(value, "__self__", None)) == stream.key for value in values):
            return True
        functions = [v for v in values if type(v) is FunctionType and _is_programs(v)]
    return False


def _named_by(function: FunctionType) -> Iterable[object]:
    """The callables among a function's globals, or in modules, as ``np.random.rand``."""
    uses = uses_of(function.__code__)
    values = [function.__globals__.get(name) for name in uses.globals]
    for _ in range(2):
        modules = [vars(value) for value in values if type(value) is ModuleType]
        values += [module[name] for module in modules for name in uses.names if name in module]
    return [value for value in values if type(value).__name__.endswith(("function", "method"))]


def _is_programs(function: FunctionType) -> bool:
    package = str(function.__module__).partition(".")[0]
    return not is_torchs(function) and package not in sys.stdlib_module_names
