"""Finding out that a program is written for two passes, and so counts on what its recompute does.

It may load a block's weights in each pass, or take back in the recompute what the forward has put
aside. Restoring half of that is worse than touching none of it. So once a site has shown either,
its recomputes leave the program's data as it is, as torch's checkpoint does, and are still checked.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from torch import Tensor

from .._base.site_memory import SiteMemory
from .._base.tensors import memory_key
from .._state import Forward, Loads, Replay, watch_for_overwrite
from .._torch.tensors import is_parameter

_MOST_COUNTED = 1024  # storages


class Doubts:
    """A forward's writes that are loads, or may be: a site's first is made unwatched.

    Most loads are harmless, like the reset of a buffer. It is a slot for weights only if the graph
    reads it, and something else has been loaded into it by the time of the backward.
    """

    def __init__(self, forward: Forward) -> None:
        self._memory, self._names = forward.memory, [name for name, _ in forward.doubts]
        written = {memory_key(tensor): (name, tensor) for name, tensor in forward.doubts}
        self._written = set(written)
        self.held = forward.held_memory().intersection(written)
        self._tests = [(written[key][0], self._test_for(key, written[key][1])) for key in self.held]
        # Whether a region that keeps its activations may yet find that they are not enough.
        self.may_need_recompute = bool(self.held) or any(is_parameter(t) for _, t in forward.doubts)

    def _test_for(self, key: int, tensor: Tensor) -> Callable[[], bool]:
        is_overwritten, counts = watch_for_overwrite(tensor), self._memory.load_counts
        count = counts[key]
        return is_overwritten if tensor.is_cpu else lambda: is_overwritten() or counts[key] > count

    def includes(self, tensor: Tensor) -> bool:
        return memory_key(tensor) in self._written

    def is_overwritten(self) -> bool:
        return any(self._memory.is_load[name] is not False and test() for name, test in self._tests)

    def were_loads(self) -> bool:
        return all(map(self._memory.is_load.get, self._names))


def learn_from_forward(memory: SiteMemory, loads: Loads) -> None:
    memory.is_in_doubt = False
    memory.streams_weights |= loads.has_streamed()
    if len(memory.load_counts) > _MOST_COUNTED:
        memory.load_counts.clear()
    memory.load_counts.update(loads.loaded())


def learn_from_recompute(replay: Replay, saved: Iterable[Tensor], doubts: Doubts | None) -> None:
    """Call this when the function has run. It raises if the attempt was one that rewinds."""
    if replay.loads is not None and not replay.streams_weights:
        held = {*map(memory_key, saved), *(() if doubts is None else doubts.held)}
        replay.streams_weights = replay.loads.may_have_streamed(held)
    replay.has_taken_back = any(test() for test in replay.take_backs)
    if replay.has_taken_back and not replay.attempt.leaves and replay.can_retry:
        replay.must_step_back = True
        raise replay.site.error(
            "the recompute took something out of a container that the forward had added to",
            "the container was rewound",
            "use safecheckpoint.options(rewind=False)",
        )
