"""One file for each thing that the patch changes. Only these files may name another library."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Protocol

from . import (
    autograd,
    composable,
    deepspeed,
    dynamo,
    fairscale,
    functions,
    rebinding,
    torch_checkpoint,
)


class Adapter(Protocol):
    """What each file here provides. Neither function is called before ``TARGET`` is imported."""

    TARGET: str  # the name of the module that the adapter changes

    def surprises(self) -> Iterator[str]:
        """Say in a clause each way in which the target is not as expected. Change nothing."""

    def install(self, undo: ExitStack) -> None:
        """Change the target, and put on ``undo`` all that it takes to restore it exactly."""


# These come with ``import torch``. A surprise in one is an error, and then nothing is changed.
REQUIRED: tuple[Adapter, ...] = (torch_checkpoint, composable, autograd, functions, rebinding)
# Each of these waits for its target. A surprise is a warning, and skips only that adapter.
ON_IMPORT: tuple[Adapter, ...] = (dynamo, deepspeed, fairscale)
