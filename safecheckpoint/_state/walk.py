"""The walk from a function and its arguments to all the state that they lead to.

It goes through modules, containers, the program's own objects, closures, and the globals that their
code names. Nothing that it finds is asked to do anything. A wrong guess here costs no gradient:
what the walk misses is not rewound, and the check says so if that matters.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from itertools import filterfalse
from types import BuiltinMethodType, CellType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._base.cache import Cache
from .._base.parts import built_in_base, slot_values
from .._base.tensors import has_graph
from .._torch.modules import (
    BUFFERS,
    COMPILED_CALL,
    COMPILED_FUNCTION,
    MODULE_INTERNALS,
    module_tables,
)
from . import exempt, limits
from .change import ARGUMENT, BUFFER, NAMED, OWNED, TAG, Role
from .kinds import ATOMS, Form, Kind, global_names, has_own_globals, kind_of, kinds, methods_behind
from .reach import Notes, Reach
from .route import Route, can_start_route
from .tables import read
from .tensors import limits_for

# A value that is yet to be looked into, the id of what holds it, its role, and the room left.
Found = tuple[Any, int, Role, int]

_methods = Cache[list]()  # ``methods_behind`` a bound method, by its class's ``Kind`` and its name


class Depth(NamedTuple):
    """How closely one call site's state is read."""

    copied: frozenset[Hashable] = frozenset()  # the kinds of tensor to copy whatever their size
    searches_long_lists: bool = False  # for tensors, although their items are not looked into
    most_members: float = limits.MAX_MEMBERS
    # If set, a ``WideWalk`` is used. It recognises the hooks whose state is not to be recorded.
    skips_hook: Callable[[object], bool] | None = None

    @property
    def is_wide(self) -> bool:
        return self.skips_hook is not None


USUAL_DEPTH = Depth()


def parts_of(value: Any) -> Sequence[object]:
    """What a value holds and cannot be made to change: the way on to further tables."""
    cls = type(value)
    if issubclass(cls, tuple):
        return tuple.__getitem__(value, slice(None))
    if cls is MethodType:
        return value.__func__, value.__self__
    if cls is BuiltinMethodType:
        return (value.__self__,)
    if issubclass(cls, functools.partial):
        return value.func, value.args, value.keywords
    if cls is FunctionType:
        return value.__defaults__, value.__kwdefaults__, *(value.__closure__ or ())
    return (object.__getattribute__(value, "__dict__"),) if cls.__dictoffset__ else ()


def by_graph(tensors: Iterable[Tensor]) -> tuple[set[int], set[int]]:
    """The ids of the non-parameter tensors without a graph, and of the tensors with one."""
    constants, computed = set[int](), set[int]()
    for tensor in tensors:
        if type(tensor) is not nn.Parameter:
            (computed if has_graph(tensor) else constants).add(id(tensor))
    return constants, computed


class Walk:
    _named: Role = NAMED  # the role of what is in a closure or a global
    _most_opened_in_a_dict: int = limits.MAX_OPENED

    def __init__(self, depth: Depth, stops_at_roots: bool, members: Container[int] = ()) -> None:
        """
        Args:
            stops_at_roots: leave modules and objects in ``roots``, for walks of their own. Many
                calls lead to the same ones, and can then share their record.
            members: the ids of the modules whose own attributes an earlier walk has found.
        """
        self.roots: list[Found] = []
        self.reach = Reach([], [], [], [], [], [], [], [], [], [])
        self._depth, self._stops_at_roots, self._members = depth, stops_at_roots, members
        self._queue: list[Found] = []
        self._position = 0  # of the first value in the queue that is still to be looked into
        self._seen: set[object] = set(exempt.whole)
        # The parts of the ``Notes``.
        self._roles: dict[int, Role] = {}
        self._ignored: dict[int, Container[Hashable]] = {}
        self._globals: dict[int, Sequence[str]] = {}
        self._variables: dict[int, str] = {}
        self._tensor_roles: list[Role] = []
        self._logs: set[int] = set()  # the ids of the items of long containers
        self._statistics: set[int] = set()
        self._namespace_owners: list[object] = []  # functions, Python modules and classes
        self._has_compiled_code = self._has_recurrent_layers = False

    def run(self, start: Iterable[Found]) -> Walk:
        queue, seen, position = self._queue, self._seen, self._position
        queue += start
        # Functions wait until the end, so that what is both owned and named counts as owned.
        functions: list[Found] = []
        while position < len(queue) or functions:
            if position == len(queue):
                self._add_function(*functions.pop())
                continue
            value, _, role, room = found = queue[position]
            position += 1
            if id(value) in seen:
                continue
            seen.add(id(value))
            kind = kinds.get(id(type(value))) or kind_of(type(value))
            if kind.form is _TENSOR:
                self._add_tensor(value, role)
            elif kind.form is _FUNCTION:
                functions += [found] * (room > 0)
            elif kind.form is _MODULE or (room > 0 and position < limits.MAX_VALUES):
                _HANDLERS[kind.form](self, found, kind)
        self._position = position
        return self

    def notes(self) -> Notes:
        tensors = self.reach.tensors
        others = [tensor for tensor in tensors if type(tensor) is not nn.Parameter]
        constants, computed = by_graph(others)
        return Notes(
            self._roles, self._ignored, self._globals, self._variables,
            [(id(value), holder) for value, holder, _, _ in self._queue], self._tensor_roles,
            limits_for(tensors, self._tensor_roles, self._logs, self._depth.copied), constants,
            computed, self._statistics, self._stops_at_roots, self._has_compiled_code,
            any(map(nn.parameter.is_lazy, others)), self._has_recurrent_layers,
        )  # fmt: skip

    def route(self) -> Route:
        """A ``Route`` to this walk's objects, through the holders of those it cannot start from."""
        needed = {holder for value, holder, _, _ in self._queue if not can_start_route(value)}
        attributes = list(map(vars, self.reach.modules))
        needed.update(map(id, self.reach.owners), map(id, self.reach.modules), map(id, attributes))
        functions = [value for value, *_ in self._queue if type(value) is FunctionType]
        needed.update(map(id, functions), (id(each.__closure__) for each in functions))
        on_the_way = [value for value, *_ in self._queue if id(value) in needed]
        on_the_way += filter(None, (each.__closure__ for each in functions))
        on_the_way += self._namespace_owners
        needed.update(map(id, self._namespace_owners))
        return Route(self.reach, on_the_way + attributes, needed)

    def _push(self, values: Iterable[object], holder: int, role: Role, room: int) -> None:
        for value in values:
            if type(value) not in ATOMS:
                self._queue.append((value, holder, role, room))

    def _add_table(self, table: object, role: Role) -> None:
        self.reach.tables.append(table)
        if role is not OWNED:
            self._roles[id(table)] = role

    def _values_in(self, table: dict[Any, object], owner: object) -> Iterable[object]:
        """The table's values, except those exempted with ``leave_alone(owner, name)``."""
        if (ignored := exempt.attributes.get(id(owner))) is None:
            return dict.values(table)
        self._ignored[id(table)] = ignored
        return [value for key, value in dict.items(table) if key not in ignored]

    # ------------------------------------------------------------ modules

    def _add_module(self, found: Found, kind: Kind) -> None:
        module, _, _, room = found
        if self._stops_at_roots:
            self.roots.append(found)
            return
        self.reach.modules.append(module)
        attributes, parameters, buffers, children = module_tables(module)
        if not isinstance(parameters, dict):  # TorchScript keeps them in C++.
            self._push([*module.parameters(), *module.buffers()], id(module), BUFFER, room)
            return
        if id(module) not in self._members:
            self._add_attributes(module, attributes, kind, room)
        self.reach.tables.extend((parameters, buffers, children))
        for table in (parameters, buffers):
            if table or exempt.attributes:
                self._push(self._values_in(table, module), id(table), BUFFER, room)
        self._has_recurrent_layers |= kind.is_recurrent
        if kind.keeps_statistics:
            self._statistics.update(map(id, dict.values(buffers)))
        if kind.is_list_of_modules and len(children) > self._depth.most_members:
            self._add_members(self._values_in(children, module), room)
        elif children or exempt.attributes:
            self._push(self._values_in(children, module), id(children), OWNED, room)

    def _add_attributes(
        self, module: nn.Module, attributes: dict[str, object], kind: Kind, room: int
    ) -> None:
        self.reach.tables.append(attributes)
        self.reach.owners.append(module)
        key = id(attributes)
        self._has_compiled_code |= kind.is_compiled or COMPILED_CALL in attributes
        skipped, inside = MODULE_INTERNALS, min(room, limits.ROOM_INSIDE)
        if exempt.attributes and (ignored := exempt.attributes.get(id(module))):
            skipped |= ignored
            self._ignored[key] = ignored
        for name in filterfalse(skipped.__contains__, list(attributes)):
            if type(value := attributes.get(name)) not in ATOMS:
                self._queue.append((value, key, BUFFER, inside))
        if kind.methods:
            self._add_methods(kind.methods)

    def _add_members(self, members: Iterable[Any], room: int) -> None:
        """Record only the members' own attributes: a closure over 100 blocks may run just one.

        The rest of a block is recorded when it runs.
        """
        for member in members:
            if member is not None and id(member) not in self._seen:
                self.reach.members.append(member)
                kind = kinds.get(id(type(member))) or kind_of(type(member))
                self._add_attributes(member, attributes := vars(member), kind, room)
                if (buffers := attributes.get(BUFFERS)) and not kind.keeps_statistics:
                    self._add_own_buffers(member, buffers, room)

    def _add_own_buffers(self, member: nn.Module, buffers: object, room: int) -> None:
        """Record a member's buffers now: ``block.forward(x)`` uses them, and no hook sees that."""
        if isinstance(buffers, dict):
            self.reach.tables.append(buffers)
            self._push(self._values_in(buffers, member), id(buffers), BUFFER, room)

    def _add_tensor(self, tensor: Tensor, role: Role) -> None:
        if tensor.is_inference():  # An inference tensor cannot be saved, and cannot change.
            return
        self.reach.tensors.append(tensor)
        self._tensor_roles.append(role)
        if type(tensor) is nn.Parameter:
            self._add_table(tags := vars(tensor), TAG)
            self.reach.owners.append(tensor)
            self._values_in(tags, tensor)

    # ------------------------------------------------------------ containers and objects

    def _add_container(self, found: Found, kind: Kind) -> None:
        container, _, role, room = found
        role = OWNED if role is BUFFER else role
        base = type(container) if type(container) in (dict, list) else built_in_base(container)
        if (length := base.__len__(container)) > limits.MAX_ITEMS:
            self.reach.unrecorded.extend([container] * (role is not NAMED and base is not tuple))
            return
        is_dict = issubclass(base, dict)
        items = [*(self._values_in(container, container) if is_dict else base.__iter__(container))]
        classes = set(map(type, items))
        is_list_of_modules = length > self._depth.most_members and _are_modules(classes)
        if is_list_of_modules and self._stops_at_roots:
            self.roots.append(found)
            return
        if base is not tuple:
            self._add_table(container, role)
            if is_dict and length:
                self.reach.keyed.append(container)
        if kind.has_dict and (attributes := parts_of(container)[0]) and base is not tuple:
            self._push([attributes], id(container), role, room)
        if is_list_of_modules:
            self._add_members(items, room)
        elif not classes <= ATOMS:
            if length > limits.MAX_OPENED_NAMED:
                self._logs.update(map(id, items))
            most = self._most_opened_in_a_dict if is_dict else limits.MAX_OPENED
            if length > (limits.MAX_OPENED_NAMED if role is NAMED else most):
                is_searched = self._depth.searches_long_lists and role is not NAMED
                items = [item for item in items if type(item) is Tensor] if is_searched else []
            self._push(items, id(container), role, room - 1)

    def _add_object(self, found: Found, kind: Kind) -> None:
        owner, _, role, room = found
        role, room = OWNED if role is BUFFER else role, room - limits.OBJECT_COST
        # A dataclass among the arguments is only their container, and is new in each call.
        is_container = role is ARGUMENT and hasattr(type(owner), "__dataclass_fields__")
        if self._stops_at_roots and not is_container:
            self.roots.append(found)
            return
        if kind.has_slots:
            self._add_table(owner, role)
            if ignored := exempt.attributes.get(id(owner), frozenset()):
                self._ignored[id(owner)] = ignored
            values = [value for name, value in slot_values(owner).items() if name not in ignored]
            self._push(values, id(owner), role, room)
        if kind.has_dict:
            attributes: Any = parts_of(owner)[0]
            self._seen.add(id(attributes))
            self._push([attributes], id(owner), role, room)  # only for the link
            self._add_table(attributes, role)
            self.reach.owners.append(owner)
            self._push([*self._values_in(attributes, owner)], id(attributes), role, room)
        if kind.methods:
            self._add_methods(kind.methods)

    def _add_array(self, found: Found, _kind: Kind) -> None:
        array, _, role, _ = found
        if not array.flags.writeable or id(array) in self._logs:
            return
        # torch has no negative strides, and few kernels for other dtypes than these.
        view = array[(*(slice(None, None, -1 if step < 0 else 1) for step in array.strides), ...)]
        with contextlib.suppress(TypeError, ValueError):  # The array holds objects or long records.
            view = view if view.dtype.kind in "bifc" else view.view(f"i{view.itemsize}")
            self._push([torch.from_numpy(view)], id(array), role, 1)

    def _add_generator(self, found: Found, _kind: Kind) -> None:
        self.reach.generators.append(found[0])

    # ------------------------------------------------------------ code

    def _add_bound(self, found: Found, _kind: Kind) -> None:
        bound, _, role, room = found
        if type(bound) is not MethodType:
            self._push(parts_of(bound), id(bound), role, room)
            return
        self._push(parts_of(bound), id(bound), NAMED if role is NAMED else OWNED, room)
        cls, name = type(bound.__self__), getattr(bound.__func__, "__name__", "")
        if (methods := _methods.get(key := (kind_of(cls), name))) is None:
            _methods.put(key, methods := methods_behind(cls, [name]))
        if name != "__call__" and name != "forward":  # These two are walked with the object itself.
            self._add_methods(methods)

    def _add_methods(self, methods: list[Any]) -> None:
        if id(methods) not in self._seen:
            self._seen.add(id(methods))
            self._push([method() for method in methods], 0, self._named, limits.ROOM_INSIDE)

    def _add_function(self, function: FunctionType, _holder: int, _role: Role, room: int) -> None:
        self._has_compiled_code |= hasattr(function, COMPILED_FUNCTION)
        room, code = min(room - 1, limits.ROOM_INSIDE), function.__code__
        # Closures may nest to any depth on their way to a module. Globals lead too far for that.
        enclosed = 1 + (limits.ROOM_INSIDE if self._stops_at_roots else room)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":
                self._variables[id(cell)] = name
                self._queue.append((cell, id(function), self._named, enclosed))
        if not has_own_globals(function):
            return
        defaults = function.__defaults__, function.__kwdefaults__
        self._push(defaults, id(function), self._named, enclosed)
        if names := global_names(code):
            self._add_namespace(function, function.__globals__, names, room)

    def _add_namespace(
        self, owner: object, namespace: dict[str, object], names: Sequence[str], room: int
    ) -> None:
        if (key := id(namespace)) not in self._globals:
            self.reach.namespaces.append(namespace)
            self._namespace_owners.append(owner)
        self._globals[key] = [*dict.fromkeys([*self._globals.get(key, ()), *names])]
        self._roles[key] = self._named
        values = [
            value
            for value in map(namespace.get, names)
            # Following imported functions would lead through whole libraries.
            if type(value) is not FunctionType
            or value.__globals__ is namespace
            or "__wrapped__" in vars(value)
        ]
        self._push(values, key, self._named, room)

    def _add_cell(self, found: Found, _kind: Kind) -> None:
        cell: CellType = found[0]
        self._add_table(cell, self._named)
        self._push(read(cell).values(), id(cell), self._named, found[3] - 1)

    def _pass_over(self, _found: Found, _kind: Kind) -> None:
        pass


def _are_modules(classes: Iterable[type]) -> bool:
    return all(issubclass(cls, nn.Module) for cls in classes)


# An enum's members are slow to look up, and these are needed for every value.
_TENSOR, _MODULE, _FUNCTION = Form.TENSOR, Form.MODULE, Form.FUNCTION
_HANDLERS: dict[Form, Callable[[Walk, Found, Kind], None]] = {
    Form.MODULE: Walk._add_module,
    Form.CONTAINER: Walk._add_container,
    Form.OBJECT: Walk._add_object,
    Form.CELL: Walk._add_cell,
    Form.BOUND: Walk._add_bound,
    Form.ARRAY: Walk._add_array,
    Form.GENERATOR: Walk._add_generator,
    Form.OPAQUE: Walk._pass_over,
}
