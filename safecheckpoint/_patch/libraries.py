"""What the adapters of other libraries' checkpoints share.

Such a checkpoint has conventions of its own for the two passes, which ``call_in_contexts`` keeps.
It may also have options that we lack, and ``leave_to_library`` says so when a call needs one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from types import ModuleType

import torch

from .. import _checkpoint
from .._base.errors import Site, warn_once
from .._route import note_elsewhere

MakeContext = Callable[[], AbstractContextManager[object]]


def call_in_contexts(
    function: Callable[..., object],
    args: Sequence[object],
    kwargs: dict[str, object],
    forward: MakeContext,
    recompute: MakeContext,
) -> object:
    """Checkpoint a call, with each pass inside a new context from ``forward`` or ``recompute``."""
    settings = {"context_fn": lambda: (forward(), _Renewed(recompute))}
    return _checkpoint.call(function, args, kwargs, settings)


class _Renewed(ExitStack):
    """A context that can be entered again, as it is for each backward under ``retain_graph``."""

    def __init__(self, make: MakeContext) -> None:
        super().__init__()
        self._make = make

    def __enter__(self) -> _Renewed:
        self.enter_context(self._make())
        return self


def leave_to_library(
    function: Callable[..., object], library: ModuleType, owner: str, reason: str, fix: str
) -> None:
    """Say, once in a warning and each time in the reports, that ``owner`` runs this call."""
    note_elsewhere(function, owner, reason)
    if torch.is_grad_enabled():
        # The cause is the same wherever the library is called, so the warning points at it.
        warn_once(
            Site(library.__file__ or owner, 1, owner),
            reason,
            f"safecheckpoint leaves calls to {owner}'s own checkpoint, because {reason}. They are "
            f"not rewound or checked. To have them covered, {fix}.",
        )
