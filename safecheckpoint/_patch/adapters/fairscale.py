"""fairscale's ``checkpoint_wrapper``, whose modules all run one function as their forward.

Our engine runs it, and so can follow a budget and serve ``torch.autograd.grad``. It keeps
fairscale's conventions: ``disable_checkpointing()``, ``is_checkpointing()``, ``is_recomputing()``,
and a list of outputs returned as a tuple. fairscale's own Function runs, covered as any library's
is, where inputs are offloaded or the two passes run different operators.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import MethodType, SimpleNamespace

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from ... import _checkpoint
from ..._base.errors import CheckpointError, Site
from ..._route import Engine, engine_for, note_original, note_plain
from ..._state import leave_alone
from ..._torch.compiler import never_compiled
from ..._torch.distributed import collectives_started, is_distributed
from ..._torch.hooks import current_hooks
from ..edits import assign, missing, redirect, unlike_expected
from ..functions import cover, with_a_gradient

TARGET = "fairscale.nn.checkpoint.checkpoint_activations"
_HOOKS = "fairscale.nn.checkpoint.checkpoint_utils"
_FORWARD = "_checkpointed_forward"
# The list in which fairscale's SyncBatchNorm leaves the forward's statistics for the recompute.
_STASH = "saved_for_2nd_fwd"
_exempted = weakref.WeakSet[nn.Module]()
_uneven = weakref.WeakSet[nn.Module]()  # the modules whose two passes have been seen to differ

_Function = Callable[..., object]


def surprises() -> Iterator[str]:
    library = sys.modules[TARGET]
    parameters = {"original_forward", "weak_self", "offload_to_cpu", "args", "kwargs"}
    yield from unlike_expected(library, _FORWARD, parameters)
    yield from missing(library, "thread_local", "enable_checkpointing", "enable_recomputing")
    yield from missing(library, "CheckpointFunction", "is_checkpointing", "patch_batchnorm")


def install(undo: ExitStack) -> None:
    library = sys.modules[TARGET]
    redirect(undo, getattr(library, _FORWARD), _forward_entry)
    # This Function takes the callable as its second argument, so it needs an explicit ``cover``.
    cover(library.CheckpointFunction)
    # fairscale's hooks delay BatchNorm's update until the recompute, which counts a retained graph
    # twice and reverses the order of two calls. The hooks use only ``torch.is_grad_enabled``, so
    # replacing ``torch`` in their module moves the update back to the forward.
    assign(undo, sys.modules[_HOOKS], "torch", SimpleNamespace(is_grad_enabled=_updates_statistics))


def _updates_statistics() -> bool:
    is_covered = engine_for(use_reentrant=True) is not Engine.ORIGINAL
    return torch.is_grad_enabled() or (is_covered and sys.modules[TARGET].is_checkpointing())


@never_compiled
def _forward_entry(
    original: _Function,
    forward: _Function,
    weak_module: Callable[[], nn.Module],
    offload_to_cpu: bool,
    /,
    *args: object,
    **kwargs: object,
) -> object:
    # At a graph break, dynamo passes on the module in the place of the weak reference to it.
    if isinstance(weak_module, nn.Module):
        weak_module = weakref.ref(weak_module)  # type: ignore[assignment]
    library, module, engine = sys.modules[TARGET], weak_module(), engine_for(use_reentrant=True)
    function = MethodType(forward, module)
    run_original = functools.partial(original, forward, weak_module, offload_to_cpu)
    if not torch.is_grad_enabled() or library.thread_local.is_checkpointing_disabled:
        return run_original(*args, **kwargs)
    if engine is Engine.ORIGINAL:
        note_original(function, "fairscale")
        return run_original(*args, **kwargs)
    if engine is Engine.PLAIN:
        note_plain(function)
        output = function(*args, **kwargs)
    elif offload_to_cpu or _has_uneven_passes(module):
        _exempt_stashes(module)
        if not any(weight.requires_grad for weight in module.parameters()):
            # fairscale then detaches the result, though the module may read an encoder's states.
            values = [*args, *kwargs.values()]
            values = with_a_gradient(Site.of_call(function), function, values) or values
            args, kwargs = (
                tuple(values[: len(args)]),
                dict(zip(kwargs, values[len(args) :], strict=True)),
            )
        return run_original(*args, **kwargs)
    else:
        passes = _Passes(weak_module)
        settings = {"context_fn": lambda: (passes.forward(), passes.recompute())}
        output = _checkpoint.call(function, args, kwargs, settings)
    return tuple(output) if isinstance(output, list) else output


def _has_uneven_passes(module: nn.Module) -> bool:
    # fairscale sets ``disable_patch_batchnorm`` on a layer that handles the two passes itself.
    layers = module.modules()
    return module in _uneven or any(hasattr(each, "disable_patch_batchnorm") for each in layers)


def _exempt_stashes(module: nn.Module) -> None:
    for layer in module.modules():
        if _STASH in vars(layer) and layer not in _exempted:
            leave_alone(layer, _STASH)
            _exempted.add(layer)


class _Passes:
    """The contexts for one call's passes.

    Code under ``if not is_recomputing():`` may save tensors, and then the recompute does not match
    the forward. That shows only in the backward, too late to hand the call to fairscale. So this
    call is recomputed again with the forward's flags, and the module's later calls are handed over.
    """

    def __init__(self, weak_module: Callable[[], nn.Module | None]) -> None:
        self._weak_module, self._repeats_forward = weak_module, False

    @contextmanager
    def forward(self) -> Iterator[None]:
        with sys.modules[TARGET].enable_checkpointing(), ExitStack() as stack:
            # These hooks are the region's. torch before 2.8 gives None.
            if hooks := current_hooks():
                unpack = functools.partial(self._unpack, hooks[1])
                stack.enter_context(saved_tensors_hooks(hooks[0], unpack))
            yield

    @contextmanager
    def recompute(self) -> Iterator[None]:
        library = sys.modules[TARGET]
        flag = library.enable_checkpointing if self._repeats_forward else library.enable_recomputing
        with flag():
            yield

    @never_compiled
    def _unpack(self, unpack: Callable[[object], Tensor], saved: object) -> Tensor:
        before = collectives_started() if is_distributed() else 0
        try:
            return unpack(saved)
        except CheckpointError:
            # The other ranks would not repeat their part of a collective.
            has_communicated = is_distributed() and (
                before is None or before != collectives_started()
            )
            if self._repeats_forward or has_communicated:
                raise
            self._repeats_forward = True
            with suppress(CheckpointError):
                tensor = unpack(saved)
                if (module := self._weak_module()) is not None:
                    _uneven.add(module)
                return tensor
            raise
