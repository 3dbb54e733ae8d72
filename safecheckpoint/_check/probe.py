"""Telling padding from a real difference.

Some operators leave rows of their result uninitialised, and later code drops those rows. They
differ between the passes harmlessly. That the outputs agree does not prove it, because a layer that
starts at zero hides a wrong input too. So the function is run once more, with NaN in the elements
that differed. Zero times NaN is NaN, so only elements that really are dropped leave no trace.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .._base.elements import in_sampling_order, positions
from .._base.graph import nodes_behind
from .._base.tensors import readable
from .._torch.engine import next_sequence_number
from .._torch.modes import unobserved
from .samples import Difference


class Probe:
    def __init__(self, differences: Mapping[int, Difference]) -> None:
        self._differences = differences
        self._first_node = next_sequence_number()
        self._savers: list[int] = []  # the graph nodes that saved the tensors which differed
        self._originals: list[tuple[Tensor, Tensor, Tensor]] = []  # tensor, indices, values
        self.is_padding = False  # the result

    def poison(self, index: int, tensor: Tensor) -> None:
        """Call this as each tensor is saved, which for an input is before its operator runs."""
        if index not in self._differences:
            return
        with unobserved():
            if (data := readable(tensor)) is not None:
                data = in_sampling_order(data.data)
                indices = positions(data.numel(), data.device)[self._differences[index].elements]
                self._originals.append((data, indices, values := data.take(indices)))
                data.put_(indices, torch.full_like(values, torch.nan))
                self._savers.append(next_sequence_number() - 1)

    def read(self, outputs: Sequence[Tensor]) -> None:
        """Call this unobserved, with the outputs as the function returned them."""
        # A tensor that leads to some other result could do its harm there, unseen.
        nodes = nodes_behind(outputs, range(self._first_node, next_sequence_number()))
        is_covered = len(self._savers) == len(self._differences) and nodes.keys() >= {*self._savers}
        self.is_padding = is_covered and not any(tensor.isnan().any() for tensor in outputs)

    def clean_up(self) -> None:
        """A saved tensor may outlive the run, so it gets its values back."""
        with unobserved():
            while self._originals:
                data, indices, values = self._originals.pop()
                data.put_(indices, values)
