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
    LOGITS = "the logits"
    REST = "the rest"

    @property
    def key(self) -> str:
        return self.name.lower()


class MemoryData(TypedDict):
    device: str
    peak_bytes: int | None  # its high-water mark, if it has one
    parts: dict[str, int]  # bytes, by ``Part.key``


_SMALLER_BATCH = "a smaller batch or shorter sequences, with gradient accumulation to make up"
_FEWER_TRAINED = "train fewer weights, as with LoRA, or shard them over more devices"
_CURES = {
    Part.WEIGHTS: "load the weights in a lower precision, or shard them over more devices",
    Part.GRADIENTS: _FEWER_TRAINED,
    Part.OPTIMIZER_STATE: f"an optimizer with less state, such as Adafactor; or {_FEWER_TRAINED}",
    Part.REGION_INPUTS: _SMALLER_BATCH,
    Part.KEPT_ACTIVATIONS: "a lower --peak or --budget, or the fix for each region that was kept",
    Part.LARGEST_REGION: "smaller regions, such as attention and the MLP apart, with apply(where=)",
    Part.LOGITS: "use only operators that keep the logits deferred; --report names any other",
    Part.REST: f"switch off a KV cache in training, as with use_cache=False; or {_SMALLER_BATCH}",
}


def table(memory: MemoryData) -> list[str]:
    peak = memory["peak_bytes"]
    what = "memory" if peak is None else f"the peak of {format_size(peak)}"
    width = max(len(part.value) for part in Part)
    return [
        f"What {what} on {memory['device']} is made of, each part at its largest:",
        *(
            f"  {part.value:{width}} {format_size(memory['parts'][part.key]):>10}"
            for part in Part
            if part.key in memory["parts"]
        ),
    ]


def advice(memory: MemoryData, is_fitted: bool) -> str:
    """The one thing to try next, for a program that was started with or without ``--fit``."""
    sizes = {part: memory["parts"].get(part.key, 0) for part in Part}
    large = {part for part, size in sizes.items() if size >= _WORTH_A_FLAG * sum(sizes.values())}
    if Part.KEPT_ACTIVATIONS in large:
        return _CURES[Part.KEPT_ACTIVATIONS]
    if not is_fitted and (Part.LOGITS in large or not sizes[Part.LARGEST_REGION]):
        return "add --fit, which checkpoints the model's blocks and never holds all of its logits"
    return _CURES[max(sizes, key=sizes.__getitem__)]
