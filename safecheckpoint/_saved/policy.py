"""Who decides whether a saved tensor is held or released. A region only carries that out.

A policy is asked twice: at each save, and once when the forward has ended. It is not asked about a
region that cannot be replayed, which keeps what it still has.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from .._base.errors import Site
from .._base.scope import Scope
from .._base.tensors import StorageKey
from .slot import Metadata, Slot


@dataclass(frozen=True, slots=True)
class Survey:
    """What a region's graph says about the price of its memory."""

    cost: int  # of its recompute, in floating-point operations, estimated from shapes
    droppable: set[StorageKey]  # the memory that thinning would free
    essential_bytes: int  # what releasing it would free after that
    saves: Mapping[int, Metadata]  # of its tensors, by the order in which it saved them


class Finished(Protocol):
    """A region whose forward has ended, as a policy sees it. It may be held only weakly."""

    @property
    def site(self) -> Site:
        """Where it was called."""

    @property
    def must_recompute(self) -> bool:
        """Whether something else counts on its recompute, such as the other ranks of a job."""

    @property
    def is_selective(self) -> bool:
        """Whether selective checkpointing has stored some results for its recompute."""

    def storages(self) -> set[StorageKey]:
        """The memory behind the tensors that it holds, parameters aside."""

    def activations(self) -> set[StorageKey]:
        """The same without its arguments and buffers, which releasing it does not free."""

    def output_bytes(self) -> int:
        """The size of its differentiable outputs. Ask only in its own ``at_exit``."""

    def survey(self) -> Survey:
        """Walk its graph. Ask only in its own ``at_exit``, before ``hold``."""

    def call_after_backward(self, callback: Callable[[], None]) -> None:
        """Call this when the first backward that asks for one of its tensors has ended."""

    def release(self) -> None:
        """Let go of the saved tensors. The backward will recompute them."""

    def hold(self) -> None:
        """Keep the saved tensors within a budget. ``thin`` and ``release`` may still follow."""

    def thin(self) -> None:
        """Drop what the survey found to be droppable. The backward will rebuild it.

        It does nothing unless ``survey`` and then ``hold`` have been called.
        """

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
