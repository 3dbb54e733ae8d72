"""Turn ``fit`` on and off. Like the patch, it is one state for the whole process."""

from __future__ import annotations

import atexit
import threading
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass

from .. import _report
from .._patch.switch import is_patched, patch, undo_with_patch, unpatch
from .._saved import budget
from .._state.ambient import fitting
from .._torch.devices import accelerator_type
from . import calls, closing, interception, notice
from .forwards import FittedBlock


@dataclass(frozen=True, slots=True)
class _Settings:
    policy: budget.Budget | None
    peak: str | float | None
    offload: bool


_lock = threading.RLock()
_settings: _Settings | None = None  # None while it is off
_undo, _undo_calls = ExitStack(), ExitStack()


def fit(peak: str | float | None = None, offload: bool = False) -> AbstractContextManager[None]:
    """Train each model with the least memory, as ``safecheckpoint run --fit`` does.

    It checkpoints the model's blocks, computes its logits in tiles, and turns ``patch`` on. The
    results are the plain ones up to rounding. After the first step it says on stderr what it did.
    It takes effect at once, in the whole process, until ``unpatch``. It can be repeated, and used
    as a ``with`` block.

    Args:
        peak: keep as many activations as fit under this peak, such as ``"20GiB"`` or ``"90%"``.
        offload: move each block's input to pinned host memory until its backward.

    Example::

        safecheckpoint.fit(peak="90%")
        trainer.train()
    """
    if not isinstance(offload, bool):
        raise TypeError(f"offload must be True or False, not {offload!r}.")
    settings = _Settings(None if peak is None else budget.budget(peak=peak), peak, offload)
    with _lock:
        fitted = _Fitted(_settings, is_patched(), settings)
        _switch_to(settings)
    return fitted


class _Fitted(AbstractContextManager[None]):
    """Leaving the ``with`` block brings back what was there before ``fit`` was called."""

    def __init__(self, before: _Settings | None, was_patched: bool, settings: _Settings) -> None:
        self._before, self._was_patched, self._settings = before, was_patched, settings

    def __enter__(self) -> None:
        _switch_to(self._settings)

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        try:
            if self._before is None and _settings is not None:
                _close(error)
        finally:
            _switch_to(self._before)
            if not self._was_patched:
                unpatch()


def _switch_to(settings: _Settings | None) -> None:
    global _settings
    with _lock:
        if settings is _settings:
            return
        if settings is not None and _settings is None:
            notice.forget()
        _undo.close()
        if settings is not None:
            patch()
            try:
                _install(settings)
            except BaseException:
                _undo.close()
                raise


def _install(settings: _Settings) -> None:
    _set(settings)
    _undo.callback(_set, None)
    _undo.callback(undo_with_patch(_undo.close))
    interception.install(_undo)
    calls.watch_backwards(_undo)
    _undo.callback(_see_calls, False)
    _see_calls(True)
    if settings.policy is not None:
        _undo.callback(setattr, budget.scope, "default", budget.scope.default)
        budget.scope.default = settings.policy
    # If a default report exists, the command line owns it and prints the closing lines.
    if _report.scope.default is None:
        _undo.callback(setattr, _report.scope, "default", None)
        _undo.enter_context(closing.count_weights_after_steps(_report.report_until_exit()))
        _undo.callback(atexit.unregister, _close_at_exit)
        atexit.register(_close_at_exit)
    if settings.offload and accelerator_type() is None:
        notice.say(["safecheckpoint: --offload does nothing, as there is no accelerator."])


def _set(settings: _Settings | None) -> None:
    global _settings
    _settings, FittedBlock.offloads = settings, settings is not None and settings.offload


def _see_calls(is_on: bool) -> None:
    """Turn interception of module calls on or off. A recompute sets it as its forward had it."""
    with _lock:
        _undo_calls.close()
        if is_on:
            calls.install(_undo_calls)
        fitting.is_on = is_on


fitting.turn = _see_calls


def _close_at_exit() -> None:
    _close(closing.uncaught_error())


def _close(error: BaseException | None) -> None:
    assert _settings is not None and _report.scope.default is not None
    asked = closing.Asked(fit=True, offload=_settings.offload, peak=_settings.peak)
    notice.say_news(is_complete=False)
    if lines := list(closing.lines(_report.scope.default, asked, error)):
        notice.say(lines)
