"""Rule 9: what a call needs beyond its record, if its program is written for one pass.

The caller may overwrite an argument, as in ``x += block(x)``, or give a weight other memory as soon
as the block has returned. Plain autograd does not mind, so the recompute must not either.
"""

from __future__ import annotations

import gc
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import TypeVar

from torch import Tensor

from .._base.errors import Obstacle
from .._base.objects import is_a
from .._base.raw import span_of
from .._base.tensors import is_dense, safely_readable, version_counter_of
from .._state import MISSING, Change, Record, limits
from .._state.change import VALUES, Changes
from .._state.kinds import Form, kind_of
from .._state.names import Names
from .._state.variables import CACHED_FUNCTION
from .._torch.modes import unobserved
from .._torch.tensors import is_parameter, version_of

T = TypeVar("T")
# The value of each context variable, the attributes of each thread-local object, and the results of
# each cached function.
IndirectState = dict[object, object]
_MUTABLE = Form.TENSOR, Form.MODULE, Form.CONTAINER, Form.OBJECT, Form.ARRAY


class OnePass:
    """What ``--fit`` has seen one forward do, beyond what the record shows."""

    obstacle: Obstacle | None = None
    has_moved_weights = False
    # Whether the forward sets ``weight.data`` and then sets it back. A recompute must not stop in
    # between.
    swaps_weights = False
    # Lists too long to record that the forward appends to, with their earlier lengths.
    long_lists: Sequence[tuple[list[object], int]] = ()
    _memories: Sequence[tuple[Tensor, Tensor]] = ()  # of the weights, as the forward left them
    offloaded_bytes = 0  # of the previous call's inputs

    def __init__(self, offloads: bool, skips_hook: Callable[[object], bool]) -> None:
        """``skips_hook`` recognises a sharding library's hooks, whose state must not be rewound."""
        self.offloads, self.skips_hook = offloads, skips_hook
        self._aliases: list[tuple[int, Tensor]] = []  # a weight's id, and a counter of ``.data``
        self._assigned: dict[int, tuple[Tensor, int]] = {}  # the weights, with their first address
        self._cached: dict[object, list[int]] = {}  # the ids of each cached function's results
        self._checksums: list[tuple[Tensor, int | None]] = []

    # ------------------------------------------------------------ while the forward runs

    def indirect_state(self, record: Record) -> IndirectState:
        """Call this just before the forward."""
        state = _indirect_state(record)
        self._cached = {f: list(map(id, v)) for f, v in state.items() if type(f) is CACHED_FUNCTION}  # type: ignore[call-overload]
        return state

    def watch_large_tensors(self, record: Record) -> None:
        """Checksum large tensors: a write via NumPy or ``.data`` can evade versions and samples."""
        names_data = any(part.notes.names_data for part in record.parts)
        for tensors in (part.tensors for part in record.parts):
            for n in tensors.windows.keys() - tensors.memories.keys():
                tensor = tensors.tensors[n]
                if (names_data or n in tensors.borrowed) and not is_parameter(tensor):
                    self._checksums.append((tensor, _checksum_of(tensor)))

    def note_alias(self, weight: Tensor, data: Tensor) -> None:
        """``weight.data`` has a version counter of its own, which alone shows a write to it."""
        if is_dense(data) and not data.is_inference():
            self._aliases.append((id(weight), version_counter_of(data)))

    def note_assignment(self, weight: Tensor, data: Tensor) -> None:
        """Call this before ``weight.data = data``."""
        if (weight.device, weight.numel()) != (data.device, data.numel()):
            self.has_moved_weights = True
        elif is_dense(weight):
            self._assigned.setdefault(id(weight), (weight, weight.data_ptr()))

    # ------------------------------------------------------------ when it has ended

    def unseen_writes(self, record: Record) -> Changes:
        """The writes through ``.data`` or NumPy to tensors that have no copy."""
        written = {key for key, counter in self._aliases if version_of(counter)}
        written.update(id(t) for t, before in self._checksums if _checksum_of(t) != before)
        assigned = self._assigned.values()
        self.swaps_weights = any(weight.data_ptr() == address for weight, address in assigned)
        self.swaps_weights &= not self.has_moved_weights
        self._aliases, self._assigned, self._checksums = [], {}, []
        found: Changes = {}
        for tensors in (part.tensors for part in record.parts if written):
            for n, key in enumerate(tensors.ids):
                if key in written and not (values := tensors.values(n)).has_copy:
                    later, role = values._replace(version=-1), tensors.roles[n]
                    found[key, VALUES] = Change(tensors.tensors[n], VALUES, values, later, role)
        return found

    def find_obstacle(self, record: Record, names: Callable[[], Names]) -> Obstacle | None:
        for part in record.parts if self.obstacle is None else ():
            if (iterator := part.notes.iterator) is not None:
                name = names().of_value(iterator, "iterator")
                return Obstacle(
                    f"it may take an item from {name}, which cannot be put back",
                    "take the item outside the block, and pass it in",
                )
            for function in part.reach.indirect:
                known = (
                    self._cached.get(function, ()) if type(function) is CACHED_FUNCTION else None
                )
                if known is not None and set(map(id, _cached_results(function))).difference(known):
                    return Obstacle(
                        "it filled the cache of a function, which a recompute would find filled",
                        "do nothing: calls that only read that cache are checkpointed",
                    )
        return self.obstacle

    def hold_weights(self, record: Record) -> None:
        """Keep the weights' memory alive, as a plain graph would if it had saved views of them."""
        weights = filter(is_dense, filter(is_parameter, record.tensors()))
        self._memories = [(weight, weight.detach()) for weight in weights]

    # ------------------------------------------------------------ in the backward

    @contextmanager
    def rewinding(self) -> Iterator[None]:
        """Make all the attempts inside this."""
        with ExitStack() as undo:
            with unobserved():
                for weight, memory in self._memories:
                    if weight.data_ptr() != memory.data_ptr():
                        undo.callback(setattr, weight, "data", weight.detach())
                        weight.data = memory
            for items, length in self.long_lists:
                tail = slice(min(length, len(items)), None)
                undo.callback(list.__setitem__, items, tail, list.__getitem__(items, tail))
                list.__delitem__(items, tail)
            yield


def _checksum_of(tensor: Tensor) -> int | None:
    is_readable = is_dense(tensor) and safely_readable(tensor) is not None
    span = span_of(tensor) if is_readable else None
    return None if span is None or len(span) > limits.MAX_SUMMED_BYTES else zlib.crc32(span)


def _indirect_state(record: Record) -> IndirectState:
    state: IndirectState = {}
    for holder in (each for part in record.parts for each in part.reach.indirect):
        if isinstance(holder, ContextVar):
            value = holder.get(MISSING)
        elif isinstance(holder, threading.local):
            value = holder.__dict__
        else:
            value = _cached_results(holder) or MISSING
        if value is not MISSING:
            state[holder] = value
    return state


def _cached_results(function: object) -> list[object]:
    """The mutable results in a ``functools.cache``, such as a collector or a table."""
    held = [each for each in gc.get_referents(function) if each is not vars(function)]
    *_, cache = (each for each in held if type(each) is dict)
    results = [*(each for each in held if each is not cache), *cache.values()]
    return [
        each
        for each in results
        if kind_of(type(each)).form in _MUTABLE
        and type(each) is not tuple
        and type(each) is not object
    ]


def run_with(state: Mapping[object, object], function: Callable[[], T]) -> T:
    """Run ``function`` with the forward's context variables and thread-local attributes.

    Autograd's device threads have other values. Call this in a throwaway ``contextvars.Context``.
    """
    with ExitStack() as undo:
        for holder, value in state.items():
            if isinstance(holder, ContextVar):
                holder.set(value)
            elif is_a(holder, threading.local) and (attributes := holder.__dict__) is not value:
                undo.callback(attributes.update, attributes.copy())
                undo.callback(attributes.clear)
                attributes.clear()
                attributes.update(value)  # type: ignore[call-overload]
        return function()
