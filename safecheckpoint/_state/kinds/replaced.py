"""Large tensors that the forward replaces, such as the last attention map kept on a layer.

To rewind the attribute we must hold the old tensor, which the plain call would have freed. That is
needed if the forward read it, as with a KV cache, and is waste if it did not. So once a site is
known to replace one, each of its calls is watched, and lets go of what that call has not read.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..forward import Forward
from ..limits import is_small
from ..reach import Reach, Role
from ..reach.found import FoundTensor
from ..spy import Spy
from .kind import State


@dataclass(eq=False)
class Replaced(State):
    is_needed = False

    found: Sequence[FoundTensor]  # the large tensors that modules and objects own
    spy: Spy | None  # if the call is watched

    @classmethod
    def capture(cls, reach: Reach, forward: Forward) -> Iterable[State]:
        found = [
            each
            for each in reach.tensors.values()
            if each.frozen is not None and each.role is Role.OWNED and not is_small(each.tensor)
        ]
        if not found:
            return ()
        state = cls(found, None)
        if any(forward.memory.replaces.get(each.name) for each in found):
            state.spy = Spy({id(each.tensor) for each in found})
            forward.modes.append(state.spy)
        return (state,)

    def seal(self, forward: Forward) -> None:
        spy, replaces = self.spy, forward.memory.replaces
        for each in self.found:
            if not forward.has_replaced(each.tensor):
                continue
            replaces[each.name] = replaces.get(each.name, True) and not (spy and spy.was_blind)
            if each.frozen is not None and spy and not spy.may_have_read(id(each.tensor)):
                each.frozen.let_go()
