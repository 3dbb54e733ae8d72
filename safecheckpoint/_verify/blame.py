"""Whose checkpoint made a difference, at which call site, and why."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from .compare import STEPS
from .records import LEFT_ALONE, Kind, Run
from .verification import Difference

if TYPE_CHECKING:
    from .._report import RowData

SHOWN_SITES = 4
_TORCHS = "torch's checkpoint"


def owners_in(stock: Run, are_blamed: bool) -> str:
    """Name the checkpoints that a run used, as the singular subject of a sentence."""
    rows = (stock.at_fault if are_blamed else []) or stock.rows
    engines = [row["engine"] for row in rows if row["engine"] != LEFT_ALONE]
    owners = list(dict.fromkeys(map(_checkpoint_of, engines))) or [_TORCHS]
    if len(owners) == 1:
        return owners[0]
    is_unsure = are_blamed and not stock.at_fault
    return " or ".join(owners) if is_unsure else f"each of {' and '.join(owners)}"


def _checkpoint_of(engine: str) -> str:
    if engine.startswith("the Function"):
        return engine
    return _TORCHS if "compil" in engine else f"{engine}'s checkpoint"


def suspects_of(run: Run) -> list[str]:
    """The call sites that the audit blames, else those that were rewound or kept, else all."""
    rows = (
        run.at_fault
        or [row for row in run.rows if row["rewound"] or row["kept_because"]]
        or run.rows
    )
    return list(dict.fromkeys(map(site_of, rows)))[:SHOWN_SITES]


def site_of(row: RowData) -> str:
    file = row["file"].removeprefix(os.path.join(os.getcwd(), ""))
    return f"{row['name']} at {file}:{row['line']}"


def cause_of(ours: Run, differences: list[Difference], stock: Run) -> str | None:
    """Explain the stock run's differences by their kinds, and by what we did to avoid them."""
    owner = owners_in(stock, are_blamed=True)
    if differences and all(difference.name == STEPS for difference in differences):
        return f"the program may have caught an error from {owner}, and ended early."
    kinds = {difference.kind for difference in differences if not difference.missing}
    rewound = list(dict.fromkeys(name for row in ours.rows for name in row["rewound"]))
    kept = [reason for row in ours.rows for reason in row["kept_because"]]
    causes = []
    if any(difference.missing for difference in differences):
        causes.append(
            f"{'with use_reentrant=True, ' if owner == _TORCHS else ''}{owner} passes no gradient "
            "back unless one of its tensor arguments requires grad and it returns its results as "
            "plain tensors"
        )
    if Kind.BUFFER.value in kinds:
        causes.append(
            f"{owner} runs the forward again in the backward, which updates these "
            "buffers a second time"
        )
    if Kind.ATTRIBUTE.value in kinds:
        causes.append("the recompute writes these attributes a second time")
    if Kind.STREAM.value in kinds:
        causes.append(
            f"{owner} does not rewind this random stream, so its recompute draws other "
            "numbers than the forward did"
        )
    if not causes and rewound:
        causes.append(
            f"{owner} recomputes from state that has changed since the forward "
            f"({', '.join(rewound[:SHOWN_SITES])})"
        )
    if not causes and kept:
        causes.append(f"the function cannot be run a second time, because {kept[0]}")
    if not causes and stock.at_fault:
        causes.append(
            f"{owner} recomputes other values than the forward had, as when it does not rewind "
            "torch's random stream or autocast"
        )
    if not causes and differences:
        causes.append(
            "not known. The recompute may not repeat the forward, or use_reentrant=True may "
            "lose a part of a gradient, as it does if no tensor argument requires grad"
        )
    return "; and ".join(causes) + "." if causes else None
