"""What checkpointing did, as data and as a table.

Checkpointing is invisible when it works, and also when it is not in use at all. A report shows
which is the case. Each region takes a ``Row`` for its call site and counts into it. Only running
totals are stored, so a report does not grow with the number of steps.
"""

from __future__ import annotations

import copy
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypedDict

import torch

from . import _memory
from ._base.errors import Site
from ._base.scope import Scope
from ._base.sizes import format_size
from ._base.tensors import StorageKey, storages_of, total_bytes
from ._memory import MemoryData, Part, Phase, Usage
from ._torch.compiler import never_compiled

WITHIN_BUDGET = "within the budget"
OURS = "safecheckpoint"
LEFT_ALONE = "its own backward"  # the engine of a Function that is not covered
AUDITED = "it is being audited"  # the reason for leaving a call to torch or to a library

_DATA_VERSION = 1
_STORED_NAMES = 32
_SHOWN_NAMES = 4
_STORED_REASONS = 4
_NOTHING_HAPPENED = """\
safecheckpoint: no checkpointed call was made with gradients enabled. Likely reasons:
  - Checkpointing is off. Most libraries need it switched on, as by gradient_checkpointing_enable().
  - The model is in eval mode, where many libraries skip checkpointing, or runs under no_grad().
  - The library has a checkpoint of its own, or calls torch's and safecheckpoint.patch() is not on.
  - The calls are inside a graph that torch.compile had built before this report began."""

# Guards every total and the list of open reports, since recomputes run on autograd's threads.
_lock = threading.RLock()


class RowData(TypedDict):
    """One entry of ``Report.rows``. Sizes are totals over all calls."""

    file: str
    line: int
    name: str  # of the function or the module's class
    engine: str  # who ran the calls: "safecheckpoint", or such as "the compiler" or "torch"
    reason: str | None  # why that was not safecheckpoint
    calls: int  # for the compiler, how often it traced the call
    recomputed: int
    recompute_seconds: float
    released_bytes: int
    kept_bytes: int
    thinned_bytes: int  # dropped from kept regions, to be rebuilt from their other tensors
    selective_bytes: int  # stored by selective checkpointing
    kept_because: list[str]
    rewound: list[str]  # state that torch's checkpoint would not have rewound


class ReportData(TypedDict):
    """What ``Report.to_dict`` returns. It can be written as JSON."""

    version: int  # of this layout
    rows: list[RowData]
    peak_bytes: int | None  # None unless a budget has measured it
    memory: MemoryData | None  # None unless there was a region


# No slots: a report pickled by release 0.1.0 sets this record's __dict__, and finds the fields
# that it lacks on the class.
@dataclass
class _Totals:
    """The running totals of one call site in one report."""

    calls: int = 0  # forwards
    recomputes: int = 0  # of those forwards
    spared: int = 0  # forwards that a budget has kept to the end
    seconds: float = 0.0  # spent in recomputes, on the host
    released: int = 0  # bytes
    thinned: int = 0  # bytes
    selective: int = 0  # bytes
    kept: dict[str, int] = field(default_factory=dict)  # bytes, by the reason for keeping them
    rewound: dict[str, None] = field(default_factory=dict)  # names, as an ordered set

    def as_row(self, site: Site, engine: str = OURS, reason: str | None = None) -> RowData:
        return RowData(
            file=site.file,
            line=site.line,
            name=site.name,
            engine=engine,
            reason=reason,
            calls=self.calls,
            recomputed=self.recomputes,
            recompute_seconds=self.seconds,
            released_bytes=self.released,
            kept_bytes=sum(self.kept.values()),
            thinned_bytes=self.thinned,
            selective_bytes=self.selective,
            # A budget's zero means that it released everything later. Any other zero belongs to a
            # region that was kept before it could be measured.
            kept_because=[why for why, size in self.kept.items() if size or why != WITHIN_BUDGET],
            rewound=list(self.rewound),
        )


class Report:
    """What checkpointing did inside a ``with`` block. ``str()`` gives the table.

    Example::

        with safecheckpoint.report() as seen:
            train()
        recomputes = sum(row["recomputed"] for row in seen.rows)
    """

    def __init__(self) -> None:
        self._rows: dict[Site, _Totals] = {}
        # The number of calls that were not ours to run, by site, engine and reason.
        self._elsewhere: dict[tuple[Site, str, str], int] = {}
        self._peak: int | None = None
        self._usage = Usage()
        self._memory: MemoryData | None = None  # once it has been read after the block

    def __getstate__(self) -> dict[str, object]:
        state = {**vars(self), "_memory": self._settled_memory()}
        del state["_usage"]
        return state

    def __setstate__(self, state: dict[str, object]) -> None:
        """A report pickled by release 0.1.0 has only ``_rows``."""
        vars(self).update(vars(Report()), **state)

    def __enter__(self) -> Report:
        scope.enter(self)
        with _lock:
            _open.append(self)
            self._memory = None
        return self

    def __exit__(self, *exc_info: object) -> None:
        with _lock:
            _open.remove(self)
        scope.leave()

    @property
    def rows(self) -> list[RowData]:
        """One dict for each call site and engine, copied from the totals as they are now."""
        with _lock:
            ours = [totals.as_row(site) for site, totals in self._rows.items()]
            return ours + [_Totals(calls).as_row(*key) for key, calls in self._elsewhere.items()]

    def to_dict(self) -> ReportData:
        """Everything in the report as plain data, as in ``json.dumps(seen.to_dict())``."""
        memory = copy.deepcopy(self._settled_memory())
        return ReportData(
            version=_DATA_VERSION, rows=self.rows, peak_bytes=self._peak, memory=memory
        )

    def _settled_memory(self) -> MemoryData | None:
        if self._memory is not None or not self._usage.has_regions:
            return self._memory
        memory = measure_memory(self)
        if self not in _open:
            self._memory = memory
        return memory

    def __str__(self) -> str:
        if not (rows := self.rows):
            return _NOTHING_HAPPENED
        lines = _table([row for row in rows if row["engine"] == OURS])
        lines += [printable(_sentence(row)) for row in rows if row["engine"] != OURS]
        if (memory := self._settled_memory()) is not None:
            lines += _memory.table(memory)
        if self._peak is not None:
            lines.append(f"peak memory: {format_size(self._peak)}")
        return "\n".join(lines)

    __repr__ = __str__


def report() -> Report:
    """Collect what checkpointing does inside the ``with`` block, on any thread.

    Example::

        with safecheckpoint.report() as seen:
            train()
        print(seen)
    """
    return Report()


def report_until_exit() -> Report:
    """Start a report that counts every call of the process."""
    scope.default = Report()
    scope.default._usage.is_read_late = True
    return scope.default


def measure_memory(report: Report) -> MemoryData:
    with _lock:
        return report._usage.summary()


def current_phase(report: Report) -> Phase | None:
    with _lock:
        phases = report._usage.phases
        return None if phases.of_peak is None else phases.current


def count_spared(report: Report) -> int:
    """The recomputes that a budget has saved."""
    with _lock:
        return sum(totals.spared for totals in report._rows.values())


# ---------------------------------------------------------------- counting

scope: Scope[Report] = Scope("safecheckpoint.report")
_open: list[Report] = []  # on every thread


def _listening() -> set[Report]:
    """The reports that count a call made here.

    A thread that has opened reports counts only in those, so that two threads can measure
    themselves apart. Any other thread may be a worker, and counts in every open report.
    """
    with _lock:
        reports = set(scope.all()).intersection(_open) or set(_open)
    return reports if scope.default is None else {scope.default, *reports}


class Row:
    """A region's handle on its totals in each report that listens. Making one counts a call."""

    def __init__(self, site: Site, reports: set[Report]) -> None:
        with _lock:
            self._all = [report._rows.setdefault(site, _Totals()) for report in reports]
            for totals in self._all:
                totals.calls += 1
            self._usages = [report._usage for report in reports]

    def note_inputs(self, inputs: Sequence[torch.Tensor]) -> None:
        """Count a region's inputs as held for as long as this row lives."""
        with _lock:
            for usage in self._usages:
                usage.begin(self, inputs)

    def note_activations(self, saved: set[StorageKey], kept: set[StorageKey]) -> None:
        with _lock:
            for usage in self._usages:
                usage.note(Part.LARGEST_REGION, saved)
                usage.hold(self, Part.KEPT_ACTIVATIONS, kept)

    def end_loss(self) -> None:
        with _lock:
            for usage in self._usages:
                usage.end_loss()

    def count_spared(self, count: int) -> None:
        with _lock:
            for totals in self._all:
                totals.spared += count

    def count_released(self, size: int) -> None:
        with _lock:
            for totals in self._all:
                totals.released += size

    def count_kept(self, size: int, why: str) -> None:
        with _lock:
            for totals in self._all:
                # A reason can name a size that changes at every step, so their number is bounded.
                has_room = why in totals.kept or len(totals.kept) < _STORED_REASONS
                key = why if has_room or why == WITHIN_BUDGET else "other reasons"
                totals.kept[key] = totals.kept.get(key, 0) + size

    def count_thinned(self, size: int) -> None:
        """``size`` is negative when a region that was thinned is released after all."""
        with _lock:
            for totals in self._all:
                totals.thinned += size

    def count_selective(self, size: int) -> None:
        with _lock:
            for totals in self._all:
                totals.selective += size

    def count_recompute(self, seconds: float, rewound: list[str]) -> None:
        with _lock:
            for totals in self._all:
                totals.recomputes += 1
                totals.seconds += seconds
                for name in rewound:
                    if len(totals.rewound) < _STORED_NAMES:
                        totals.rewound[name] = None


def row_for(site: Site) -> Row | None:
    """Count a call that safecheckpoint runs. None if no report listens."""
    if not _open and scope.default is None:
        return None
    return Row(site, _listening())


def note_elsewhere(site: Site, engine: str, reason: str) -> None:
    """Count a call that ``engine`` runs in place of safecheckpoint."""
    key = site, engine, reason
    with _lock:
        for report in _listening():
            report._elsewhere[key] = report._elsewhere.get(key, 0) + 1


def note_left_alone(site: Site, reason: str) -> None:
    """Count a Function's recompute or nested backward that is neither rewound nor checked."""
    note_elsewhere(site, LEFT_ALONE, reason)


def note_logits(device: torch.device, count: int) -> None:
    """Record how many logits exist at once."""
    with _lock:
        for report in _listening():
            report._usage.note_logits(device, count)


def note_cache(tensors: Sequence[torch.Tensor]) -> int:
    """Record what a KV cache holds, and return its size."""
    storages = storages_of(tensors)
    with _lock:
        for report in _listening():
            report._usage.note(Part.KV_CACHE, storages)
    return total_bytes(storages)


@never_compiled
def enter_phase(phase: Phase, device: torch.device | None) -> None:
    """``device`` is that of the model, if a model begins the phase."""
    with _lock:
        for report in _listening():
            report._usage.enter_phase(phase, device)


def note_peak(size: int) -> None:
    """Record a measured peak of memory. A report shows the highest."""
    with _lock:
        for report in _listening():
            report._peak = max(report._peak or 0, size)


# ---------------------------------------------------------------- the table


@dataclass(frozen=True, slots=True)
class _Column:
    heading: str
    cell: Callable[[RowData], str]  # the text for one row
    align: str = ">"  # as in a format specification
    needed_by: Callable[[RowData], int] = bool  # the column is left out if no row needs it


def _place(row: RowData) -> str:
    return f"{row['name']} at {os.path.basename(row['file'])}:{row['line']}"


def _sentence(row: RowData) -> str:
    if row["engine"] == LEFT_ALONE:
        return f"{_place(row)} was left alone in its backward: {row['reason']}."
    return f"{_place(row)} went to {row['engine']}: {row['reason']}."


def _per_call(size: int, row: RowData) -> str:
    return format_size(size // row["calls"])


def _first_names(names: list[str]) -> str:
    shown = names if len(names) <= _SHOWN_NAMES else [*names[:_SHOWN_NAMES], "..."]
    return ", ".join(shown) or "-"


_COLUMNS = (
    _Column("call site", _place, "<"),
    _Column("calls", lambda row: str(row["calls"])),
    _Column("recomputed", lambda row: str(row["recomputed"])),
    _Column("released/call", lambda row: _per_call(row["released_bytes"], row)),
    _Column("kept/call", lambda row: _per_call(row["kept_bytes"], row)),
    _Column(
        "thinned/call",
        lambda row: _per_call(row["thinned_bytes"], row),
        needed_by=lambda row: row["thinned_bytes"],
    ),
    _Column(
        "selective/call",
        lambda row: _per_call(row["selective_bytes"], row),
        needed_by=lambda row: row["selective_bytes"],
    ),
    _Column("recompute time", lambda row: f"{row['recompute_seconds']:.3f} s"),
    _Column("kept because", lambda row: "; ".join(row["kept_because"]) or "-", "<"),
    _Column("rewound", lambda row: _first_names(row["rewound"]), "<"),
)


def _table(rows: list[RowData]) -> list[str]:
    columns = []
    for column in _COLUMNS:
        if any(map(column.needed_by, rows)):
            cells = [column.heading, *(printable(column.cell(row)) for row in rows)]
            width = max(map(len, cells))
            columns.append([f"{cell:{column.align}{width}}" for cell in cells])
    return ["  ".join(line).rstrip() for line in zip(*columns, strict=True)]


def printable(text: str) -> str:
    """File, class and attribute names must not move the cursor or break the row."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
