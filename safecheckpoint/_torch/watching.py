"""What ``verify`` changes in torch for the length of a run."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.utils.deterministic

INDUCTOR_CONFIG = "torch._inductor.config"
_C: Any = torch._C
_Variable: Any = torch.autograd.Variable
_memory: Any = torch.utils.deterministic


@contextmanager
def direct_backwards_through(
    wrap: Callable[[Callable[..., object]], Callable[..., object]],
) -> Iterator[None]:
    """Wrap the engine's ``run_backward``, which pipeline schedules call by themselves."""
    engine = _Variable._execution_engine
    wrapped = wrap(engine.run_backward)

    # The engine's C class cannot be patched, so an instance of a subclass replaces the engine. That
    # is safe because instances have no state, and dynamo recognises them by their type.
    class Engine(_C._ImperativeEngine):
        def run_backward(self, tensors: object, *args: object, **kwargs: object) -> object:
            return wrapped(tensors, *args, **kwargs)

    _Variable._execution_engine = Engine()
    try:
        yield
    finally:
        _Variable._execution_engine = engine


@contextmanager
def deterministic_kernels(is_strict: bool) -> Iterator[None]:
    """Ask torch for deterministic kernels inside the block.

    Unless ``is_strict``, an operator with no deterministic kernel may still run. torch's filling of
    ``torch.empty`` tensors stays off, unless it was already in effect.
    """
    was_on = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    fills = _memory.fill_uninitialized_memory
    # The public function imports the compiler, which takes seconds in each process.
    _C._set_deterministic_algorithms(True, warn_only=not is_strict and (warn_only or not was_on))
    _memory.fill_uninitialized_memory = fills and was_on
    try:
        yield
    finally:
        _C._set_deterministic_algorithms(was_on, warn_only=warn_only)
        _memory.fill_uninitialized_memory = fills


def make_inductor_deterministic(undo: ExitStack) -> None:
    """Stop inductor from choosing reductions by timing. ``INDUCTOR_CONFIG`` must be imported."""
    config = sys.modules[INDUCTOR_CONFIG]
    if hasattr(config, "deterministic"):  # torch 2.6 has no such switch.
        undo.callback(setattr, config, "deterministic", config.deterministic)
        config.deterministic = True  # type: ignore[attr-defined]
