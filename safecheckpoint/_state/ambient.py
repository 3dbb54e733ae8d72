"""Settings that a ``with`` block around the forward may have changed.

Dispatch modes are not among them: re-entering one would let ``FlopCounterMode`` count on after
its block had ended.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from .. import _torch
from .base import Replay, State

_PROCESS_SETTINGS = _torch.process_settings()
_PROCESS_GETTERS = [get for _, get, _ in _PROCESS_SETTINGS]


def _read_process() -> list[Any]:
    return [get() for get in _PROCESS_GETTERS]


def _write_process(values: list[Any]) -> list[str]:
    changed = []
    for (name, get, put), value in zip(_PROCESS_SETTINGS, values, strict=True):
        if value is not None and get() != value:
            put(value)
            changed.append(name)
    return changed


def _restore_process(values: list[Any]) -> None:
    if _read_process() != values:
        _write_process(values)


class ProcessSettings(State):
    """Default dtype, attention backend, matmul precision and the like."""

    __slots__ = ("values",)

    def __init__(self) -> None:
        self.values = _read_process()

    def rewind(self, replay: Replay) -> None:
        today = _read_process()
        replay.on_restore(_restore_process, today)
        if today != self.values:
            replay.changed(*_write_process(self.values))


class ThreadSettings(State):
    """Autocast, and function modes, of which the default device is one."""

    __slots__ = ("autocast", "caches_casts", "modes", "switch")

    def __init__(self) -> None:
        self.autocast = [
            (device, torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
            for device in _torch.autocast_devices()
        ]
        self.caches_casts = torch.is_autocast_cache_enabled()
        self.modes = _torch.function_modes() if _torch.count_function_modes() else []
        self.switch = _torch.torch_function_switch()

    def rewind(self, replay: Replay) -> None:
        replay.run = functools.partial(self.run, replay.run)

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function under these settings, on any thread."""
        today = ThreadSettings()
        torch.autocast_increment_nesting()
        try:
            self._apply(today)
            with self.switch():
                return function(*args)
        finally:
            today._apply(self)
            # Casts are cached until the outermost autocast block ends.
            if torch.autocast_decrement_nesting() == 0:
                torch.clear_autocast_cache()

    def _apply(self, previous: ThreadSettings) -> None:
        if self.autocast != previous.autocast or self.caches_casts != previous.caches_casts:
            for device, enabled, dtype in self.autocast:
                torch.set_autocast_enabled(device, enabled)
                torch.set_autocast_dtype(device, dtype)
            torch.set_autocast_cache_enabled(self.caches_casts)
        if self.modes or _torch.count_function_modes():
            _torch.set_function_modes(self.modes)
