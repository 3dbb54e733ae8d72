"""Hooks that the recompute registers on the modules and tensors in reach.

The forward has registered them already, or would have removed them after the point at which the
recompute stops. Left in place, a gradient hook would be applied twice. A hook that was removed is
never put back: it may write to a file that is closed by now.
"""

from __future__ import annotations

import weakref

from torch.utils.hooks import RemovableHandle

from .. import _torch
from .base import Replay, State
from .reach import Reach


class Hooks(State):
    __slots__ = ("tensors", "trees")

    def __init__(self, reach: Reach) -> None:
        self.trees = [tree for tree, _ in reach.trees]
        self.tensors = [
            weakref.ref(tensor)
            for group in (reach.inputs, reach.owned, reach.named)
            for tensor, _ in group.values()
            if tensor.requires_grad
        ]

    def rewind(self, replay: Replay) -> None:
        replay.on_restore(self._remove_since, RemovableHandle.next_id)

    def _remove_since(self, first_id: int) -> None:
        if RemovableHandle.next_id == first_id:
            return
        tensors = [tensor for reference in self.tensors if (tensor := reference()) is not None]
        tensors += [tensor for tree in self.trees for tensor in tree.parameters]
        tables = [table for tensor in tensors if (table := _torch.tensor_hooks(tensor))]
        for tree in self.trees:
            tables += [table for module in tree.modules for table in _torch.hook_tables(module)]
        for table in tables:
            for key in [key for key in table if isinstance(key, int) and key >= first_id]:
                del table[key]
