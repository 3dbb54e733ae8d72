"""The recompute runs under the settings and modes that the forward ran under."""

import contextlib
import contextvars

import pytest
import torch
import torch.nn.functional as F
from helpers import Offset, assert_same, leaf, mlp
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from safecheckpoint import checkpoint

gain = contextvars.ContextVar("gain")


@contextlib.contextmanager
def setting(read, write, value):
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


@contextlib.contextmanager
def with_gain():
    token = gain.set((3.0, "three"))
    try:
        yield
    finally:
        gain.reset(token)


SETTINGS = {
    "autocast": lambda: torch.autocast("cpu", dtype=torch.bfloat16),
    "dtype": lambda: setting(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "attention": lambda: sdpa_kernel(SDPBackend.MATH),
    "function mode": Offset,
    "contextvar": with_gain,
}


@pytest.mark.parametrize("around", ["forward", "backward", "both"])
@pytest.mark.parametrize("name", SETTINGS)
def test_ambient_settings(name, around):
    def block(t):
        h = F.scaled_dot_product_attention(t, t, t)
        return (torch.cos(h) * gain.get((1.0,))[0] * torch.ones(8)).sin()

    def program(ckpt):
        x = leaf(1, 2, 4, 8)
        with SETTINGS[name]() if around != "backward" else contextlib.nullcontext():
            loss = ckpt(block, x).sum()
        with SETTINGS[name]() if around != "forward" else contextlib.nullcontext():
            loss.backward()
        return x.grad

    assert_same(program)


def test_matmul_precision_and_default_device():
    seen = []

    def block(t):
        seen.append((torch.get_float32_matmul_precision(), torch.empty(0).device.type))
        return t.sin()

    x = leaf()
    read, write = torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    with setting(read, write, "high"), torch.device("meta"):
        out = checkpoint(block, x)
    out.sum().backward()
    assert seen == [("high", "meta")] * 2 and read() == "highest"


def test_a_backward_under_inference_mode():
    def program(ckpt):
        net = mlp(dropout=0.5)
        loss = ckpt(net, leaf()).sum()
        with torch.inference_mode():
            loss.backward()
        return net

    assert_same(program)


def test_a_dispatch_mode_is_not_entered_again():
    with FlopCounterMode(display=False) as counter:
        loss = checkpoint(mlp(), leaf() * 1).sum()
    counted = counter.get_total_flops()
    loss.backward()
    assert counter.get_total_flops() == counted > 0


def test_a_collector_in_a_contextvar_is_not_filled_twice():
    collector = contextvars.ContextVar("collector", default=None)

    def block(t):
        if collector.get() is not None:
            collector.get().append(1)
        return t.sin()

    token = collector.set(collected := [])
    out = checkpoint(block, leaf())
    collector.reset(token)
    out.sum().backward()
    assert collected == [1]


def test_a_subclass_keeps_its_overrides_in_the_recompute():
    class Shifted(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs or {})
            return result + 2 if func is torch.cos else result

    def program(ckpt):
        x = leaf()
        ckpt(lambda t: torch.cos(t).exp().sin(), x.as_subclass(Shifted)).sum().backward()
        return x.grad

    assert_same(program)
