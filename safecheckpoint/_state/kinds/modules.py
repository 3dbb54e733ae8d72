"""The modules in reach. Usually a block's reading is unchanged, and there is nothing more to do.

One that differs is decoded by ``attributes.py``, ``parameters.py`` and ``buffers.py``. In a large
model, ``others.py`` looks after the blocks that the call did not use.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..._base.errors import Obstacle
from ..._torch.modules import forward_pre_hooks
from ..blocks.step import Step
from ..blocks.visit import Seen, Visit
from ..forward import Forward
from ..reach import Reach
from ..replay import Replay
from .attributes import ModuleAttributes, SwapWatch
from .buffers import Buffers
from .kind import State
from .others import look_after_others, put_back
from .parameters import Parameters

_UNEXPECTED = Obstacle(
    "it used another block than in earlier steps, and changed something there that had no copy",
    "do nothing: later calls will copy it",
    can_repeat=True,
)


@dataclass(eq=False)
class Modules(State):
    """One model."""

    visit: Visit
    swaps: SwapWatch | None  # if anything might swap its weights
    # The blocks that the forward used, each with its kinds if it had to be decoded.
    used: Sequence[tuple[Seen, Sequence[State]]] | None = None

    @classmethod
    def capture(cls, reach: Reach, forward: Forward) -> Iterable[State]:
        return [cls._of(visit, forward) for visit in reach.visits]

    @classmethod
    def _of(cls, visit: Visit, forward: Forward) -> Modules:
        for seen in visit.blocks.values():
            forward.modules += seen.reading.modules
            if forward.accelerator and 0 in seen.reading.flags:
                frozen = [p for p in seen.reading.parameters if not (p.requires_grad or p.is_cpu)]
                forward.uncopied += [("a frozen parameter", parameter) for parameter in frozen]
        # Only hooks and distributed wrappers swap weights back and forth.
        if not (forward.is_distributed or any(map(forward_pre_hooks, forward.modules))):
            return cls(visit, None)
        forward.at_each_save.append(swaps := SwapWatch(s.reading for s in visit.blocks.values()))
        return cls(visit, swaps)

    def seal(self, forward: Forward) -> Obstacle | None:
        blocks, step = self.visit.blocks, self.visit.step
        obstacle, numbers = (None, [0]) if step is None else self._find_used(step, forward)
        self.used = used = []
        for seen in map(blocks.__getitem__, numbers):
            kinds = () if self._is_quiet(seen) and not seen.has_changed() else self._decode(seen)
            for kind in kinds:
                found = kind.seal(forward)
                obstacle = obstacle or found
            used.append((seen, kinds))
        for seen in blocks.values():
            seen.live = None
        if self.swaps is not None:
            self.swaps.stop()
        return obstacle

    def _find_used(self, step: Step, forward: Forward) -> tuple[Obstacle | None, Iterable[int]]:
        blocks, obstacle = self.visit.blocks, None
        focus = set(blocks)
        used, changed = self.visit.find_used(forward.weights_used)
        for number in used - focus:
            forward.modules += blocks[number].reading.modules
            if number in changed:
                forward.may_have_written()  # Its reading may be older than the call.
                forward.has_flags = True
        for number in step.digests.keys() & blocks.keys():
            before, step.digests[number] = step.digests[number], step.digest_of(number)
            if number not in focus and step.digests[number] != before:
                obstacle = _UNEXPECTED
                step.habits.changing.add(number)
        for number in changed:
            step.note_written(number)
        return obstacle, sorted(used)

    def _is_quiet(self, seen: Seen) -> bool:
        """Whether its reading alone would show any change."""
        is_swapped = self.swaps is not None and self.swaps.swapped
        return not (seen.frozen or is_swapped) and seen.reading.is_certain()

    def _decode(self, seen: Seen, is_sealed: bool = True) -> Sequence[State]:
        reading = seen.reading
        return Buffers(reading, is_sealed), ModuleAttributes(seen, self.swaps), Parameters(reading)

    def rewind(self, replay: Replay) -> None:
        visit, used = self.visit, self.used
        if used is None:  # The forward has not ended, so it may use any block.
            used = [(seen, self._decode(seen, is_sealed=False)) for seen in visit.blocks.values()]
        if visit.step is not None:
            look_after_others(visit, [seen for seen, _ in used], self.used is not None, replay)
        for seen, kinds in used:
            reading = seen.reading
            replay.weights.append((reading.parameters, reading.name_of))
            if kinds or not (reading.is_in_place() and reading.has_same_versions()):
                for kind in kinds or self._decode(seen):
                    kind.rewind(replay)
            else:
                replay.watch(reading.has_strayed, functools.partial(put_back, reading, replay.site))
