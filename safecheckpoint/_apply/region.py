"""Put a region around a block's call, unless that call is checkpointed already.

The other checkpoint may be around the block, or inside its ``forward``. Either can be switched on
and off between steps, so each call looks for itself.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence

import torch

from .._base.tensors import is_dense, tensors_in
from .._checkpoint import call
from .._compiled import graph_order
from .._options import Options
from .._region import Region, open_region
from .._route import routing
from .._torch.checkpoints import is_inside_checkpoint
from .._torch.compiler import is_jit_tracing, is_tracing, never_compiled
from .._torch.modes import unobserved
from .._torch.tensors import storage_key

ONLY_ARGUMENTS = "it saves only its arguments, as a block that checkpoints itself does"


@never_compiled
def checkpoint_once(
    forward: Callable[..., object], args: Sequence[object], kwargs: dict[str, object]
) -> object:
    if is_tracing() or is_jit_tracing():
        return call(forward, args, kwargs, {})
    if is_inside_checkpoint():
        return forward(*args, **kwargs)
    if routing.forced is not None:
        return call(forward, args, kwargs, {})
    if (region := open_region(forward, args, kwargs, Options.of({}))) is None:
        return forward(*args, **kwargs)
    return run_in(region, functools.partial(forward, *args, **kwargs), (args, kwargs))


def run_in(region: Region, run: Callable[[], object], arguments: object) -> object:
    may_compile = graph_order.may_change and graph_order.DYNAMO in sys.modules
    with graph_order.Watch() if may_compile else contextlib.nullcontext(), region.recording():
        output = run()
    if _saves_only(region, arguments):
        region.keep(ONLY_ARGUMENTS)
    else:
        region.close(output)
    return output


def _saves_only(region: Region, arguments: object) -> bool:
    """Whether the region saved only its arguments, in which case a release frees nothing."""
    saved = [slot.tensor for slot in region.live_slots()]
    with unobserved():
        given = [tensor for tensor in tensors_in(arguments) if is_dense(tensor)]
        # torch's checkpoint saves an empty tensor of its own beside the arguments.
        return bool(saved) and all(
            tensor is not None
            and is_dense(tensor)
            and (tensor.numel() == 0 or any(_is_alias(tensor, other) for other in given))
            for tensor in saved
        )


def _is_alias(first: torch.Tensor, second: torch.Tensor) -> bool:
    return storage_key(first.untyped_storage()) == storage_key(second.untyped_storage())
