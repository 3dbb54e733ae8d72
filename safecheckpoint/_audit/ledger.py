"""What the audit has found in this process, from which step on, as data and as text."""

from __future__ import annotations

import enum
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypedDict

from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from .._base.errors import Site
from .._base.samples import Samples, move_to_cpu
from .._report import AUDITED, OURS, RowData, printable
from .._torch.modes import unobserved

_MOST_NAMES = 32  # of one kind of finding at one call site
_SHOWN_NAMES = 6
_CURE = "What to do: run it without --audit, which gives the plain result or says why it cannot."


class Finding(enum.Enum):
    """Each value is the text of the finding."""

    UPDATED_TWICE = "the recompute updated this a second time"
    OTHER_VALUES = "the recompute gave other values than the forward"
    LOST_GRADIENT = "its result has no graph, so gradients were lost unless that is meant, as for"


class Moment(NamedTuple):
    """A program's steps are its optimizer's. If it has none, they are its backward calls."""

    step: int
    backward: int


class FindingData(TypedDict):
    file: str
    line: int
    name: str  # of the function or the module's class
    kind: str  # "updated_twice", "other_values" or "lost_gradient"
    what: str  # the state, the tensor or the parameter
    detail: str
    first_step: int  # counted from 1


class AuditData(TypedDict):
    recomputes: int  # how many were audited
    findings: list[FindingData]
    notes: list[str]  # what was not audited, or could not be decided


class Ledger:
    def __init__(self) -> None:
        self._lock = threading.RLock()  # Recomputes run on autograd's threads.
        self._found: dict[tuple[Site, Finding], dict[str, tuple[Moment, str]]] = {}
        self._notes: dict[tuple[Site, str], None] = {}
        self._waiting: list[tuple[Sequence[Samples], Callable[[], None]]] = []
        self._steps_of = WeakIdKeyDictionary()  # by each optimizer's first parameter
        self._steps = self._backwards = self._recomputes = 0

    @contextmanager
    def afresh(self) -> Iterator[None]:
        """Start empty, and go on with the earlier findings after the block."""
        earlier = dict(vars(self))
        vars(self).update(vars(Ledger()))
        try:
            yield
        finally:
            vars(self).update(earlier)

    def sites_at_fault(self) -> list[Site]:
        self.judge_waiting()
        with self._lock:
            return list(dict.fromkeys(site for site, _ in self._found))

    def now(self) -> Moment:
        return Moment(self._steps + 1, self._backwards + 1)

    def count_step(self, optimizer: Optimizer) -> None:
        """Several optimizers may share a step, as in a GAN. One that is made anew counts on."""
        key = next(
            (each for group in optimizer.param_groups for each in group["params"]), optimizer
        )
        with self._lock:
            self._steps_of[key] = count = self._steps_of.get(key, 0) + 1
            self._steps = max(self._steps, count)
        self.judge_waiting()

    def count_backward(self) -> None:
        with self._lock:
            self._backwards += 1
        self.judge_waiting()

    def count_recompute(self, samples: Sequence[Samples], judge: Callable[[], None]) -> None:
        """Samples on an accelerator wait for the backward's end, so that the CPU waits once."""
        with self._lock:
            self._recomputes += 1
            self._waiting.append((samples, judge))
        if not any(each.batches for each in samples):
            self.judge_waiting()

    def judge_waiting(self) -> None:
        with self._lock, unobserved():
            waiting, self._waiting = self._waiting, []
            move_to_cpu(each for samples, _ in waiting for each in samples)
            for _, judge in waiting:
                judge()

    def add(self, site: Site, kind: Finding, what: str, moment: Moment, detail: str = "") -> None:
        with self._lock:
            names = self._found.setdefault((site, kind), {})
            if len(names) < (1 if kind is Finding.OTHER_VALUES else _MOST_NAMES):
                names.setdefault(what, (moment, detail))

    def note(self, site: Site, text: str) -> None:
        with self._lock:
            if len(self._notes) < _MOST_NAMES:
                self._notes[site, text] = None

    def to_dict(self, rows: Sequence[RowData]) -> AuditData:
        """``rows`` are the report's, which has the calls that went past the audit."""
        self.judge_waiting()
        with self._lock:
            findings = [
                FindingData(
                    file=site.file,
                    line=site.line,
                    name=site.name,
                    kind=kind.name.lower(),
                    what=what,
                    detail=detail,
                    first_step=moment.step if self._steps else moment.backward,
                )
                for (site, kind), names in self._found.items()
                for what, (moment, detail) in names.items()
            ]
            notes = [f"{_place(*site)} {text}." for site, text in self._notes]
        notes += [_not_audited(row) for row in rows if row["reason"] != AUDITED]
        return AuditData(recomputes=self._recomputes, findings=findings, notes=notes)


ledger = Ledger()


def _place(file: str, line: int, name: str) -> str:
    return f"{name} at {os.path.basename(file)}:{line}"


def _not_audited(row: RowData) -> str:
    why = "safecheckpoint runs it" if row["engine"] == OURS else row["reason"]
    return f"{_place(row['file'], row['line'], row['name'])} was not audited: {why}."


def describe(audit: AuditData) -> str:
    count = f"{audit['recomputes']:,} recompute{'' if audit['recomputes'] == 1 else 's'}"
    groups: dict[str, dict[tuple[int, str], list[str]]] = {}
    for found in audit["findings"]:
        kinds = groups.setdefault(_place(found["file"], found["line"], found["name"]), {})
        what = f"{found['what']} ({found['detail']})" if found["detail"] else found["what"]
        kinds.setdefault((found["first_step"], found["kind"]), []).append(what)
    if groups:
        lines = [f"The audit of {count} found that checkpointing changes this program's results."]
    elif audit["recomputes"]:
        lines = [f"The audit found nothing in {count}."]
    else:
        lines = ["The audit saw no recompute, and so has no verdict. Is checkpointing switched on?"]
    for place, kinds in groups.items():
        lines.append(place)
        for (step, kind), names in sorted(kinds.items()):
            shown = ", ".join(sorted(names)[:_SHOWN_NAMES])
            more = " and more" if len(names) > _SHOWN_NAMES else ""
            lines.append(f"  from step {step}, {Finding[kind.upper()].value}: {shown}{more}")
    lines += [f"Note: {note}" for note in audit["notes"]]
    return "\n".join(map(printable, [*lines, _CURE] if groups else lines))
