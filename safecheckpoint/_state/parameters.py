"""The parameters of the modules in reach: their ``requires_grad``, and writes to them.

Parameters are too large to copy, so their values are never rewound. A region that writes to one
keeps its activations, and a write between the passes makes the check strict.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from operator import attrgetter

from torch import Tensor

from .._base.errors import Obstacle
from .._torch.tensors import version_of
from .base import Replay, State
from .reach import Reach
from .tree import ModuleTree
from .values import Fingerprint

_requires_grad = attrgetter("requires_grad")


class Parameters(State):
    """Those of one tree of modules."""

    __slots__ = ("fingerprints", "flags", "tree", "versions")

    def __init__(self, tree: ModuleTree) -> None:
        self.tree = tree
        self.flags = bytes(map(_requires_grad, tree.parameters))
        self.versions = tuple(map(version_of, tree.parameters))
        # A frozen parameter is often a buffer in disguise, such as a codebook updated via .data.
        self.fingerprints: Sequence[Fingerprint] = ()
        if 0 in self.flags:
            self.fingerprints = [Fingerprint(p) for p in tree.parameters if not p.requires_grad]

    @classmethod
    def capture(cls, reach: Reach) -> Iterable[State]:
        return [cls(tree) for tree, _ in reach.trees if tree.parameters]

    def seal(self) -> Obstacle | None:
        written = self._first_written()
        if self.fingerprints:
            fingerprints, self.fingerprints = self.fingerprints, ()
            written = next((f.tensor for f in fingerprints if f.has_changed()), written)
        if written is None:
            return None
        return Obstacle(
            f"it changed the parameter {self._name(written)} in place",
            "update the parameter outside the region, or make it a buffer",
        )

    def rewind(self, replay: Replay) -> None:
        if (written := self._first_written()) is not None:
            replay.causes.append(
                f"the parameter {self._name(written)} was modified by an inplace operation "
                "between the forward and the backward, such as optimizer.step()"
            )
        today = bytes(map(_requires_grad, self.tree.parameters))
        replay.restores.append((self._set_flags, today))
        if today != self.flags:
            replay.changed("requires_grad")
            self._set_flags(self.flags)

    def _first_written(self) -> Tensor | None:
        versions = tuple(map(version_of, self.tree.parameters))
        if versions == self.versions:
            return None
        triples = zip(self.tree.parameters, versions, self.versions, strict=True)
        return next(parameter for parameter, now, then in triples if now != then)

    def _set_flags(self, flags: bytes) -> None:
        if bytes(map(_requires_grad, self.tree.parameters)) != flags:
            for parameter, flag in zip(self.tree.parameters, flags, strict=True):
                parameter.requires_grad = bool(flag)

    def _name(self, parameter: Tensor) -> str:
        for module in self.tree.modules:
            for key, value in module.named_parameters(recurse=False):
                if value is parameter:
                    return f"{type(module).__name__}.{key}"
        return f"of shape {tuple(parameter.shape)}"
