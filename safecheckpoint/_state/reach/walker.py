"""The walk from a function and its arguments to all that they lead to.

What the call owns (arguments, the attributes of modules, a method's object) is *frozen*, so that it
can be rewound. What it merely names (its closure and its globals) is only *searched*, by
``search.py``. Nothing that is found is asked to do anything: see ``entries.py``.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence, Sized
from operator import attrgetter
from types import FunctionType, MethodType
from typing import cast

from torch import Tensor, nn

from ..._base.objects import is_a
from ..._base.parts import CONTAINERS
from ..._base.tensors import has_graph, is_computed
from ..._torch.hooks import save_through_hooks
from ..._torch.tensors import is_parameter
from .. import exempt, limits
from ..blocks.block import Member
from ..blocks.visit import Seen, Visit
from ..entries import WHOLE, Attributes, Contents, Items, is_plain
from ..exempt import selection
from ..limits import ATOMS
from ..names import Names, taken_from_self, union
from .found import (
    NAMED,
    OWNED,
    PASSED,
    POSITIONAL,
    FoundEntries,
    FoundTensor,
    Reach,
    Role,
)
from .frozen import (
    Frozen,
    FrozenCall,
    FrozenEntries,
    FrozenMethod,
    FrozenObject,
    FrozenTensor,
    FrozenTuple,
)
from .opaque import Opaque
from .search import Searcher

_requires_grad = attrgetter("requires_grad")


def walk(
    function: object,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    site: Hashable = None,
    packs_arguments: bool = False,
    detaches_arguments: bool = False,
) -> Reach:
    """Find and freeze what a call can reach. Call this unobserved.

    Args:
        site: where the call was made. Without it, every block of a large model is in focus.
        packs_arguments: send the arguments through the saved-tensor hooks that are active.
        detaches_arguments: give the recompute new leaves in place of differentiable arguments.
    """
    walker = _Walker(packs_arguments, detaches_arguments)
    call = walker.freeze_call(function, args, kwargs, POSITIONAL, 0)
    walker.visit_modules(site)
    return Reach(
        call, walker.visits, walker.tensors, walker.data, walker.entries, walker.oversized,
        walker.opaque, walker.variables, walker.functions, walker.others,
    )  # fmt: skip


def walk_arguments(
    function: object,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    packs_arguments: bool,
    detaches_arguments: bool,
) -> Reach:
    """The same for a call that rewinds no data. It finds only the tensors that are passed."""
    walker = _Walker(packs_arguments, detaches_arguments)

    def freeze(value: object, name: str, role: Role) -> object:
        return walker.freeze_tensor(value, name, role) if is_a(value, Tensor) else value

    call = FrozenCall(
        function,
        [freeze(value, f"argument {n}", POSITIONAL) for n, value in enumerate(args, 1)],
        {key: freeze(value, f"argument {key!r}", PASSED) for key, value in kwargs.items()},
    )
    return Reach(call, (), walker.tensors, (), (), (), (), (), (), ())


class _Walker(Searcher):
    def __init__(self, packs_arguments: bool, detaches_arguments: bool) -> None:
        super().__init__()
        self.packs_arguments, self.detaches_arguments = packs_arguments, detaches_arguments
        # More parts of the result.
        self.visits: list[Visit] = []
        self.entries: list[FoundEntries] = []
        self.oversized: list[Sized] = []
        self.opaque: list[Opaque] = []
        self.data: list[Tensor] = []
        self.is_in_module = False  # whether what is being frozen belongs to a module
        self.frozen_names: dict[int, Names] = {}  # the attributes that are frozen so far, by id
        self.called: nn.Module | None = None  # the module that is the function itself

    def visit_modules(self, site: Hashable) -> None:
        while self.roots or self.groups:  # Their attributes can lead to more modules.
            roots = self.groups.pop() if self.groups else [self.roots.pop(next(iter(self.roots)))]
            for known in self.visits:
                roots = [root for root in roots if id(root[0]) not in known.model.whole_members]
            if roots:
                self.visit(roots, site)

    def visit(self, roots: Sequence[Member], site: Hashable) -> None:
        self.visits.append(visit := Visit.of(roots, site, roots[0][0] is self.called))
        first_variable, self.is_in_module = len(self.variables), True
        for seen in visit.blocks.values():
            if seen.reading.block.deep or seen.reading.block.scripted:
                self.freeze_block(seen)
        # A function that a module holds may close over last step's graph. Holding its cell would
        # chain each step to the one before.
        if len(self.variables) > first_variable:
            new = self.variables[first_variable:]
            self.variables[first_variable:] = [v for v in new if not is_computed(v.read())]
        for method in visit.model.methods():
            self.search(method, "a method", limits.NAMED_OBJECTS, 0)

    def freeze_block(self, seen: Seen) -> None:
        block = seen.reading.block
        seen.live = seen.reading.deep_values()
        seen.frozen = [
            self.freeze(value, name, OWNED, limits.ATTRIBUTE_OBJECTS, 0)
            for value, name in zip(seen.live, block.deep_names, strict=True)
        ]
        for module in map(seen.reading.modules.__getitem__, block.scripted):
            for tensor in (*module.parameters(False), *module.buffers(False)):
                self.freeze(tensor, "a TorchScript module's tensor", OWNED, 0, 0)

    def freeze_call(
        self,
        function: object,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        role: Role,
        level: int,
    ) -> FrozenCall:
        freeze, objects = self.freeze, limits.ARGUMENT_OBJECTS
        # Arguments go first: a value that is also named by the closure still counts as theirs.
        frozen_args = [
            freeze(value, f"argument {number}", role, objects, level)
            for number, value in enumerate(args, 1)
        ]
        frozen_kwargs = {
            key: freeze(value, f"argument {key!r}", PASSED, objects, level)
            for key, value in kwargs.items()
        }
        if is_a(function, nn.Module) and id(function) not in exempt.whole:
            self.called, self.roots[id(function)] = function, (function, None)
            self.searched[id(function)] = None
        else:
            function = freeze(function, "the function", PASSED, objects, level)
        return FrozenCall(function, frozen_args, frozen_kwargs)

    def freeze(
        self, value: object, name: str, role: Role, objects: int, level: int, names: Names = None
    ) -> object:
        """Return the value itself if it can be held as it is, and else its Frozen form.

        ``objects`` is how many objects deep to go on, and ``names`` the attributes that count.
        """
        kind, key = type(value), id(value)
        if kind in ATOMS or key in exempt.whole:
            return value
        if issubclass(kind, Tensor):
            return self.freeze_tensor(value, name, role)  # type: ignore[arg-type]
        if issubclass(kind, nn.Module) or kind is FunctionType or level > limits.MAX_NESTING:
            self.search(value, name, limits.NAMED_OBJECTS, level, names)
            return value if issubclass(kind, nn.Module) else self.as_it_is(value, role)
        # An object that was frozen in part may be needed again, with more of its attributes.
        if key in self.frozen and self.frozen_names.get(key) is None:
            return self.frozen[key]
        role = PASSED if role is POSITIONAL else role
        frozen = value
        if type(value) is functools.partial and role is PASSED:
            frozen = self.freeze_call(value.func, value.args, value.keywords, role, level + 1)
        elif type(value) is MethodType:
            taken = taken_from_self(value.__func__)
            if is_a(value.__self__, nn.Module) and value.__func__ in _calls(value.__self__):
                self.called = value.__self__
            owner = self.freeze(value.__self__, name, OWNED, objects, level + 1, taken)
            self.search(value.__func__, name, limits.NAMED_OBJECTS, level + 1)
            if is_a(owner, nn.Module):
                return value
            frozen = FrozenMethod(value, owner) if is_a(owner, FrozenObject) else value
        elif issubclass(kind, tuple):
            if self.fits(items := cast("tuple[object, ...]", value)):
                parts = self.freeze_all(items, name, role, objects, level + 1)
                if not any(is_a(part, Frozen) for part in parts):
                    return self.frozen.setdefault(key, value)
                frozen = FrozenTuple(key, kind, parts)
        elif issubclass(kind, CONTAINERS) and not self.fits(cast(Sized, value)):
            self.oversized.append(cast(Sized, value))
            return self.frozen.setdefault(key, value)
        elif issubclass(kind, CONTAINERS) or key in self.frozen or (objects and is_plain(kind)):
            frozen = self.freeze_object(value, name, role, objects, level + 1, names)
        elif issubclass(kind, functools.partial):
            self.search(value, name, 0, level)
        else:
            self.others.append((value, name, role))
        frozen = self.frozen[key] = self.as_it_is(value, role) if frozen is value else frozen
        return frozen

    def as_it_is(self, value: object, role: Role) -> object:
        """An argument is held as torch's checkpoint holds it. An attribute must hold no graph."""
        if role is not OWNED:
            return value
        self.opaque.append(opaque := Opaque(value))
        return opaque

    def freeze_all(
        self, values: Iterable[object], name: str, role: Role, objects: int, level: int
    ) -> list[object]:
        values = list(values)
        kinds = set(map(type, values))
        if kinds <= ATOMS or self.take_modules(values, kinds):
            return values
        if len(values) <= limits.MAX_FOLLOWED:
            return [self.freeze(value, name, role, objects, level) for value in values]
        if Tensor not in kinds:
            return values
        self.data += [v for v in values if type(v) is Tensor and not v.is_inference()]
        if role is not OWNED or not any(map(_requires_grad, self.data)):
            return values
        return [FrozenTensor.held(v) if is_a(v, Tensor) and has_graph(v) else v for v in values]

    def freeze_tensor(self, tensor: Tensor, name: str, role: Role) -> object:
        if tensor.is_inference():  # It cannot be saved, and cannot change.
            return tensor
        found = self.tensors.get(id(tensor))
        if found is None or found.role is NAMED:
            is_named = found is not None
            found = self.tensors[id(tensor)] = FoundTensor(tensor, name, role, is_named=is_named)
            if role is not OWNED:
                found.frozen = self.freeze_argument(tensor, role)
            elif has_graph(tensor) or (type(tensor) is Tensor and not limits.is_small(tensor)):
                found.frozen = FrozenTensor.held(tensor)
        found.is_owned |= role is OWNED
        found.is_in_module |= self.is_in_module
        return found.frozen or tensor

    def freeze_argument(self, tensor: Tensor, role: Role) -> FrozenTensor | None:
        # A mask that every layer gets by keyword would be offloaded once for each of them.
        packs = self.packs_arguments and (role is POSITIONAL or tensor.requires_grad)
        detaches = self.detaches_arguments and tensor.requires_grad
        if not (packs or detaches) or is_parameter(tensor):
            return None
        fetch = save_through_hooks(tensor) if packs else tensor.detach().detach
        frozen = FrozenTensor.of(tensor, fetch)
        frozen.is_packed, frozen.is_leaf = packs, frozen.is_leaf or detaches
        return frozen

    def freeze_object(
        self, value: object, name: str, role: Role, objects: int, level: int, names: Names
    ) -> FrozenObject:
        kind, key = type(value), id(value)
        is_container = issubclass(kind, CONTAINERS)
        frozen = cast(FrozenObject, self.frozen.get(key) or FrozenObject.of(value, role is OWNED))
        if names is not None:
            names = None if is_container else self.follow(value, names, level)
        if key in self.frozen:
            names = union(names, self.frozen_names[key])
            if names == self.frozen_names[key]:
                return frozen
        self.frozen[key], self.frozen_names[key] = frozen, names
        if is_container:
            before = Items(value, selects := selection(value, None)).read()
            if type(contents := before.get(WHOLE)) is Contents:
                values = [Contents(self.freeze_all(contents, name, role, objects, level))]
            else:
                values = self.freeze_all(before.values(), name, role, objects, level)  # type: ignore[assignment]
            frozen.items = FrozenEntries(Items, selects, dict(zip(before, values, strict=True)))
            self.entries.append(FoundEntries(value, name, before, frozen.items))
        if frozen.has_attributes:
            # A dataclass is a container of arguments. Any other object has state of its own.
            if not (is_container or hasattr(kind, "__dataclass_fields__")):
                role = OWNED
            self.freeze_attributes(value, frozen, role, objects, level, names)
            if callable(value) and names is None:
                self.search(kind.__call__, name, limits.NAMED_OBJECTS, level)
        return frozen

    def freeze_attributes(
        self,
        value: object,
        frozen: FrozenObject,
        role: Role,
        objects: int,
        level: int,
        names: Names,
    ) -> None:
        before = Attributes(value, selects := selection(value, names)).read()
        attributes = frozen.attributes = FrozenEntries(Attributes, selects, before.copy())
        self.entries.append(FoundEntries(value, frozen.kind.__name__, before, attributes))
        self.room -= len(before)
        objects = max(objects - 1, 0) if self.room > 0 else 0
        for key, item in before.items():
            if type(item) not in ATOMS:
                name = f"{frozen.kind.__name__}.{key}"
                attributes.values[key] = self.freeze(item, name, role, objects, level)


def _calls(module: nn.Module) -> tuple[object, ...]:
    """The methods that run a whole module."""
    return nn.Module.__call__, type(module).__call__, getattr(type(module), "forward", None)
