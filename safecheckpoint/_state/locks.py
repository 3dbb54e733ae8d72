"""Recomputes on several threads, which must not see each other's rewinding.

Each recompute makes a claim. While it reads today's state, the claim covers all that it might
change. While it runs, the claim covers only what it does change, which is usually one device's
random stream or nothing.
A recompute waits for the claims of other threads that overlap with its own.

Threads may also wait for each other inside a region, as at a barrier. So a claim is passed over
once its thread has stood still for a while. If that spoils the recompute, the check says so.
torch's checkpoint would not have waited at all.
"""

from __future__ import annotations

import sys
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TypeVar

from .threads import processor_time

T = TypeVar("T")

_POLL_SECONDS = 0.0005
# How long a thread may stand still in code that waits, and anywhere else, such as in a kernel.
_PATIENCE_WHILE_WAITING = 0.1
_PATIENCE = 10.0
# A thread that gets less than this share of CPU time over this many seconds counts as waiting.
_ASLEEP_SECONDS, _ASLEEP_SHARE = 0.25, 0.1
_WAITING_FILES = (threading.__file__, __file__)


@dataclass(eq=False, slots=True)
class Owner:
    """One thread's work. The guard for nested backward calls can move it to another thread."""

    thread: int = field(default_factory=threading.get_ident)  # where it is running now
    native_id: int = field(default_factory=threading.get_native_id)  # of that thread
    is_recomputing: bool = False  # whether it is inside a checkpointed function's second run


@dataclass(eq=False, slots=True)
class Claim:
    owner: Owner  # Claims of one owner never wait for each other.
    covers: Callable[[], set[Hashable]]  # asked only when another thread has a claim too


class _Thread(threading.local):
    def __init__(self) -> None:
        self.owner, self.has_run_forward = Owner(), False


this_thread = _Thread()
_claims: dict[Claim, None] = {}
_mutex = threading.Lock()
_forward_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def is_recomputing() -> bool:
    """Whether this thread is running a checkpointed function again, for the backward.

    Example::

        if not safecheckpoint.is_recomputing():
            metrics.append(h.norm().item())
    """
    return this_thread.owner.is_recomputing


def carry_recomputing(function: Callable[[], T]) -> Callable[[], T]:
    """Wrap a function that is to continue this thread's work, and its claims, on a new thread."""
    owner = this_thread.owner

    def carried() -> T:
        waiting, this_thread.owner = (owner.thread, owner.native_id), owner
        try:
            owner.thread, owner.native_id = threading.get_ident(), threading.get_native_id()
            return function()
        finally:
            owner.thread, owner.native_id = waiting

    return carried


def begin_forward() -> bool:
    """Note that this thread makes checkpointed calls. Returns ``is_recomputing()``."""
    if not this_thread.has_run_forward:
        this_thread.has_run_forward = True
        _forward_threads.add(threading.current_thread())
    return this_thread.owner.is_recomputing


def has_other_forwards() -> bool:
    """Whether any other living thread has made a checkpointed call."""
    return len(_forward_threads) > 1 and sum(t.is_alive() for t in list(_forward_threads)) > 1


def acquire(claim: Claim) -> None:
    with _mutex:
        if not _claims:
            _claims[claim] = None
            return
    passed: set[Claim] = set()
    while True:
        with _mutex:
            others = [c for c in list(_claims) if c.owner is not claim.owner and c not in passed]
            wanted = claim.covers() if others else set()
            blocker = next((c for c in others if not wanted.isdisjoint(c.covers())), None)
            if blocker is None:
                _claims[claim] = None
                return
        if not _outwait(blocker, wanted):
            passed.add(blocker)


def release(claim: Claim) -> None:
    _claims.pop(claim, None)


def _outwait(blocker: Claim, wanted: set[Hashable]) -> bool:
    """Wait until a claim is out of the way. Give up, with False, if its thread stands still."""
    place, since = None, time.monotonic()
    looked, worked = since, processor_time(blocker.owner.native_id)
    while blocker in _claims and not wanted.isdisjoint(blocker.covers()):
        time.sleep(_POLL_SECONDS)
        if (frame := sys._current_frames().get(blocker.owner.thread)) is None:
            return False  # The claim was inherited through a fork.
        if worked is not None and (elapsed := time.monotonic() - looked) > _ASLEEP_SECONDS:
            before, worked = worked, processor_time(blocker.owner.native_id)
            if worked is not None and 0 <= (worked - before) / 1e9 < _ASLEEP_SHARE * elapsed:
                return False
            looked += elapsed
        is_waiting = frame.f_code.co_filename in _WAITING_FILES
        now = frame, 0 if is_waiting else frame.f_lasti
        if now != place:
            place, since = now, time.monotonic()
        elif time.monotonic() - since > (_PATIENCE_WHILE_WAITING if is_waiting else _PATIENCE):
            return False
    return True
