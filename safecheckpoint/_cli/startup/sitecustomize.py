"""Runs at the start of every Python process under the ``safecheckpoint`` command.

Python imports a module of this name by itself, and the command puts this folder on ``PYTHONPATH``.
The module only waits for torch to be imported, so a process that never imports torch pays nothing,
and a script can still set environment variables first. Any Python may load this file, however old,
so it imports nothing of ours until torch is imported.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_FOLDER))
_IS_MAIN = bool(os.environ.pop("SAFECHECKPOINT_MAIN", ""))


class _PatchAfterImport:
    """An import hook that activates the patch once torch is imported.

    If safecheckpoint is what imports torch, the hook waits for that outer import to finish.
    """

    importing = 0  # how many imports of torch or safecheckpoint are in progress, nested

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch" and name.partition(".")[0] != "safecheckpoint":
            return None
        others = [f for f in sys.meta_path if type(f) is not type(self) and hasattr(f, "find_spec")]
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if name == "safecheckpoint" and (spec is None or spec.loader is None):
            # The package is not installed for this Python, as in a checkout or in a child with
            # another environment. Use the copy that launched the program.
            from importlib.machinery import PathFinder

            spec = PathFinder.find_spec(name, [os.path.dirname(_PACKAGE)])
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self)
        return spec


class _Loader:
    """Runs a module with its real loader, and activates us when the outermost import is done."""

    def __init__(self, loader: Any, finder: _PatchAfterImport) -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        finder = self._finder
        module.__loader__ = module.__spec__.loader = self._loader
        finder.importing += 1
        try:
            self._loader.exec_module(module)
            if finder.importing == 1 and "torch" in sys.modules:
                _activate()
                if finder in sys.meta_path:
                    sys.meta_path.remove(finder)
        finally:
            finder.importing -= 1


def _activate() -> None:
    try:
        from safecheckpoint._cli.activate import activate

        activate(_IS_MAIN)
    except Exception as error:
        if _IS_MAIN:
            raise
        # A child may be an unrelated tool with its own torch, so warn and let it run.
        sys.stderr.write(f"safecheckpoint: process {os.getpid()} is NOT patched: {error}\n")


def _join_verification(folder: str) -> None:
    """Let ``safecheckpoint verify`` find this process to end it, and undo what it does to files."""
    import fcntl
    import random
    import runpy

    try:
        lock = os.open(os.path.join(folder, f"{os.getpgrp()}.group"), os.O_CREAT | os.O_RDWR)
        fcntl.flock(lock, fcntl.LOCK_SH)
        os.stat(os.path.join(folder, "task.json"))
    except FileNotFoundError:  # The run is over already.
        os._exit(1)
    runpy.run_path(os.path.join(_PACKAGE, "_cli", "verify", "journal.py"))["install"](folder)
    random.seed(0)  # The program may draw before it imports torch.


def _run_hidden_sitecustomize() -> None:
    """This file hides the environment's own sitecustomize, which must still run."""
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    sys.meta_path.insert(0, _PatchAfterImport())
    if "SAFECHECKPOINT_VERIFY" in os.environ:
        _join_verification(os.environ["SAFECHECKPOINT_VERIFY"])
    _run_hidden_sitecustomize()
    if "torch" in sys.modules:  # a .pth file has imported it already
        _activate()
