"""torch.jit.trace records a region as the plain call."""

import pytest
import torch
from helpers import leaf
from torch import nn
from torch.utils.checkpoint import checkpoint as torchs_checkpoint

import safecheckpoint


class Net(nn.Sequential):
    def forward(self, t):
        return self.checkpoint(super().forward, t, use_reentrant=False)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="TorchScript is gone")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("checkpoint", [safecheckpoint.checkpoint, torchs_checkpoint])
def test_the_trace_holds_only_the_model(checkpoint):
    """It used to hold the engine's operators too, and so failed its own check."""
    net, t = Net(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh()).eval(), leaf()
    net.checkpoint = checkpoint
    with safecheckpoint.patch():
        traced = torch.jit.trace(net, t)
    assert torch.equal(traced(t), net(t))
