"""A decorator's settings hold in the body of a generator backward."""

import pytest
import torch
from helpers import bits, leaf
from torch import nn
from torch.autograd.function import once_differentiable

from safecheckpoint import reentrant

custom_bwd = torch.amp.custom_bwd(device_type="cpu")
DECORATORS = {
    "custom_bwd": custom_bwd,
    "autocast": torch.autocast("cpu"),
    "under once_differentiable": lambda backward: once_differentiable(custom_bwd(backward)),
    "over once_differentiable": lambda backward: custom_bwd(once_differentiable(backward)),
    "over one that knows generators": lambda backward: custom_bwd(torch.no_grad()(backward)),
}


@pytest.mark.parametrize("name", DECORATORS)
def test_autocast_holds_across_the_yields(name):
    """The decorator's block used to end before the body began, which then ran in float32."""
    layer, x, seen = nn.Linear(8, 8), leaf(), []

    def block(t):
        return layer(t).tanh().float()

    class Recompute(reentrant.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu")
        def forward(ctx, t):
            ctx.save_for_backward(t)
            return block(t)

        @staticmethod
        @DECORATORS[name]
        def backward(ctx, g):
            with torch.enable_grad():
                t = ctx.saved_tensors[0].detach().requires_grad_()
                out = block(t)
            (slope,) = yield reentrant.grad(out, t, g)
            seen.append(torch.is_autocast_enabled("cpu"))
            return slope

    def gradient(function):
        h = x * 1
        h.register_hook(lambda _: seen.append(torch.is_autocast_enabled("cpu")))
        with torch.autocast("cpu"):
            out = function(h)
        return bits(torch.autograd.grad(out.square().sum(), x))

    assert gradient(Recompute.apply) == gradient(block)
    assert seen == [True, False, False]
