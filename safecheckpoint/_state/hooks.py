"""Hooks that the recompute registers on the modules and tensors in reach.

The forward has registered them already, or would have removed them after the point at which the
recompute stops. Left in place, a gradient hook would be applied twice. A hook that was removed is
never put back: it may write to a file that is closed by now.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .._torch.modules import hook_tables
from .._torch.tensors import tensor_hooks
from .base import Replay, State
from .reach import Reach
from .tree import ModuleTree


class Hooks(State):
    """Hook ids only grow, so the recompute's own are known without recording anything."""

    __slots__ = ()

    @classmethod
    def capture(cls, reach: Reach) -> Iterable[State]:
        return _ONLY

    def rewind(self, replay: Replay) -> None:
        replay.restores.append(
            (_remove_new, (RemovableHandle.next_id, replay.trees, replay.tensors))
        )


_ONLY = (Hooks(),)


def _remove_new(since: tuple[int, Sequence[ModuleTree], list[Tensor]]) -> None:
    first_id, trees, tensors = since
    if RemovableHandle.next_id == first_id:
        return
    tensors = tensors + [tensor for tree in trees for tensor in tree.parameters]
    tables = [table for tensor in tensors if (table := tensor_hooks(tensor))]
    for tree in trees:
        tables += [table for module in tree.modules for table in hook_tables(module)]
    for table in tables:
        for key in [key for key in table if isinstance(key, int) and key >= first_id]:
            del table[key]
