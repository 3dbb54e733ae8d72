"""The walk for a program that is written for one pass, which has to find all that it may write.

``Walk`` can miss state, and the recompute's write to that then stands, as on torch. Here that would
be a wrong result. So this one also goes through the modules' hooks, and through the variables that
any code in reach names. What is in a closure or a global counts as the call's own.
"""

from __future__ import annotations

import contextlib
import io
import threading
import weakref
from collections.abc import Container, Iterable, Iterator
from contextvars import ContextVar
from itertools import filterfalse
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from .._base.objects import dereference, is_a
from .._base.parts import length_of, parts
from .._torch.modules import (
    MODULE_INTERNALS,
    call_hook_tables,
    global_hook_tables,
    module_tables,
    parametrizations_cache,
)
from . import exempt, limits, variables
from .calls import LISTENER_KEY
from .change import OWNED
from .kinds import ATOMS, Form, has_own_globals, kind_of
from .reach import Notes
from .walk import Depth, Found, Walk, parts_of

_ROOM_OF_A_NAME = 2  # containers, one inside another, below an attribute that the code names
_WEAK: tuple[type, ...] = (
    weakref.ref,
    weakref.WeakKeyDictionary,
    weakref.WeakValueDictionary,
    *weakref.ProxyTypes,
)


def _held_weakly(holder: Any) -> object:
    """What a weak reference, proxy or weak dict holds. A block may hold its trainer that way."""
    if is_a(holder, weakref.ProxyTypes):
        with contextlib.suppress(ReferenceError, AttributeError):
            return holder.__sizeof__.__self__
        return None
    return dereference(holder) if is_a(holder, weakref.ref) else holder.data


def _is_native_memory(value: Any) -> bool:
    """Whether it can be written through the buffer protocol, like an ``array`` or a C struct."""
    try:
        with memoryview(value) as view:
            return not view.readonly
    except (TypeError, ValueError, BufferError):
        return False


def walk_for(depth: Depth, stops_at_roots: bool, members: Container[int] = ()) -> Walk:
    return (WideWalk if depth.is_wide else Walk)(depth, stops_at_roots, members)


class WideWalk(Walk):
    _named = OWNED
    # A hook may keep a meter for each of a model's layers.
    _most_opened_in_a_dict = limits.MAX_ITEMS

    def run(self, start: Iterable[Found]) -> Walk:
        self._mentioned = {"forward", "__call__"}
        self._classes: dict[type, set[str]] = {}  # each with the attributes that have been followed
        self._followed: set[int] = set()
        self._module_links: list[tuple[int, int]] = []
        self._iterators: list[object] = []
        self._may_write = False
        position = modules = 0
        super().run(start)
        while position < len(self._queue):
            found, position = self._queue[position:], len(self._queue)
            for module in self.reach.modules[modules:]:
                self._add_hooks(module)
            modules = len(self.reach.modules)
            for value, _, _, room in found:
                if id(value) not in self._followed and (room > 0 or is_a(value, nn.Module)):
                    self._followed.add(id(value))
                    self._follow(value, room)
            self._add_mentioned_methods()
            self._add_mentioned_attributes()
            super().run(())
        return self

    def notes(self) -> Notes:
        notes = super().notes()
        iterator = self._iterators[0] if self._iterators and "next" in self._mentioned else None
        return notes._replace(
            links=[*notes.links, *self._module_links],
            iterator=None if iterator is None else id(iterator),
            may_write=self._may_write,
            names_data="data" in self._mentioned,
        )

    def _add_hooks(self, module: nn.Module) -> None:
        attributes, *tables = module_tables(module)
        # With these links, a module that holds a graph is frozen like any other object.
        self._module_links.append((id(attributes), id(module)))
        self._module_links += [(id(table), id(attributes)) for table in tables]
        for table in call_hook_tables(module):
            self._module_links.append((id(table), id(attributes)))
            self._add_hook_table(table)
        if (cache := parametrizations_cache(module)) is not None:
            self._add_namespace(cache[0], vars(cache[0]), cache[1], limits.ROOM_INSIDE)
        if module is self.reach.modules[0]:
            for table in global_hook_tables():
                self._ignored[id(table)] = (LISTENER_KEY,)
                self._add_hook_table(table)

    def _add_hook_table(self, table: dict[int, object]) -> None:
        self.reach.tables.append(table)
        if table:
            hooks = filterfalse(self._depth.skips_hook, list(table.values()))
            self._push(hooks, id(table), OWNED, limits.ROOM)

    def _follow(self, value: object, room: int) -> None:
        form = kind_of(type(value)).form
        if form is Form.FUNCTION:
            assert isinstance(value, FunctionType)
            if has_own_globals(value):
                self._add_variables(variables.behind_function(value), room)
                self._push([vars(value) or None], id(value), OWNED, room)
        elif form is Form.MODULE or form is Form.OBJECT:
            if not self._stops_at_roots:
                self._classes.setdefault(type(value), set())
        elif is_a(value, (ContextVar, threading.local, variables.CACHED_FUNCTION)):
            self.reach.indirect.append(value)
        elif is_a(value, _WEAK):
            self._push([_held_weakly(value)], id(value), OWNED, room)
        elif is_a(value, Iterator) and not is_a(value, io.IOBase):
            self._iterators.append(value)
        elif form is Form.OPAQUE and id(value) not in exempt.whole and _is_native_memory(value):
            self.reach.unrecorded.append(value)

    def _add_mentioned_attributes(self) -> None:
        """``self.trainer.state.meters`` is followed to any depth, as the code names each step."""
        for owner in self.reach.owners:
            if not (is_a(owner, Tensor) or id(owner) in exempt.attributes):
                attributes: Any = parts_of(owner)[0]
                for name in sorted(self._mentioned.intersection(attributes) - MODULE_INTERNALS):
                    self._give_room(attributes[name], id(attributes), _ROOM_OF_A_NAME)

    def _give_room(self, value: object, holder: int, room: int) -> None:
        """Look into a value, or into its items, if the walk has come to it with no room left."""
        if is_a(value, type) and value not in self._classes:
            self._classes[value] = set()  # as in ``self.collector_class.add(loss)``
            self._add_mentioned_methods()
        if type(value) in ATOMS or is_a(value, Tensor) or id(value) in exempt.whole:
            return
        if id(value) not in self._followed:
            self._seen.discard(id(value))
            self._push([value], holder, OWNED, limits.ROOM_INSIDE)
        elif room and is_a(value, (dict, list, tuple)) and length_of(value) <= limits.MAX_OPENED:
            for _, item in parts(value):
                self._give_room(item, id(value), room - 1)

    def _add_mentioned_methods(self) -> None:
        """``self.router.route(x)`` calls a method that no code of the router's own class names."""
        count = 0
        while count < len(self._mentioned):
            count = len(self._mentioned)
            for cls, followed in self._classes.items():
                for base in variables.own_bases(cls):
                    for name in sorted((self._mentioned & vars(base).keys()) - followed):
                        followed.add(name)
                        found = variables.behind_attribute(cls, name)
                        self._add_variables(found, limits.ROOM_INSIDE)

    def _add_variables(self, found: variables.Variables, room: int) -> None:
        self._mentioned |= found.mentioned
        self._may_write |= found.may_write
        room = min(room, limits.ROOM_INSIDE)
        for reference, names in found.owners:
            if (owner := reference()) is not None:
                self._add_namespace(owner, variables.namespace_of(owner), names, room)
        self._push([closure() for closure in found.closures], 0, OWNED, room - 1)
