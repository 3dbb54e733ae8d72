"""Run by test_accelerator.py in a process of its own, because a backend cannot be removed."""

import pytest
import second_device
import torch
from helpers import assert_same, leaf
from torch import nn

import safecheckpoint
from safecheckpoint import CheckpointError, checkpoint, is_recomputing

to_device, to_cpu = second_device.pretend()
device = getattr(torch, second_device.NAME)
safecheckpoint.patch()  # for its clean exit


def random():
    def program(ckpt):
        x = leaf()
        h = to_device(x)
        for _ in range(3):
            h = ckpt(lambda t: (t * device.rand(t.shape)).sin(), h, preserve_rng_state=False)
        to_cpu(h).sum().backward()
        return x.grad, device.rand((2,))

    assert_same(program)


def buffers():
    class Drift(nn.Module):
        def __init__(self):
            super().__init__()
            self.level = to_device(torch.ones(8))

        def forward(self, t):
            out = (t + self.level).sin()
            self.level.data.mul_(0.5)
            return out.sin()

    def program(ckpt):
        module, x = Drift(), leaf()
        to_cpu(ckpt(module, ckpt(module, to_device(x)))).sum().backward()
        return x.grad, module.level

    assert_same(program)


def autocast():
    seen = []

    def block(t):
        seen.append(torch.is_autocast_enabled(second_device.NAME))
        return t.sin()

    with torch.autocast(second_device.NAME, dtype=torch.bfloat16):
        out = checkpoint(block, leaf())
    out.sum().backward()
    assert seen == [True, True]


def one_wait():
    h = start = to_device(leaf(20, 20))
    before = second_device.Pretend.transfers
    for _ in range(5):
        h = checkpoint(lambda t: (t.T.sin() * device.rand(t.shape)).exp(), h)
    assert second_device.Pretend.transfers == before
    torch.autograd.grad(h, start, to_device(torch.ones(20, 20)))
    assert second_device.Pretend.transfers == before + 1


def late_error():
    h = checkpoint(lambda t: (t + is_recomputing()).sin(), to_device(leaf()))
    with pytest.raises(CheckpointError, match="other values"):
        to_cpu(checkpoint(torch.sin, h)).sum().backward()


for scenario in (random, buffers, autocast, one_wait, late_error):
    scenario()
    print(scenario.__name__, flush=True)
