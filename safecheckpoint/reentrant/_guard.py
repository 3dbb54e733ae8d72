"""The guard for code that calls ``backward()`` or ``grad()`` inside a backward.

Such a call blocks, so it cannot be stackless. It is bounded instead: it does all its work on the
calling thread, and moves on to a fresh one before the stack or the engine's own limit runs out.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from .._base.errors import shorten_traceback
from .._torch.engine import (
    ENGINE_DEPTH,
    current_backward_id,
    current_node,
    is_multithreading_enabled,
    run_engine,
    set_multithreading_enabled,
    set_sequence_number,
)
from .._torch.modes import unobserved
from ._handover import Chain, continue_in_thread
from ._limits import check_depth

# The executor's own calls come on top, and the engine must never be the one to move.
_LEVELS_A_THREAD = ENGINE_DEPTH - 2


class _Thread(threading.local):
    depth = 0  # nested calls in progress, on this thread and on those that it continues
    levels = 0  # those on this thread's stack
    chain: Chain | None = None


thread = _Thread()


def guarded(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap torch's entry into its engine."""

    @functools.wraps(run_backward)
    def run(*args: Any, **kwargs: Any) -> Any:
        if current_backward_id() != -1:
            check_depth(thread.depth + 1, current_node())
            return run_nested(functools.partial(run_backward, *args, **kwargs))
        try:
            return run_backward(*args, **kwargs)
        except BaseException:
            empty_queue()
            raise

    return run


def run_here(call: Callable[..., Any], *args: Any) -> Any:
    """Make a nested engine call on this thread.

    If its work went to a device's thread, this one would start a sibling branch while it waited,
    and deadlock on any lock that the caller holds.
    """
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
        raise error  # on Python 3.10, a bare raise would bring the long traceback back
    finally:
        set_multithreading_enabled(was_enabled)
        thread.depth, thread.levels = depth, levels


def run_nested(call: Callable[..., Any], *args: Any) -> Any:
    """Make a nested engine call that may lead to many more."""
    if thread.levels < _LEVELS_A_THREAD and not _stack_is_half_full():
        return run_here(call, *args)
    depth, chain = thread.depth, thread.chain or Chain()

    def go_on() -> Any:
        thread.depth, thread.chain = depth, chain
        try:
            return run_here(call, *args)
        except BaseException:
            empty_queue()
            raise

    return continue_in_thread(go_on, chain)


def _stack_is_half_full() -> bool:
    """Half, because the next level's needs are unknown, and calls through C count too."""
    try:
        sys._getframe(sys.getrecursionlimit() // 2)
    except ValueError:
        return False
    return True


def empty_queue() -> None:
    """Drop the nodes that a failed backward left in this thread's queue.

    They would hold their data until the thread ended, and a Python node that is freed then aborts
    an interpreter that is shutting down. Any backward drops those that it finds in front of it.
    """
    with unobserved(), torch.inference_mode(False), torch.enable_grad():
        last = torch.zeros((), device="cpu", requires_grad=True).clone()
        set_sequence_number(last.grad_fn, 0)
        run_engine((last,), (last.detach(),), False, False, (), True, True)
