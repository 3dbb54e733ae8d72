"""Whether the running code is inside a checkpoint, whoever has made it."""

from __future__ import annotations

from .engine import current_backward_id
from .hooks import current_hooks, hooks_are_active

_OWNERS = ("torch.utils.checkpoint", "safecheckpoint.")


def is_inside_checkpoint() -> bool:
    """Whether this is a checkpoint's forward or its recompute. Call it only with gradients on.

    A checkpoint on saved-tensor hooks compares what its two passes save, so both must get the same
    answer. So while hooks are active, the answer depends only on who owns the innermost pair.
    Before torch 2.8 the owner cannot be read, and any hooks count as a checkpoint's. A reentrant
    checkpoint has gradients on only in its recompute, which runs inside a backward.
    """
    if not hooks_are_active():
        return current_backward_id() != -1
    if (hooks := current_hooks()) is None:
        return True
    _pack, unpack = hooks
    return str(getattr(unpack, "__module__", "")).startswith(_OWNERS)
