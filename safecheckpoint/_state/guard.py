"""Parameters that a recompute would write a second time.

No version counter shows a write through ``.data``. Such a write is usually behind a flag, as in
``if not self.ready``, and rewinding the flag would repeat it. So whenever a flag is rewound, the
parameters in use, and the large tensors that have no copy, are copied for the length of the
recompute. If one changes, it is put back and the attempt fails. A later attempt leaves the flag.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate

from torch import Tensor

from .._base.samples import as_tensor
from .._base.tensors import is_capturing, readable, safely_readable
from .interface import Replay
from .limits import GUARDED_BYTES, size_of
from .watch import Watch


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
        # An accelerator has little room to spare. Past that, weights are only sampled, unless the
        # call is on trial and can afford their way to the CPU.
        totals = accumulate(0 if each.is_cpu else size_of(each) for each in self._weights)
        fitting = range(sum(total <= GUARDED_BYTES for total in totals))
        moved = {
            position
            for position, weight in enumerate(self._weights)
            if weight.is_cpu or (replay.is_trial and position not in fitting)
        }
        self._whole = moved.union(fitting)
        self._watch = Watch(self._weights, fitting, moved)
        replay.undo_if_failed(self._put_back)
        replay.after_run(self._object_to_a_write)

    def _written(self) -> list[int]:
        self._watch.end()
        return self._watch.changed()

    def _object_to_a_write(self) -> None:
        if not (written := self._written()):
            return
        weight, self._replay.has_repeated_a_write = self._weights[written[-1]], True
        fate = "has been put back" if self._whole.issuperset(written) else "was too large to copy"
        raise self._replay.site.error(
            f"the recompute wrote to {self._names[weight](weight)}, which {fate}",
            "the function changes that tensor through .data",
            "update it outside the region, or make it a buffer of at most 1 MiB",
        )

    def _put_back(self) -> None:
        for position in self._whole.intersection(self._written()):
            data, memory = readable(self._weights[position]), self._memory[position]
            if data is not None and memory is not None and safely_readable(memory) is not None:
                data.data = memory
                memory.copy_(as_tensor(self._watch.before.on_cpu[position]).view(memory.shape))
