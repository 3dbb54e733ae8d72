"""Parameters that a recompute would write a second time.

No version counter shows a write through ``.data``. Such a write is usually behind a flag, as in
``if not self.ready``, and rewinding the flag would repeat it. So whenever a flag is rewound, the
parameters in use, and the large tensors that have no copy, are copied for the length of the
recompute. If one changes, it is put back and the attempt fails. A later attempt leaves the flag.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import accumulate
from operator import attrgetter

from torch import Tensor

from .._base.samples import as_tensor
from .._base.tensors import is_capturing, readable, safely_readable
from .limits import GUARDED_BYTES, MAX_COPY_BYTES, size_of
from .replay import Leaves, Replay
from .watch import Watch

_form = attrgetter("shape", "device")


class Guard:
    def __init__(self, replay: Replay) -> None:
        """Make it when everything has been rewound."""
        names: dict[Tensor, Callable[[Tensor], str]] = {}
        for weights, name_of in replay.weights:
            names.update(dict.fromkeys(weights, name_of))
        can_wait = not is_capturing()
        self._replay, self._names = replay, names
        self._weights = sorted((each for each in names if can_wait or each.is_cpu), key=size_of)
        # Each alias stays with the old values if the weight is given other data.
        self._memory = [None if (d := readable(w)) is None else d.data for w in self._weights]
        # Copying much for every counter would be slow, and an accelerator has little room to spare.
        # So past a limit weights are only sampled, unless set-up is likely. They then go to
        # the CPU.
        totals = list(accumulate(map(size_of, self._weights)))
        room = math.inf if replay.has_switches else MAX_COPY_BYTES if replay.is_trial else 0
        fitting = range(sum(total <= GUARDED_BYTES for total in totals))
        self._whole = range(sum(total <= max(room, GUARDED_BYTES) for total in totals))
        moved = {n for n in self._whole if n not in fitting or self._weights[n].is_cpu}
        self._watch = Watch(self._weights, fitting, moved)
        self._forms = list(map(_form, self._weights))
        replay.undo_if_failed(self._put_back)
        replay.after_run(self._object_to_a_write)

    def _written(self) -> list[int]:
        self._watch.end()
        return [n for n in self._watch.changed() if not self._replay.is_loaded(self._weights[n])]

    def _object_to_a_write(self) -> None:
        replay = self._replay
        is_rewound = replay.attempt.leaves is not Leaves.ALL
        if is_rewound and replay.can_retry and list(map(_form, self._weights)) != self._forms:
            replay.must_step_back = True
            raise replay.site.error(
                "the recompute loaded a weight", "a flag was rewound", "use options(rewind=False)"
            )
        if not (written := self._written()):
            return
        weight = self._weights[written[-1]]
        problem = f"the recompute wrote to {self._names[weight](weight)} through .data"
        fix = "update it outside the region, or make it a buffer of at most 1 MiB"
        replay.must_step_back = is_rewound
        if written[-1] not in self._whole:
            raise replay.site.error(
                problem, "a flag was rewound, and it was too large to copy", fix
            )
        if is_rewound:
            raise replay.site.error(problem, "a flag was rewound (it has been put back)", fix)
        # No flag is to blame, so torch's checkpoint would repeat it too.
        self._put_back()
        replay.warn(f"{problem} again, which has been taken back. To be safe, {fix}")

    def _put_back(self) -> None:
        for position in filter(self._whole.__contains__, self._written()):
            data, memory = readable(self._weights[position]), self._memory[position]
            if data is not None and memory is not None and safely_readable(memory) is not None:
                data.data = memory
                memory.copy_(as_tensor(self._watch.before.on_cpu[position]).view(memory.shape))
