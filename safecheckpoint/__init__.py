"""Activation checkpointing that gives what the plain call gives, or says loudly why it cannot.

The public names load on first use, so that the command line can start without importing torch.
"""

import importlib as _importlib
import typing as _typing

__version__ = "0.4.0"

__all__ = [
    "SAC_IGNORED_OPS",
    "CheckpointError",
    "CheckpointFunction",
    "CheckpointPolicy",
    "CheckpointWarning",
    "DefaultDeviceType",
    "GraphExecGroup",
    "ReentrantDepthError",
    "Report",
    "SelectiveCheckpointContext",
    "Verification",
    "apply",
    "budget",
    "check_backward_validity",
    "checkpoint",
    "checkpoint_sequential",
    "cover",
    "create_selective_checkpoint_contexts",
    "detach_variable",
    "fit",
    "get_device_states",
    "is_patched",
    "is_recomputing",
    "leave_alone",
    "noop_context_fn",
    "options",
    "patch",
    "reentrant",
    "report",
    "set_checkpoint_debug_enabled",
    "set_checkpoint_early_stop",
    "set_device_states",
    "unpatch",
    "verify",
]

# The module that defines each of our own names. The other names are torch's, passed on unchanged.
_HOMES = {
    "CheckpointError": "._base.errors",
    "CheckpointFunction": "._checkpoint",
    "CheckpointWarning": "._base.errors",
    "GraphExecGroup": "._torch.stock",
    "ReentrantDepthError": "._base.errors",
    "Report": "._report",
    "Verification": "._verify.verification",
    "apply": "._apply",
    "budget": "._saved.budget",
    "checkpoint": "._checkpoint",
    "checkpoint_sequential": "._checkpoint",
    "cover": "._patch",
    "fit": "._fit",
    "is_patched": "._patch",
    "is_recomputing": "._state",
    "leave_alone": "._state",
    "options": "._options",
    "patch": "._patch",
    "report": "._report",
    "unpatch": "._patch",
    "verify": "._verify.step",
}

if _typing.TYPE_CHECKING:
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
    from ._apply import apply
    from ._base.errors import CheckpointError, CheckpointWarning, ReentrantDepthError
    from ._checkpoint import CheckpointFunction, checkpoint, checkpoint_sequential
    from ._fit import fit
    from ._options import options
    from ._patch.functions import cover
    from ._patch.switch import is_patched, patch, unpatch
    from ._report import Report, report
    from ._saved.budget import budget
    from ._state import is_recomputing, leave_alone
    from ._torch.stock import GraphExecGroup
    from ._verify.step import verify
    from ._verify.verification import Verification
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name == "reentrant":
            return _importlib.import_module(".reentrant", __name__)
        home = _importlib.import_module(_HOMES.get(name, "torch.utils.checkpoint"), __name__)
        value = globals()[name] = getattr(home, name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
