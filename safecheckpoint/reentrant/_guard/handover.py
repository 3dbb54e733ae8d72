"""Go on with a nested backward in a thread of our own, which is joined afterwards.

A new thread inherits nothing, so the caller's settings are read before the hand-over and set again
on the new thread. Thread-locals, the ownership of an RLock and the profiler cannot be carried.
Ctrl-C reaches only the main thread, so it is passed on to whichever thread is doing the work.
"""

from __future__ import annotations

import contextvars
import ctypes
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TypeVar

import torch

from ..._base.scope import carry_scopes
from ..._state import Ambient, carry_recomputing
from ..._torch.devices import accelerator_module
from ..._torch.hooks import current_hooks
from ..._torch.modes import dispatch_modes, set_dispatch_modes, torch_function_switch

T = TypeVar("T")

_SIGNAL_POLL_SECONDS = 0.1


class Chain:
    """The threads of one nested backward. Each waits for the next, and only the last one runs."""

    def __init__(self) -> None:
        self._running: list[int] = []
        self._lock = threading.Lock()
        self._interruption: BaseException | None = None

    def enter(self) -> None:
        with self._lock:
            self._running.append(threading.get_ident())

    def leave(self) -> None:
        with self._lock:
            if threading.get_ident() in self._running:
                self._running.remove(threading.get_ident())

    def interrupt(self, error: BaseException) -> None:
        """Pass on a Ctrl-C, which only the main thread receives."""
        with self._lock:
            self._interruption = error
            if self._running:
                last, kind = ctypes.c_ulong(self._running[-1]), ctypes.py_object(KeyboardInterrupt)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(last, kind)

    def raise_if_interrupted(self) -> None:
        """Stop a thread that had not entered the chain yet when the Ctrl-C was passed on."""
        if self._interruption is not None:
            raise KeyboardInterrupt


class _Surroundings:
    """What the calling thread has switched on."""

    def __init__(self) -> None:
        self.settings = Ambient.now()
        self.switch = torch_function_switch()
        self.dispatch_modes = dispatch_modes()
        self.hooks = current_hooks()
        self.module = accelerator_module()
        has_streams = hasattr(self.module, "set_stream") and self.module.is_initialized()
        self.stream = self.module.current_stream() if has_streams else None

    def run(self, function: Callable[[], T]) -> T:
        with ExitStack() as stack:
            if self.stream is not None:
                self.module.set_device(self.stream.device)
                self.module.set_stream(self.stream)
            if self.hooks is not None:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*self.hooks))
            stack.callback(set_dispatch_modes, [])
            set_dispatch_modes(self.dispatch_modes)
            stack.callback(Ambient.now().leave)
            torch.autocast_increment_nesting()  # The leave() above ends this autocast block.
            self.settings.apply()
            with self.switch():
                return function()


def continue_in_thread(function: Callable[[], T], chain: Chain) -> T:
    """Call ``function`` on a new thread as if on this one."""
    surroundings, context = _Surroundings(), contextvars.copy_context()
    function = carry_scopes(carry_recomputing(function))
    results: list[T] = []
    errors: list[BaseException] = []
    finished = threading.Event()

    def work() -> None:
        try:
            try:
                chain.enter()
                results.append(context.run(surroundings.run, function))
            finally:
                chain.leave()
        except BaseException as error:
            errors.append(error)
            chain.leave()  # The Ctrl-C may have arrived in the middle of the first attempt.
        finally:
            finished.set()

    worker = threading.Thread(target=work, name="safecheckpoint nested backward")
    interruption = _run_to_end(worker, finished, chain)
    for variable, value in context.items():  # What the function set must be set here too.
        if variable.get(context) is not value:
            variable.set(value)
    if interruption is not None:
        errors.append(interruption)
        del interruption  # The traceback holds this frame, which must not hold the error.
    if errors:
        raise errors.pop()
    return results[0]


def _run_to_end(
    worker: threading.Thread, finished: threading.Event, chain: Chain
) -> BaseException | None:
    """Start the worker and wait for its end. Return the exception that interrupted the wait."""
    interruption = None
    try:
        worker.start()
        # The system may deliver a signal to any thread, which does not wake this one.
        is_main = threading.current_thread() is threading.main_thread()
        while not finished.wait(_SIGNAL_POLL_SECONDS if is_main else None):
            pass
    except BaseException as error:
        if worker.ident is None and isinstance(error, RuntimeError):  # It could not start.
            raise
        interruption = error
        chain.interrupt(error)
    while worker.is_alive():
        with suppress(KeyboardInterrupt):
            worker.join()
    return interruption
