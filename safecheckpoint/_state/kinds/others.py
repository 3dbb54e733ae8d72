"""The blocks of a large model that a call is not known to have used.

It may have used one all the same: a frozen teacher leaves nothing on the graph. So each backward
compares all the blocks once. One that has changed with no call known to use it is *unexplained*.
Code outside the regions is the likely cause, so the recomputes find it as it is. But if one of them
writes it, that is taken back, and the block is in that call's focus from then on.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ..._base.deferred import check_at_end, clean_up_at_end
from ..._base.errors import Site, warn_once
from ..._base.tensors import is_capturing
from ..._torch.engine import current_backward_id
from ..._torch.tensors import version_of
from ..blocks.model import Restructured
from ..blocks.reading import Reading
from ..blocks.step import Step
from ..blocks.visit import Seen, Visit
from ..replay import Attempt, Replay
from ..watch import Watch
from .attributes import ModuleAttributes
from .buffers import Buffers
from .parameters import Parameters


def put_back(reading: Reading, site: Site) -> None:
    """Give a block the flat entries, flags and buffers of a reading, for good."""
    for_good = Replay(Attempt(), site, can_retry=False)
    for kind in (ModuleAttributes(Seen(reading)), Parameters(reading), Buffers(reading)):
        kind.rewind(for_good)


def look_after_others(visit: Visit, used: Sequence[Seen], is_sealed: bool, replay: Replay) -> None:
    """Call this before the used blocks are rewound."""
    step, everything = visit.step, replay.attempt.everything or not is_sealed
    assert step is not None
    if is_sealed:
        step.end()
    if not everything:
        if (
            not isinstance(others := step.others, _Others)
            or others.backward != current_backward_id()
        ):
            others = step.others = _Others(step, replay.site)
        others.look_after(step, visit, replay)
    unused = [seen for seen in visit.blocks.values() if seen not in used]
    if everything:
        numbers = set(range(len(step.readings))).difference(visit.blocks)
        unused += [Seen(step.reading_at(number, visit.call)) for number in numbers]
    for seen in unused:
        if seen.frozen or not seen.reading.has_same_entries():
            ModuleAttributes(seen).rewind(replay)
        if everything:
            Buffers(seen.reading, is_sealed).rewind(replay)


class _Others:
    """What the recomputes of one backward share."""

    def __init__(self, step: Step, site: Site) -> None:
        self.backward = current_backward_id()
        # In each, only the kind of change that was seen is looked for, so that looking is quick.
        self._rebound: set[int] = set()
        self._bumped: set[int] = set()
        self._unversioned: set[int] = set()
        for number, last in enumerate(step.readings):
            first = step.reading_at(number, 0) if number in step.unexplained else last
            if number and not first.has_same_entries():
                self._rebound.add(number)
            if number and not first.has_same_buffers():
                is_bumped = any(copy.is_bumped() for copy in first.copies if copy)
                (self._bumped if is_bumped else self._unversioned).add(number)
        self._numbers = self._rebound | self._bumped | self._unversioned
        self._is_new = not self._numbers <= step.habits.changed_outside
        step.habits.changed_outside |= self._numbers
        # Other blocks read an idle one's attributes. Only a reading of its own is sure to be right.
        step.habits.always |= set() if len(self._rebound) > 1 else self._rebound - step.used
        self._read(step)
        if self.backward != -1:
            _warn_of_hidden_writes(step, site)

    def _read(self, step: Step) -> None:
        try:
            self._today = {number: step.model.read(number) for number in self._numbers}
        except Restructured:
            self._today = {}
            self._rebound = self._bumped = self._unversioned = set()
        copies = [copy for number in self._bumped for copy in self._today[number].copies if copy]
        self._tensors, self._versions = [c.tensor for c in copies], [c.version for c in copies]

    def _is_as_read(self) -> bool:
        today = self._today
        return (
            list(map(version_of, self._tensors)) == self._versions
            and all(today[number].has_same_entries() for number in self._rebound)
            and all(today[number].has_same_buffers() for number in self._unversioned)
        )

    def look_after(self, step: Step, visit: Visit, replay: Replay) -> None:
        replay.skip(is_new=self._is_new or bool(self._rebound))
        if self._today:
            if not self._is_as_read():  # A backward hook has written one.
                self._read(step)
            replay.undo(functools.partial(self._take_back, step, visit, replay.site))
            replay.changed()

    def _take_back(self, step: Step, visit: Visit, site: Site) -> None:
        for number, reading in self._today.items() if not self._is_as_read() else ():
            if not (reading.has_same_entries() and reading.has_same_buffers()):
                put_back(reading, site)
                step.habits.changing.add(number)
                step.habits.successors.setdefault(visit.habit, set()).add(number)


def _warn_of_hidden_writes(step: Step, site: Site) -> None:
    """What has no copy, or is on an accelerator, can only be seen to change during the backward."""
    idle = [number for number in range(len(step.readings)) if number not in step.used]
    digests = {
        n: now for n in idle if n in step.digests and (now := step.digest_of(n)) != step.digests[n]
    }
    buffers = [
        (number, copy.tensor)
        for number in idle
        for copy in step.readings[number].copies
        if copy and not (copy.data.is_cpu or copy.is_bumped())
    ]

    def warn(numbers: Sequence[int]) -> None:
        if numbers:
            step.habits.always.update(numbers)
            message = (
                f"{site}: the state of a {step.readings[numbers[0]].block.tables[0].owner} changed "
                "during the backward. If a region has begun to use that block, its recompute has "
                "repeated a write. Later calls will copy that state."
            )
            warn_once(site, "hidden write", message)

    if digests:
        check_at_end(
            (), lambda: warn([n for n, then in digests.items() if step.digest_of(n) != then])
        )
    if buffers and not is_capturing():
        clean_up_at_end((watch := Watch([tensor for _, tensor in buffers])).end)
        watch.report_after_backward(lambda changed: warn([buffers[n][0] for n in changed]))
