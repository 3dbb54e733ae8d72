"""Run by test_accelerator.py in a process of its own, because a backend cannot be removed."""

import functools
import sys

import device_programs
import pytest
import second_device
import torch
import torch.nn.functional as F
from helpers import assert_kept, assert_same, leaf, stock
from second_device import NAME, Pretend
from torch import nn

import safecheckpoint
from safecheckpoint import CheckpointError, CheckpointWarning, checkpoint, is_recomputing

to_device, to_cpu = second_device.pretend()
device = getattr(torch, NAME)


def random():
    """No generator is in reach, so only a rewind of the device's own stream can pass this."""

    def program(ckpt):
        x = leaf()
        h = to_device(x)
        for _ in range(3):
            h = ckpt(lambda t: F.dropout(t).sin(), h, preserve_rng_state=False)
        to_cpu(h).sum().backward()
        return x.grad, torch.rand(2, device=NAME)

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
        seen.append(torch.is_autocast_enabled(NAME))
        return t.sin()

    with torch.autocast(NAME, dtype=torch.bfloat16):
        out = checkpoint(block, leaf())
    out.sum().backward()
    assert seen == [True, True]


def one_wait():
    h = start = to_device(leaf(20, 20))
    before = Pretend.transfers
    for _ in range(5):
        h = checkpoint(lambda t: (t.T.sin() * torch.rand_like(t.T)).exp(), h)
    assert Pretend.transfers == before
    torch.autograd.grad(h, start, to_device(torch.ones(20, 20)))
    assert Pretend.transfers == before + 1


def late_error():
    h = checkpoint(lambda t: (t + is_recomputing()).sin(), to_device(leaf()))
    with pytest.raises(CheckpointError, match="other values"):
        to_cpu(checkpoint(torch.sin, h)).sum().backward()


def operators_of(action):
    Pretend.operators = operators = []
    try:
        action()
    finally:
        Pretend.operators = None
    return operators


def strided_sample():
    """Sampling a tensor with gaps needs indices on the device."""
    h = checkpoint(lambda t: (t + is_recomputing())[:, ::3].sin(), to_device(leaf(40, 40)))
    with pytest.raises(CheckpointError, match="other values"):
        to_cpu(h).sum().backward()


def one_wait_after_the_first_step():
    """A site that writes state is judged at once until a rewind of it has come out right."""
    net = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh()).to(NAME)
    for _ in range(2):
        h = start = to_device(leaf())
        before = Pretend.transfers
        for _ in range(5):
            h = checkpoint(net, h)
        torch.autograd.grad(h, start, torch.ones_like(h))
    assert Pretend.transfers == before + 1


def one_time_setup():
    """The verdict must arrive in time for a second attempt."""

    class Scaled(nn.Module):
        scale = 1.0

        def forward(self, t):
            if next(self.is_first, False):
                self.scale = 2.0
            return (t * self.scale).sin()

    def program(ckpt):
        module, x = Scaled(), leaf()
        module.is_first = iter([True])
        to_cpu(ckpt(module, to_device(x))).sum().backward()
        return x.grad

    assert_same(program)


def offloading():
    device_programs.offloading(NAME)


def attention():
    device_programs.attention_first(NAME)


def argument_is_only_read():
    """Each argument used to be written back, while another stream might be reading it."""
    mask = torch.ones(6, 8, device=NAME)
    operators = operators_of(
        lambda: checkpoint(lambda t, m: (t * m).sin(), to_device(leaf()), mask).sum().backward()
    )
    written = [args[0] for operator, args in operators if operator._schema.is_mutable]
    assert operators and mask.inside.data_ptr() not in [t.inside.data_ptr() for t in written]


class Quantised(torch.Tensor):
    """A wrapper that knows one operator, and does not say what it wraps."""

    @staticmethod
    def __new__(cls, inner):
        self = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten.detach.default:
            return cls(args[0].inner)
        assert operator is torch.ops.aten.add.Tensor, f"it was asked for {operator}"
        return args[0].inner + args[1]


def opaque_wrapper():
    """Copying such an argument used to raise."""

    def program(ckpt):
        x, weight = leaf(), Quantised(torch.rand(6, 8, device=NAME))
        to_cpu(ckpt(lambda t, w: (w + t).sin(), to_device(x), weight)).sum().backward()
        return x.grad

    assert_same(program)


def capture():
    """With preserve_rng_state=False, a stream that could not be read went unmentioned."""

    def program(ckpt):
        x = leaf()
        to_cpu(ckpt(lambda t: F.dropout(t).sin(), to_device(x))).sum().backward()
        return x.grad

    device.is_capturing = True
    assert_kept(program, "while it captures a graph")
    h, before = to_device(leaf()), Pretend.transfers
    with pytest.warns(CheckpointWarning, match="cannot have its random stream rewound"):
        torch.autograd.grad(checkpoint(torch.sin, h, preserve_rng_state=False).sum(), h)
    device.is_capturing = False
    assert Pretend.transfers == before


def llama():
    device_programs.llama(NAME, autocast=False)


def llama_launches():
    """A region used to launch 33 to 61 operators more than under torch's checkpoint."""
    free = ("aten::detach", "aten::_unsafe_view", "aten::empty", "aten::empty_strided")

    def launches(ckpt, layer, x, keywords):
        def step():
            # As transformers does, bind the keywords and pass the hidden states.
            out = ckpt(functools.partial(layer, **keywords), x)
            torch.autograd.grad(out, [x, *layer.parameters()], out)

        return sum(not (op.is_view or op._schema.name in free) for op, _ in operators_of(step))

    for dtype, casts in ((torch.bfloat16, False), (torch.float32, False), (torch.float32, True)):
        parts = device_programs.llama_layer(NAME, dtype)
        with torch.autocast(NAME, torch.bfloat16, enabled=casts):
            extra = [launches(checkpoint, *parts) - launches(stock, *parts) for _ in range(3)]
        print(dtype, "under autocast" if casts else "", "launches more:", extra)
        assert min(extra) > 0 and max(extra) <= 10


GROUPS = {
    "basics": [attention, random, buffers, autocast, one_wait, one_wait_after_the_first_step,
               late_error, strided_sample, one_time_setup, offloading, argument_is_only_read,
               opaque_wrapper, capture],
    "llama": [llama_launches, llama],
}  # fmt: skip

try:
    for scenario in GROUPS[sys.argv[1]]:
        scenario()
finally:
    safecheckpoint.patch()  # for its clean exit
print("passed")
