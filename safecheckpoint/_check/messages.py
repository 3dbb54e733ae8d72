"""Why a recompute may have differed: first what was seen to change, and only then a guess."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from .._base.errors import USE_EXECUTOR, CheckpointError
from .check import Check

NAMES_SHOWN = 4
_GUESS = (
    "it may read something that changed after the forward and is out of reach, such as an "
    "iterator, a thread-local, a tensor written through .data, a hook that was added or removed, "
    "or a random generator inside a library"
)
_NOT_REWOUND = "something that it reads has changed, and rewind=False or --no-rewind leaves it so"
_LEAVE_IT = "make sure that it reads the same in the backward as in the forward"
_OTHER_PATH = (
    f"If the passes differ by design (TorchScript, varying shapes), {USE_EXECUTOR}. For another "
    'library\'s reentrant checkpoint, safecheckpoint.patch(reentrant="torch") leaves the calls '
    "to it"
)
_FIND_IT = (
    "To see the first operator at which the passes part, run the forward inside "
    "`with safecheckpoint.set_checkpoint_debug_enabled(True):`."
)
_GO_ON = (
    'If the difference does no harm, `with safecheckpoint.options(on_mismatch="warn"):` or '
    "`safecheckpoint run --on-mismatch warn` lets the run go on."
)
NO_REWIND = (
    "For a whole program that is written for two passes, use "
    "`with safecheckpoint.options(rewind=False):` or `safecheckpoint run --no-rewind`."
)


class Clues(NamedTuple):
    """What was seen to have changed, when a recompute ran."""

    causes: Sequence[str]  # the changes that should have been rewound and could not be
    suspects: Sequence[str] = ()  # its writes that are never rewound: in its closure, or uncopied
    not_rewound: Sequence[str] = ()  # what other code has changed, and this attempt left so
    writes: Collection[str] = ()  # what the forward wrote, and this attempt rewound
    has_rewound: bool = False  # whether it rewound anything

    def seen(self) -> str:
        if self.causes or not (changed := [*self.suspects, *self.not_rewound]):
            return "; ".join(self.causes)
        return f"{_first_of(changed)} changed after the call began, and is not rewound"

    def cause(self) -> str:
        if self.causes:
            return self.seen()
        if self.seen():
            return f"{self.seen()}. If that does not reach its result, {_GUESS}"
        return f"this is a guess, as no change was seen: {_GUESS}"

    def aside(self) -> str:
        """A sentence to add to another message, or nothing."""
        return f" Note that {seen}." if (seen := self.seen()) else ""

    def on_writes(self) -> str:
        if not self.writes:
            return f" {NO_REWIND}" if self.has_rewound else ""
        return (
            f" What its forward wrote to {_first_of(sorted(self.writes))} was rewound. If the "
            "recompute is meant to see or to change that, exempt it with "
            f"safecheckpoint.leave_alone(obj, name). {NO_REWIND}"
        )


def _first_of(names: Sequence[str]) -> str:
    return ", ".join(names[:NAMES_SHOWN]) + (" and more" if len(names) > NAMES_SHOWN else "")


def mismatch_error(
    check: Check, problem: str, clues: Clues, same_path: bool, can_go_on: bool = False
) -> CheckpointError:
    """``same_path`` says that both passes saved the same kinds of tensors, and as many."""
    if not check.options.rewind:
        return check.site.error(problem, _NOT_REWOUND, "let its state be rewound", _FIND_IT)
    if clues.causes:
        fix = "make that change after the backward"
    elif clues.suspects:
        fix = "pass it as an argument, which is rewound, or make that change after the backward"
    else:
        fix = _LEAVE_IT
    if not (same_path or clues.causes):
        fix += f". {_OTHER_PATH}"
    details = _FIND_IT if check.trace is None else check.trace.explain(check.tolerance)
    if can_go_on and check.trace is None:
        details += f" {_GO_ON}"
    return check.site.error(problem, clues.cause(), fix, details + clues.on_writes())
