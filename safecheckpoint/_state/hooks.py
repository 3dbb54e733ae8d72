"""Hooks that a recompute registers on the modules and tensors in reach.

The forward has registered them already, or would have removed them after the point at which the
recompute stops. Left in place, a gradient hook would be applied twice, so they are removed again.
But where the recompute has replaced a hook, the new one stays, since the user's handle is for that.
A hook that was removed is never put back: it may write to a file that is closed by now.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .._torch.modules import hook_tables
from .._torch.tensors import tensor_hook_tables

_Table = dict[int, object]  # hooks by their ids, which only ever grow


def next_hook_id() -> int:
    return RemovableHandle.next_id


class Hooks:
    """The hooks of some modules and tensors, at one moment."""

    def __init__(self, modules: Sequence[nn.Module], tensors: Sequence[Tensor]) -> None:
        self._modules, self._tensors, self._first_id = modules, tensors, next_hook_id()
        self._sizes = {id(table): (table, len(table)) for table in self._tables()}

    def _tables(self) -> list[_Table]:
        """The hook tables that are not empty."""
        tables = (*map(tensor_hook_tables, self._tensors), *map(hook_tables, self._modules))
        return [table for each in tables for table in each if table]

    def are_fewer(self) -> bool:
        """Whether a hook was removed. Stopping before it is registered again would lose it."""
        return any(len(table) < size for table, size in self._sizes.values())

    def remove_new(self) -> None:
        for table in self._tables() if next_hook_id() != self._first_id else ():
            _, size = self._sizes.get(id(table), (table, 0))
            new = [key for key in table if isinstance(key, int) and key >= self._first_id]
            for key in new[: max(len(table) - size, 0)]:
                del table[key]
