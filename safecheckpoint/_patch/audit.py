"""Show the audit the program's steps, and the passes of torch's non-reentrant checkpoint."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._audit import Passes, ledger
from .._base.errors import Site
from .._torch.compiler import never_compiled
from .._torch.engine import ENGINE_ENTRY, current_backward_id
from .._torch.frames import listening_hooks
from .._torch.stock import stock_module
from .edits import assign

_Function = Callable[..., object]
_expected = threading.local()


def install(undo: ExitStack) -> None:
    for name, hooks in listening_hooks(lambda: vars(_expected).pop("passes", None)).items():
        assign(undo, stock_module, name, hooks)
    assign(undo, torch.autograd, ENGINE_ENTRY, _counting(getattr(torch.autograd, ENGINE_ENTRY)))
    undo.enter_context(register_optimizer_step_post_hook(_count_step))


@never_compiled
def _count_step(optimizer: torch.optim.Optimizer, _args: object, _kwargs: object) -> None:
    if not torch.compiler.is_compiling():  # A traced step must not break its graph here.
        ledger.count_step(optimizer)


def _counting(run_backward: _Function) -> _Function:
    @functools.wraps(run_backward)
    def run(*args: object, **kwargs: object) -> object:
        result = run_backward(*args, **kwargs)
        if current_backward_id() == -1 and kwargs.get("accumulate_grad"):
            ledger.count_backward()
        return result

    return run


def expect(function: object, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
    """torch's non-reentrant checkpoint is about to make this call, on this thread."""
    if torch.is_grad_enabled():
        _expected.passes = Passes(Site.of_call(function), function, args, kwargs)
