"""cuDNN's dropout between the layers of an RNN, which has a random state of its own.

That state cannot be read, and it is seeded anew whenever the device's stream is set. A recompute
would draw other masks, so the region keeps its activations.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import nn

from ..._base.errors import Obstacle
from ..._torch.devices import rnn_dropout_is_hidden
from ..interface import Forward, State
from ..walk import Reach
from ..walk.forest import Forest


@dataclass(eq=False)
class HiddenDropout(State):
    is_data = False
    is_needed = False

    forests: Sequence[Forest]  # those that have a recurrent layer

    @classmethod
    def capture(cls, reach: Reach, forward: Forward) -> Iterable[State]:
        if forward.accelerator is None:
            return ()
        forests = [found.forest for found in reach.forests]
        forests = [f for f in forests if any(issubclass(kind, nn.RNNBase) for kind in f.classes)]
        return (cls(forests),) if forests else ()

    def seal(self, forward: Forward) -> Obstacle | None:
        trees = [forest.trees[n] for forest in self.forests for n in forward.used_trees(forest)]
        for module in (module for tree in trees for module, _ in tree.members):
            is_used = isinstance(module, nn.RNNBase) and any(
                id(weight) in forward.used() for weight in module.parameters()
            )
            if is_used and rnn_dropout_is_hidden(module):  # type: ignore[arg-type]
                return Obstacle(
                    f"cuDNN draws the dropout of its {type(module).__name__} from a random state "
                    "that cannot be rewound",
                    "use single layers with nn.Dropout between them, or set dropout=0",
                )
        return None
