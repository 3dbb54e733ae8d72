"""Run a nested engine call on the calling thread, or on a fresh one when the stack is nearly full.

Left to itself, the engine hands nested work to a device's thread, and moves to a pool thread every
60 levels. The first can deadlock, and the second loses the caller's context and leaks threads. So
each nested call runs with the engine's multithreading off, and we change threads before it would.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import torch

from ..._base.errors import shorten_traceback
from ..._torch.engine import (
    ENGINE_DEPTH,
    callers_context,
    current_backward_id,
    current_node,
    is_multithreading_enabled,
    run_engine,
    set_multithreading_enabled,
    set_sequence_number,
)
from ..._torch.hooks import hooks_are_hidden
from ..._torch.modes import unobserved
from .._limits import check_depth
from .handover import Chain, continue_in_thread

T = TypeVar("T")

# We must change threads before the engine does. The margin is for the executor's own engine calls,
# which never change threads.
_LEVELS_A_THREAD = ENGINE_DEPTH - 2


class _Thread(threading.local):
    # The nested calls in progress, on this thread and on the threads that are waiting for it.
    depth = 0
    # How many of those are on this thread's own stack.
    levels = 0
    # Set on a thread that the guard started.
    chain: Chain | None = None


thread = _Thread()


def guarded(run_backward: Callable[..., T]) -> Callable[..., T]:
    """Wrap the function through which ``backward()`` and ``grad()`` call torch's engine."""

    @functools.wraps(run_backward)
    def run(*args: object, **kwargs: object) -> T:
        if current_backward_id() != -1:  # This call is inside another backward.
            check_depth(thread.depth + 1, current_node())
            return run_nested(functools.partial(run_backward, *args, **kwargs))
        try:
            return run_backward(*args, **kwargs)
        except BaseException:
            empty_queue()
            raise

    return run


def run_here(call: Callable[..., T], *args: object) -> T:
    """Make a nested engine call on this thread.

    If its work went to a device's thread, this one would start a sibling branch while it waited,
    and deadlock on any lock that the caller holds.
    """
    callers_context()  # It must be noted before the nested call hides it.
    was_enabled = is_multithreading_enabled()
    depth, levels = thread.depth, thread.levels
    try:
        thread.depth, thread.levels = depth + 1, levels + 1
        set_multithreading_enabled(False)
        if thread.chain is not None:
            thread.chain.raise_if_interrupted()
        return call(*args)
    except BaseException as error:
        shorten_traceback(error)
        raise error  # On Python 3.10, a bare raise would bring the long traceback back.
    finally:
        set_multithreading_enabled(was_enabled)
        thread.depth, thread.levels = depth, levels


def run_nested(call: Callable[..., T], *args: object) -> T:
    """Make a nested engine call that may lead to many more, on a new thread if need be."""
    # A torch that hides its saved-tensor hooks would lose them on a new thread, so it moves late.
    if thread.levels < _LEVELS_A_THREAD and (not _stack_is_half_full() or hooks_are_hidden()):
        return run_here(call, *args)
    depth, chain = thread.depth, thread.chain or Chain()

    def go_on() -> T:
        thread.depth, thread.chain = depth, chain
        try:
            return run_here(call, *args)
        except BaseException:
            empty_queue()
            raise

    return continue_in_thread(go_on, chain)


def _stack_is_half_full() -> bool:
    """Half is a safe margin: the next level's needs are unknown, and calls through C use stack."""
    try:
        sys._getframe(sys.getrecursionlimit() // 2)
    except ValueError:
        return False
    return True


def empty_queue() -> None:
    """Drop the nodes that a failed backward left in this thread's queue.

    They would hold their data until the thread ended, and a Python node that is freed then aborts
    an interpreter that is shutting down. The engine drops such nodes when it meets them, so this
    runs a tiny backward whose only node has the lowest priority and is therefore reached last.
    """
    with unobserved(), torch.inference_mode(False), torch.enable_grad():
        last = torch.zeros((), device="cpu", requires_grad=True).clone()
        set_sequence_number(last.grad_fn, 0)
        with suppress(RuntimeError):  # torch refuses it inside vmap. The first error must stand.
            run_engine((last,), (last.detach(),), False, False, (), True, True)
