"""Settings that a ``with`` block around the forward may have changed.

Autocast, default dtype, attention backend, matmul precision, and function modes, of which the
default device is one. Dispatch modes are not among them: re-entering one would let
``FlopCounterMode`` count on after its block had ended.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from .._torch.devices import accelerator_type, autocast_devices
from .._torch.modes import count_function_modes, function_modes, set_function_modes
from .._torch.settings import Setting, process_settings
from .base import Replay, State
from .reach import Reach

_call = getattr(operator, "call", lambda function: function())  # Python 3.11


class _Table(NamedTuple):
    settings: list[Setting]
    getters: list[Any]


@functools.cache
def _table(accelerator: str | None) -> _Table:
    """The settings, those of the thread first. Those have no name: torch rewinds them too."""
    settings: list[Setting] = []
    for device in autocast_devices():
        for get, put in (
            (torch.is_autocast_enabled, torch.set_autocast_enabled),
            (torch.get_autocast_dtype, torch.set_autocast_dtype),
        ):
            settings.append(("", functools.partial(get, device), functools.partial(put, device)))
    settings.append(("", torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled))
    settings += process_settings()
    return _Table(settings, [get for _, get, _ in settings])


class Ambient(State):
    __slots__ = ("modes", "table", "values")

    def __init__(self, table: _Table, values: list[Any], modes: list[Any]) -> None:
        self.table, self.values, self.modes = table, values, modes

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

    @classmethod
    def capture(cls, reach: Reach) -> Iterable[State]:
        return (cls.now(),)

    def rewind(self, replay: Replay) -> None:
        today = Ambient.now(self.table)
        replay.restores.append((Ambient.leave, today))
        torch.autocast_increment_nesting()
        if today is not self and (names := self.apply()):
            replay.changed(*names)

    def apply(self) -> list[str]:
        """Set what differs, and return the names of the process-wide settings among it."""
        changed = []
        for (name, get, put), value in zip(self.table.settings, self.values, strict=True):
            if value is not None and get() != value:
                put(value)
                changed += [name] if name else []
        if self.modes or count_function_modes():
            set_function_modes(self.modes)
        return changed

    def leave(self) -> None:
        """Come back to these settings, from a stretch that counted as an autocast block."""
        if Ambient.now(self.table) is not self:
            self.apply()
        # Casts are cached until the outermost block ends.
        if torch.autocast_decrement_nesting() == 0:
            torch.clear_autocast_cache()


_usual = [Ambient(_Table([], []), [], [])]
