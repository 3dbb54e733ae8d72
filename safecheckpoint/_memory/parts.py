"""The parts of a peak, as data and as a table, and what to try against the largest."""

from __future__ import annotations

import enum
from typing import TypedDict

from .._base.sizes import format_size

# A cure that costs the user only a flag comes first, if its part is at least this share.
_WORTH_A_FLAG = 0.1


class Part(enum.Enum):
    """The name in lower case is the key in the JSON, and the value is the label in the table."""

    WEIGHTS = "weights"
    GRADIENTS = "gradients"
    OPTIMIZER_STATE = "optimizer state"
    REGION_INPUTS = "the regions' inputs"
    KEPT_ACTIVATIONS = "kept activations"
    LARGEST_REGION = "the largest region"
    LOGITS = "the logits"  # with what the loss makes of them
    KV_CACHE = "a KV cache"
    EVALUATION = "an evaluation"
    PYTHON = "Python and its libraries"
    REST = "the rest"

    @property
    def key(self) -> str:
        return self.name.lower()


class Phase(enum.Enum):
    """A stretch of a training program. The value completes "The peak came ..."."""

    SET_UP = "before the first step"
    FORWARD = "in a forward"
    LOSS = "in the loss"  # from the output layer until the backward has come to the blocks
    BACKWARD = "in a backward"
    BETWEEN_STEPS = "between two steps, as in the optimizer's"
    EVALUATION = "in an evaluation, or another forward without gradients"


class MemoryData(TypedDict):
    device: str
    peak_bytes: int | None  # its high-water mark, if it has one
    parts: dict[str, int]  # bytes, by ``Part.key``
    peak_phase: str | None  # the name of a ``Phase`` in lower case. Only ``--fit`` follows them.


_ALWAYS = {Part.WEIGHTS, Part.GRADIENTS, Part.OPTIMIZER_STATE, Part.PYTHON, Part.REST}
_IN_A_STEP = _ALWAYS | {Part.REGION_INPUTS, Part.KEPT_ACTIVATIONS, Part.KV_CACHE}
_ALIVE = {
    Phase.SET_UP: {Part.WEIGHTS, Part.PYTHON, Part.REST},
    Phase.FORWARD: _IN_A_STEP | {Part.LARGEST_REGION},
    Phase.LOSS: _IN_A_STEP | {Part.LOGITS},
    Phase.BACKWARD: _IN_A_STEP | {Part.LARGEST_REGION},
    Phase.BETWEEN_STEPS: _ALWAYS,
    Phase.EVALUATION: _ALWAYS | {Part.EVALUATION},
}

_SMALLER_BATCH = "a smaller batch or shorter sequences, with gradient accumulation to make up"
_FEWER_TRAINED = "train fewer weights, as with LoRA, or shard them over more devices"
_CURES = {
    Part.WEIGHTS: "load the weights in a lower precision, or shard them over more devices",
    Part.GRADIENTS: _FEWER_TRAINED,
    Part.OPTIMIZER_STATE: f"an optimizer with less state, such as Adafactor; or {_FEWER_TRAINED}",
    Part.REGION_INPUTS: _SMALLER_BATCH,
    Part.KEPT_ACTIVATIONS: "a lower --peak or --budget",
    Part.LARGEST_REGION: _SMALLER_BATCH,
    Part.LOGITS: _SMALLER_BATCH,
    Part.KV_CACHE: "pass use_cache=False to the model in training, if nothing reads that cache",
    Part.EVALUATION: "a smaller batch in the evaluation",
    Part.REST: _SMALLER_BATCH,
}
_REST_OUTSIDE_STEPS = {
    Phase.SET_UP: "load the model and the data with less memory, as no step has needed as much",
    Phase.BETWEEN_STEPS: "an optimizer that needs fewer temporaries, as with foreach=False; or "
    "look at what else the program does between two steps",
    Phase.EVALUATION: _CURES[Part.EVALUATION],
}


def beside_python(phase: Phase | None) -> set[Part]:
    """The parts, except ``PYTHON``, that are alive in an evaluation or else in a training step."""
    parts = _ALIVE[phase] if phase is Phase.EVALUATION else set(Part) - {Part.EVALUATION}
    return parts - {Part.PYTHON}


def phase_of(memory: MemoryData) -> Phase | None:
    name = memory.get("peak_phase")  # A report that was pickled before 0.4.0 has none.
    return None if name is None else Phase[name.upper()]


def table(memory: MemoryData) -> list[str]:
    peak, phase = memory["peak_bytes"], phase_of(memory)
    what = "memory" if peak is None else f"the peak of {format_size(peak)}"
    width = max(len(part.value) for part in Part)
    return [
        f"What {what} on {memory['device']} is made of, each part at its largest:",
        *(
            f"  {part.value:{width}} {format_size(memory['parts'][part.key]):>10}"
            for part in Part
            if part.key in memory["parts"]
        ),
        *([] if phase is None else [f"The peak came {phase.value}."]),
    ]


def advice(memory: MemoryData, flags: dict[Part, str], phase: Phase | None) -> str:
    """The one thing to try next, against what was in memory in that phase.

    ``flags`` has the cures that this run has shown to be at hand, by the part that they lower.
    """
    alive = set(Part) if phase is None else _ALIVE[phase]
    sizes = {part: memory["parts"].get(part.key, 0) for part in Part if part in alive}
    del sizes[Part.PYTHON]  # Nothing that we could advise lowers it.
    least = _WORTH_A_FLAG * sum(sizes.values())
    easy = [part for part in (*flags, Part.KEPT_ACTIVATIONS, Part.KV_CACHE) if sizes.get(part)]
    part = max([each for each in easy if sizes[each] >= least] or sizes, key=sizes.__getitem__)
    if part is Part.REST and part not in flags and phase in _REST_OUTSIDE_STEPS:
        return _REST_OUTSIDE_STEPS[phase]
    return flags.get(part, _CURES[part])
