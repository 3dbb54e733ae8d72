"""What ``verify`` changes in torch for the length of a run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils.deterministic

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

    # The class cannot be changed. Its instances have no state, and dynamo knows them by their type.
    class Engine(_C._ImperativeEngine):
        def run_backward(self, tensors: object, *args: object, **kwargs: object) -> object:
            return wrapped(tensors, *args, **kwargs)

    _Variable._execution_engine = Engine()
    try:
        yield
    finally:
        _Variable._execution_engine = engine


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """Prefer them, but let an operator that has none run, and leave empty tensors unfilled."""
    if torch.are_deterministic_algorithms_enabled():
        yield
        return
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    fills = _memory.fill_uninitialized_memory
    # The public function imports the compiler, which takes seconds in each process.
    _C._set_deterministic_algorithms(True, warn_only=True)
    _memory.fill_uninitialized_memory = False
    try:
        yield
    finally:
        _C._set_deterministic_algorithms(False, warn_only=warn_only)
        _memory.fill_uninitialized_memory = fills
