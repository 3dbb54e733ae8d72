"""Finding out that a program is written for two passes, and so counts on what its recompute does.

It may load a block's weights in each pass, or take back in the recompute what the forward has put
aside. Restoring half of that is worse than touching none of it. So once a site has shown either,
its recomputes leave the program's data as it is, as torch's checkpoint does, and are still checked.
"""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from .._base.tensors import memory_key
from .._state import Forward, Loads, Replay, watch_for_overwrite
from .._torch.tensors import is_parameter


class Doubts:
    """The writes of a forward that was not watched. The site's next call shows what they were.

    There may be none before the backward. But if nothing has overwritten them by then, it does not
    matter, and if something has, they are taken for loads. The recompute's check bears that out.
    """

    def __init__(self, forward: Forward) -> None:
        self._is_load, self._names = forward.memory.is_load, [name for name, *_ in forward.doubts]
        self.held = set(filter(forward.holds, {memory_key(each) for _, each, _ in forward.doubts}))
        self._tests = [
            (name, watch_for_overwrite(tensor))
            for name, tensor, has_copy in forward.doubts
            if has_copy or memory_key(tensor) in self.held
        ]
        # Whether a region that keeps its activations may yet find that they are not enough.
        self.may_need_recompute = bool(self.held) or any(
            is_parameter(tensor) for _, tensor, _ in forward.doubts
        )

    def is_overwritten(self) -> bool:
        return any(self._is_load[name] is None and test() for name, test in self._tests)

    def were_loads(self) -> bool:
        return all(map(self._is_load.get, self._names))


def learn_from_forward(forward: Forward, loads: Loads) -> None:
    memory = forward.memory
    memory.is_in_doubt = False
    if not memory.streams_weights and loads.has_streamed(forward.holds):
        memory.streams_weights = memory.has_loads = True


def learn_from_recompute(replay: Replay, saved: Iterable[Tensor], doubts: Doubts | None) -> None:
    """Call this when the function has run. It raises if the attempt was one that rewinds."""
    if replay.loads is not None and not replay.streams_weights:
        held = {*map(memory_key, saved), *(() if doubts is None else doubts.held)}
        replay.streams_weights = replay.loads.has_streamed(held.__contains__)
    replay.has_taken_back = any(test() for test in replay.take_backs)
    if replay.has_taken_back and not replay.attempt.leaves and replay.can_retry:
        replay.must_step_back = True
        raise replay.site.error(
            "the recompute took something out of a container that the forward had added to",
            "the container was rewound",
            "use safecheckpoint.options(rewind=False)",
        )
