"""What the lists, dicts and objects in a closure or a global contain.

That is never rewound, since people count recomputes with them. But it is the most common reason
for a recompute to differ. So a digest of each is kept, with which an error can name the one that
has changed.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..digest import digest
from ..forward import Forward
from ..reach import Reach
from ..reach.found import Variable
from ..replay import Replay
from .kind import State


@dataclass(eq=False)
class NamedContents(State):
    is_data = False

    digests: Sequence[tuple[Variable, int, int]]  # each with its value's id, and its digest

    @classmethod
    def capture(cls, reach: Reach, forward: Forward) -> Iterable[State]:
        if not reach.variables or not (variables := reach.left_alone()):
            return ()
        return (cls([(v, id(v.read()), digest(v.read(), v.names)) for v in variables]),)

    def seal(self, forward: Forward) -> None:
        if forward.has_turned_a_flag and self._changed():
            forward.has_lasting_writes = True

    def rewind(self, replay: Replay) -> None:
        replay.suspect(self._changed)

    def _changed(self) -> list[str]:
        return [
            f"the {type(variable.read()).__name__} {variable.name!r} "
            + ("among its globals" if variable.is_global else "in its closure")
            for variable, identity, then in self.digests
            if (variable.is_assigned or id(variable.read()) == identity)
            and digest(variable.read(), variable.names) != then
        ]
