"""The random streams and the settings under which a forward ran.

They are not the program's data, so every attempt rewinds them (rule 2). That holds with
``preserve_rng_state=False`` too: libraries pass it around dropout, whose gradients would be wrong.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterable, Sequence
from types import ModuleType

import torch
from torch import Tensor

from .._base.errors import Obstacle, Site, warn_once
from .._base.tensors import is_capturing
from .._options import Options
from .._state import Ambient, exempt
from .._state.ambient import leave_autocast
from .._state.context import context_variables
from .._state.streams import (
    CPU_STREAM,
    GLOBAL_STREAMS,
    Stream,
    device_stream,
    same_state,
    states_of,
    stream_of,
)
from .._state.threads import have_others_run, other_clocks
from .._torch.devices import accelerator_module
from .._torch.modes import torch_function_switch

# The key in a ``locks.Claim`` for the settings, which one recompute at a time may rewind.
SETTINGS = "the process's settings"
_Positions = Sequence[tuple[Stream, object]]  # some streams, each with its state at some moment

_STATE_UNKNOWN = Obstacle(
    "the accelerator was first used inside it, so its random state is unknown",
    "move a tensor to the accelerator before the first checkpointed call",
)
_CAPTURE_REFUSES = Obstacle(
    "this torch cannot read the random state while it captures a graph",
    "pass preserve_rng_state=False if the function draws no random numbers, or use torch 2.11",
)


class Surroundings:
    # The streams that the forward drew from and torch's checkpoint would not rewind, and those of
    # them that may have been another thread's (rule 8). Until the forward ends, all may be drawn.
    drawn: _Positions | None = None
    maybe_anothers: _Positions = ()
    _obstacle: Obstacle | None = None

    def __init__(self, site: Site, options: Options, accelerator: str | None) -> None:
        """Make this just before the forward."""
        self._site, self._options, self._accelerator = site, options, accelerator
        self.ambient, self.switch = Ambient.now(not options.rewind), torch_function_switch()
        self.variables = context_variables() if options.rewind else None
        # The number of threads decides how a CPU kernel splits a sum.
        self.thread, self.workers = threading.get_ident(), torch.get_num_threads()
        self.clocks = other_clocks()
        # torch's streams are rewound even if they have not moved: a draw under fork_rng leaves no
        # sign.
        self._has_torchs = options.rewind or options.preserve_rng_state
        self.torchs: _Positions = ((CPU_STREAM, CPU_STREAM.read()),) if self._has_torchs else ()
        self.others: Sequence[Stream] = GLOBAL_STREAMS if options.rewind else ()
        if exempt.whole:
            self.others = [stream for stream in self.others if stream.key not in exempt.whole]
        self._states = states_of(self.others)

    def follow_generators(self, generators: Iterable[object]) -> None:
        known = {stream.key for stream in self.others}
        new = [s for s in map(stream_of, generators) if s is not None and s.key not in known]
        self.others, self._states = [*self.others, *new], [*self._states, *states_of(new)]

    def follow_devices(self, tensors: Iterable[Tensor]) -> None:
        if not (self._has_torchs and hasattr(module := accelerator_module(), "get_rng_state")):
            return
        if not _is_started(module):
            self._obstacle = _STATE_UNKNOWN
            return
        current = module.current_device() if hasattr(module, "current_device") else 0
        devices = {torch.device(str(self._accelerator), current), *(t.device for t in tensors)}
        devices -= {stream.key for stream, _ in self.torchs}
        new = [device_stream(module, each) for each in devices if each.type == self._accelerator]
        try:
            self.torchs = (*self.torchs, *zip(new, states_of(new), strict=True))
        except RuntimeError:
            if not is_capturing():
                raise
            if self._options.preserve_rng_state:
                self._obstacle = _CAPTURE_REFUSES
            else:
                _warn_not_rewound(self._site)

    def seal(self) -> Obstacle | None:
        """Find out which streams the forward has drawn from."""
        self.ambient, self.drawn = self.ambient.after_attention(), _moved(self.others, self._states)
        if not self._options.preserve_rng_state:
            streams, states = zip(*self.torchs, strict=True) if self.torchs else ((), ())
            self.drawn = [*self.drawn, *_moved(streams, states)]
            # With other threads running, preserve_rng_state=False may be meant to protect a
            # loader's stream.
            if self.clocks:
                self.others, self.torchs = [*self.others, *streams], ()
        if self.drawn and have_others_run(self.clocks):
            self.maybe_anothers, self.drawn = self.drawn, ()
        if self._obstacle is _STATE_UNKNOWN and not _is_started(accelerator_module()):
            return None
        return self._obstacle

    def to_rewind(self, maybe_anothers: bool) -> _Positions:
        """The streams to rewind in addition to torch's own."""
        if self.drawn is None:
            return list(zip(self.others, self._states, strict=True))
        return [*self.drawn, *self.maybe_anothers] if maybe_anothers else self.drawn


class Today:
    """The streams and the settings just before a recompute, which gets those of its forward."""

    _is_in_autocast = False

    def __init__(self, then: Surroundings) -> None:
        self._then, self.clocks, self._ambient = then, other_clocks(), then.ambient.again()
        self._workers, self._states = torch.get_num_threads(), states_of(then.others)
        self._rewound: list[tuple[Stream, object]] = []  # each with today's state

    def rewind(self, maybe_anothers: bool) -> tuple[list[Hashable], list[str]]:
        """Returns what other threads' recomputes must wait for, and the names for the report."""
        then, taken, drawn = self._then, [], self._then.to_rewind(maybe_anothers)
        for stream, state in (*then.torchs, *drawn):
            self._rewound.append((stream, today := stream.read()))
            if not same_state(today, state):
                taken.append(stream.key)
                stream.write(state)
        settings = [] if self._ambient is then.ambient else then.ambient.apply()
        # Each thread has its own count, but setting it also sets that of all future threads and
        # rebuilds a pool. So a thread that merely has another count, as a device's may, keeps it.
        if self._workers != then.workers and threading.get_ident() == then.thread:
            torch.set_num_threads(then.workers)
            settings.append("number of threads")
        self._is_in_autocast = True
        torch.autocast_increment_nesting()
        names = [stream.name for stream, _ in drawn] if drawn else []
        return taken + [SETTINGS] * bool(settings), names + settings

    def restore(self, has_ended_well: bool) -> None:
        """Put today's streams and settings back. Calling this twice does no harm."""
        then = self._then
        for stream, today in reversed(self._rewound):
            # cuDNN seeds its RNN dropout anew after every write, even of the same state. And
            # another thread's recompute may have rewound a stream that this one did not need to.
            if (stream is CPU_STREAM and not self.clocks) or not same_state(stream.read(), today):
                stream.write(today)
        # A forward that seeds a stream can leave it as it was, and still draw from it.
        moved = _moved(then.others, self._states)
        if moved and not (has_ended_well and have_others_run(self.clocks)):
            for stream, today in moved:
                stream.write(today)
        if self._ambient is not then.ambient or not has_ended_well:
            self._ambient.apply()
        if self._workers != then.workers and torch.get_num_threads() != self._workers:
            torch.set_num_threads(self._workers)
        if self._is_in_autocast:
            self._is_in_autocast = False
            leave_autocast()


def _moved(streams: Sequence[Stream], states: Sequence[object]) -> _Positions:
    """The streams that have moved on from ``states``, each with its old state."""
    if (now := states_of(streams)) is states:
        return ()
    triples = zip(streams, states, now, strict=True)
    return [(stream, then) for stream, then, today in triples if not same_state(then, today)]


def _is_started(module: ModuleType) -> bool:
    return module.is_initialized() if hasattr(module, "is_initialized") else module.is_available()


def _warn_not_rewound(site: Site) -> None:
    message = (
        f"{site}, cannot have its random stream rewound, because {_CAPTURE_REFUSES.cause}. If it "
        "draws random numbers on the device, as dropout does, its gradients are wrong."
    )
    warn_once(site, _CAPTURE_REFUSES.cause, message)
