"""``safecheckpoint.verify``: the three runs in this process, with a rollback after each."""

from __future__ import annotations

import functools
import inspect
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._base.tensors import tensors_in
from . import variables
from .judge import judge
from .observer import Observer
from .recorder import Recorder
from .records import Run, Way
from .rollback import Rollback, training_objects
from .runs import Subject
from .verification import Verification

_CURE = "call safecheckpoint.patch() before training, or import checkpoint from safecheckpoint."
_LONGER = "pass a function that makes more steps"


def verify(step: Callable[[], object]) -> Verification:
    """Find out whether torch's checkpoint changes the result of a training step.

    It runs ``step`` with checkpointing off, with ours and with torch's, and compares gradients,
    parameters, buffers, modules' attributes, random streams and returned tensors. Afterwards every
    module, gradient, optimizer and random stream is as it was. Other side effects happen three
    times or more.

    Args:
        step: takes no arguments, and runs a forward and a backward on the same data each time.
            It may step an optimizer. An exception that it raises becomes part of the answer.

    Example:
        >>> result = safecheckpoint.verify(lambda: model(batch).sum().backward())
        >>> print(result)
        >>> assert result.exit_code == 0
    """
    _require_no_arguments(step)
    existing = training_objects()
    rollback = Rollback([*existing, *variables.state_in(_namespace(step))])
    owners = [thing for thing in existing if isinstance(thing, (nn.Module, Optimizer))]
    return judge(Subject(functools.partial(_run, step, owners, rollback), "step", _CURE, _LONGER))


def _run(
    step: Callable[[], object],
    owners: list[nn.Module | Optimizer],
    rollback: Rollback,
    way: Way,
    is_strict: bool,
) -> Run:
    recorder, error = Recorder(Observer(owners)), None
    try:
        rollback.clear_gradients()
        # Compiled code keeps the kind of checkpointing with which it was traced.
        torch.compiler.reset()
        with warnings.catch_warnings(), recorder.watching(way, is_strict):
            # A test's ``error`` filter would turn a warning into a failed run.
            warnings.simplefilter("default")
            try:
                results: list[Tensor] = tensors_in(step())
            except Exception:
                error = traceback.format_exc()
            else:
                recorder.finish({f"returned tensor {i}": t for i, t in enumerate(results)})
    finally:
        rollback.restore()
        torch.compiler.reset()
    return Run({"": recorder.recording}, error)


def _require_no_arguments(step: Callable[[], object]) -> None:
    fix = "Pass a function that runs one step, as in verify(lambda: model(batch).sum().backward())."
    if not callable(step) or isinstance(step, nn.Module):
        raise TypeError(f"verify needs a function, but got a {type(step).__name__}. {fix}")
    try:
        inspect.signature(step).bind()
    except TypeError as error:
        raise TypeError(
            f"verify calls the step with no arguments, but it is {error}. {fix}"
        ) from None


def _namespace(step: object) -> dict[str, object]:
    """The variables through which the step can reach a generator or a tensor."""
    if isinstance(step, functools.partial):
        return {**_namespace(step.func), **step.keywords, "the arguments": step.args}
    if inspect.ismethod(step):
        return {**_namespace(step.__func__), "self": step.__self__}
    if inspect.isfunction(step):
        return {**step.__globals__, **_nonlocals(step), "the defaults": step.__defaults__}
    return {"self": step}


def _nonlocals(function: FunctionType) -> dict[str, object]:
    """The values in the function's closure, and in the closures of the functions found there."""
    found: dict[str, object] = {}
    pending = [function]
    while pending:
        for cell in pending.pop().__closure__ or ():
            with suppress(ValueError):  # The variable has not been assigned yet.
                if (key := f"cell {id(cell)}") not in found:
                    found[key] = value = cell.cell_contents
                    if type(value) is FunctionType:
                        pending.append(value)
    return found
