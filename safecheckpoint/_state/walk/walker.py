"""The walk from a function and its arguments to all that they lead to.

What the call owns (arguments, the attributes of modules, a method's object) is *frozen*, so that it
can be rewound. What it merely names (its closure and its globals) is only *searched*, by
``search.py``. Nothing that is found is asked to do anything: see ``entries.py``.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence, Sized
from types import CodeType, FunctionType, MethodType
from typing import cast

from torch import Tensor, nn

from ..._base.objects import is_a
from ..._base.tensors import has_graph, is_computed
from ..._torch.hooks import save_through_hooks
from ..._torch.tensors import is_parameter
from .. import exempt, limits
from ..entries import WHOLE, Attributes, Contents, Items
from ..limits import ATOMS
from .focus import WHOLE_FOREST, Focus
from .forest import Forest, Roots, large_roots
from .frozen import (
    Frozen,
    FrozenCall,
    FrozenEntries,
    FrozenMethod,
    FrozenObject,
    FrozenTensor,
    FrozenTuple,
)
from .names import Names, taken_from_self, union
from .opaque import Opaque
from .reach import (
    NAMED,
    OWNED,
    PASSED,
    POSITIONAL,
    FoundEntries,
    FoundForest,
    FoundTensor,
    Reach,
    Role,
    Variable,
)
from .search import CONTAINERS, Searcher, is_plain, passed_over
from .tree import selection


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
        site: where the call was made. Without it, large forests are looked at whole.
        packs_arguments: send the arguments through the saved-tensor hooks that are active.
        detaches_arguments: give the recompute new leaves in place of differentiable arguments.
    """
    walker = _Walker(packs_arguments, detaches_arguments)
    call = walker.freeze_call(function, args, kwargs, POSITIONAL, 0)
    walker.record_modules(site, (function, *args, *kwargs.values()))
    return Reach(
        call, walker.forests, walker.tensors, walker.data, walker.entries, walker.oversized,
        walker.opaque,
        walker.variables, walker.left_alone(), walker.functions, walker.others,
    )  # fmt: skip


class _Walker(Searcher):
    def __init__(self, packs_arguments: bool, detaches_arguments: bool) -> None:
        super().__init__()
        self.packs_arguments, self.detaches_arguments = packs_arguments, detaches_arguments
        # More parts of the result.
        self.forests: list[FoundForest] = []
        self.entries: list[FoundEntries] = []
        self.oversized: list[Sized] = []
        self.opaque: list[Opaque] = []
        self.data: list[Tensor] = []
        self.is_in_focus = False  # whether what is being frozen belongs to a block in focus
        self.frozen_names: dict[int, Names] = {}  # the attributes that are frozen so far, by id
        self.called: nn.Module | None = None  # the module that is the function itself

    def left_alone(self) -> list[Variable]:
        """The variables that the code assigns, or whose contents can change and are not frozen."""
        return [
            variable
            for variable in self.variables
            if variable.is_assigned
            or (id(value := variable.read()) not in self.frozen and _has_contents(type(value)))
        ]

    def record_modules(self, site: Hashable, given: Sequence[object]) -> None:
        def focus_in(forest: Hashable) -> Focus:
            return Focus.of(site, (forest, *self.marks(given))) if site else WHOLE_FOREST

        while self.roots or self.groups:  # Their attributes can lead to more modules.
            roots = self.next_roots()
            for known in self.forests:
                roots = {k: root for k, root in roots.items() if k not in known.forest.module_ids}
            if roots:
                is_used_whole = len(roots) == 1 and id(self.called) in roots
                self.record(*Forest.of(roots, is_used_whole, focus_in))

    def next_roots(self) -> Roots:
        """Large ones get a forest each, so that calls which reach different small ones share it."""
        if self.groups:
            return self.groups.pop()
        roots, self.roots = self.roots, {}
        if len(roots) > 1 and (key := next(filter(large_roots.__contains__, roots), None)):
            self.roots = roots
            return {key: roots.pop(key)}
        return roots

    def marks(self, given: Iterable[object]) -> list[Hashable]:
        """What tells this call from others that reach the same modules."""
        values = [*given, *map(Variable.read, self.variables)]
        for function in self.functions:
            values += function.__code__, *(function.__defaults__ or ())
        for value in values:  # It grows, as a partial's arguments count too.
            if type(value) is functools.partial:
                values += value.func, *value.args, *value.keywords.values()
            elif type(value) is MethodType:
                values.append(value.__self__)
        marks: list[Hashable] = [value for value in values if type(value) in (int, str)]
        return marks + [id(value) for value in values if is_a(value, (nn.Module, CodeType))]

    def record(self, forest: Forest, focus: Focus) -> None:
        found, first_variable = FoundForest(forest, focus, {}, {}), len(self.variables)
        self.forests.append(found)
        for number in forest.deep_trees:
            tree = forest.trees[number]
            self.is_in_focus = len(forest.trees) == 1 or number in (focus.trees or ())
            found.live[number] = values = tree.deep_values()
            found.frozen[number] = [
                self.freeze(value, name, OWNED, limits.ATTRIBUTE_OBJECTS, 0)
                for value, name in zip(values, tree.deep_names, strict=True)
            ]
            for tensor in tree.unlisted:
                self.freeze(tensor, "a TorchScript module's tensor", OWNED, 0, 0)
        # A function that a module holds may close over last step's graph. Holding its cell would
        # chain each step to the one before.
        if len(self.variables) > first_variable:
            new = self.variables[first_variable:]
            self.variables[first_variable:] = [v for v in new if not is_computed(v.read())]
        for method in forest.methods:
            self.search(method, "a method", limits.NAMED_OBJECTS, 0)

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
        passed = passed_over(values, limits.MAX_OWNED_TENSORS)
        if role is OWNED and passed is not ATOMS:  # They are not frozen one by one.
            values = [
                FrozenTensor.held(v) if type(v) is Tensor and v.requires_grad else v for v in values
            ]
            passed |= {FrozenTensor}
        if passed is not ATOMS:
            self.data += [v for v in values if type(v) is Tensor and not v.is_inference()]
        if passed.issuperset(map(type, values)) or self.take_modules(values):
            return values
        freeze = self.freeze
        return [v if type(v) in passed else freeze(v, name, role, objects, level) for v in values]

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
        found.is_in_focus |= self.is_in_focus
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


def _has_contents(kind: type) -> bool:
    if kind in ATOMS or kind is FunctionType:
        return False
    return issubclass(kind, (tuple, *CONTAINERS)) or is_plain(kind)


def _calls(module: nn.Module) -> tuple[object, ...]:
    """The methods that run a whole module."""
    return nn.Module.__call__, type(module).__call__, getattr(type(module), "forward", None)
