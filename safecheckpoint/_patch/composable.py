"""A region for torch's composable checkpoint, which drives a generator from two module hooks.

The generator is never shown the module's output, which the check needs. So a hook of our own
listens for it, in both passes.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from .._options import Options
from .._region import open_region


def around_forward(module: Any, args: Any, kwargs: Any, settings: dict[str, Any]) -> Iterator[None]:
    """Step this once before the module's forward and once after it."""

    def own_output(*args: Any, **kwargs: Any) -> Any:
        with _listening(module) as outputs:
            module(*args, **kwargs)
        return outputs.pop() if outputs else None

    own_output.__qualname__ = type(module).__name__
    region = open_region(own_output, args, kwargs, Options(**settings))
    if region is None:
        yield
        return
    with _listening(module) as outputs, region.recording():
        yield
    if isinstance(module, nn.Module) and not outputs:  # the forward raised
        region.keep()
    else:
        region.close(outputs.pop() if outputs else None)


@contextmanager
def _listening(module: Any) -> Iterator[list[Any]]:
    """Collect what the module's forward returns, before any other hook changes it."""
    outputs: list[Any] = []
    if not isinstance(module, nn.Module):
        yield outputs
        return
    with module.register_forward_hook(lambda *call: outputs.append(call[-1]), prepend=True):
        yield outputs
