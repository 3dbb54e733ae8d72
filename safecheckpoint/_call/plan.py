"""What one attempt rewinds (rule 2). Making a plan changes nothing."""

from __future__ import annotations

from collections.abc import Container, Hashable, Mapping, Sequence
from typing import NamedTuple

from .._state import Change, Entry, Record, Role
from .._state.change import CELL, REQUIRES_GRAD, VALUES, Changes
from .._state.tensors import kind_key
from .._state.threads import have_others_run
from .._torch.modules import global_hook_tables, hook_tables, module_tables
from .call import Call, Recomputer
from .writes import Way, Writes, has_no_copy, is_output, tensor_in, values_in


class Plan(NamedTuple):
    way: Way
    rewound: Changes  # the entries that get the forward's values
    left: Changes  # the entries that differ too, but keep today's values
    untried: Sequence[Way]  # the ways that rewind other entries, and may still be tried
    has_choice: bool  # whether there is more than one way to try
    # Identifies the group of statistics, if nothing else differs and they are rewound at once.
    statistics: Hashable = None


USUAL = Plan(Way.AS_TORCH, {}, {}, (), False)  # Nothing differs, so there is one way.


def make_plan(
    call: Call,
    writes: Writes,
    record: Record,
    changes: Changes,
    substitutes: Container[int],
    other_state: Sequence[Way],
    tried: Sequence[Way],
    way: Way | None,
) -> Plan:
    """
    Args:
        changes: all that differs from the record today.
        substitutes: the ids of the stand-ins that must take an argument's place.
        other_state: the ways that rewind a context variable, or a stream under rule 8.
        way: the one to use. By default it is the likeliest that has not been tried.
    """
    memory = call.memory
    needs: dict[Entry, Way] = {}
    shared = _maybe_another_threads(call, writes, record, changes) if call.restores_all else ()
    for entry, change in changes.items():
        need = Way.OTHERS if entry in shared else _first_way_to_rewind(entry, change, writes, call)
        if (need := Way.AS_TORCH if id(change.old) in substitutes else need) is not None:
            needs[entry] = need
    ways = sorted({Way.AS_TORCH, *needs.values(), *other_state})
    statistics = None
    if way is None and tried:
        way = next((each for each in ways if each not in tried), tried[-1])
    elif way is None:
        statistics = None if other_state else _statistics(changes, needs, writes, record)
        if statistics is not None and not memory.statistics.get(statistics, True):
            statistics = None
        way = Way.UPDATES if statistics is not None else _first_way(call, writes)
    way = max((each for each in ways if each <= way), default=Way.AS_TORCH)
    rewound = {entry: changes[entry] for entry, need in needs.items() if need <= way}
    left = {entry: change for entry, change in changes.items() if entry not in rewound}
    untried = [each for each in ways if each != way and each not in tried] if call.can_retry else ()
    return Plan(way, rewound, left, untried, len(ways) > 1 and call.can_retry, statistics)


def _first_way(call: Call, writes: Writes) -> Way:
    memory = call.memory
    if call.counts_on_recompute:
        return Way(memory.way or Way.AS_TORCH)
    if call.recomputer is not Recomputer.LIBRARY and not call.can_retry:
        return Way.FLAGS  # Only what the forward saw is sure to give its result.
    if memory.way is not None:
        return Way(memory.way)
    # Outputs can agree while gradients do not, as with a straight-through estimator's temperature.
    if call.recomputer is not Recomputer.HOOKS:
        return Way.UPDATES
    # On an accelerator an index past the end kills the process, so that attempt must not be made.
    return Way.UPDATES if writes.advances_an_argument else Way.AS_TORCH


def _first_way_to_rewind(entry: Entry, change: Change, writes: Writes, call: Call) -> Way | None:
    memory = call.memory
    if change.key is REQUIRES_GRAD:  # requires_grad decides what is saved, like a setting.
        return Way.AS_TORCH
    if has_no_copy(change):
        return None
    if call.restores_all:
        return None if change.role is Role.TAG and entry not in writes.entries else Way.AS_TORCH
    if (write := writes.entries.get(entry)) is not None:
        # Rewind a known counter at once: ``if self.calls % 10 == 0`` may guard a write that has no
        # copy (rule 7). But not to 0, since ``if self.calls == 0`` may guard set-up.
        is_counter = memory.counters and write.before and counter_key(change) in memory.counters
        return Way.AS_TORCH if is_counter else write.way
    if entry in writes.outputs or entry in memory.second_pass_entries or change.role is Role.TAG:
        return None
    if is_output(change) and type(change.new) is bool and not _is_variable(change):
        # Such a flag, as in a trainer's state, often tells the function which pass it is in.
        return Way.FLAGS if call.can_retry else None
    return Way.OTHERS


def _maybe_another_threads(
    call: Call, writes: Writes, record: Record, changes: Changes
) -> Container[Entry]:
    """Rule 8: a loader's thread must not see its position rewound, unless the result needs that."""
    others = [(e, c) for e, c in changes.items() if e not in writes.entries and not has_no_copy(c)]
    if not (others and have_others_run(call.surroundings.clocks)):
        return ()
    tables = (
        t for module in record.modules() for t in (*module_tables(module), *hook_tables(module))
    )
    ours = {*map(id, tables), *map(id, global_hook_tables()), *record.statistics()}
    return {e for e, change in others if e[0] not in ours and change.key is not REQUIRES_GRAD}


def _is_variable(change: Change) -> bool:
    holder = change.holder
    return change.key is CELL or (type(holder) is dict and "__builtins__" in holder)


def counter_key(change: Change) -> Hashable:
    """A key that the corresponding counters of all the blocks in a model share."""
    return kind_key(tensor_in(change)) if change.key is VALUES else change.key


def _statistics(
    changes: Changes, needs: Mapping[Entry, Way], writes: Writes, record: Record
) -> Hashable:
    """The sizes of the statistics, if the ways differ in those alone. Otherwise None."""
    sizes = []
    for entry, need in needs.items():
        if need is not Way.AS_TORCH:
            write = writes.entries.get(entry)
            if not (write.is_statistic if write else entry[0] in record.statistics()):
                return None
            sizes.append(values_in(changes[entry])[0].size)
    return tuple(sizes) or None
