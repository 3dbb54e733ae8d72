"""Which engine runs a checkpointed call.

Calls have several entry points: our own functions, torch's under the patch, and other
libraries' under their adapters. Each asks ``engine_for``, so one setting steers them all.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass

import torch

from . import _report
from ._base.errors import Site
from ._state import is_recomputing
from ._torch.dynamo import is_inside_compile


class Engine(enum.Enum):
    HOOKS = enum.auto()  # that of safecheckpoint.checkpoint
    EXECUTOR = enum.auto()  # that of safecheckpoint.reentrant.checkpoint
    ORIGINAL = enum.auto()  # what would run without safecheckpoint: torch's or a library's own
    PLAIN = enum.auto()  # none: the function is only called


@dataclass(slots=True)
class Routing:
    """The choices that hold for the whole process."""

    is_patched: bool = False  # whether calls of torch's checkpoint come to us
    reentrant: Engine = Engine.HOOKS  # for patched calls with use_reentrant=True
    forced: Engine | None = None  # for every call, while runs are being compared
    has_tiles: bool = True  # off in the runs that have to agree in every bit
    is_audited: bool = False  # whether the adapters stay, to show torch's calls to the audit

    @property
    def is_auditing(self) -> bool:
        """Whether calls go to the audit. If the program turns the patch on, the patch wins."""
        return self.is_audited and (self.forced is Engine.ORIGINAL or not self.is_patched)


routing = Routing()


def engine_for(use_reentrant: bool | None) -> Engine:
    """The engine for a call that reaches us through the patch."""
    if routing.is_audited and not routing.is_patched:
        return Engine.ORIGINAL
    return routing.forced or (routing.reentrant if use_reentrant else Engine.HOOKS)


def note_elsewhere(function: Callable[..., object], engine: str, reason: str) -> None:
    """Tell the reports that ``engine`` runs this call of ``function``, and we do not."""
    if torch.is_grad_enabled() and not is_recomputing():
        _report.note_elsewhere(Site.of_call(function), engine, reason)


def note_original(function: Callable[..., object], owner: str) -> None:
    """``engine_for`` has left this call to ``owner``, whose checkpoint the program called."""
    note_elsewhere(function, owner, why_original())


def why_original() -> str:
    if routing.is_auditing:
        return _report.AUDITED
    return "runs are being compared" if routing.forced else 'patch(reentrant="torch") is on'


def note_plain(function: Callable[..., object]) -> None:
    """``engine_for`` has turned this call into a plain one."""
    note_elsewhere(function, "a plain call", "runs are being compared")


def note_traced(function: Callable[..., object]) -> None:
    """A tracer other than dynamo is recording this call, which torch's checkpoint will run."""
    if not is_inside_compile():  # Otherwise the call was noted when dynamo traced it.
        note_elsewhere(function, "torch", "export, make_fx or a fake mode was tracing it")
