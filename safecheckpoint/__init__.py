"""Activation checkpointing that gives what the plain call gives, or says loudly why it cannot."""

import sys as _sys

__version__ = "0.1.0"

__all__ = [
    "SAC_IGNORED_OPS",
    "CheckpointError",
    "CheckpointFunction",
    "CheckpointPolicy",
    "CheckpointWarning",
    "DefaultDeviceType",
    "GraphExecGroup",
    "ReentrantDepthError",
    "SelectiveCheckpointContext",
    "budget",
    "check_backward_validity",
    "checkpoint",
    "checkpoint_sequential",
    "create_selective_checkpoint_contexts",
    "detach_variable",
    "get_device_states",
    "is_patched",
    "is_recomputing",
    "noop_context_fn",
    "patch",
    "reentrant",
    "report",
    "set_checkpoint_debug_enabled",
    "set_checkpoint_early_stop",
    "set_device_states",
    "unpatch",
]


def _is_only_launching() -> bool:
    """``python -m safecheckpoint`` starts another interpreter, so it has no use for torch."""
    if getattr(_sys, "argv", [])[:1] != ["-m"] or len(_sys.orig_argv) <= len(_sys.argv):
        return False
    return _sys.orig_argv[-len(_sys.argv)] in (__name__, f"-m{__name__}")


if not _is_only_launching():
    from torch.utils.checkpoint import (
        SAC_IGNORED_OPS,
        CheckpointPolicy,
        DefaultDeviceType,
        SelectiveCheckpointContext,
        check_backward_validity,
        create_selective_checkpoint_contexts,
        detach_variable,
        get_device_states,
        noop_context_fn,
        set_checkpoint_debug_enabled,
        set_checkpoint_early_stop,
        set_device_states,
    )

    from . import reentrant
    from ._budget import budget
    from ._checkpoint import CheckpointFunction, checkpoint, checkpoint_sequential
    from ._errors import CheckpointError, CheckpointWarning, ReentrantDepthError
    from ._patch import is_patched, patch, unpatch
    from ._report import report
    from ._state import is_recomputing
    from ._torch import GraphExecGroup
