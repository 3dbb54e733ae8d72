"""Writes through ``.data`` on an accelerator, which no version counter shows.

Only the values show such a write, and reading them synchronises. So a call site synchronises in its
first step, and from then on only if it has been seen to write through ``.data``. Any other call's
samples are compared when its backward ends, too late for anything but a warning.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from .._base.deferred import check_at_end
from .._base.errors import Site, warn_once
from .._base.samples import Samples, move_to_cpu
from .._base.site_memory import SiteMemory
from .._state import Record
from .._state.change import OWNED, VALUES, Change, Changes
from .._state.names import Names
from .._state.tensors import Values
from .._torch.tensors import is_parameter
from .writes import Writes, values_in

# The samples from before and after the forward. For each key: a tensor's id, and if it is a weight.
_Pending = tuple[Samples, Samples, dict[int, tuple[int, bool]]]


def as_changes(writes: Writes, record: Record) -> Changes:
    """The forward's writes, as changes: assuming that they still differ avoids a sync."""
    statistics = record.statistics()  # Statistics are rewound in any case.
    return {
        entry: Change(tensor, VALUES, clone, clone, OWNED)
        for tensor, clone in record.clones()
        if (entry := (id(tensor), VALUES)) in writes.entries and id(tensor) not in statistics
    }


class HiddenWrites:
    def __init__(self, memory: SiteMemory) -> None:
        self._memory, self._pending = memory, list[_Pending]()
        # Whether the end of the forward synchronises to compare the values at once.
        self.is_close = memory.hides_writes or not memory.has_had_backward

    def look(self, before: Record, after: Record) -> Record:
        """Returns ``after`` with samples. If ``is_close``, both records' are moved to the CPU."""
        if not before.samples():
            return after
        after = Record(after.depth, after.parts)
        after.read_device(0, clones=False, is_close=self.is_close)
        if self.is_close:
            move_to_cpu((*before.samples(), *after.samples()))
            for change in before.changes(after).values():
                if change.key is VALUES and id(change.holder) not in before.statistics():
                    self._memory.hides_writes |= Values.has_same_marks(*values_in(change))
            return after
        for then, now in zip(before.parts, after.parts, strict=True):
            old, new = then.tensors, now.tensors
            if old.samples and new.samples:
                unmarked = (n for n in old.on_device if old.values(n).has_same_marks(new.values(n)))
                found = {n: (old.ids[n], is_parameter(old.tensors[n])) for n in unmarked}
                self._pending.append((old.samples, new.samples, found))
        return after

    def report_after_backward(self, site: Site, names: Callable[[], Names]) -> None:
        if pending := self._pending:
            self._pending = []
            samples = [each for before, after, _ in pending for each in (before, after)]
            check_at_end(samples, functools.partial(self._report, pending, site, names()))

    def _report(self, pending: list[_Pending], site: Site, names: Names) -> None:
        if self._memory.loads_weights:
            return
        for before, after, tensors in pending:
            for n in before.unequal(after) & tensors.keys():
                self._memory.hides_writes, name = True, names.of_tensor(*tensors[n])
                message = (
                    f"{site}, has begun to change {name} through .data. That was seen too late, "
                    "so this step's recompute may have repeated it. Later calls will be watched in "
                    "time."
                )
                warn_once(site, f"unseen write to {name}", message)
