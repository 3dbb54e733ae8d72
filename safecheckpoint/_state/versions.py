"""The tensors in reach that have no copy: whether they were changed in place, and their flag."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

from torch import Tensor

from .._base.errors import Obstacle
from .._base.tensors import has_graph, version_witness
from .._torch.tensors import version_of
from .base import Replay, State
from .reach import Reach


class InputChanged(Exception):
    """An argument was changed in place after the forward."""


class Version(State):
    """One tensor. ``Values`` has one of these for each tensor that needs no gradient."""

    __slots__ = (
        "counter", "is_input", "is_owned", "name", "packed", "requires_grad", "tensor", "version",
    )  # fmt: skip

    def __init__(self, tensor: Tensor, name: str, reach: Reach) -> None:
        key = id(tensor)
        self.name, self.is_input, self.is_owned = name, key in reach.inputs, key in reach.owned
        self.packed = reach.packed.get(key)
        self.tensor = weakref.ref(tensor)
        self.requires_grad = tensor.requires_grad
        # None once the tensor is rewound from a copy, so that changes to it do not matter.
        self.version: int | None = version_of(tensor)
        # What counts its changes. After the forward, only an argument's is held.
        self.counter: Tensor | None = tensor

    @classmethod
    def capture(cls, reach: Reach) -> Iterable[State]:
        return [cls(t, name, reach) for t, name in reach.tensors.values() if t.requires_grad]

    def is_bumped(self) -> bool:
        counter = self.tensor() if self.counter is None else self.counter
        return counter is not None and version_of(counter) != self.version

    def requires_grad_now(self) -> bool:
        return self.counter is not None and self.counter.requires_grad

    def hand_over(self) -> None:
        """The tensor itself will be rewound, so the recompute must get it and not a stand-in."""
        self.version = self.counter = None
        if self.packed is not None:
            self.packed.original = self.tensor

    def seal(self) -> Obstacle | None:
        if self.is_bumped():
            return Obstacle(
                f"it changed an input in place ({self.name})",
                "use the out-of-place operator, such as inplace=False, or clone() the tensor first",
            )
        if not self.is_input:
            self.counter = None
        elif self.packed is not None and self.counter is not None:
            self.counter = version_witness(self.counter)
        return None

    def rewind(self, replay: Replay) -> None:
        if self.version is not None and self.is_bumped():
            if self.is_input:
                raise InputChanged(self.name)
            replay.causes.append(f"{self.name} was changed in place after the forward")
        if (tensor := self.tensor()) is None:
            return
        if tensor.requires_grad != self.requires_grad and not has_graph(tensor):
            replay.restores.append((tensor.requires_grad_, tensor.requires_grad))
            replay.changed("requires_grad")
            tensor.requires_grad_(self.requires_grad)
        if self.requires_grad:
            replay.tensors.append(tensor)
