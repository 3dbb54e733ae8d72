"""Run a layer so that its wide result is deferred.

The layer's own code runs once, as written, and only its widening products are put off. So hooks,
parametrizations and an adapter's dropout need no care of their own.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._base.errors import Site
from .._route import routing
from .._torch.checkpoints import is_inside_checkpoint
from .._torch.compiler import is_jit_tracing, is_tracing, never_compiled
from .._torch.modes import active_transform, function_modes, is_inside_function
from .._torch.wrappers import without_torch_function
from . import functions
from .calls import Call
from .origin import LOGITS, Listener, Origin, Purpose, current_checkpoint
from .products import defer_product, dtype_of_product, lowers_the_peak, product_in
from .tensor import outside_inference_mode, tensor_for

_HARMLESS_MODES = ("safecheckpoint.", "torch.utils._device")


@never_compiled
def run_deferring(
    layer: object,
    purpose: Purpose,
    forward: Callable[[], object],
    is_wanted: Callable[[int], bool] | None = None,
    listener: Listener | None = None,
) -> object:
    """``forward()``. ``is_wanted`` picks products by their outputs, if the layer has others too."""
    if is_tracing() or is_jit_tracing() or not routing.has_tiles or active_transform():
        return forward()
    origin = Origin(Site.of_call(layer), purpose, listener)
    mode = _Deferring(origin, is_wanted)
    # A reentrant checkpoint's first pass is a Function's forward. Inference mode only looks so.
    is_first_pass = is_inside_function() and not torch.is_inference_mode_enabled()
    if purpose is LOGITS and (is_inside_checkpoint() or is_first_pass):
        mode.why_not, output = "it ran inside a checkpoint", forward()
    elif not all(type(each).__module__.startswith(_HARMLESS_MODES) for each in function_modes()):
        mode.why_not, output = "a TorchFunctionMode was on, which may change its product", forward()
    else:
        functions.intercept_while_alive(origin)
        outer = functions.running.defer
        try:
            functions.running.defer = mode.defer
            with mode:
                output = forward()
        finally:
            functions.running.defer = outer
    if not mode.has_deferred and torch.is_grad_enabled() and is_wanted is None:
        origin.note_real(mode.why_not)
    return output


class _Deferring(TorchFunctionMode):
    has_deferred = False
    why_not = "it made no widening call of linear on ordinary tensors"

    def __init__(self, origin: Origin, is_wanted: Callable[[int], bool] | None) -> None:
        super().__init__()
        self._origin, self._is_wanted = origin, is_wanted
        self._is_inside_function = is_inside_function()

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        result = None if torch.compiler.is_compiling() else self.defer(Call(function, args, kwargs))
        return function(*args, **kwargs) if result is None else result

    @never_compiled
    def defer(self, call: Call) -> Tensor | None:
        origin = self._origin
        with without_torch_function():
            if (product := product_in(call)) is None or not self._is_still_in_the_layer():
                return None
            hidden, weight, _ = product
            if (dtype := dtype_of_product(*product)) is None or len(weight) <= weight.shape[1]:
                return None
            if self._is_wanted is not None and not self._is_wanted(len(weight)):
                return None
            if not lowers_the_peak(hidden, weight, dtype, origin):
                self.why_not = "with so few tokens, a copy of its weight would cost more memory"
                return None
            self.has_deferred = True
            origin.size = hidden.numel() // hidden.shape[-1] * len(weight) * dtype.itemsize
            with outside_inference_mode():
                return tensor_for(defer_product(*product, dtype, origin))

    def _is_still_in_the_layer(self) -> bool:
        """False inside a custom Function, a checkpoint or a transform that the layer has called."""
        is_same = self._origin.checkpoint == current_checkpoint() and not active_transform()
        return is_same and is_inside_function() == self._is_inside_function
