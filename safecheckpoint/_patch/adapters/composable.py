"""The generator behind torch's checkpoint, which composable checkpoint and some libraries drive.

The caller advances the generator once before the function runs and once after, so ours opens a
region at the first step and closes it at the second. The generator is never shown the output, which
the check needs. If the function is a module, a forward hook of our own listens for the output, in
both passes.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from ..._checkpoint import Settings
from ..._compiled import graph_order
from ..._options import Options
from ..._region import open_region
from ..._route import Engine, engine_for, note_plain, routing
from ..._torch.compiler import is_tracing, never_compiled
from ..._torch.entry_points import GENERATORS
from ..._torch.stock import stock_module
from ..audit import expect
from ..edits import redirect, unlike_expected
from .torch_checkpoint import KNOWN_PARAMETERS, as_given, note_torch

TARGET = "torch.utils.checkpoint"


def surprises() -> Iterator[str]:
    for name in GENERATORS:
        yield from unlike_expected(stock_module, name, KNOWN_PARAMETERS)


def install(undo: ExitStack) -> None:
    for name in GENERATORS:
        redirect(undo, inspect.unwrap(getattr(stock_module, name)), _generator_entry)


@never_compiled
def _generator_entry(
    original: Callable[..., Iterator[None]], /, *args: object, **kwargs: object
) -> Iterator[None]:
    if torch.compiler.is_dynamo_compiling():
        return original(*args, **kwargs)
    # The arguments are read by name, because their positions differ between releases.
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    function, inputs, keywords = given.pop("fn"), given.pop("args", ()), given.pop("kwargs", {})
    engine = engine_for(use_reentrant=False)
    if engine is Engine.ORIGINAL or is_tracing():
        # An ``original`` that is no generator only calls the real one, which is redirected too and
        # notes the call.
        if inspect.isgeneratorfunction(original):
            note_torch(function)
            if routing.is_auditing and not is_tracing():
                expect(function, inputs, keywords)
        return original(*args, **kwargs)
    if engine is Engine.PLAIN:
        note_plain(function)
        return _around_nothing()
    return _around_forward(function, inputs, keywords, as_given(given))


def _around_nothing() -> Iterator[None]:
    yield


def _around_forward(
    function: Callable[..., object],
    args: tuple[object, ...],
    kwargs: dict[str, object],
    settings: Settings,
) -> Iterator[None]:
    def own_output(*args: object, **kwargs: object) -> object:
        with _listening(function) as outputs:
            function(*args, **kwargs)
        return outputs.pop() if outputs else None

    own_output.__qualname__ = getattr(function, "__qualname__", type(function).__name__)
    region = open_region(own_output, args, kwargs, Options.of(settings))
    if region is None:
        yield
        return
    with _listening(function) as outputs, region.recording(), graph_order.Watch():
        yield
    if isinstance(function, nn.Module) and not outputs:  # The forward raised.
        region.keep()
    else:
        region.close(outputs.pop() if outputs else None)


@contextmanager
def _listening(function: Callable[..., object]) -> Iterator[list[object]]:
    """Collect what a module's forward returns, before any other hook changes it."""
    outputs: list[object] = []
    if not isinstance(function, nn.Module):
        yield outputs
        return
    with function.register_forward_hook(lambda *call: outputs.append(call[-1]), prepend=True):
        yield outputs
