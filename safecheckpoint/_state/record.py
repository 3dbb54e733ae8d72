"""A record: all the state that one call can reach, at one moment.

It has a part for each module or object that the call leads to, and one for whatever else is in its
arguments and its closure.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from types import MethodType
from typing import Any

from torch import Tensor, nn

from .._base.cache import Latest
from .._base.samples import Samples
from .._torch.tensors import is_parameter
from . import exempt, limits
from .change import ARGUMENT, NAMED, OWNED, REQUIRES_GRAD, VALUES, Changes, Role
from .kinds import ATOMS
from .part import Part, part_for
from .tables import write
from .tensors import Values, put_back
from .walk import USUAL_DEPTH, Depth, Found
from .wide_walk import walk_for

_own: Latest[Part] = Latest()


def _identity(found: Found) -> Hashable:
    value, _, role, _ = found
    if type(value) is MethodType:  # Each ``self.run`` is a new object.
        return id(value.__func__), id(value.__self__), role
    return id(value), role


class Record:
    __slots__ = ("depth", "parts")

    def __init__(self, depth: Depth = USUAL_DEPTH, parts: Iterable[Part] = ()) -> None:
        self.depth, self.parts = depth, list(parts)

    # ------------------------------------------------------------ reading

    def add(self, values: Iterable[tuple[object, Role]]) -> None:
        """Record all that these values lead to."""
        others: list[Found] = []
        roots: list[Found] = []
        for value, role in values:
            if type(value) is MethodType and self._is_call_of_module(value):
                value = value.__self__
            if issubclass(type(value), nn.Module):
                roots.append((value, 0, role, limits.ROOM))
            elif type(value) not in ATOMS:
                others.append((value, 0, role, limits.ROOM))
        for root in (*roots, *self._add_own(others)) if others else roots:
            self._add_root(root, ())

    def _is_call_of_module(self, method: MethodType) -> bool:
        """Whether the module's own part covers this method."""
        if self.depth.is_wide and isinstance(module := method.__self__, nn.Module):
            return method.__func__ is getattr(type(module), "forward", None)
        return method.__func__ is nn.Module.__call__

    def _add_own(self, values: list[Found]) -> Sequence[Found]:
        """Record the call's own values, and return the modules and objects that they lead to.

        Calls share the part where they can, since a model gives each layer the same mask and so on.
        """
        key = *map(_identity, values), self.depth, exempt.revision
        if (part := _own.find(key)) is None or part.now() is not part:
            walk = walk_for(self.depth, stops_at_roots=True).run(values)
            part = _own.share(key, Part.of(walk.reach, walk.notes(), values))
            part.roots = walk.roots
        self.parts.append(part)
        return part.roots

    def _add_root(self, root: Found, members: Container[int]) -> None:
        value, _, role, room = root
        if id(value) in exempt.whole:
            return
        if issubclass(type(value), nn.Module):
            role, room = OWNED, limits.ROOM
        self.parts.append(part_for((value, 0, role, room), self.depth, members))

    def listener(self, then: Callable[[int], None]) -> Callable[[nn.Module], None]:
        """A listener that records each module as it is called. ``then`` gets the part's index."""
        known, members = set(map(id, self.modules())), set(map(id, self.members()))

        def add_module(module: nn.Module) -> None:
            if id(module) not in known:
                first = len(self.parts)
                self._add_root((module, 0, OWNED, limits.ROOM), members)
                for part in self.parts[first:]:
                    known.update(map(id, part.reach.modules))
                    members.update(map(id, part.reach.members))
                then(first)

        return add_module

    def now(self) -> Record:
        """The state as it is now: ``self`` if nothing has changed."""
        parts = list(map(Part.now, self.parts))
        return self if parts == self.parts else Record(self.depth, parts)

    def read_device(self, first: int, clones: bool, is_close: bool | None) -> None:
        """Have the parts from ``first`` on copy or sample their tensors on an accelerator."""
        for number, part in enumerate(self.parts):
            if number >= first and (tensors := part.tensors).on_device:
                tensors = tensors.with_clones() if clones else tensors
                if is_close is not None:  # A mask is no state, but a cache's tensors are.
                    skipped = ARGUMENT if part.notes.is_own else None
                    tensors = tensors.with_samples(is_close, skipped)
                self.parts[number] = Part(part.tables, tensors, part)

    def changes(self, later: Record) -> Changes:
        """``later`` must come from this record's ``now``, and may have had parts added."""
        found: Changes = {}
        for then, now in zip(self.parts, later.parts, strict=False):
            changes = {} if then.tables is now.tables else then.tables.changes(now.tables)
            if then.tensors is not now.tensors:
                changes |= then.tensors.changes(now.tensors)
            for entry, change in changes.items():
                # Two parts can hold one list. It counts as NAMED only if both say so.
                if entry not in found or (found[entry].role is NAMED is not change.role):
                    found[entry] = change
        return found

    # ------------------------------------------------------------ what is in it

    def modules(self) -> list[nn.Module]:
        return [module for part in self.parts for module in part.reach.modules]

    def members(self) -> list[nn.Module]:
        return [module for part in self.parts for module in part.reach.members]

    def tensors(self) -> list[Tensor]:
        return [tensor for part in self.parts for tensor in part.tensors.tensors]

    def parameters(self) -> list[Tensor]:
        """The parameters in reach, including those of long lists' unrecorded members."""
        below = [parameter for member in self.members() for parameter in member.parameters()]
        return [*filter(is_parameter, self.tensors()), *below]

    def statistics(self) -> set[int]:
        return set().union(*[part.notes.statistics for part in self.parts])

    def samples(self) -> list[Samples]:
        return [part.tensors.samples for part in self.parts if part.tensors.samples]

    def clones(self) -> Iterator[tuple[Tensor, Values]]:
        """The tensors that have a copy on an accelerator."""
        for part in self.parts:
            for n in part.tensors.clones or ():
                yield part.tensors.tensors[n], part.tensors.values(n)

    def ids(self) -> set[int]:
        """The ids of the record's tables and tensors."""
        found: set[int] = set()
        for part in self.parts:
            found.update(map(id, (*part.reach.tables, *part.reach.namespaces)), part.tensors.ids)
        return found


def restore(values: Sequence[tuple[Any, Hashable, Any]]) -> None:
    """Give each entry, as (holder, key, value), that value. Doing it again does no harm."""
    put_back([(holder, value) for holder, key, value in values if key is VALUES])
    for holder, key, value in values:
        if key is REQUIRES_GRAD:
            holder.requires_grad = value
        elif key is not VALUES:
            write(holder, key, value)
