"""The state during one attempt: rewound as its plan says, and afterwards restored.

``rewind`` and ``restore`` are the only two methods that write anything.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import TypeVar, cast

from torch import Tensor

from .._base.objects import is_a
from .._state import Change, Entry, Record
from .._state.calls import listening
from .._state.change import ITEMS, NAMED, ORDER, VALUES, Changes
from .._state.context import changed_variables, context_with
from .._state.frozen import Thawer
from .._state.hooks import Hooks
from .._state.record import restore
from .._state.threads import have_others_run
from .._state.walk import parts_of
from .._torch.modes import unobserved
from .._torch.modules import forward_hooks
from .call import Call
from .hidden_writes import as_changes
from .one_pass import IndirectState, run_with
from .plan import USUAL, make_plan
from .surroundings import Today
from .uncopied import Loads
from .undo import (
    NO_EFFECTS,
    Effect,
    Effects,
    adds_or_removes_key,
    appended,
    collects_tensors,
    effect_of,
    is_removal,
    tracks_loads,
)
from .writes import Way, Writes, has_no_copy, is_move, programs_own

T = TypeVar("T")
_Value = tuple[object, Hashable, object]  # a holder, a key, and what to give that entry
_NO_CHANGES: Changes = {}


class Replay:
    # Most attempts find nothing changed, and leave these as they are.
    plan = USUAL
    changes = _NO_CHANGES  # all that differs today from what the forward saw
    thawer: Thawer | None = None
    loads: Loads | None = None
    loaded: Collection[int] = ()  # the ids of the tensors that the recompute has loaded
    has_moved_weights = False
    has_seemed_to_take_back = False  # at its last save
    _strays = _NO_CHANGES  # the stray writes at the last save
    # Writes that may be another thread's, and stay even if the attempt fails (rule 8).
    maybe_anothers: Collection[Entry] = ()
    _is_untouched = False  # whether the attempt is known to have left today's state unchanged
    _hooks: Hooks | None = None
    # A forward hook may collect features in its closure. torch's recompute stops before that hook,
    # but ours runs on in a failed attempt, or under rule 7. These two records let us undo that.
    _hooks_at_start: Record | None = None
    _hooks_at_last_save: Record | None = None
    undone: Mapping[Entry, _Value] = {}  # what ``restore`` writes
    _has_decided = False  # whether ``undone`` has been computed

    def __init__(
        self, call: Call, unpacked: Mapping[int, Tensor], tried: Sequence[Way], way: Way | None
    ) -> None:
        """Read today's state, and make the plan. See ``make_plan``."""
        self.call, self.writes, stored = call, call.writes, call.stored
        record, self.arguments = stored.record, stored.arguments
        if stored.is_frozen:
            self.thawer = Thawer(unpacked)
            record, self.arguments = stored.thaw(self.thawer)
        self.record, self.surroundings = record, Today(call.surroundings)
        self._variables = changed_variables(call.surroundings.variables)
        # Reuse the changes that ``Call.seal`` found, if nothing has changed since.
        last, changes = (not stored.is_frozen and call.ending) or (record, _NO_CHANGES)
        if (today := last.now()) is last:
            self.changes = changes
        else:
            self.changes = programs_own(record.changes(today), record)
            if not call.is_sealed:  # The function is differentiating its own results.
                self.writes = Writes.of(self.changes, record, None)
        if call.hidden_writes is not None and self.writes.entries:
            self.changes = as_changes(self.writes, record) | self.changes
        self._today = self._start = Record(record.depth, today.parts)
        if self.changes or self._variables or call.surroundings.maybe_anothers:
            self._make_plan(tried, way)
        if call.accelerator:
            self._today.read_device(0, clones=True, is_close=None)
        if (loadable := self.writes.loadable) is not None:
            self.loads = Loads(loadable, self.writes, needs_backups=not call.memory.loads_weights)
        if call.options.rewind and (call.adds_hooks or not call.is_sealed):
            given = (*self.arguments, *(self.thawer.thawed.values() if self.thawer else ()))
            tensors = [*record.tensors(), *(each for each in given if is_a(each, Tensor))]
            self._hooks = Hooks([*record.modules(), *record.members()], tensors)

    def _make_plan(self, tried: Sequence[Way], way: Way | None) -> None:
        call, substitutes = self.call, self.thawer.substitutes if self.thawer else ()
        other_state = [Way.OTHERS] * bool(self._variables)
        other_state += [Way.UPDATES] * bool(call.surroundings.maybe_anothers)
        self.plan = make_plan(
            call, self.writes, self.record, self.changes, substitutes, other_state, tried, way
        )
        # Today's values may lead to objects that the forward never met, or has only made.
        if new := [change for change in self.plan.left.values() if change.key is not VALUES]:
            self._today.add((change.new, change.role) for change in new)
        if self.plan.untried:  # An attempt that saves too few tensors runs to the end, and fails.
            self._hooks_at_start = self._record_forward_hooks()

    def _record_forward_hooks(self) -> Record | None:
        tables = list(filter(None, map(forward_hooks, self.record.modules())))
        (record := Record()).add((hook, NAMED) for table in tables for hook in table.values())
        return record if tables else None

    def rewind(self) -> tuple[list[Hashable], list[str]]:
        """Returns what other threads' recomputes must wait for, and the settings' names."""
        call, way = self.call, self.plan.way
        taken, names = self.surroundings.rewind(maybe_anothers=way >= Way.UPDATES)
        if self._variables and way:
            names += [f"context variable {variable.name!r}" for variable in self._variables]
        if self.changes or call.accelerator:
            values = [(each.holder, each.key, each.old) for each in self.plan.rewound.values()]
            # Rewind small accelerator buffers unconditionally: comparing them would synchronise.
            for tensor, clone in () if call.memory.loads_weights else self.record.clones():
                values += [(tensor, VALUES, clone)] * ((id(tensor), VALUES) not in self.changes)
            taken += [id(holder) for holder, _, _ in values]
            taken += [holder for holder, _ in self.writes.entries]
            restore(values)
        return taken, names

    # ------------------------------------------------------------ while the function runs

    def run(self, function: Callable[[], T]) -> T:
        """Call this inside the contexts of the user's ``context_fn``, which may write state too."""
        plan = self.plan
        if self.call.options.context_fn or (plan.rewound and plan.statistics is None):
            with unobserved():
                self._start = Record(self._today.depth, self._today.now().parts)
        context = context_with(self._variables if plan.way else None)
        for state in self.arguments[len(self.call.arguments.ids) :]:
            function = functools.partial(run_with, cast(IndirectState, state), function)
        if not (self.call.has_members and plan.left):
            return context.run(function)
        with listening(self._today.listener(self._follow)):  # Other data may call other modules.
            return context.run(function)

    def _follow(self, first: int) -> None:
        self._today.read_device(first, clones=True, is_close=None)
        if self._start is not self._today:
            self._start.parts += self._today.parts[first:]

    def effects(self, since: Record | None = None) -> Effects:
        """What the function has written so far."""
        since = since or self._start
        if self._is_untouched or (now := since.now()) is since:
            return NO_EFFECTS
        changes = since.changes(now)
        self.has_moved_weights |= any(map(is_move, changes.values()))
        changes = programs_own(changes, since)
        if (clocks := self.surroundings.clocks) and changes and have_others_run(clocks):
            changes = self._without_others_keys(changes, since)
        has_new_parts = len(since.parts) > len(self.record.parts)
        recorded = self.record.ids() if changes and has_new_parts else None
        kinds = {
            entry: effect_of(entry, change, self.writes, recorded is None or entry[0] in recorded)
            for entry, change in changes.items()
        }
        if since is self._today:  # The rewinding itself is then among the changes.
            kinds |= dict.fromkeys(kinds.keys() & self.plan.rewound.keys(), Effect.REPEAT)
        return Effects(changes, kinds)

    def _without_others_keys(self, changes: Changes, record: Record) -> Changes:
        """Rule 8: a dict's key that came or went may be the work of a thread that fills a cache."""
        owners = [owner for part in record.parts for owner in part.reach.owners]
        ours = {id(table) for owner in owners for table in parts_of(owner)}
        ours.update(table for table, _ in self.writes.entries)
        return {
            entry: change
            for entry, change in changes.items()
            if entry in self.plan.rewound or entry[0] in ours or not adds_or_removes_key(change)
        }

    @property
    def loads_weights(self) -> bool:
        return self.call.memory.loads_weights or self.has_moved_weights or bool(self.loaded)

    def is_midway(self) -> bool:
        """Rule 7: whether stopping here could cut a push off from its pop."""
        effects, memory = self.effects(), self.call.memory
        if effects.changes:
            strays = effects.of(Effect.STRAY)
            # Code after the last save may evict a weight that the backward needs.
            if self.loads_weights or any(map(has_no_copy, strays.values())):
                return False
            self._strays = {e: c for e, c in strays.items() if e not in memory.second_pass_entries}
            # ``log.clear()`` looks like taking back, until the function has filled the log again.
            self.has_seemed_to_take_back = Effect.TAKE_BACK in effects.kinds.values()
            if self._strays or (self.has_seemed_to_take_back and memory.takes_back is None):
                self._hooks_at_last_save = self._record_forward_hooks()
                return True
        has_lost_a_hook = self._hooks is not None and self._hooks.are_fewer()
        if has_lost_a_hook or self.call.surroundings.ambient.has_strayed():
            return True
        # Only a ``finally`` can write after this, and the forward's writes are all accounted for.
        is_quiet = effects is NO_EFFECTS and self._start is self._today
        self._is_untouched = is_quiet and self.writes.entries.keys() == self.plan.rewound.keys()
        return False

    # ------------------------------------------------------------ afterwards

    def restore(self, stands: bool, was_cut_off: bool) -> None:
        """Undo what must not stand. Ctrl-C can cut this short; it is then called again.

        Args:
            stands: whether the backward goes on with this attempt. If not, it leaves no trace.
            was_cut_off: whether it was stopped although it was midway.
        """
        if not self._has_decided:
            self.undone, self._has_decided = self._to_undo(stands, was_cut_off), True
        if self.undone:
            restore(list(self.undone.values()))
        if self._hooks is not None:
            self._hooks.remove_new()
        self.surroundings.restore(stands and not was_cut_off)

    def _to_undo(self, stands: bool, was_cut_off: bool) -> dict[Entry, _Value]:
        changes, kinds = self.effects(self._today)
        hooks = self._hooks_at_last_save if stands else self._hooks_at_start
        if not (changes or hooks or self.loads or self.call.accelerator or self.plan.rewound):
            return {}
        undo: dict[Entry, _Value] = {
            (id(t), VALUES): (t, VALUES, c) for t, c in self._today.clones()
        }
        # A table's signature omits attribute names, so a new attribute can hide the change to a
        # rewound one that has the same value.
        for entry, change in self.plan.rewound.items():
            if adds_or_removes_key(change):
                undo[entry] = change.holder, change.key, change.new
        for entry, change in changes.items():
            undo[entry] = change.holder, change.key, self._todays(entry, change)
            if entry in self.plan.rewound:
                continue
            if self._stands(entry, change, kinds[entry], stands, was_cut_off):
                del undo[entry]
        for entry, change in hooks.changes(hooks.now()).items() if hooks else ():
            if appended(change) if stands else collects_tensors(change):
                undo.setdefault(entry, (change.holder, change.key, change.old))
        for tensor, backup in self.loads.backups() if self.loads else ():
            undo[id(tensor), VALUES] = tensor, VALUES, backup
        return {entry: value for entry, value in undo.items() if entry[0] not in self.loaded}

    def _stands(
        self, entry: Entry, change: Change, effect: Effect, stands: bool, was_cut_off: bool
    ) -> bool:
        if self.call.one_pass is not None and not self.loads_weights:
            return entry in self.maybe_anothers
        if effect is Effect.OUTPUT:
            # The next attempt would remove or collect the same items again.
            return stands or not (is_removal(change) or collects_tensors(change))
        if change.key is ORDER:
            return False
        if self.loads_weights:  # Loads cannot be undone, so the state that tracks them stands too.
            write = self.writes.entries.get(entry)
            return effect is Effect.TAKE_BACK or tracks_loads(change, write)
        if not stands:
            return entry in self.maybe_anothers
        if effect is Effect.STRAY and entry in self._strays:
            if was_cut_off or (callers := self.changes.get(entry)) is None:
                return not was_cut_off
            # The caller's write wins if the recompute reverted it, or refilled a dropped cache.
            is_refilled = callers.new is None and type(change.new) is not int
            return not (change.new is callers.old or is_refilled)
        if effect is Effect.TAKE_BACK:
            return self.call.memory.takes_back is not False
        return effect is Effect.STRAY

    def _todays(self, entry: Entry, change: Change) -> object:
        """The value to restore, with any items that another thread appended to a rewound list."""
        rewound = self.plan.rewound.get(entry)
        if change.key is ITEMS and rewound is not None and entry not in self.writes.entries:
            return (*change.old, *appended(change._replace(old=rewound.old)))  # type: ignore[misc]
        return change.old
