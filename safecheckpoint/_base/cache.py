"""What earlier calls have found out, within a bound on the memory for it."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import ClassVar, Generic, TypeVar

T = TypeVar("T")

_MOST = 8192  # the total size of one table's facts


class Cache(dict[Hashable, T], Generic[T]):
    """Facts that can be learned again, so that forgetting them all is safe."""

    instances: ClassVar[list[dict[Hashable, object]]] = []  # so that tests can start afresh

    def __init__(self) -> None:
        super().__init__()
        self.instances.append(self)  # type: ignore[arg-type]
        self._size = 0

    def put(self, key: Hashable, value: T = None, size: int = 1) -> None:  # type: ignore[assignment]
        """``size`` weighs an entry that grows with a region: the number of its saved tensors."""
        if key not in self:
            if self._size + size > _MOST:
                self.clear()
            self._size = self._size + size if self else size
        self[key] = value


class Latest(Cache["weakref.ref[T]"], Generic[T]):
    """Records that calls can share for as long as one of them holds them.

    A ``WeakValueDictionary`` would run Python code for each record that dies.
    """

    def find(self, key: Hashable) -> T | None:
        reference = self.get(key)
        return None if reference is None else reference()

    def share(self, key: Hashable, record: T) -> T:
        self.put(key, weakref.ref(record))
        return record
