"""The recompute runs under the settings and modes that the forward ran under."""

import contextlib
import contextvars
import functools

import pytest
import torch
import torch.nn.functional as F
from helpers import Offset, assert_same, leaf, mlp, python_calls, run_code, train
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


def attribute(owner, name):
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


FLAGS = {
    "cudnn.enabled": attribute(torch.backends.cudnn, "enabled"),
    "cudnn.deterministic": attribute(torch.backends.cudnn, "deterministic"),
    "cudnn.allow_tf32": attribute(torch.backends.cudnn, "allow_tf32"),
    "mkldnn.enabled": attribute(torch.backends.mkldnn, "enabled"),
    # The public setter imports the compiler.
    "deterministic": (
        torch.are_deterministic_algorithms_enabled,
        torch._C._set_deterministic_algorithms,
    ),
}


@pytest.mark.filterwarnings("ignore:.*TF32")
@pytest.mark.parametrize("name", FLAGS)
def test_the_flags_that_choose_a_kernel(name):
    read, write = FLAGS[name]
    usual, seen = read(), []
    with setting(read, write, not usual):
        out = checkpoint(lambda t: (seen.append(read()), t.sin())[1], leaf())
    out.sum().backward()
    assert seen == [not usual] * 2 and read() == usual


def test_an_attention_order_that_the_first_call_sets_for_good():
    """CUDA's first attention call does so, and the rewound order chose another kernel."""
    read, write = torch._C._get_sdp_priority_order, torch._C._set_sdp_priority_order
    usual, is_first, seen = read(), iter([True]), []

    def block(t):
        if next(is_first, False):
            write(usual[::-1])
        seen.append(read())
        return t.sin()

    with setting(read, write, usual):
        checkpoint(block, leaf()).sum().backward()
        assert [*seen, read()] == [usual[::-1]] * 3


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="new in torch 2.9")
def test_precisions_go_on_following_their_parent():
    """Restoring the inherited values pinned them. The new setters cannot be undone in a process."""
    code = """
        from helpers import checkpoint, leaf
        from torch import backends
        backends.fp32_precision = "tf32"
        show = lambda: print(backends.mkldnn.matmul.fp32_precision)
        out = checkpoint(lambda t: show() or t.sin(), leaf())
        backends.fp32_precision = "ieee"
        out.sum().backward()
        for backends.fp32_precision in ("ieee", "tf32"):
            print(backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision)
    """
    assert run_code(code).split() == ["tf32", "tf32", "ieee", "ieee", "tf32", "tf32"]


def test_context_variables_that_do_not_change_cost_no_python_calls():
    """``torch.compile`` leaves many set, which doubled the calls of a Llama layer."""

    def work(count):
        net = mlp()
        for number in range(count):
            contextvars.ContextVar(f"setting{number}").set((number, "text"))
        train(checkpoint, net)
        return python_calls(lambda: train(checkpoint, net))

    assert contextvars.Context().run(work, 50) == contextvars.Context().run(work, 1)
