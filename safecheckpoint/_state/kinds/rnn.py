"""cuDNN's dropout between the layers of an RNN, which has a random state of its own.

That state cannot be read, and it is seeded anew whenever the device's stream is set. A recompute
would draw other masks, so the region keeps its activations.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn

from ..._base.errors import Obstacle
from ..._torch.devices import rnn_dropout_is_hidden
from ..forward import Forward
from ..reach import Reach
from .kind import State


@dataclass(eq=False)
class HiddenDropout(State):
    is_data = False
    is_needed = False

    @classmethod
    def capture(cls, reach: Reach, forward: Forward) -> Iterable[State]:
        has_any = forward.accelerator and any(visit.model.has_rnn for visit in reach.visits)
        return (cls(),) if has_any else ()

    def seal(self, forward: Forward) -> Obstacle | None:
        for module in forward.modules:
            if (
                isinstance(module, nn.RNNBase)
                and rnn_dropout_is_hidden(module)
                and _is_used(module, forward)
            ):
                return Obstacle(
                    f"cuDNN draws the dropout of its {type(module).__name__} from a random state "
                    "that cannot be rewound",
                    "use single layers with nn.Dropout between them, or set dropout=0",
                )
        return None


def _is_used(module: nn.Module, forward: Forward) -> bool:
    used = forward.weights_used()
    return used is None or any(id(weight) in used for weight in module.parameters())
