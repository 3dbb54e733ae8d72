"""The walk that finds what a checkpointed call can read and write.

It starts from the function and the arguments. What the call owns (arguments, the attributes of
modules, a method's object) is frozen, so that it can be rewound. What it merely names (closure
and globals) is only searched for modules, tensors and generators.
"""

from __future__ import annotations

import dis
import functools
import random
import sys
from collections.abc import Callable, Sequence, Sized
from types import CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from .._base.tensors import has_graph
from .._torch.hooks import hooks_are_active, save_through_hooks
from .._torch.tensors import is_parameter
from .frozen import (
    COLLECTIONS,
    MAPPINGS,
    Frozen,
    FrozenMethod,
    FrozenObject,
    FrozenPartial,
    FrozenTensor,
    FrozenTuple,
    read_attributes,
    read_items,
)
from .tree import ATOMS, ModuleTree

MAX_ITEMS = 4096  # in one container
MAX_VALUES = 50_000  # in all containers and objects together
MAX_NESTING = 12
MAX_NAMED_TENSORS = 16  # a longer list of tensors in a closure is data, not state
# How many objects deep the walk goes. A module can point at a whole trainer, which is not its own.
ARGUMENT_OBJECTS = 4
ATTRIBUTE_OBJECTS = 1
NAMED_OBJECTS = 2

_CONTAINERS = (*MAPPINGS, *COLLECTIONS)
# torch's objects (FSDP's state, process groups) and the standard library's (loggers, queues) keep
# books of their own, which rewinding would corrupt.
_FOREIGN = {"torch", "safecheckpoint", *sys.stdlib_module_names} - {
    "abc", "argparse", "builtins", "collections", "contextlib", "types", "typing",
}  # fmt: skip


class Reach:
    """Everything that one walk found. It lives only until the region's forward ends."""

    def __init__(
        self, function: Any, args: Any, kwargs: Any, preserve_rng_state: bool, detach_inputs: bool
    ) -> None:
        self.preserve_rng_state = preserve_rng_state
        # Each tree, with the frozen form of its deep values.
        self.trees: list[tuple[ModuleTree, Sequence[Any]]] = []
        # Tensors by id, with a name. Parameters are in the trees.
        self.tensors: dict[int, tuple[Tensor, str]] = {}
        # Which of them are arguments, belong to a module or an object, or are only named.
        self.inputs: set[int] = set()
        self.owned: set[int] = set()
        self.named: set[int] = set()
        # The arguments that the recompute gets as new tensors.
        self.packed: dict[int, FrozenTensor] = {}
        self.cells: list[tuple[str, CellType]] = []
        self.assigned_cells: set[int] = set()
        self.generators: list[Any] = []
        self.arrays: list[tuple[Any, str]] = []
        # Argument containers with their lengths; and those that are too long to freeze.
        self.containers: list[tuple[Sized, int]] = []
        self.oversized: list[tuple[Sized, int]] = []
        # What the kinds of state want called whenever the forward saves a tensor.
        self.at_each_save: list[Callable[[], None]] = []

        self._frozen: dict[int, Any] = {}
        self._seen: set[int] = set()
        self._room = MAX_VALUES
        self._pack_inputs = hooks_are_active()
        self._detach_inputs = detach_inputs
        self._roots: list[nn.Module] = []
        self.call = self._freeze_call(function, args, kwargs, 0)
        if isinstance(function, nn.Module):
            self.look(getattr(type(function), "forward", None), "forward")
        self._record_modules()

    def lasting_tensors(self) -> set[int]:
        """The ids of the tensors that the recompute will find again as the same objects."""
        return {
            key
            for key, (tensor, _) in self.tensors.items()
            if key not in self.packed and (key in self.inputs or not has_graph(tensor))
        }

    def _record_modules(self) -> None:
        for root in self._roots:  # grows as attributes lead to more modules
            if self.trees and root in self.trees[0][0].modules:
                continue
            tree = ModuleTree.of(root)
            frozen = []
            for number, key in tree.deep:
                name = tree.name(number, key)
                frozen.append(
                    self._freeze(tree.tables[number][key], name, False, ATTRIBUTE_OBJECTS)
                )
            for tensor in tree.unlisted:
                self._freeze(tensor, "a TorchScript module's tensor", False, 0)
            self.trees.append((tree, frozen or ()))

    def _freeze_call(self, function: Any, args: Any, kwargs: Any, level: int) -> FrozenPartial:
        freeze, objects = self._freeze, ARGUMENT_OBJECTS
        # Arguments go first: a value that is also named by the closure still counts as theirs.
        frozen_args = [freeze(value, "an argument", True, objects, level) for value in args]
        frozen_kwargs = {
            key: freeze(value, f"argument {key!r}", True, objects, level)
            for key, value in kwargs.items()
        }
        frozen_function = freeze(function, "the function", True, objects, level)
        return FrozenPartial(frozen_function, frozen_args, frozen_kwargs)

    def _freeze(self, value: Any, name: str, is_input: bool, objects: int, level: int = 0) -> Any:
        """Return the value itself if it can be held as it is, and else its Frozen form."""
        kind = type(value)
        if kind in ATOMS:
            return value
        if id(value) in self._frozen:
            return self._frozen[id(value)]
        if issubclass(kind, Tensor):
            frozen = self._freeze_tensor(value, name, is_input)
        elif issubclass(kind, nn.Module) or kind is FunctionType or level > MAX_NESTING:
            self.look(value, name, level=level)
            frozen = value
        elif kind is functools.partial and is_input:
            frozen = self._freeze_call(value.func, value.args, value.keywords, level + 1)
        elif kind is MethodType:
            owner = self._freeze(value.__self__, name, False, objects, level + 1)
            self.look(value.__func__, name, level=level + 1)
            frozen = FrozenMethod(value, owner) if isinstance(owner, Frozen) else value
        elif issubclass(kind, tuple):
            frozen = value
            if self._fits(value):
                items = [self._freeze(v, name, is_input, objects, level + 1) for v in value]
                if any(isinstance(item, Frozen) for item in items):
                    frozen = FrozenTuple(value, items)
        elif issubclass(kind, _CONTAINERS) or (objects and _is_plain(kind)):
            frozen = self._freeze_object(value, name, is_input, objects, level + 1)
        else:
            if kind is getattr(sys.modules.get("numpy"), "ndarray", None):
                self.arrays.append((value, name))
            self.look(value, name, 0, level)
            frozen = value
        self._frozen[id(value)] = frozen
        return frozen

    def _freeze_tensor(self, tensor: Tensor, name: str, is_input: bool) -> Any:
        if tensor.is_inference():  # cannot be saved, and cannot change
            return tensor
        self.tensors[id(tensor)] = tensor, name
        if not is_input:
            self.owned.add(id(tensor))
            return FrozenTensor.detached(tensor) if has_graph(tensor) else tensor
        self.inputs.add(id(tensor))
        detach = self._detach_inputs and tensor.requires_grad
        if not (self._pack_inputs or detach) or is_parameter(tensor):
            return tensor
        fetch = save_through_hooks(tensor) if self._pack_inputs else tensor.detach().detach
        packed = self.packed[id(tensor)] = FrozenTensor(tensor, fetch)
        packed.is_leaf |= detach
        return packed

    def _freeze_object(
        self, value: Any, name: str, is_input: bool, objects: int, level: int
    ) -> Any:
        kind, freeze = type(value), self._freeze
        is_container = issubclass(kind, _CONTAINERS)
        if is_container and not self._fits(value):
            self.oversized.append((value, len(value)))
            return value
        frozen = self._frozen[id(value)] = FrozenObject(value)
        if is_container:
            items = frozen.items = read_items(value)
            if is_input:
                self.containers.append((value, len(value)))
            for key, item in items.items() if isinstance(items, dict) else enumerate(items):
                if type(item) not in ATOMS:
                    items[key] = freeze(item, name, is_input, objects, level)
        if frozen.original is not None:
            attributes = frozen.attributes = read_attributes(value)
            # A dataclass is a container of arguments. Any other object has state of its own.
            is_input = is_input and (is_container or hasattr(kind, "__dataclass_fields__"))
            self._room -= len(attributes)
            objects = max(objects - 1, 0) if self._room > 0 else 0
            for key, item in attributes.items():
                if type(item) not in ATOMS:
                    attributes[key] = freeze(
                        item, f"{kind.__name__}.{key}", is_input, objects, level
                    )
            if callable(value):
                self.look(kind.__call__, name, level=level)
        return frozen

    def _fits(self, container: Sized) -> bool:
        if len(container) > min(MAX_ITEMS, self._room):
            return False
        self._room -= len(container)
        return True

    def look(self, value: Any, name: str, objects: int = NAMED_OBJECTS, level: int = 0) -> None:
        """Search a value that the region names but does not own."""
        kind = type(value)
        if kind in ATOMS or id(value) in self._seen or level > MAX_NESTING:
            return
        self._seen.add(id(value))
        children: Any = ()
        if issubclass(kind, Tensor):
            if not value.is_inference():
                self.tensors.setdefault(id(value), (value, name))
                self.named.add(id(value))
        elif issubclass(kind, nn.Module):
            self._roots.append(value)
        elif kind is FunctionType:
            self._look_in_function(value, objects, level + 1)
        elif kind is MethodType:
            children = (value.__self__, value.__func__)
        elif issubclass(kind, functools.partial):
            children = (value.func, *value.args, *value.keywords.values())
        elif issubclass(kind, (tuple, *_CONTAINERS)):
            if self._fits(value):
                children = list(dict.values(value) if isinstance(value, dict) else value)
                if len(children) > MAX_NAMED_TENSORS:
                    children = [child for child in children if not issubclass(type(child), Tensor)]
        elif _is_generator(kind):
            self.generators.append(value)
        elif objects and _is_plain(kind) and self._fits(attributes := read_attributes(value)):
            children, objects = attributes.values(), objects - 1
        for child in children:
            if type(child) not in ATOMS:
                self.look(child, name, objects, level + 1)

    def _look_in_function(self, function: FunctionType, objects: int, level: int) -> None:
        namespace = function.__globals__
        is_torchs = str(namespace.get("__name__")).partition(".")[0] == "torch"
        if is_torchs and not function.__closure__:
            return
        global_names, assigned_names = _names_in(function.__code__)
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            try:
                value = cell.cell_contents
            except ValueError:  # not assigned yet
                continue
            if name in assigned_names:
                self.assigned_cells.add(id(cell))
            self.cells.append((name, cell))
            self.look(value, name, objects, level)
        if is_torchs:
            return
        for value in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self.look(value, "a default argument", objects, level)
        for name in global_names:
            value = namespace.get(name)
            # Following imported functions would lead through whole libraries.
            if type(value) is not FunctionType or value.__globals__ is namespace:
                self.look(value, name, objects, level)
            elif hasattr(value, "__wrapped__"):
                self.look(value, name, 0, level)


@functools.lru_cache(maxsize=2048)
def _names_in(code: CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """The globals that code reads and the closure variables that it assigns."""
    read: dict[str, None] = {}
    assigned: set[str] = set()
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            read[instruction.argval] = None
        elif instruction.opname in ("STORE_DEREF", "DELETE_DEREF"):
            assigned.add(instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner_read, inner_assigned = _names_in(constant)
            read.update(dict.fromkeys(inner_read))
            assigned |= inner_assigned
    return tuple(read), frozenset(assigned)


def _is_plain(kind: type) -> bool:
    """Whether all of an object's state is in its attributes, and is the program's own."""
    if kind.__new__ is not object.__new__ and not issubclass(kind, SimpleNamespace):
        return False
    packages = (str(base.__module__).partition(".")[0] for base in kind.__mro__[:-1])
    return kind.__module__ != "builtins" and _FOREIGN.isdisjoint(packages)


def _is_generator(kind: type) -> bool:
    if issubclass(kind, (torch.Generator, random.Random)):
        return not issubclass(kind, random.SystemRandom)
    numpy_random = sys.modules.get("numpy.random")
    return numpy_random is not None and issubclass(
        kind, (numpy_random.Generator, numpy_random.RandomState)
    )
