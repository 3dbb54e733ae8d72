"""Settings that a ``with`` block around the forward may have changed.

They are autocast, the default dtype, the switches that choose a kernel or a precision, and function
modes, of which the default device is one. Dispatch modes are not among them: entering one again
would let ``FlopCounterMode`` count on after its block had ended.
"""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from ..._torch.devices import accelerator_type, autocast_devices
from ..._torch.modes import count_function_modes, function_modes, set_function_modes
from ..._torch.settings import (
    SET_BY_HAND,
    UNREADABLE,
    Setting,
    attention_order,
    process_settings,
    thread_settings,
)
from ..forward import Forward
from ..reach import Reach
from ..replay import Replay
from .kind import State

_call = getattr(operator, "call", lambda function: function())  # It is new in Python 3.11.
_SETTINGS = "the process's settings"


class _Table(NamedTuple):
    settings: list[Setting]  # The thread's come first. They have no name: no other thread waits.
    getters: list[Callable[[], object]]  # of the same
    watched: list[bool]  # whether each is one of ``SET_BY_HAND``
    attention_order: int  # the index of that one


@functools.cache
def _table(accelerator: str | None, only_autocast: bool = False) -> _Table:
    settings: list[Setting] = []
    for device in autocast_devices(accelerator):
        for get, put in (
            (torch.is_autocast_enabled, torch.set_autocast_enabled),
            (torch.get_autocast_dtype, torch.set_autocast_dtype),
        ):
            settings.append(("", functools.partial(get, device), functools.partial(put, device)))
    settings.append(("", torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled))
    if not only_autocast:
        settings += (*thread_settings(), *process_settings())
    getters = [get for _, get, _ in settings]
    watched = [getattr(get, "__wrapped__", get) in SET_BY_HAND for get in getters]
    return _Table(
        settings, getters, watched, -1 if only_autocast else getters.index(attention_order)
    )


@dataclass(eq=False, slots=True)
class Ambient:
    """The settings at one moment."""

    table: _Table  # which settings there are
    values: list[object]  # one for each, or UNREADABLE where torch refuses to tell
    modes: list[TorchFunctionMode]  # the stack of function modes

    @classmethod
    def now(cls, table: _Table | None = None) -> Ambient:
        table = table or _table(accelerator_type())
        values = list(map(_call, table.getters))
        if count_function_modes():
            return cls(table, values, function_modes())
        # Most regions see the same settings, and share one record.
        usual = _usual[0]
        if values != usual.values:
            usual = _usual[0] = cls(table, values, [])
        return usual

    def apply(self) -> list[str]:
        """Set what differs, and return the names of the process-wide settings among it."""
        changed = []
        for (name, get, put), value in zip(self.table.settings, self.values, strict=True):
            if value is not UNREADABLE and get() != value:
                put(value)
                changed += [name] if name else []
        if self.modes or count_function_modes():
            set_function_modes(self.modes)
        return changed

    def leave(self) -> None:
        """Come back to these settings, from a stretch that counted as an autocast block."""
        self.apply()
        _leave_autocast()

    def has_strayed(self) -> bool:
        """Whether a setting that code sets and resets by hand differs from this record."""
        watched = self.table.watched
        now = map(_call, compress(self.table.getters, watched))
        return list(now) != list(compress(self.values, watched))


_usual = [Ambient(_Table([], [], [], 0), [], [])]


def _leave_autocast() -> None:
    # Casts are cached until the outermost block ends.
    if torch.autocast_decrement_nesting() == 0:
        torch.clear_autocast_cache()


@dataclass(eq=False)
class Settings(State):
    is_data = False
    resources = (_SETTINGS,)

    ambient: Ambient  # what the recompute is to run under
    thread: int  # the one that ran the forward
    workers: int  # how many threads its CPU kernels used, which decides how a sum is split

    @classmethod
    def capture(cls, reach: Reach, forward: Forward) -> Iterable[State]:
        ambient = Ambient.now(_table(forward.accelerator))
        return (cls(ambient, threading.get_ident(), torch.get_num_threads()),)

    def seal(self, forward: Forward) -> None:
        # On recent GPUs the first attention call of a process reorders the backends for good, and
        # then uses the new order. So the recompute must use that too.
        ambient, index = self.ambient, self.ambient.table.attention_order
        if (order := attention_order()) != ambient.values[index]:
            self.ambient = Ambient(ambient.table, ambient.values.copy(), ambient.modes)
            self.ambient.values[index] = order

    def rewind(self, replay: Replay) -> None:
        # Each thread has its own count, but setting it also sets that of all future threads and
        # rebuilds a pool. So a thread that merely has another count, as a device's may, keeps it.
        if (workers := torch.get_num_threads()) != self.workers and (
            threading.get_ident() == self.thread
        ):
            replay.undo(functools.partial(torch.set_num_threads, workers))
            torch.set_num_threads(self.workers)
            replay.occupy(_SETTINGS, "number of threads")
        then = self.ambient
        today = Ambient.now(then.table)
        replay.undo(_leave_autocast)
        torch.autocast_increment_nesting()
        if today is then:
            replay.watch(then.has_strayed, today.apply)
            return
        replay.undo(today.apply)
        if names := then.apply():
            replay.occupy(_SETTINGS, *names)


class Autocast(Settings):
    """Only the settings that torch's checkpoint restores too."""

    @classmethod
    def capture(cls, reach: Reach, forward: Forward) -> Iterable[State]:
        return (cls(Ambient.now(_table(forward.accelerator, only_autocast=True)), 0, 0),)

    def seal(self, forward: Forward) -> None:
        pass
