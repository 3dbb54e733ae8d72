"""Why a forward cannot be run again, so that its region must keep its activations."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from itertools import compress, repeat
from operator import attrgetter, is_, is_not

import torch
from torch import Tensor, nn

from .._base.errors import BACKWARD_INSIDE, Obstacle
from .._base.objects import is_a
from .._base.site_memory import SiteMemory
from .._base.tensors import is_computed, memory_key
from .._state.change import VALUES, Changes
from .._state.locks import has_other_forwards
from .._state.names import Names
from .._state.part import Part
from .._torch.devices import rnn_dropout_is_hidden
from .._torch.distributed import is_distributed
from .._torch.tensors import version_of
from .one_pass import OnePass
from .unrecorded import Unrecorded
from .writes import is_unset, values_in

_LAZY = Obstacle(
    "a lazy module created its parameters inside it",
    "run one forward before checkpointing (later calls are recomputed as usual)",
)
_gradient = attrgetter("grad")


def changed_in_place(name: str) -> Obstacle:
    return Obstacle(
        f"it changed an input in place ({name})",
        "use the out-of-place operator, such as inplace=False, or clone() the tensor first",
    )


class Watch:
    """Looks out for what the record itself does not show, for the length of the forward."""

    # Class-level defaults, since few calls need these.
    _lazy: Sequence[Tensor] = ()
    _recurrent: Sequence[nn.Module] = ()
    _unrecorded: Unrecorded | None = None

    def __init__(self, one_pass: OnePass | None, memory: SiteMemory) -> None:
        self._one_pass, self._memory = one_pass, memory
        self._leaves: list[Tensor] = []
        self._gradients: list[Tensor | None] = []  # each leaf's ``grad``
        self._versions: list[int] = []  # of the gradients that exist

    def follow(self, part: Part) -> None:
        reach, notes, leaves = part.reach, part.notes, part.reach.tensors
        if notes.constants or notes.computed:  # Reading .grad of a non-leaf tensor would warn.
            leaves = [t for t in leaves if t.requires_grad and id(t) not in notes.computed]
        self._leaves += leaves
        self._gradients += (gradients := list(map(_gradient, leaves)))
        self._versions += _versions_of(gradients)
        if notes.has_lazy_tensors:
            self._lazy = [*self._lazy, *filter(nn.parameter.is_lazy, reach.tensors)]
        if notes.has_recurrent_layers:
            self._recurrent = [*self._recurrent, *reach.modules]
        if reach.unrecorded:
            self._unrecorded = self._unrecorded or Unrecorded(self._one_pass, self._memory)
            self._unrecorded.follow(reach.unrecorded)

    def find(
        self,
        changes: Changes,
        names: Callable[[], Names],
        held: Callable[[], Container[int]] | None,
    ) -> Obstacle | None:
        """Call this when the forward has ended, with all that it has changed."""
        if self._lazy and not all(map(nn.parameter.is_lazy, self._lazy)):
            return _LAZY
        for change in changes.values():
            if change.key is VALUES:
                old, new = values_in(change)
                if is_computed(change.holder) and old.version != new.version:
                    return changed_in_place(names().of(change))
            elif is_unset(change.old) and is_a(change.new, nn.Parameter) and not is_distributed():
                return _LAZY
        # Detect a backward() inside the forward by its new gradients. The region itself notices
        # only one that unpacks a saved tensor. Where several threads train one model, a new
        # gradient may be another thread's.
        now = list(map(_gradient, self._leaves))
        if all(map(is_, now, self._gradients)):
            is_added = bool(self._versions) and _versions_of(now) != self._versions
        else:  # Clearing a gradient can be repeated.
            pairs = zip(now, self._gradients, strict=True)
            is_added = any(new is not None and new is not old for new, old in pairs)
        if is_added and not has_other_forwards():
            return BACKWARD_INSIDE
        for module in self._recurrent:
            if isinstance(module, nn.RNNBase) and _has_hidden_dropout(module, held):
                return Obstacle(
                    f"cuDNN draws the dropout of its {type(module).__name__} from a random state "
                    "that cannot be rewound",
                    "use single layers with nn.Dropout between them, or set dropout=0",
                )
        return None if self._unrecorded is None else self._unrecorded.find_obstacle()


def _versions_of(gradients: Sequence[Tensor | None]) -> list[int]:
    return list(map(version_of, compress(gradients, map(is_not, gradients, repeat(None)))))  # type: ignore[arg-type]


def _has_hidden_dropout(module: nn.RNNBase, held: Callable[[], Container[int]] | None) -> bool:
    """Whether cuDNN dropout may have run. Under autocast assume so: the graph holds only casts."""
    if not rnn_dropout_is_hidden(module):
        return False
    if held is None or torch.is_autocast_enabled("cuda"):
        return True
    return any(map(held().__contains__, map(memory_key, module.parameters())))
