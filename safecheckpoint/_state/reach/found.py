"""What one walk has found. It holds the live objects, so it lasts only until the forward ends."""

from __future__ import annotations

import enum
from collections import ChainMap
from collections.abc import Callable, Container, Mapping, Sequence, Sized
from dataclasses import dataclass
from types import CellType, FunctionType
from typing import NamedTuple

from torch import Tensor

from ..._base.tensors import has_graph
from ..blocks.visit import Visit
from ..digest import has_contents
from ..entries import MISSING, Entries
from ..names import Names
from .frozen import FrozenCall, FrozenEntries, FrozenTensor
from .opaque import Opaque


class Role(enum.Enum):
    """How the call comes by a value."""

    POSITIONAL = enum.auto()  # It is a positional argument.
    PASSED = enum.auto()  # It is a keyword argument, or lies in a container that is an argument.
    OWNED = enum.auto()  # It is an attribute of a module or of an object.
    NAMED = enum.auto()  # It is in a closure or a global.


# An enum's members are slow to look up, and these are needed for every tensor.
POSITIONAL, PASSED, OWNED, NAMED = Role


@dataclass(eq=False, slots=True)
class FoundTensor:
    """A tensor that is not in a block's reading."""

    tensor: Tensor
    name: str  # for messages
    role: Role  # the first in which it was found
    frozen: FrozenTensor | None = None  # its frozen form, if it is not held as it is
    is_owned: bool = False  # whether it is an attribute, perhaps as well as an argument
    is_in_module: bool = False  # whether it belongs to a module that the call is expected to use
    is_named: bool = False  # whether a closure or a global has it, perhaps as well

    @property
    def is_argument(self) -> bool:
        return self.role is POSITIONAL or self.role is PASSED

    @property
    def is_replaced(self) -> bool:
        """Whether the recompute gets a new tensor in place of this argument."""
        return self.frozen is not None and self.frozen.original is None


class FoundEntries(NamedTuple):
    """The items of a container or the attributes of an object, which the walk has frozen."""

    owner: object  # the live container or object
    name: str  # for messages
    before: Entries  # the live values
    frozen: FrozenEntries


class Variable(NamedTuple):
    """A closure variable or a global that the call's code reads."""

    name: str
    home: CellType | dict[str, object]  # its cell, or its module's globals
    is_assigned: bool  # whether the code that reads it also assigns it
    names: Names  # the attributes that the code takes from it

    @property
    def is_global(self) -> bool:
        return not isinstance(self.home, CellType)

    def write(self, value: object) -> None:
        if isinstance(self.home, CellType):
            if value is MISSING:
                del self.home.cell_contents
            else:
                self.home.cell_contents = value
        elif value is MISSING:
            self.home.pop(self.name, None)
        else:
            self.home[self.name] = value

    def read(self) -> object:
        if not isinstance(self.home, CellType):
            return self.home.get(self.name, MISSING)
        try:
            return self.home.cell_contents
        except ValueError:  # The variable was deleted.
            return MISSING


class Reach(NamedTuple):
    call: FrozenCall  # the function and its arguments
    visits: Sequence[Visit]  # the modules, with their parameters and small buffers
    tensors: Mapping[int, FoundTensor]  # all other tensors, by id
    data: Sequence[Tensor]  # but for those in long containers, of which only versions are watched
    entries: Sequence[FoundEntries]  # the containers and objects that the call owns
    oversized: Sequence[Sized]  # containers that it owns, and that were too long to freeze
    opaque: Sequence[Opaque]  # what it owns and holds as it is
    variables: Sequence[Variable]
    functions: Sequence[FunctionType]  # the code that it is known to run, torch's own aside
    # What the walk does not look into, such as generators and arrays; with a name and a role.
    others: Sequence[tuple[object, str, Role]]

    def is_simple(self) -> bool:
        """Whether it is only modules with flat entries, and tensors that are passed."""
        has_more = (
            self.entries
            or self.variables
            or self.others
            or self.opaque
            or self.oversized
            or self.data
        )
        return not (has_more or any(found.is_owned for found in self.tensors.values()))

    def parameters(self) -> list[Tensor]:
        """Those of all the modules, in focus or not."""
        readings = [reading for visit in self.visits for reading in visit.readings()]
        return [parameter for reading in readings for parameter in reading.parameters]

    def left_alone(self) -> list[Variable]:
        """The variables that the code assigns, or whose contents can change and are not frozen."""
        frozen = {id(found.owner) for found in self.entries}
        return [
            variable
            for variable in self.variables
            if variable.is_assigned
            or (has_contents(type(value := variable.read())) and id(value) not in frozen)
        ]

    def lasting_ids(self) -> Container[int]:
        """The ids of the buffers and arguments that the recompute will meet as the same objects."""
        ids, large = set(), []
        for key, tensor in self.tensors.items():
            if tensor.frozen is None if tensor.is_argument else not has_graph(tensor.tensor):
                ids.add(key)
        for visit in self.visits:
            if visit.step is not None:
                large.append(visit.step.block_of)
            elif (reading := visit.blocks[0].reading).copies:
                ids.update(map(id, reading.weights()))
        return ChainMap(dict.fromkeys(ids, 0), *large) if large else ids

    def packed(self) -> dict[int, Tensor]:
        """The arguments that the recompute gets from an unpack hook, by their frozen form's id."""
        frozen = [(found.frozen, found.tensor) for found in self.tensors.values()]
        return {id(f): tensor for f, tensor in frozen if f and f.is_packed and f.original is None}

    def unpacks(self) -> dict[int, Callable[[], Tensor]]:
        """The calls that bring back what went through saved-tensor hooks, by the same ids."""
        frozen = [found.frozen for found in self.tensors.values()]
        return {id(each): each.unpack for each in frozen if each is not None and each.is_packed}

    @property
    def identities(self) -> tuple[int, ...]:
        """The ids of the things that a recompute may rewind, modules and variables aside."""
        return *self.tensors, *[id(found.owner) for found in self.entries]
