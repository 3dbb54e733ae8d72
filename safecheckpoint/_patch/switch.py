"""Turn the patch on and off.

The patch is one process-wide state: off, or on with a choice of engine for reentrant calls. Turning
it on installs every adapter on one undo stack, and turning it off closes that stack.
"""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch

from .._audit import ledger
from .._base.errors import CheckpointError, CheckpointWarning
from .._route import Engine, routing
from . import audit
from .adapters import ON_IMPORT, REQUIRED, Adapter
from .imports import when_imported

_ENGINES = {"hooks": Engine.HOOKS, "executor": Engine.EXECUTOR, "torch": Engine.ORIGINAL}

_lock = threading.RLock()
_undo: ExitStack | None = None  # None while the patch is off
_dependants: list[Callable[[], None]] = []  # each turns off something that needs the patch


def patch(reentrant: str | None = None) -> AbstractContextManager[None]:
    """Make ``torch.utils.checkpoint`` run safecheckpoint, and guard nested backward calls.

    It takes effect at once, in the whole process, also for references bound earlier and for
    other libraries' own checkpoints: see ``cover``. It can be repeated, and used as a ``with``
    block.

    Args:
        reentrant: where calls with ``use_reentrant=True`` go. ``"hooks"`` is ``checkpoint``,
            ``"executor"`` is ``reentrant.checkpoint``, and ``"torch"`` leaves them as they are,
            and other libraries' Functions too.
            The default is ``"hooks"``, or the choice of a patch that is already on.

    Example::

        with safecheckpoint.patch():
            trainer.train()
    """
    if reentrant not in (None, *_ENGINES):
        raise ValueError(
            f"reentrant must be one of {', '.join(map(repr, _ENGINES))}, not {reentrant!r}."
        )
    with _lock:
        before = routing.reentrant if is_patched() else None
        engine = routing.reentrant if reentrant is None else _ENGINES[reentrant]
        _switch_to(engine)
    return _Patched(before, engine)


def unpatch() -> None:
    """Give torch and the other libraries their own code back, however often ``patch`` was called.

    It also turns ``fit`` off.

    Example::

        safecheckpoint.patch()
        safecheckpoint.unpatch()
    """
    _switch_to(None)


def is_patched() -> bool:
    """Whether ``torch.utils.checkpoint`` runs safecheckpoint.

    Example::

        with safecheckpoint.patch():
            assert safecheckpoint.is_patched()
    """
    return routing.is_patched


def undo_with_patch(action: Callable[[], None]) -> Callable[[], None]:
    """Have ``unpatch`` call ``action`` first. Returns a function that cancels this."""
    _dependants.append(action)
    return functools.partial(_dependants.remove, action)


@contextmanager
def divert(engine: Engine | None, has_tiles: bool = False) -> Iterator[None]:
    """Send every checkpointed call of the process to ``engine``, whichever function it called.

    This is for comparing runs. ``Engine.PLAIN`` turns checkpointing off, ``Engine.ORIGINAL`` gives
    torch's or a library's own, and None gives ours. A report counts the calls in each case. What
    ``torch.compile`` has compiled already is not affected.
    """
    with patch():
        before = routing.forced, routing.has_tiles
        try:
            routing.forced, routing.has_tiles = engine, has_tiles
            yield
        finally:
            routing.forced, routing.has_tiles = before


@contextmanager
def auditing() -> Iterator[None]:
    """Show the audit the calls that torch or a library runs itself. It starts with no findings."""
    was_audited = routing.is_audited
    try:
        with ExitStack() as undo, ledger.afresh():
            with _lock, patch():  # The patch's adapters outlast this block, as is_audited is set.
                routing.is_audited = True
                if not was_audited:
                    audit.install(undo)
            yield
    finally:
        routing.is_audited = was_audited
        _switch_to(routing.reentrant if is_patched() else None)


class _Patched(AbstractContextManager[None]):
    """Leaving the ``with`` block brings back what was there before ``patch`` was called."""

    def __init__(self, before: Engine | None, engine: Engine) -> None:
        self._before, self._engine = before, engine

    def __enter__(self) -> None:
        _switch_to(self._engine)

    def __exit__(self, *exc_info: object) -> None:
        _switch_to(self._before)


def _switch_to(reentrant: Engine | None) -> None:
    """Set the engine for reentrant calls. None turns the patch off."""
    global _undo
    with _lock:
        for turn_off in _dependants[:] if reentrant is None else ():
            turn_off()
        if reentrant is not None and _undo is None:
            _require_known_torch()
            _undo = ExitStack()
            try:
                _install(_undo)
            except BaseException:
                _switch_to(None)
                raise
        elif reentrant is None and _undo is not None and not routing.is_audited:
            _undo.close()
            _undo = None
        routing.is_patched, routing.reentrant = reentrant is not None, reentrant or Engine.HOOKS


def _require_known_torch() -> None:
    for adapter in REQUIRED:
        if surprise := next(adapter.surprises(), None):
            raise CheckpointError(
                f"safecheckpoint.patch() does not recognise torch {torch.__version__}: {surprise}. "
                "Nothing was changed. Upgrade safecheckpoint, patch before any other library that "
                "replaces torch's checkpoint, or call safecheckpoint.checkpoint directly."
            )


def _install(undo: ExitStack) -> None:
    for adapter in REQUIRED:
        adapter.install(undo)
    for adapter in ON_IMPORT:
        when_imported(undo, adapter.TARGET, functools.partial(_install_or_warn, adapter, undo))


def _install_or_warn(adapter: Adapter, undo: ExitStack) -> None:
    """This may run inside somebody's import, which an unknown release must not break."""
    with _lock:
        if undo is not _undo:  # The patch was turned off while the import ran.
            return
        if surprise := next(adapter.surprises(), None):
            warnings.warn(
                f"safecheckpoint.patch() does not recognise {adapter.TARGET}: {surprise}. It is "
                "left as it is, so the calls that it runs have only its own guarantees, or "
                "torch's. Upgrade safecheckpoint to cover them.",
                CheckpointWarning,
                stacklevel=1,
            )
        else:
            adapter.install(undo)
