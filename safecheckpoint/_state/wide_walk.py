"""The walk for a program that is written for one pass, which has to find all that it may write.

``Walk`` can miss state, and the recompute's write to that then stands, as on torch. Here that would
be a wrong result. So this one also goes through the modules' hooks, and through the variables that
any code in reach names. What is in a closure or a global counts as the call's own.
"""

from __future__ import annotations

import io
import threading
from collections.abc import Container, Iterable, Iterator
from contextvars import ContextVar
from itertools import filterfalse
from types import FunctionType

from torch import nn

from .._base.objects import is_a
from .._torch.modules import call_hook_tables, global_hook_tables, module_tables
from . import limits, variables
from .calls import LISTENER_KEY
from .change import OWNED
from .kinds import Form, has_own_globals, kind_of
from .reach import Notes
from .walk import Depth, Found, Walk


def walk_for(depth: Depth, stops_at_roots: bool, members: Container[int] = ()) -> Walk:
    return (WideWalk if depth.is_wide else Walk)(depth, stops_at_roots, members)


class WideWalk(Walk):
    _named = OWNED
    _most_opened_in_a_dict = (
        limits.MAX_ITEMS
    )  # A hook may keep a meter for each of a model's layers.

    def run(self, start: Iterable[Found]) -> Walk:
        self._mentioned = {"forward", "__call__"}
        self._classes: dict[type, set[str]] = {}  # each with the attributes that have been followed
        self._followed: set[int] = set()
        self._module_links: list[tuple[int, int]] = []
        self._iterators: list[object] = []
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
            self._add_mentioned_attributes()
            super().run(())
        return self

    def notes(self) -> Notes:
        notes = super().notes()
        iterator = self._iterators[0] if self._iterators and "next" in self._mentioned else None
        return notes._replace(
            links=[*notes.links, *self._module_links],
            iterator=None if iterator is None else id(iterator),
        )

    def _add_hooks(self, module: nn.Module) -> None:
        attributes, *tables = module_tables(module)
        # With these links, a module that holds a graph is frozen like any other object.
        self._module_links.append((id(attributes), id(module)))
        self._module_links += [(id(table), id(attributes)) for table in tables]
        for table in call_hook_tables(module):
            self._module_links.append((id(table), id(attributes)))
            self._add_hook_table(table)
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
        elif form is Form.MODULE or form is Form.OBJECT:
            if not self._stops_at_roots:
                self._classes.setdefault(type(value), set())
        elif is_a(value, (ContextVar, threading.local)):
            self.reach.per_thread.append(value)
        elif is_a(value, Iterator) and not is_a(value, io.IOBase):
            self._iterators.append(value)

    def _add_mentioned_attributes(self) -> None:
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
        room = min(room, limits.ROOM_INSIDE)
        for reference, names in found.owners:
            if (owner := reference()) is not None:
                self._add_namespace(owner, variables.namespace_of(owner), names, room)
        self._push([closure() for closure in found.closures], 0, OWNED, room - 1)
