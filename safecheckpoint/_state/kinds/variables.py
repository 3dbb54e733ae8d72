"""The closure variables and the globals that a function reads, such as a loop's current layer.

Only the binding is rewound. A variable that the region assigns itself is left alone, and so are the
contents of the lists and dicts that these variables hold: people count recomputes with them.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Sequence, Sized
from dataclasses import dataclass

from torch import Tensor

from ..._base.objects import is_a
from ..._base.parts import length_of
from ..._base.tensors import has_graph, owner_of, tensors_in
from ..._torch.engine import sequence_number
from ..forward import Forward
from ..limits import ATOMS
from ..reach import Reach
from ..reach.found import Variable
from ..reach.frozen import FrozenTensor, thaw
from ..reach.opaque import Opaque, holds_graph
from ..replay import Replay
from .kind import State

_LONGEST_SEARCH = 64  # items of a list or a dict


@dataclass(eq=False)
class Variables(State):
    bindings: list[tuple[Variable, object]]  # each with its value before the forward
    lengths: dict[int, int]  # of the lists and dicts among those values, by id; until the seal

    @property
    def resources(self) -> Sequence[Hashable]:  # type: ignore[override]
        return [_key(variable) for variable, _ in self.bindings]

    @classmethod
    def capture(cls, reach: Reach, forward: Forward) -> Iterable[State]:
        if not reach.variables:
            return ()
        assigned = {_key(variable) for variable in reach.variables if variable.is_assigned}
        unique = {_key(variable): variable for variable in reach.variables}
        bindings = [(each, each.read()) for key, each in unique.items() if key not in assigned]
        lengths = {id(v): length_of(v) for _, v in bindings if is_a(v, (list, dict))}
        return (cls(bindings, lengths),)

    def seal(self, forward: Forward) -> None:
        lengths, self.lengths = self.lengths, {}
        self.bindings = [
            (variable, _without_graph(value))
            for variable, value in self.bindings
            if variable.read() is value
            and not (id(value) in lengths and _collects(value, lengths[id(value)], forward))  # type: ignore[arg-type]
        ]

    def rewind(self, replay: Replay) -> None:
        for variable, frozen in self.bindings:
            today = variable.read()
            if today is frozen or today is (then := thaw(frozen, today, replay, variable.name)):
                continue
            if type(then) in ATOMS:  # It may be a flag, unlike a layer or an activation.
                replay.rewound_value(then)
                if not replay.attempt.rewinds(is_written=False):
                    continue
            replay.undo(functools.partial(variable.write, today))
            kind = "global" if variable.is_global else "closure variable"
            replay.occupy(_key(variable), f"{kind} {variable.name!r}")
            variable.write(then)


def _without_graph(value: object) -> object:
    if is_a(value, Tensor):
        return FrozenTensor.held(value) if has_graph(value) else value
    # Only what can be held weakly is sure to be known again, and so to be left alone.
    if type(value) in ATOMS or not type(value).__weakrefoffset__ or not holds_graph(value):
        return value
    (opaque := Opaque(value)).strip()
    return opaque


def _key(variable: Variable) -> tuple[int, str]:
    return id(variable.home), variable.name


def _collects(container: Sized, length: int, forward: Forward) -> bool:
    """Holding a list of this region's results would close a cycle through the graph."""
    if length_of(container) > _LONGEST_SEARCH:
        return length_of(container) != length
    nodes = (owner_of(tensor).grad_fn for tensor in tensors_in(container))
    return any(node is not None and sequence_number(node) >= forward.first_node for node in nodes)
