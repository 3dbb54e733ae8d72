"""Settings that a ``with`` block around the forward may have changed.

They are autocast, the default dtype, the switches that choose a kernel or a precision, and function
modes, of which the default device is one. Dispatch modes are not among them: entering one again
would let ``FlopCounterMode`` count on after its block had ended.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from .._torch.devices import accelerator_type, autocast_devices
from .._torch.modes import count_function_modes, function_modes, set_function_modes
from .._torch.settings import (
    SET_BY_HAND,
    UNREADABLE,
    Setting,
    attention_order,
    process_settings,
    thread_settings,
)

_call = getattr(operator, "call", lambda function: function())  # new in Python 3.11


class Switch:
    """A setting of this package's own."""

    def __init__(self) -> None:
        self.is_on = False
        self.turn: Callable[[bool], None] = functools.partial(setattr, self, "is_on")


# Whether ``--fit`` sees the modules' calls. A backward may come after its ``with`` block has ended.
fitting = Switch()


class _Table(NamedTuple):
    # Thread-local settings come first. They have no name, as no other thread waits for them.
    settings: list[Setting]
    getters: list[Callable[[], object]]  # one for each setting
    watched: list[bool]  # whether each is one of ``SET_BY_HAND``
    attention_order: int  # the index of the setting for the attention backends' order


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
        is_fitting = functools.partial(getattr, fitting, "is_on")
        settings.append(("--fit", is_fitting, lambda is_on: fitting.turn(is_on)))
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
    def now(cls, only_autocast: bool = False) -> Ambient:
        """Read the settings. Autocast is all that torch's own checkpoint restores."""
        return cls._read(_table(accelerator_type(), only_autocast))

    def again(self) -> Ambient:
        """Read the settings again. If they are unchanged, the result is usually this object."""
        return self._read(self.table)

    @classmethod
    def _read(cls, table: _Table) -> Ambient:
        values = list(map(_call, table.getters))
        if count_function_modes():
            return cls(table, values, function_modes())
        # Most regions see the same settings, and share one record.
        usual = _usual[0]
        if values != usual.values:
            usual = _usual[0] = cls(table, values, [])
        return usual

    def after_attention(self) -> Ambient:
        """On recent GPUs a process's first attention call reorders the backends for good.

        That call already uses the new order, so its recompute must use it too.
        """
        index = self.table.attention_order
        if index < 0 or (order := attention_order()) == self.values[index]:
            return self
        values = [*self.values[:index], order, *self.values[index + 1 :]]
        return Ambient(self.table, values, self.modes)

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
        """Restore these settings, and end one level of autocast nesting."""
        self.apply()
        leave_autocast()

    def has_strayed(self) -> bool:
        """Whether a setting that code sets and resets by hand differs from this record."""
        watched = self.table.watched
        now = map(_call, compress(self.table.getters, watched))
        return list(now) != list(compress(self.values, watched))


_usual = [Ambient(_Table([], [], [], 0), [], [])]


def leave_autocast() -> None:
    # Casts are cached until the outermost block ends.
    if torch.autocast_decrement_nesting() == 0:
        torch.clear_autocast_cache()
