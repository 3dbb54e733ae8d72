"""``torch.autograd``: put the guard around the call that starts each backward.

Any reentrant Function, not only torch's checkpoint, can nest backward calls until the engine
deadlocks or loses the thread's state. They all pass through one function, which the guard wraps.
"""

from __future__ import annotations

import atexit
import time
from collections.abc import Iterator
from contextlib import ExitStack

import torch

from ..._torch.devices import accelerator_type
from ..._torch.engine import ENGINE_ENTRY
from ...reentrant._guard import guarded
from ..edits import assign, missing

TARGET = "torch.autograd"
_EXIT_GRACE_SECONDS = 0.05


def surprises() -> Iterator[str]:
    return missing(torch.autograd, ENGINE_ENTRY)


def install(undo: ExitStack) -> None:
    assign(undo, torch.autograd, ENGINE_ENTRY, guarded(getattr(torch.autograd, ENGINE_ENTRY)))
    atexit.register(_let_device_threads_finish)
    undo.callback(atexit.unregister, _let_device_threads_finish)


def _let_device_threads_finish() -> None:
    """A device's thread frees a backward's Python objects just after ``backward()`` returns.

    If the interpreter has begun to shut down by then, taking the GIL aborts the process. The
    engine offers no way to wait for its threads, so give them a moment with the GIL released.
    """
    if accelerator_type() is not None:
        time.sleep(_EXIT_GRACE_SECONDS)
