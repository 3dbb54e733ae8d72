"""Three things that a block can do, and that no record of its state would show.

It can write a weight through ``.data``, which moves no version counter. It can call TorchScript,
which saves other tensors once it has been optimised. And it can call ``torch.func``, which refuses
the hooks of a region. Each is caught at the one place in torch where it happens.
"""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .._base.errors import Obstacle
from .._call import OnePass
from .._patch import edits
from .._region import Region
from .._torch.compiler import never_compiled
from .._torch.engine import next_sequence_number
from .._torch.hooks import PROBE, hooks_set_aside
from .._torch.modes import unobserved
from .._torch.scripts import script_classes

_SCRIPT = Obstacle(
    "it calls TorchScript, which need not save the same tensors when it runs again",
    "call the function without torch.jit.script",
)
_TRANSFORM = Obstacle(
    "it calls a torch.func transform, which cannot run inside a checkpoint",
    "call torch.autograd.grad(..., create_graph=True) instead",
)
_DATA: Any = inspect.getattr_static(Tensor, "data")


class _Running(threading.local):
    call: OnePass | None = None
    region: Region


_running = _Running()


@contextmanager
def seen_by(call: OnePass, region: Region) -> Iterator[None]:
    """Run a block's forward inside this."""
    outer = vars(_running).copy()
    try:
        _running.call, _running.region = call, region
        yield
    finally:
        vars(_running).clear()
        vars(_running).update(outer)


def install(undo: ExitStack) -> None:
    edits.assign(undo, nn.Parameter, "data", _Data())
    refusal = inspect.unwrap(torch.autograd.graph.disable_saved_tensors_hooks)
    edits.redirect(undo, refusal, _disable_hooks)
    for kind in script_classes():
        edits.assign(undo, kind, "__call__", _noting_script(kind.__call__))


class _Data:
    """``Parameter.data``. Read from the class, it is still torch's own descriptor."""

    @never_compiled
    def __get__(self, weight: Tensor | None, _owner: type | None = None) -> object:
        if weight is None:
            return _DATA
        data = _DATA.__get__(weight)
        if (call := _running.call) is not None:
            with unobserved():
                call.note_alias(weight, data)
        return data

    @never_compiled
    def __set__(self, weight: Tensor, data: Tensor) -> None:
        if (call := _running.call) is not None and isinstance(data, Tensor):
            with unobserved():
                call.note_assignment(weight, data)
        _DATA.__set__(weight, data)


def _disable_hooks(original: Callable[[str], Generator[None]], message: str) -> Generator[None]:
    """Let ``torch.func`` run by setting the region's hooks aside. The region is then kept."""
    if (call := _running.call) is None or message == PROBE:
        return (yield from original(message))
    with hooks_set_aside(_running.region.hooks()) as were_ours:
        if were_ours:
            call.obstacle = _TRANSFORM
        return (yield from original(message))


def _noting_script(call_script: Callable[..., object]) -> Callable[..., object]:
    @never_compiled
    @functools.wraps(call_script)
    def call_and_note(script: object, /, *args: object, **kwargs: object) -> object:
        if (call := _running.call) is None:
            return call_script(script, *args, **kwargs)
        first_node = next_sequence_number()
        output = call_script(script, *args, **kwargs)
        if next_sequence_number() != first_node:
            call.obstacle = _SCRIPT
        return output

    return call_and_note
