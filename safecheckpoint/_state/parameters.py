"""The parameters of the modules in reach: their ``requires_grad``, and writes to them.

Parameters are too large to copy, so their values are never rewound. A region that writes to one
keeps its activations, and a write between the passes makes the check strict.
"""

from __future__ import annotations

from operator import attrgetter

from torch import Tensor

from .. import _torch
from .._errors import Obstacle
from .base import Replay, State
from .reach import Reach
from .tree import ModuleTree
from .values import Fingerprint

_requires_grad = attrgetter("requires_grad")


class Parameters(State):
    __slots__ = ("fingerprints", "flags", "tensors", "trees", "versions")

    def __init__(self, reach: Reach) -> None:
        self.trees = [tree for tree, _ in reach.trees]
        if len(self.trees) == 1:
            self.tensors = self.trees[0].parameters
        else:
            self.tensors = [tensor for tree in self.trees for tensor in tree.parameters]
        self.flags = bytes(map(_requires_grad, self.tensors))
        self.versions = list(map(_torch.version_of, self.tensors))
        # A frozen parameter is often a buffer in disguise, such as a codebook updated via .data.
        self.fingerprints: list[Fingerprint] = []
        if not all(self.flags):
            self.fingerprints = [Fingerprint(t) for t in self.tensors if not t.requires_grad]

    def seal(self) -> Obstacle | None:
        fingerprints, self.fingerprints = self.fingerprints, []
        written = self._written() + [f.tensor for f in fingerprints if f.has_changed()]
        if not written:
            return None
        return Obstacle(
            f"it changed the parameter {_name(written[0], self.trees)} in place",
            "update the parameter outside the region, or make it a buffer",
        )

    def rewind(self, replay: Replay) -> None:
        if written := self._written():
            name = _name(written[0], self.trees)
            replay.causes.append(
                f"the parameter {name} was modified by an inplace operation between the forward "
                "and the backward, such as optimizer.step()"
            )
        today = bytes(map(_requires_grad, self.tensors))
        replay.on_restore(self._set_flags, today)
        if today != self.flags:
            replay.changed("requires_grad")
            self._set_flags(self.flags)

    def _written(self) -> list[Tensor]:
        versions = list(map(_torch.version_of, self.tensors))
        if versions == self.versions:
            return []
        pairs = zip(self.tensors, versions, self.versions, strict=True)
        return [tensor for tensor, now, then in pairs if now != then]

    def _set_flags(self, flags: bytes) -> None:
        if bytes(map(_requires_grad, self.tensors)) != flags:
            for tensor, flag in zip(self.tensors, flags, strict=True):
                tensor.requires_grad = bool(flag)


def _name(parameter: Tensor, trees: list[ModuleTree]) -> str:
    for module in (module for tree in trees for module in tree.modules):
        for key, value in module.named_parameters(recurse=False):
            if value is parameter:
                return f"{type(module).__name__}.{key}"
    return f"of shape {tuple(parameter.shape)}"
