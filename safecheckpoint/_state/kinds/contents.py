"""What the lists, dicts and objects in a closure or a global contain.

That is never rewound, since people count recomputes with them. But it is the most common reason
for a recompute to differ. So a digest of each is kept, with which an error can name the one that
has changed.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import CellType

from torch import Tensor

from ..._base.objects import is_a
from ..._torch.tensors import version_of
from ..entries import Attributes, length_of
from ..interface import Forward, Replay, State
from ..limits import MAX_ITEMS, MAX_NAMED_TENSORS
from ..walk import Reach
from ..walk.reach import Variable
from ..walk.search import CONTAINERS, is_plain, items_of
from ..walk.tree import selection

_BY_VALUE = frozenset({bool, int, float, str})  # An id would not do: a new float may reuse it.
_MOST_CONTAINERS = 16  # behind one variable


@dataclass(eq=False)
class NamedContents(State):
    is_data = False

    digests: Sequence[tuple[Variable, int, int]]  # each with its value's id, and its digest

    @classmethod
    def capture(cls, reach: Reach, forward: Forward) -> Iterable[State]:
        if not reach.named:
            return ()
        digests = [(each, id(each.read()), _digest(each)) for each in reach.named]
        return (cls(digests),)

    def seal(self, forward: Forward) -> None:
        if forward.has_turned_a_flag and self._changed():
            forward.has_lasting_writes = True

    def rewind(self, replay: Replay) -> None:
        replay.suspect(self._changed)

    def _changed(self) -> list[str]:
        return [
            _describe(variable)
            for variable, identity, digest in self.digests
            if (variable.is_assigned or id(variable.read()) == identity)
            and _digest(variable) != digest
        ]


def _describe(variable: Variable) -> str:
    where = "in its closure" if is_a(variable.home, CellType) else "among its globals"
    return f"the {type(variable.read()).__name__} {variable.name!r} {where}"


def _digest(variable: Variable) -> int:
    queue: list[object] = [variable.read()]
    parts: list[object] = [_mark(queue[0])]
    for position, value in enumerate(queue):
        if position == _MOST_CONTAINERS:
            break
        if is_a(value, (tuple, *CONTAINERS)):
            parts.append(length := length_of(value))
            items = list(items_of(value)) if length <= MAX_ITEMS else []
        elif is_plain(type(value)):
            # Of the variable's own object, only what the code takes from it can matter.
            selects = selection(value, None if position else variable.names)
            items = list(Attributes(value, selects).read().values())
        else:
            continue
        parts += map(_mark, items)
        if len(items) > MAX_NAMED_TENSORS:  # Fewer are rewound themselves.
            parts += [version_of(t) for t in items if type(t) is Tensor and not t.is_inference()]
        queue += [item for item in items if type(item) not in _BY_VALUE]
    return hash(tuple(parts))


def _mark(value: object) -> object:
    return value if type(value) in _BY_VALUE else id(value)
