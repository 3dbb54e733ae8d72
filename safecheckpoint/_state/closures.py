"""The variables that a function closes over, such as the layer of a loop that has moved on.

A variable that the region assigns itself is left alone, and so are the contents of the lists and
dicts in a closure: people count recomputes with them.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from types import CellType
from typing import Any

from torch import Tensor

from .._base.tensors import has_graph, owner_of, tensors_in
from .._torch.engine import next_sequence_number, sequence_number
from .base import Replay, State
from .frozen import MISSING, FrozenTensor, thaw
from .reach import Reach


class Closures(State):
    __slots__ = ("cells", "first_node")

    def __init__(self, reach: Reach) -> None:
        self.first_node = next_sequence_number()
        self.cells = [
            (name, cell, cell.cell_contents)
            for name, cell in reach.cells
            if id(cell) not in reach.assigned_cells
        ]

    @classmethod
    def capture(cls, reach: Reach) -> Iterable[State]:
        return (cls(reach),) if reach.cells else ()

    def seal(self) -> None:
        self.cells = [
            (name, cell, _without_graph(value))
            for name, cell, value in self.cells
            if _read(cell) is value and not self._collects_outputs(value)
        ]

    def _collects_outputs(self, value: Any) -> bool:
        """Holding a list of this region's results would close a cycle through the graph."""
        return isinstance(value, (list, dict)) and any(
            sequence_number(owner.grad_fn) >= self.first_node
            for owner in map(owner_of, tensors_in(value))
            if owner.grad_fn is not None
        )

    def rewind(self, replay: Replay) -> None:
        for name, cell, frozen in self.cells:
            today = _read(cell)
            if today is not frozen and today is not (then := thaw(frozen, today, replay, name)):
                replay.restores.append((functools.partial(_write, cell), today))
                replay.changed(f"closure variable {name!r}")
                _write(cell, then)


def _without_graph(value: Any) -> Any:
    if isinstance(value, Tensor) and has_graph(value):
        return FrozenTensor.detached(value)
    return value


def _read(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable was deleted
        return MISSING


def _write(cell: CellType, value: Any) -> None:
    if value is MISSING:
        del cell.cell_contents
    else:
        cell.cell_contents = value
