"""What all the tensors that stem from one call of a layer have in common."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import torch

from .. import _report
from .._base.errors import Site
from .._torch.checkpoints import is_inside_checkpoint
from .._torch.engine import current_backward_id
from .._torch.hooks import current_hooks

WAY_OUT = "do without --fit and apply's head argument"


class Purpose(NamedTuple):
    """What a layer's result is for, and how the report says where it went."""

    tiled: str
    real: str


LOGITS = Purpose("a loss in tiles", "the real logits")
MLP = Purpose("an MLP in tiles", "an MLP in one piece")


class Listener(Protocol):
    def note_tiled(self, purpose: Purpose, size: int) -> None:
        """A result of so many bytes has been narrowed in tiles."""

    def note_real(self, purpose: Purpose, reason: str) -> None:
        """A result has been held whole."""


def current_checkpoint() -> object:
    """What tells the innermost checkpoint from others. None outside of any."""
    return (current_hooks() or True) if is_inside_checkpoint() else None


class Origin:
    def __init__(self, site: Site, purpose: Purpose, listener: Listener | None) -> None:
        self._listener = listener
        self.size = 0  # of the layer's result, in bytes
        self.site, self.purpose, self.checkpoint = site, purpose, current_checkpoint()
        self.is_trained = False  # whether any tensor from this call needs a gradient
        self.has_tiles = False  # whether a narrowing has run
        self.has_real_hooks = False  # whether a real tensor has got a gradient hook

    def note_tiled(self, device: torch.device, elements: int) -> None:
        """``elements`` is the size of a tile."""
        if not self.has_tiles:
            self._note(self.purpose.tiled, "its result was deferred")
            if self._listener is not None:
                self._listener.note_tiled(self.purpose, self.size)
        self.has_tiles = True
        self.note_size(device, elements)

    def note_real(self, reason: str) -> None:
        self._note(self.purpose.real, reason)
        if self._listener is not None and current_backward_id() == -1:
            self._listener.note_real(self.purpose, reason)

    def note_size(self, device: torch.device, elements: int) -> None:
        if self.purpose is LOGITS:
            _report.note_logits(device, elements)

    def _note(self, engine: str, reason: str) -> None:
        if current_backward_id() == -1:  # A recompute only repeats what was noted.
            _report.note_elsewhere(self.site, engine, reason)
