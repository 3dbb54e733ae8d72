"""Hearing of each module that a thread calls, for a record that has left some out."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from .._torch.modes import unobserved
from .._torch.modules import global_pre_hooks

Listener = Callable[[nn.Module], None]

# The id of our global pre-hook. The compiler guards on it, so a new id per call would recompile.
LISTENER_KEY = -1
_listeners: dict[Listener, int] = {}  # each with its thread
_lock = threading.RLock()


def _tell_listeners(module: nn.Module, _args: object) -> None:
    if not torch.compiler.is_compiling():
        thread = threading.get_ident()
        for listener, wanted in _listeners.copy().items():
            if wanted == thread:
                with unobserved():
                    listener(module)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """The listener hears of a module before that module's own hooks run."""
    try:
        with _lock:
            _listeners[listener] = threading.get_ident()
            global_pre_hooks()[LISTENER_KEY] = _tell_listeners
        yield
    finally:
        with _lock:
            _listeners.pop(listener, None)
            if not _listeners:
                global_pre_hooks().pop(LISTENER_KEY, None)
