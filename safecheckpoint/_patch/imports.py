"""Act on a module once it has been imported, without being the one to import it.

A library may be imported after ``patch()``, or never. So a finder on ``sys.meta_path`` waits for
its name, lets the other finders locate it, and lends it a loader that reports back at the end.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import cast


def when_imported(undo: ExitStack, name: str, action: Callable[[], None]) -> None:
    """Call ``action`` now if the module is loaded, and else after its import, until undone."""
    if sys.modules.get(name) is not None:
        action()
        return
    finder = _Finder(name, action)
    sys.meta_path.insert(0, finder)
    undo.callback(finder.remove)


class _Finder:
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self.name, self.action = name, action
        self.is_searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self.name or self.is_searching:
            return None
        # The search comes back here, also through other hooks that ask every finder in turn.
        self.is_searching = True
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path)
            spec = next(filter(None, specs), None)
        finally:
            self.is_searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = cast(Loader, _ReportingLoader(spec.loader, self))
        return spec

    def remove(self) -> None:
        # Not in place: another thread's import may be going through the list.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]


class _ReportingLoader:
    def __init__(self, loader: Loader, finder: _Finder) -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = cast(ModuleSpec, module.__spec__).loader = self._loader
        self._loader.exec_module(module)
        if self._finder in sys.meta_path:
            self._finder.remove()
            self._finder.action()
