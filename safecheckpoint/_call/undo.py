"""Which of a recompute's writes stand, and which are undone (rules 4, 5 and 7).

Each function here only answers a question about one change, from today's value to the new one.
"""

from __future__ import annotations

import enum
from operator import is_
from typing import Any, NamedTuple

from torch import Tensor

from .._base.tensors import tensors_in
from .._state import MISSING, Change, Entry, limits
from .._state.change import ITEMS, ORDER, REQUIRES_GRAD, VALUES, Changes
from .._state.kinds import ATOMS
from .._state.tensors import size_of
from .writes import Write, Writes, is_output, is_unset, summary


class Effect(enum.Enum):
    """What one write of a recompute is, beside the writes of its forward."""

    REPEAT = enum.auto()  # The forward made it too.
    TAKE_BACK = enum.auto()  # The write reverses the forward's, as a pop does a push.
    OUTPUT = enum.auto()  # The write is to the function's closure or its globals.
    STRAY = enum.auto()  # The forward left that entry as it was.


def effect_of(entry: Entry, change: Change, writes: Writes, is_recorded: bool) -> Effect:
    """``is_recorded``: the holder was in the forward's record, so the forward did not make it."""
    if is_output(change):
        return Effect.OUTPUT
    if change.key is ORDER or change.key is REQUIRES_GRAD:
        return Effect.REPEAT if change.key is ORDER or entry in writes.entries else Effect.STRAY
    if (write := writes.entries.get(entry)) is not None:
        return Effect.TAKE_BACK if _takes_back(write, change) else Effect.REPEAT
    # A forward that added a key, as with ``cache[len(cache)] = h``, adds another when it is run
    # again. And a holder that was not recorded was made by a forward, so writes to it repeat too.
    if not is_recorded or (entry[0] in writes.grown and adds_or_removes_key(change)):
        return Effect.TAKE_BACK if is_removal(change) else Effect.REPEAT
    return Effect.STRAY


def _takes_back(write: Write, change: Change) -> bool:
    before, after = write.before, write.after
    today, now = summary(change.key, change.old), summary(change.key, change.new)
    if type(before) is type(after) is type(today) is type(now) is int:
        return after - before == today - now != 0  # type: ignore[operator]
    return is_unset(now) and not is_unset(today) and not is_unset(after)


def adds_or_removes_key(change: Change) -> bool:
    return change.old is MISSING or change.new is MISSING


def is_removal(change: Change) -> bool:
    if change.key is ITEMS:
        return len(change.new) < len(change.old)  # type: ignore[arg-type]
    return change.new is MISSING


def appended(change: Change) -> tuple[object, ...]:
    """The items that were added to the end of a list, if nothing else has changed in it."""
    old: Any = change.old
    new: Any = change.new
    return new[len(old) :] if change.key is ITEMS and all(map(is_, old, new)) else ()


def collects_tensors(change: Change) -> bool:
    """Whether the change appended a tensor, as a hook that collects features does."""
    return any(tensors_in(item) for item in appended(change))


def is_update(change: Change) -> bool:
    """Whether a write made a list longer, or gave a number or a tensor a new value."""
    if change.key is VALUES or appended(change):
        return True
    return type(change.new) in (int, float) or _is_small_tensor(change.new)


def is_second_step(change: Change, write: Write | None) -> bool:
    """Whether the recompute advanced an integer a second time, by the forward's increment."""
    if write is None or change.key is ITEMS or change.key is ORDER:
        return False
    numbers: Any = (*write[:2], summary(change.key, change.old), summary(change.key, change.new))
    before, after, today, now = numbers
    return set(map(type, numbers)) == {int} and now - today == after - before and now != after


def tracks_loads(change: Change, write: Write | None) -> bool:
    """Whether the change may track loaded weights. A counter, a log or a statistic does not."""
    if change.key is VALUES:
        is_number = type(summary(change.key, change.new)) is int
        return write is None or (is_number and summary(change.key, change.new) == write.after)
    if items := appended(change):
        return not any(type(item) in (float, Tensor) for item in items)
    is_statistic = type(change.new) is float or _is_small_tensor(change.new)
    return write is None or not (is_statistic or is_second_step(change, write))


def _is_whole_number(change: Change) -> bool:
    return change.key is not ITEMS and type(summary(change.key, change.new)) is int


def _is_small_tensor(value: object) -> bool:
    return type(value) is Tensor and size_of(value) <= limits.SMALL_BYTES


class Effects(NamedTuple):
    """All that a recompute has written so far."""

    changes: Changes
    kinds: dict[Entry, Effect]

    def may_come_from_todays_data(self, writes: Writes, has_others_changes: bool) -> bool:
        """Rule 7: whether the recompute made an update that it might not with more rewound."""
        if taken_back := self.of(Effect.TAKE_BACK):
            # An index into a ring of two goes up in the forward, and down in the next call.
            are_numbers = all(_is_whole_number(change) for change in taken_back.values())
            return are_numbers and not has_others_changes
        # A function that fills a tape in one pass and reads it in the other knows its pass.
        tapes = [entry for entry in (*writes.entries, *writes.outputs) if entry[1] is ITEMS]
        is_replaying = any(entry not in self.changes for entry in tapes)
        return any(map(is_update, self.of(Effect.STRAY).values())) and not is_replaying

    def like_another_threads(self) -> set[Entry]:
        """Rule 8: the stray writes that look like another thread's.

        Those are items appended to a queue, and flags and numbers that came with no new tensor.
        """
        strays = self.of(Effect.STRAY)
        queues = {entry for entry, change in strays.items() if appended(change)}
        rest = [change for entry, change in strays.items() if entry not in queues]
        is_plain = all(type(change.new) in ATOMS for change in rest)
        return set(strays) if is_plain else queues

    def of(self, effect: Effect) -> Changes:
        return {entry: self.changes[entry] for entry, kind in self.kinds.items() if kind is effect}


NO_EFFECTS = Effects({}, {})
