"""Hooks that the recompute registers on the modules and tensors in reach.

The forward has registered them already, or would have removed them after the point at which the
recompute stops. Left in place, a gradient hook would be applied twice, so they are removed again.
But where the recompute has replaced a hook, the new one stays, since the user's handle is for that.
A hook that was removed is never put back: it may write to a file that is closed by now.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..._torch.modules import hook_tables
from ..._torch.tensors import tensor_hook_tables
from ..forward import Forward
from ..reach import Reach
from ..replay import Replay
from .kind import State

_Table = dict[int, object]  # hooks by their ids, which only ever grow


@dataclass(eq=False)
class Hooks(State):
    is_data = False

    first_id: int  # the id that the forward's first hook gets
    modules: Sequence[nn.Module]
    reach: Reach | None  # until the forward ends
    tensors: Sequence[weakref.ref[Tensor]] = ()  # then, the differentiable ones in it

    @classmethod
    def capture(cls, reach: Reach, forward: Forward) -> Iterable[State]:
        return (cls(RemovableHandle.next_id, forward.modules, reach),)

    def seal(self, forward: Forward) -> None:
        self.is_needed = RemovableHandle.next_id != self.first_id
        if self.is_needed:
            self._find_tensors()
        self.reach = None

    def _find_tensors(self) -> None:
        if self.reach is not None:
            tensors = [found.tensor for found in self.reach.tensors.values()]
            self.tensors = [
                weakref.ref(t) for t in (*tensors, *self.reach.parameters()) if t.requires_grad
            ]

    def rewind(self, replay: Replay) -> None:
        self._find_tensors()
        today = [(table, len(table)) for table in self._tables()]
        replay.undo(functools.partial(self._remove_new, RemovableHandle.next_id, today))
        # Stopping between a removal and the registration that follows it would lose the hook.
        replay.watch(lambda: any(len(table) < size for table, size in today), lambda: None)

    def _tables(self) -> list[_Table]:
        """The tables that hold any hook."""
        tensors = [tensor for reference in self.tensors if (tensor := reference()) is not None]
        tables = [table for tensor in tensors for table in tensor_hook_tables(tensor) if table]
        return tables + [table for module in self.modules for table in hook_tables(module) if table]

    def _remove_new(self, first_id: int, today: list[tuple[_Table, int]]) -> None:
        if RemovableHandle.next_id == first_id:
            return
        sizes = {id(table): size for table, size in today}
        for table in self._tables():
            new = [key for key in table if isinstance(key, int) and key >= first_id]
            for key in new[: max(len(table) - sizes.get(id(table), 0), 0)]:
                del table[key]
