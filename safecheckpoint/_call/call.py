"""One call's forward: recorded just before it, and sealed when it has ended."""

from __future__ import annotations

import enum
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from .. import _report
from .._base.errors import Obstacle, Site
from .._base.objects import is_a
from .._base.site_memory import memory_of_site
from .._base.tensors import is_capturing
from .._check.check import Check
from .._options import Options
from .._state import Record, Role, limits, locks
from .._state.calls import listening
from .._state.change import VALUES, Changes
from .._state.frozen import FrozenTensor
from .._state.hooks import next_hook_id
from .._state.names import Names
from .._state.reads import Reads
from .._state.stored import Stored
from .._state.walk import Depth
from .._torch.devices import accelerator_type
from .._torch.distributed import collectives_started, is_distributed
from .._torch.hooks import hooks_are_active
from .._torch.modes import unobserved
from . import inputs, obstacles, uncopied
from .arguments import Arguments
from .hidden_writes import HiddenWrites
from .one_pass import OnePass
from .surroundings import Surroundings
from .writes import NO_WRITES, Writes, is_large, is_move, programs_own, replaced_tensors


class Recomputer(enum.Enum):
    """Which engine runs the function again."""

    HOOKS = enum.auto()  # ``checkpoint``, which compares what the two passes save
    EXECUTOR = enum.auto()  # ``reentrant.checkpoint``, which has only their outputs to compare
    LIBRARY = enum.auto()  # a library's own Function. Its random streams allow only one attempt.


class Call:
    # Class-level defaults: few calls set these, so the others do not pay for them.
    writes = NO_WRITES
    is_sealed = False
    adds_hooks = False
    has_moved_weights = False  # A cast or a move may happen only once, so the site learns nothing.
    has_members = False  # whether the record leaves out some modules until they are called
    hidden_writes: HiddenWrites | None = None
    # The record as the forward left it, with its changes, if it has changed only statistics.
    ending: tuple[Record, Changes] | None = None
    _reads: Reads | None = None

    def __init__(
        self,
        function: object,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        options: Options,
        site: Site,
        recomputer: Recomputer = Recomputer.HOOKS,
        one_pass: OnePass | None = None,
    ) -> None:
        self.site, self.options, self.recomputer = site, options, recomputer
        self.one_pass = one_pass
        self.memory, self.accelerator = memory_of_site(site), accelerator_type()
        self.check = Check(site, self.memory, options, self.accelerator)
        self.is_nested = hooks_are_active()  # in another region, or in the user's own hooks
        # Until the forward has ended, any call in a distributed job may yet communicate.
        self.communicates = is_distributed()
        self._collectives = collectives_started() if self.communicates else None
        self._first_hook = next_hook_id()
        self.surroundings = Surroundings(site, options, self.accelerator)
        if self.accelerator and options.rewind and not is_capturing():
            self.hidden_writes = HiddenWrites(self.memory)
        with unobserved():
            self.arguments, values = Arguments.of(function, args, kwargs)
            record = self._record(values)
            if one_pass is not None and (state := one_pass.indirect_state(record)):
                record.add([(state, Role.ARGUMENT)])
                values = *values, state
            if one_pass is not None:
                one_pass.watch_large_tensors(record)
            self.stored = Stored(record, values)
            # The ids of the tensors that the recompute will meet as the same objects.
            self.lasting = set(self.arguments.ids)
            self._watch = obstacles.Watch(one_pass, self.memory)
            self._follow(0)
            if self.accelerator:
                self.surroundings.follow_devices(self.arguments.inputs)
            detaches = recomputer is Recomputer.EXECUTOR
            if detaches or (self.is_nested and recomputer is Recomputer.HOOKS):
                packed = self.arguments.substitute(self.stored.record, self.is_nested, detaches)
                self.check.sample_arguments(packed)
                self.lasting -= self.arguments.substituted.keys()
            if one_pass is not None and one_pass.offloads:
                self.lasting -= set(map(id, filter(inputs.can_offload, self._given_tensors())))
        # A call inside a recompute is thrown away with it, and counts for nothing.
        self.row = None if locks.begin_forward() else _report.row_for(site)

    def _record(self, values: Sequence[object]) -> Record:
        """Record all the state that the call can reach (rule 1)."""
        memory = self.memory
        skips_hook = None if self.one_pass is None else self.one_pass.skips_hook
        searches_long_lists = bool(memory.copied) or not memory.has_had_backward
        most_members = limits.MAX_ITEMS if memory.records_all_members else limits.MAX_MEMBERS
        record = Record(Depth(memory.copied, searches_long_lists, most_members, skips_hook))
        if self.options.rewind:
            record.add(self.arguments.to_record(values))
        for part in record.parts:
            self.has_members |= bool(part.reach.members)
        if not self.has_members or memory.records_all_members:
            return record
        memory.records_all_members = any(part.notes.has_compiled_code for part in record.parts)
        self.has_members = not memory.records_all_members
        return record if self.has_members else self._record(values)

    def _follow(self, first: int) -> None:
        """Start tracking the record's parts from index ``first`` on."""
        record = self.stored.record
        if self.accelerator:
            is_close = None if self.hidden_writes is None else self.hidden_writes.is_close
            record.read_device(first, clones=True, is_close=is_close)
        for part in record.parts[first:]:
            self.lasting |= part.notes.constants
            self._watch.follow(part)
            if part.reach.generators:
                self.surroundings.follow_generators(part.reach.generators)
            if self.accelerator:
                self.surroundings.follow_devices(part.reach.tensors)

    def names(self, record: Record | None = None) -> Names:
        return Names(record or self.stored.record, self.arguments.names())

    # ------------------------------------------------------------ while the forward runs

    @property
    def needs_watching(self) -> bool:
        return self.has_members or self.memory.needs_reads

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Run the forward inside this, if it ``needs_watching``."""
        with ExitStack() as stack:
            if self.has_members:
                stack.enter_context(listening(self.stored.record.listener(self._follow)))
            if self.memory.needs_reads:
                with unobserved():
                    self._reads = Reads(filter(is_large, self.stored.record.tensors()))
                stack.enter_context(self._reads)
            yield

    # ------------------------------------------------------------ when it has ended

    def copy_inputs(self, saved: Container[int], output_bytes: int) -> None:
        """Call this before ``seal``, under rule 9. ``saved`` has the ids of the saved tensors."""
        assert self.one_pass is not None
        tensors, offloads = self._given_tensors(), self.one_pass.offloads
        chosen = inputs.inputs_for(tensors, saved, output_bytes, offloads)
        if offloads:
            self.one_pass.offloaded_bytes = inputs.offload_previous(chosen)
        self.arguments.use_copies({id(t): FrozenTensor.of(t, held.fetch) for t, held in chosen})

    def _given_tensors(self) -> list[Tensor]:
        """The arguments that are tensors, unless saved-tensor hooks have taken them."""
        given = {id(each): each for each in self.stored.arguments if is_a(each, Tensor)}
        return [tensor for key, tensor in given.items() if key not in self.arguments.packed]

    def seal(
        self,
        held: Callable[[], Container[int]] | None,
        has_users_function: bool,
        activation_bytes: Callable[[], int] = int,
    ) -> Obstacle | None:
        """Call this inside ``unobserved()``. Returns why the forward cannot be run again, if so.

        ``held`` gives the ``memory_key`` of all that its graph holds; None if it has no graph.
        """
        record, memory = self.stored.record, self.memory
        after = record.now()
        if self.has_members and len(record.parts) > limits.MAX_MEMBERS:
            memory.records_all_members |= 2 * len(record.parts) > len(record.members())
        if self.hidden_writes is not None:
            after = self.hidden_writes.look(record, after)
        changes = {} if after is record else record.changes(after)
        if (one_pass := self.one_pass) is not None:
            changes = one_pass.unseen_writes(record) | changes
            self.has_moved_weights = one_pass.has_moved_weights
        has_only_statistics = changes and record.statistics().issuperset(of for of, _ in changes)
        obstacle = self.surroundings.seal()
        obstacle = self.arguments.seal() or self._watch.find(changes, self.names, held) or obstacle
        if one_pass is not None:
            obstacle = one_pass.find_obstacle(record, self.names) or obstacle
        if changes:
            self.has_moved_weights |= obstacle is None and any(map(is_move, changes.values()))
            changes = programs_own(changes, record)
            self.writes = Writes.of(changes, record, held)
            if self.writes.uncopied and obstacle is None:
                obstacle = self._meet_uncopied_write(activation_bytes())
        if self._collectives is not None:
            # A hand-written Function may reach the other ranks by means that torch does not count.
            is_uncounted = has_users_function and torch.distributed.get_world_size() > 1
            self.communicates = is_uncounted or collectives_started() != self._collectives
        self.adds_hooks, self.is_sealed = next_hook_id() != self._first_hook, True
        self._let_go(changes)
        if has_only_statistics and not self.stored.is_frozen:
            self.ending = after, changes
        del self._watch, self.lasting
        return obstacle

    def _meet_uncopied_write(self, activation_bytes: int) -> Obstacle | None:
        if self.one_pass is None:
            return uncopied.meet_write(self.memory, self.writes, self.names(), activation_bytes)
        if self.counts_on_recompute:
            return None
        return uncopied.copy_from_now_on(self.memory, self.writes, self.names(), activation_bytes)

    def _let_go(self, changes: Changes) -> None:
        """Hold no more than torch's checkpoint does, and nothing that has a graph."""
        record, written, given = self.stored.record, self.writes.entries, self.arguments
        replaced, unneeded = set[int](), set[int]()
        if changes or self._reads:
            replaced, unneeded = replaced_tensors(changes)
            if (reads := self._reads) is not None:
                may_be_replaced = reads.unread if self.memory.others_replace_tensors else replaced
                unneeded |= may_be_replaced & reads.unread
            self.memory.replaces_tensors, self._reads = bool(replaced), None
        frozen = given.let_go(written) if given.substituted else {}
        # A replaced tensor needs no copy beside itself.
        copies = [key for key in replaced if (key, VALUES) not in written]
        for part in record.parts:
            if unneeded or part.notes.computed:
                for tensor in part.reach.tensors:
                    is_wanted = (key := id(tensor)) in part.notes.computed or key in unneeded
                    if is_wanted and key not in given.ids and key not in frozen:
                        frozen[key] = FrozenTensor.weak(tensor, needs_values=key not in unneeded)
            if part.notes.constants:
                copies += [k for k in part.tensors.large_arguments() if (k, VALUES) not in written]
        if frozen or changes or copies:
            self.stored.freeze(frozen, changes.values(), copies)
        if record.parts:
            self.stored.succeed()

    @property
    def counts_on_recompute(self) -> bool:
        """Whether the program is known to need what its recompute writes."""
        is_known = self.memory.loads_weights or self.memory.takes_back or self.has_moved_weights
        return is_known or not self.options.rewind

    @property
    def restores_all(self) -> bool:
        """Whether everything in reach is rewound at once (rule 9)."""
        return self.one_pass is not None and not self.counts_on_recompute

    @property
    def can_retry(self) -> bool:
        """Whether a retry is possible. It needs the check, and other ranks would not join it."""
        is_alone = not self.communicates and self.recomputer is not Recomputer.LIBRARY
        return is_alone and self.is_sealed and self.options.rewind and self.check.takes_samples()
