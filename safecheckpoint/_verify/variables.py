"""Find the tensors and generators that belong to no module, by the variables that hold them.

A program may train a bare tensor, or ask for the gradient of its input. Such a tensor has no name
in any model. The name of its variable means something to the user, and is the same in every run.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FrameType, FunctionType, ModuleType

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .._base.objects import is_a
from .._base.parts import CONTAINERS, parts
from .._state.streams import stream_of

_DEPTH = 2  # as in trainer.weights[0]
_MAX_ITEMS = 256  # The most items to look at in one container, which could be a whole data set.
_MAX_ELEMENTS = 2**20  # A tensor with more elements than this is more likely data than state.
# The search does not look inside these types. A set's order may differ between runs, so its items
# have no stable names. A hook handle's id counts all the hooks of the process, including ours.
_NOT_OPENED = (Tensor, nn.Module, type, ModuleType, FunctionType, set, RemovableHandle)

_Test = Callable[[object], bool]


def on_stack() -> Iterator[tuple[str, object]]:
    """Apply ``find`` to each running frame, innermost first, except torch's and our own."""
    frame: FrameType | None = sys._getframe()
    seen_globals = set()
    while frame is not None:
        if str(frame.f_globals.get("__name__")).split(".")[0] not in ("torch", "safecheckpoint"):
            yield from find(frame.f_locals)
            if id(frame.f_globals) not in seen_globals:
                seen_globals.add(id(frame.f_globals))
                yield from find(frame.f_globals)
        frame = frame.f_back


def find(namespace: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    """The generators, and the leaves that require grad, in or just below these variables."""
    return _find(namespace, _is_compared)


def state_in(namespace: Mapping[str, object]) -> list[object]:
    """What ``find`` finds, and the small tensors that a step may write, such as a running mean."""
    return [value for _, value in _find(namespace, _is_state)]


def is_trainable(value: object) -> bool:
    """Whether this is a tensor whose ``.grad`` a backward fills."""
    # This avoids isinstance, which reads ``__class__`` and so would run a proxy object's code.
    tensor: Tensor = value  # type: ignore[assignment]
    return issubclass(type(value), Tensor) and tensor.requires_grad and tensor.is_leaf


def _is_compared(value: object) -> bool:
    return is_trainable(value) or stream_of(value) is not None


def _is_state(value: object) -> bool:
    return _is_compared(value) or (type(value) is Tensor and value.numel() <= _MAX_ELEMENTS)


def _find(namespace: Mapping[str, object], is_wanted: _Test) -> Iterator[tuple[str, object]]:
    for name, value in list(namespace.items()):
        if not name.startswith("__"):
            yield from _search(name, value, _DEPTH, is_wanted)


def _search(name: str, value: object, depth: int, is_wanted: _Test) -> Iterator[tuple[str, object]]:
    if is_wanted(value):
        yield name, value
    elif depth:
        for suffix, item in named_parts(value):
            yield from _search(name + suffix, item, depth - 1, is_wanted)


def named_parts(value: object) -> list[tuple[str, object]]:
    """The value's first items or attributes, each with its suffix, such as ``[0]`` or ``.bias``."""
    if is_a(value, _NOT_OPENED):
        return []
    suffix = "[{!r}]" if is_a(value, (tuple, *CONTAINERS)) else ".{}"
    try:
        first = list(itertools.islice(parts(value), _MAX_ITEMS))
    except (AttributeError, TypeError):  # A proxy may claim a dict that it does not have.
        return []
    return [(suffix.format(key), item) for key, item in first if type(key) in (str, int)]
