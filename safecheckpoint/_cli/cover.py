"""``run --cover NAME`` in each of the program's processes.

A mistyped name can be reported only at exit, when no class has matched it. A launcher such as
torchrun never defines the class itself. So its child processes write the names that they have
matched to a file, which the launcher reads at its exit.
"""

from __future__ import annotations

import atexit
import functools
import os
import secrets
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from .._patch import functions

_FILE = "SAFECHECKPOINT_COVERED"  # the variable with the path of the file of matched names


def cover_by_name(names: Sequence[str], is_main: bool) -> None:
    """Call this before the patch is on."""
    unmatched, reader = dict.fromkeys(names), None
    if is_main or _FILE not in os.environ:
        reader, name = os.getpid(), f"safecheckpoint-{secrets.token_hex(8)}"
        os.environ[_FILE] = os.path.join(tempfile.gettempdir(), name)
    path = Path(os.environ[_FILE])

    def on_match(name: str) -> None:
        if unmatched.pop(name, True) is None and os.getpid() != reader:
            with suppress(OSError), path.open("a") as file:
                file.write(f"{name}\n")

    def at_exit() -> None:
        if os.getpid() != reader:
            return
        matched = path.read_text().split() if path.exists() else []
        path.unlink(missing_ok=True)
        for name in (name for name in unmatched if name not in matched):
            sys.stderr.write(
                f"safecheckpoint: --cover {name} matched nothing, as the program defined no "
                "subclass of torch.autograd.Function with that name. --report lists the Functions "
                "that were left alone.\n"
            )

    functions.choices.names = {name: functools.partial(on_match, name) for name in names}
    atexit.register(at_exit)
