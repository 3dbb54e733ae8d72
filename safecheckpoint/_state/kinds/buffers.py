"""The values of a block's small buffers, and of its other small tensors."""

from __future__ import annotations

from ..._base.errors import Obstacle
from ..blocks.reading import Reading
from ..copies import Values, rewind_values
from ..forward import Forward
from ..replay import Replay
from .kind import State
from .tensors import changed_in_place


class Buffers(State):
    def __init__(self, reading: Reading, is_sealed: bool = True) -> None:
        """Until the forward has ended, any of them may yet be written."""
        self._values = [
            Values(name, copy, is_written=not is_sealed)
            for name, copy in zip(reading.block.buffer_names, reading.copies, strict=True)
            if copy is not None
        ]

    def seal(self, forward: Forward) -> Obstacle | None:
        for values in self._values:
            if values.before.tensor.requires_grad and values.before.is_bumped():
                return changed_in_place(values.name)
            if values.seal(forward):
                values.note_write(forward)
            elif not values.before.data.is_cpu:
                forward.may_have_written()
        return None

    def rewind(self, replay: Replay) -> None:
        rewind_values(self._values, replay)
