"""Put the process's training state back, so that a step can be run again from the same start.

There is no telling in advance which model a function will use. So every module, optimizer,
scheduler and trainable tensor in the process is saved, with the tensors' values on the CPU.
Restoring writes only what has changed, so whatever the step did not use is never touched.
"""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .._base.parts import CONTAINERS, parts
from .._base.tensors import readable
from .._state import tables
from .._state.streams import stream_of
from .._torch.modes import unobserved
from .streams import global_streams
from .variables import is_trainable

_OWNERS = (nn.Module, Optimizer, LRScheduler, torch.amp.GradScaler)


def training_objects() -> list[object]:
    """Everything alive that holds training state."""
    gc.collect()
    with unobserved():
        return [o for o in gc.get_objects() if issubclass(type(o), _OWNERS) or is_trainable(o)]


class Rollback:
    """The state of some objects, of the containers and tensors in them, and of the streams."""

    def __init__(self, roots: Iterable[object]) -> None:
        self._restores: list[Callable[[], object]] = [
            functools.partial(stream.write, stream.read()) for stream in global_streams().values()
        ]
        self._trainable: list[Tensor] = []
        seen: dict[int, object] = {}
        stack = list(roots)
        with unobserved(), torch.no_grad():
            while stack:
                if id(value := stack.pop()) not in seen:
                    seen[id(value)] = value
                    stack += self._save(value)

    def restore(self) -> None:
        with unobserved(), torch.no_grad():
            for restore in self._restores:
                restore()

    def clear_gradients(self) -> None:
        """Clear ``.grad``, since an old gradient would hide that a run produces none."""
        for tensor in self._trainable:
            tensor.grad = None

    def _save(self, value: Any) -> Iterable[object]:
        """Arrange for one object to be restored, and return the objects in it."""
        kind = type(value)
        if issubclass(kind, Tensor):
            return self._save_tensor(value)
        if issubclass(kind, nn.modules.lazy.LazyModuleMixin) and value.has_uninitialized_params():
            return ()  # A lazy module changes its class in its first call, which cannot be undone.
        # A ScriptModule keeps its tensors outside its ``__dict__``.
        if issubclass(kind, torch.jit.ScriptModule):
            return [*value.parameters(), *value.buffers()]
        if issubclass(kind, _OWNERS):
            return (vars(value),)
        if issubclass(kind, CONTAINERS):
            self._restores.append(functools.partial(_restore_table, value, tables.read(value)))
        elif (stream := stream_of(value)) is not None:
            self._restores.append(functools.partial(stream.write, stream.read()))
        return [item for _, item in parts(value)] if issubclass(kind, (tuple, *CONTAINERS)) else ()

    def _save_tensor(self, tensor: Tensor) -> Iterable[object]:
        if nn.parameter.is_lazy(tensor) or not tensor.is_leaf:
            return ()
        dense = readable(tensor)
        values = None if dense is None else dense.detach().to("cpu", copy=True)
        saved = _SavedTensor(tensor, tensor.data, values, tensor.requires_grad, tensor.grad)
        self._restores.append(saved.restore)
        if tensor.requires_grad:
            self._trainable.append(tensor)
        return (tensor.grad,)


@dataclass(slots=True)
class _SavedTensor:
    """A leaf tensor as it was."""

    # The live object.
    tensor: Tensor
    # The tensor's original memory, since the step may assign to ``.data``.
    data: Tensor
    # A copy of its values on the CPU, if they could be read.
    values: Tensor | None
    # Whether it was trainable.
    requires_grad: bool
    # The object in its ``.grad``, whose own values are saved separately.
    grad: Tensor | None

    def restore(self) -> None:
        tensor = self.tensor
        # The step may have attached the tensor to a graph, as ``total += loss`` does.
        if not tensor.is_leaf:
            with suppress(RuntimeError):  # A view cannot be detached in place.
                tensor.detach_()
        if self.values is not None and (dense := readable(tensor)) is not None:
            if dense is tensor and _place(tensor) != _place(self.data):
                tensor.data = self.data
            if not _same(dense.detach().cpu(), self.values):
                dense.data.copy_(self.values)
        if not tensor.is_leaf:
            return
        if tensor.requires_grad != self.requires_grad:
            tensor.requires_grad = self.requires_grad
        if tensor.grad is not self.grad:
            tensor.grad = self.grad


def _place(tensor: Tensor) -> tuple[int, torch.Size]:
    return tensor.data_ptr(), tensor.shape


def _same(first: Tensor, second: Tensor) -> bool:
    """Like ``torch.equal``, but a NaN equals itself."""
    return torch.equal(first, second) or bool(
        ((first == second) | (first != first) & (second != second)).all()
    )


def _restore_table(table: object, contents: tables.Contents) -> None:
    for key, old, _ in tables.differences(contents, tables.read(table)):
        tables.write(table, key, old)
