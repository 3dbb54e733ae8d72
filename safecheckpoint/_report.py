"""What happened: one row of running totals for each call site."""

from __future__ import annotations

import os
import threading

from ._base.errors import Site
from ._base.scope import Scope
from ._base.sizes import format_size

_MAX_NAMES = 32  # remembered for a row
_SHOWN_NAMES = 4
_HEADINGS = ("call site", "calls", "recomputed", "released/call", "kept/call", "recompute time",
             "kept because", "rewound")  # fmt: skip
_lock = threading.Lock()


class _Totals:
    def __init__(self) -> None:
        self.calls = self.recomputes = self.released = 0
        self.seconds = 0.0
        self.kept: dict[str, int] = {}
        self.rewound: dict[str, None] = {}

    def cells(self, site: Site) -> tuple[str, ...]:
        names = list(self.rewound)
        if len(names) > _SHOWN_NAMES:
            names[_SHOWN_NAMES:] = ["..."]
        # A size of zero is still a reason when the region could not even be measured.
        reasons = [why for why, size in self.kept.items() if size or why != WITHIN_BUDGET]
        return (
            f"{site.name} at {os.path.basename(site.file)}:{site.line}",
            str(self.calls),
            str(self.recomputes),
            format_size(self.released // self.calls),
            format_size(sum(self.kept.values()) // self.calls),
            f"{self.seconds:.3f} s",
            "; ".join(reasons) or "-",
            ", ".join(names) or "-",
        )


WITHIN_BUDGET = "within the budget"


class Report:
    """The context manager that ``report`` returns. ``str()`` gives the table."""

    def __init__(self) -> None:
        self._rows: dict[Site, _Totals] = {}

    def __enter__(self) -> Report:
        scope.enter(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        scope.leave()

    def __str__(self) -> str:
        with _lock:
            rows = [totals.cells(site) for site, totals in self._rows.items()]
        if not rows:
            return "safecheckpoint: no checkpointed call was made with gradients enabled."
        table = [_HEADINGS, *([_printable(cell) for cell in row] for row in rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        aligns = "<>>>>><<"
        lines = [
            "  ".join(f"{cell:{a}{w}}" for cell, a, w in zip(row, aligns, widths, strict=True))
            for row in table
        ]
        return "\n".join(line.rstrip() for line in lines)

    __repr__ = __str__


def _printable(text: str) -> str:
    """File, class and attribute names must not move the cursor or break the row."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def is_empty(report: Report) -> bool:
    return not report._rows


class Row:
    """A region's handle on its row in each active report. It counts one call."""

    def __init__(self, site: Site, reports: list[Report]) -> None:
        with _lock:
            self._all = [report._rows.setdefault(site, _Totals()) for report in set(reports)]
            for totals in self._all:
                totals.calls += 1

    def count_released(self, size: int) -> None:
        with _lock:
            for totals in self._all:
                totals.released += size

    def count_kept(self, size: int, why: str) -> None:
        with _lock:
            for totals in self._all:
                # Causes can name sizes that change at every step.
                is_known = why in totals.kept or len(totals.kept) < _SHOWN_NAMES
                key = why if is_known or why == WITHIN_BUDGET else "other reasons"
                totals.kept[key] = totals.kept.get(key, 0) + size

    def count_recompute(self, seconds: float, rewound: list[str]) -> None:
        with _lock:
            for totals in self._all:
                totals.recomputes += 1
                totals.seconds += seconds
                for name in rewound:
                    if len(totals.rewound) < _MAX_NAMES:
                        totals.rewound[name] = None


scope: Scope[Report] = Scope("safecheckpoint.report")


def row_for(site: Site) -> Row | None:
    reports = scope.all()
    return Row(site, reports) if reports else None


def report() -> Report:
    """Collect what checkpointing does inside the ``with`` block. Print the result to see it."""
    return Report()
