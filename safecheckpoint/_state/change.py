"""The one routine that rewinds a simple piece of state, and has it restored afterwards."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from .entries import amount_in, must_stand
from .replay import Replay

UNWRITTEN = object()


class Place(NamedTuple):
    """Where a piece of state is. Writing the same value twice must do no harm."""

    read: Callable[[], Any]
    write: Callable[[Any], object]
    is_same: Callable[[Any, Any], bool] = operator.eq


class Change(NamedTuple):
    name: str  # for the report
    place: Place
    before: object  # its value when the forward began
    after: object = UNWRITTEN  # its value when the forward ended, if that was another

    def rewind(self, replay: Replay) -> None:
        """If it is untouched, it is only watched. See ``Replay.watch``."""
        read, write, is_same = self.place
        today, is_written = read(), self.after is not UNWRITTEN
        restore = functools.partial(write, today)
        if not is_written and is_same(today, self.before):
            replay.watch(lambda: not is_same(read(), today), restore)
            return
        replay.changed(self.name)
        replay.rewound_value(self.before)
        if replay.attempt.rewinds(is_written):
            replay.undo(restore)
            write(self.before)
        else:
            replay.undo(functools.partial(self._undo_an_update, today, replay))

    def _undo_an_update(self, today: object, replay: Replay) -> None:
        has_grown = amount_in(self.after) > amount_in(self.before)
        if not must_stand(self.before, today, self.place.read(), has_grown, replay):
            self.place.write(today)
