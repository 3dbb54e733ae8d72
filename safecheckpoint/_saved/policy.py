"""Who decides whether a saved tensor is held or released. A region only carries that out.

A policy is asked twice: at each save, and once when the forward has ended. It is not asked about a
region that cannot be replayed, which keeps what it still has.
"""

from __future__ import annotations

from typing import Protocol

from .._base.scope import Scope
from .._base.tensors import StorageKey
from .slot import Slot


class Finished(Protocol):
    """A region whose forward has ended, as a policy sees it. It may be held only weakly."""

    @property
    def must_recompute(self) -> bool:
        """Whether something else counts on its recompute, such as the other ranks of a job."""

    @property
    def is_selective(self) -> bool:
        """Whether selective checkpointing has stored some results for its recompute."""

    def storages(self) -> set[StorageKey]:
        """The memory behind the tensors that it holds, parameters aside."""

    def release(self) -> None:
        """Let go of the saved tensors. The backward will recompute them."""

    def hold(self) -> None:
        """Keep the saved tensors for now. ``release`` may still be called, until the backward."""

    def keep(self, reason: str) -> None:
        """Keep the saved tensors for good, and let go of all that a recompute would need."""


class Policy:
    """The default: hold each tensor until the forward ends, and then release them all.

    Holding them that long costs a training step no memory, since the recompute holds as much. It
    lets the region keep them if it turns out that it cannot be replayed.
    """

    def holds(self, slot: Slot) -> bool:
        """Whether a tensor that has just been saved is held. If not, it is released at once."""
        return True

    def at_exit(self, region: Finished) -> None:
        """Call one of ``release``, ``hold`` and ``keep``."""
        region.release()

    def __enter__(self) -> None:
        scope.enter(self)

    def __exit__(self, *exc_info: object) -> None:
        scope.leave()


DEFAULT = Policy()
scope: Scope[Policy] = Scope("safecheckpoint.policy")
