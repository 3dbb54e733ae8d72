"""Whether the running code is inside a checkpoint, whoever has made it."""

from __future__ import annotations

from .engine import current_backward_id
from .hooks import current_hooks, hooks_are_active

_OWNERS = ("torch.utils.checkpoint", "safecheckpoint.")


def is_inside_checkpoint() -> bool:
    """With gradients on: whether this is a checkpoint's forward or its recompute.

    A checkpoint on saved-tensor hooks compares what its two passes save, so both must get the same
    answer. They do, since under hooks only the innermost ones are asked. Before torch 2.8 nothing
    tells whose they are, and any count. A reentrant checkpoint has gradients on only in its
    recompute, which runs inside a backward.
    """
    if not hooks_are_active():
        return current_backward_id() != -1
    if (hooks := current_hooks()) is None:
        return True
    _pack, unpack = hooks
    return str(getattr(unpack, "__module__", "")).startswith(_OWNERS)
