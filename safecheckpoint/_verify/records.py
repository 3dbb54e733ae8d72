"""What is kept of a run. It is small, whatever the model's size, and reading it needs no torch."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .._report import RowData

# These strings are copied from _report and _tiles, because those modules import torch.
LEFT_ALONE = "its own backward"
TILED = ("a loss in tiles", "an MLP in tiles")


class Way(enum.Enum):
    """What checkpointed calls do in a run. The value is how messages say it."""

    PLAIN = "checkpointing off"
    TORCH = "torch's checkpoint"
    OURS = "safecheckpoint"
    # The ways in which ``verify --fit`` runs the program.
    ALONE = "the program alone"
    FIT = "--fit"
    FIT_WITHOUT_TILES = "--fit without tiles"


class Kind(enum.Enum):
    """What is compared. Differences are listed in this order, which puts causes before effects."""

    BUFFER = "buffer"
    ATTRIBUTE = "attribute"
    STREAM = "random stream"
    GRADIENT = "gradient"
    RESULT = "result"
    PARAMETER = "parameter"


@dataclass(frozen=True, slots=True)
class Sketch:
    """A stand-in for a value. Two sketches are about as far apart as their values are."""

    # What must be equal exactly: a tensor's dtype and shape, or the hash of a stream's state.
    form: str
    # The elements of a small tensor, or random projections of a large one.
    values: Sequence[float] = ()
    # The spacing of the dtype's numbers around 1. It is 0 for values that are never rounded.
    eps: float = 0.0
    # False if an element is infinite or NaN. Such elements are only counted, so they can hide a
    # difference.
    is_finite: bool = True
    # The magnitude of the largest element, which sets what one rounding can cost.
    largest: float = 0.0


@dataclass(frozen=True, slots=True)
class Reading:
    """One thing that is compared, at one moment."""

    # What sort of thing it is.
    kind: Kind
    # As in ``named_parameters()``, or the name of the variable that holds it.
    name: str
    # The class of the outermost module that holds it, if one does.
    model: str | None
    # None for a gradient that is None.
    sketch: Sketch | None


@dataclass(frozen=True, slots=True)
class Observation:
    """Everything that is compared, at one moment."""

    # The moment, worded to follow "after" in a message: "the first backward", "step 2".
    moment: str
    # Whether an update may have carried earlier rounding into the parameters by now.
    is_step: bool
    # The readings, each under a key that identifies the same value in every run.
    readings: dict[str, Reading]


@dataclass(slots=True)
class Recording:
    """What one process did in one run."""

    # The observations, oldest first.
    observations: list[Observation] = field(default_factory=list)
    # The process's checkpointed calls, as a report shows them.
    rows: list[RowData] = field(default_factory=list)
    # The rows in which the audit found a fault, if torch or a library ran those calls.
    at_fault: list[RowData] = field(default_factory=list)
    # Whether the process ran any backward.
    ran_backward: bool = False
    # Whether a backward ran inside another, as it does under torch's use_reentrant=True.
    nested_backward: bool = False
    # The eps of the coarsest dtype that the backward computed in, as under autocast.
    coarsest_eps: float = 0.0
    # How many tensors had no values that could be read, such as those on the meta device.
    unreadable: int = 0
    # Whether another process trained at the same time, with the same rank or with none.
    has_twin: bool = False
    # The releases and the device, for a bug report.
    environment: str = ""


@dataclass(slots=True)
class Run:
    """One run of the program, in one way."""

    # By the name of the process, such as "rank 1". The only process of a program is named "".
    recordings: dict[str, Recording]
    # If the program failed: the end of what it printed, or its traceback.
    error: str | None = None

    @property
    def rows(self) -> list[RowData]:
        """The checkpointed calls of all processes."""
        return [row for recording in self.recordings.values() for row in recording.rows]

    @property
    def has_tiles(self) -> bool:
        return any(row["engine"] in TILED for row in self.rows)

    @property
    def is_compiled(self) -> bool:
        """Whether the compiler planned a recompute."""
        return any("compil" in row["engine"] for row in self.rows)

    @property
    def at_fault(self) -> list[RowData]:
        return [row for recording in self.recordings.values() for row in recording.at_fault]
