"""Tensors that a forward writes and that have no copy (rule 6), or that may be loads (rule 5)."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterator, Sequence

from torch import Tensor

from .._base.cache import Latest
from .._base.errors import Obstacle
from .._base.samples import Samples
from .._base.site_memory import SiteMemory
from .._base.sizes import format_size
from .._base.tensors import is_dense, memory_key
from .._state import limits
from .._state.change import OWNED, VALUES
from .._state.names import Names
from .._state.tensors import Tensors, Values, kind_key, size_of
from .._torch.tensors import is_parameter
from .writes import Writes

# By call site and address. A weak reference to the weight itself would make ``swap_tensors`` raise.
_last_writes: Latest[Writes] = Latest()


def meet_write(
    memory: SiteMemory, writes: Writes, names: Names, activation_bytes: int
) -> Obstacle | None:
    """Rule 6: the provisional obstacle for a forward that wrote a tensor with no copy.

    Until a recompute has been tried, later calls hold a copy of the tensor or their activations,
    whichever is smaller.
    """
    for weight in (written := writes.uncopied):
        # Two weights that take turns in one piece of memory are being streamed through it.
        if is_parameter(weight) and is_dense(weight) and (address := weight.data_ptr()):
            if (last := _last_writes.find(key := (id(memory), address))) is not None:
                others = (
                    other for other in last.uncopied if other is not weight and is_dense(other)
                )
                memory.loads_weights |= any(other.data_ptr() == address for other in others)
            _last_writes.share(key, writes)
    untried = [tensor for tensor in written if not memory.needs_no_copy.get(kind_key(tensor))]
    if memory.loads_weights or not untried:
        return None
    memory.copied |= _kinds(untried, min(activation_bytes, limits.MAX_COPY_BYTES))
    tensor = max(untried, key=size_of)
    why = "that is not copied" if is_parameter(tensor) else "too large to copy"
    why, fix = f"{why} in advance", "do nothing: later calls will copy it"
    if size_of(tensor) > limits.MAX_COPY_BYTES:
        why = f"too large to copy (over {format_size(limits.MAX_COPY_BYTES)})"
        fix = "assign a new tensor instead, or update it outside the region"
        if size_of(tensor) > activation_bytes:  # Even a backup for one attempt would cost more.
            memory.needs_no_copy[kind_key(tensor)] = False
    name = names.of_tensor(id(tensor), is_parameter(tensor))
    return Obstacle(f"it changed {name} in place, a tensor {why}", fix, True, is_provisional=True)


def copy_from_now_on(
    memory: SiteMemory, writes: Writes, names: Names, activation_bytes: int
) -> Obstacle:
    """Under rule 9 no recompute is tried without a copy: it could be exact today only by luck."""
    most = min(max(activation_bytes, limits.COPIED_BYTES), limits.MAX_COPY_BYTES)
    memory.copied |= _kinds(writes.uncopied, most)
    tensor = max(writes.uncopied, key=size_of)
    cause = f"it changed {names.of_tensor(id(tensor), is_parameter(tensor))} in place"
    if size_of(tensor) <= most:
        return Obstacle(f"{cause}, of which there was no copy", "do nothing: later calls copy it")
    why = (
        "a copy of it would cost more than the activations" if most < limits.MAX_COPY_BYTES else ""
    )
    return Obstacle(
        f"{cause}, and {why or 'that is too large to copy'}", "update it after the block"
    )


def is_worth_recomputing(memory: SiteMemory, writes: Writes) -> bool:
    """Whether a recompute could be exact without a copy (rule 6).

    It is also tried if a tensor that the graph holds has been overwritten since the forward,
    because only a load could bring that back.
    """
    if all(memory.needs_no_copy.get(kind_key(tensor), True) for tensor in writes.uncopied):
        return True
    return any(memory_key(tensor) in (writes.held or ()) for tensor in overwritten(writes))


def note_result(memory: SiteMemory, written: Sequence[Tensor], was_exact: bool) -> None:
    """A recompute has shown whether these tensors need a copy."""
    for kind in map(kind_key, written):
        memory.needs_no_copy[kind] = was_exact and memory.needs_no_copy.get(kind, True)
    kinds = _kinds(written, limits.MAX_COPY_BYTES)
    needed = {kind for kind in kinds if not (memory.needs_no_copy[kind] or memory.loads_weights)}
    memory.copied = memory.copied - kinds | needed


def _kinds(tensors: Sequence[Tensor], most_bytes: int) -> frozenset[Hashable]:
    return frozenset(kind_key(tensor) for tensor in tensors if size_of(tensor) <= most_bytes)


def overwritten(writes: Writes) -> list[Tensor]:
    """The uncopied tensors that other code has written again since the forward."""
    changes = {} if writes.loadable is None else writes.loadable.changes(writes.loadable.now())
    return [tensor for tensor in writes.uncopied if (id(tensor), VALUES) in changes]


class Loads:
    """Finds the tensors that one attempt has loaded (rule 5), and backs up the uncopied ones."""

    def __init__(self, left: Tensors, writes: Writes, needs_backups: bool) -> None:
        """Make this before any rewinding. ``left`` has the tensors as the forward left them."""
        self._left, self._held, self.overwritten = left, writes.held, overwritten(writes)
        self._today = self._end = left.now().with_samples(is_close=True)
        uncopied = writes.uncopied if needs_backups else ()
        roles, most = [OWNED] * len(uncopied), [sys.maxsize] * len(uncopied)
        self._backups = Tensors.of(uncopied, roles, most).with_clones()

    def end(self) -> Sequence[Samples]:
        """Call this when the function has run. Returns the samples that ``loaded`` must have."""
        self._end = self._today.now().with_samples(is_close=True)
        return [each.samples for each in (self._left, self._today, self._end) if each.samples]

    def loaded(self) -> set[int]:
        """The ids of the tensors in the graph that have got the forward's values back."""
        found = set()
        for n, tensor in enumerate(self._left.tensors):
            left, today, end = (each.values(n) for each in (self._left, self._today, self._end))
            has_come_back = end.equals(left) and not today.equals(left)
            if has_come_back and (self._held is None or memory_key(tensor) in self._held):
                found.add(id(tensor))
        return found

    def backups(self) -> Iterator[tuple[Tensor, Values]]:
        """Today's values of the tensors that have no other copy."""
        return ((tensor, self._backups.values(n)) for n, tensor in enumerate(self._backups.tensors))
