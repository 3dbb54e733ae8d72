"""Tensors on an accelerator that have no copy, and that the forward may write through ``.data``.

On the CPU such a write is seen as soon as the forward ends. Here that would mean a wait for the
device, which only a site's first call and a site that is known to write can afford. Any other
call's samples are compared when its backward ends. It is then too late for anything but a warning.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor

from ..._base.errors import Obstacle, Site, warn_once
from ..._base.site_memory import SiteMemory
from ..._base.tensors import is_capturing
from ..._torch.engine import current_backward_id
from ..forward import Forward
from ..limits import MAX_WATCHED, size_of
from ..reach import Reach
from ..replay import Replay
from ..watch import Watch
from .kind import State


@dataclass(eq=False)
class UnseenWrites(State):
    is_data = False

    names: Sequence[str]
    tensors: Sequence[Tensor]  # until the forward ends
    watch: Watch
    memory: SiteMemory
    is_wanted_now: bool  # whether the samples are compared when the forward ends

    @classmethod
    def capture(cls, reach: Reach, forward: Forward) -> Iterable[State]:
        # Where weights are streamed, a wait for the device would hold up the next block's load.
        if not forward.uncopied or forward.memory.streams_weights or is_capturing():
            return ()
        found = sorted(forward.uncopied, key=lambda each: size_of(each[1]))[:MAX_WATCHED]
        names, tensors = zip(*found, strict=True)
        is_wanted_now = any(forward.memory.is_written.get(name, True) for name in names)
        return (cls(names, tensors, Watch(tensors), forward.memory, is_wanted_now),)

    def seal(self, forward: Forward) -> Obstacle | None:
        tensors, self.tensors = self.tensors, ()
        self.watch.end()
        if forward.loads is not None:
            pairs = zip(self.names, tensors, strict=True)
            loaded = [forward.is_load(*pair) for pair in pairs if forward.loads.is_loaded(pair[1])]
            self.is_needed = not loaded
        if not (self.is_wanted_now and self.is_needed):
            return None
        self.is_needed = False
        for name in self.names:
            self.memory.is_written.setdefault(name, False)
        if (written := self._learn(changed := self.watch.changed())) is None:
            return None
        forward.is_load(written, tensors[changed[0]])
        return Obstacle(
            f"it changed {written} through .data, and had no copy of it",
            "make it a buffer, which later calls will copy, or update it outside the region",
            can_repeat=True,
        )

    def rewind(self, replay: Replay) -> None:
        if current_backward_id() != -1:
            self.watch.report_after_backward(functools.partial(self._warn, replay.site))

    def _learn(self, changed: list[int]) -> str | None:
        self.memory.is_written.update({self.names[position]: True for position in changed})
        return self.names[changed[0]] if changed else None

    def _warn(self, site: Site, changed: list[int]) -> None:
        if (name := self._learn(changed)) is not None:
            message = (
                f"{site}, has begun to change {name} through .data. That was seen too late, so "
                "this step's recompute may have repeated it. Later calls will be watched in time."
            )
            warn_once(site, f"unseen write to {name}", message)
