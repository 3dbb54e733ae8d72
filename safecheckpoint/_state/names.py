"""What messages and the report call a piece of state, such as ``BatchNorm2d.running_mean``."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping
from types import CellType

from torch import Tensor, nn

from .._base.objects import is_a
from .._base.parts import CONTAINERS
from .._torch.modules import module_tables
from .change import Change, Key
from .record import Record
from .tables import Contents


class Names:
    """Finds names lazily, because the search is slow. It holds none of the call's arguments."""

    def __init__(self, record: Record, arguments: Mapping[int, str]) -> None:
        """``arguments`` has the names of the call's arguments, by id."""
        self._parts = [(part.notes, part.tables) for part in record.parts]
        self._arguments = arguments
        self._namespaces = {key for notes, _ in self._parts for key in notes.globals}

    def of(self, change: Change) -> str:
        if change.key is Key.REQUIRES_GRAD:
            return "requires_grad"
        if is_a(change.holder, Tensor):
            return self.of_tensor(id(change.holder), isinstance(change.holder, nn.Parameter))
        return self._of_entry(change.holder, change.key)

    def of_tensor(self, key: int, is_parameter: bool) -> str:
        return "parameter " * is_parameter + self.of_value(key, "tensor")

    def _of_entry(self, table: object, key: Hashable) -> str:
        if (owner := self._owners.get(id(table))) is not None:
            return type(owner).__name__ + ("" if isinstance(key, Key) else f".{key}")
        if type(table) is CellType:
            return f"closure variable {self._variables.get(id(table))!r}"
        if not is_a(table, CONTAINERS):
            return f"{type(table).__name__}.{key}"
        if id(table) in self._namespaces:
            return f"global {key!r}"
        return self.of_value(id(table), type(table).__name__)

    def of_value(self, key: int, kind: str) -> str:
        """A value is called after the outermost container or tuple that it is in."""
        while key not in self._arguments:
            if not (holder := self._holders.get(key)):
                return f"a {kind}"
            table, contents = self._tables.get(holder, (None, {}))
            name = next((name for name, value in contents.items() if id(value) == key), None)
            if type(table) is CellType:
                return f"the {kind} {self._variables.get(holder)!r} in its closure"
            if holder in self._namespaces:
                return f"the {kind} {name!r} among its globals"
            if table is not None and (holder in self._owners or not is_a(table, CONTAINERS)):
                return self._of_entry(table, name)
            key = holder
        return self._arguments[key]

    @functools.cached_property
    def _holders(self) -> dict[int, int]:
        """The id of each value's holder, by the value's id. The first link is the shortest path."""
        return dict(link for notes, _ in reversed(self._parts) for link in reversed(notes.links))

    @functools.cached_property
    def _tables(self) -> dict[int, tuple[object, Contents]]:
        return {
            id(table): (table, contents)
            for _, tables in self._parts
            for table, contents in tables.pairs()
        }

    @functools.cached_property
    def _owners(self) -> dict[int, object]:
        """The object whose attributes each table holds, by the table's id."""
        owners: dict[int, object] = {}
        for _, tables in self._parts:
            owners.update((id(vars(owner)), owner) for owner in tables.reach.owners)
            for module in (*tables.reach.modules, *tables.reach.members):
                owners.update(dict.fromkeys(map(id, module_tables(module)), module))
        return owners

    @functools.cached_property
    def _variables(self) -> dict[int, str]:
        return {key: name for notes, _ in self._parts for key, name in notes.variables.items()}
