"""Run by test_accelerator.py in a process of its own, because a backend cannot be removed."""

import functools
import sys
from unittest import mock

import device_programs
import pytest
import second_device
import torch
import torch.nn.functional as F
from helpers import assert_kept, assert_same, forget_sites, leaf, outcome, plain, stock
from own_checkpoints import OffloadingCheckpoint
from second_device import NAME, Pretend
from torch import nn

import safecheckpoint
from safecheckpoint import CheckpointError, CheckpointWarning, checkpoint, is_recomputing
from safecheckpoint._audit import ledger
from safecheckpoint._patch import auditing
from safecheckpoint._tiles import calls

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


def one_wait_for_each_region_that_counts():
    """Its weights used to go to the host, in case the counter was a flag that guards a write."""

    class Counting(nn.Linear):
        def forward(self, t):
            self.steps += 1
            return super().forward(t * self.steps).tanh()

    layers = [Counting(512, 512).to(NAME) for _ in range(5)]
    for layer in layers:
        layer.register_buffer("steps", to_device(torch.zeros((), dtype=torch.long)))
    for _ in range(3):
        h = start = to_device(leaf(4, 512))
        before = Pretend.transfers
        for layer in layers:
            h = checkpoint(layer, h)
        torch.autograd.grad(h, start, torch.ones_like(h))
    assert Pretend.transfers <= before + len(layers) + 1
    assert [int(to_cpu(layer.steps)) for layer in layers] == [3] * 5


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


def steps_of(block, steps=3):
    def program(ckpt):
        x = leaf(64, 8)
        for step in range(steps):
            to_cpu(ckpt(block, to_device(x), step)).sum().backward()
        return x.grad

    return program


def rows_left_unwritten():
    """No second run is possible here, and this was an error."""

    def block(t, step):
        leftovers = torch.full((16, 8), float(step > 0 and is_recomputing()), device=NAME)
        return torch.cat([t, leftovers]).sin()[:64]

    expected = outcome(steps_of(block), plain)
    with pytest.warns(CheckpointWarning, match="no output was at hand") as caught:
        assert outcome(steps_of(block), checkpoint) == expected
    assert len(caught) == 1


def rounding_is_silent_unless_determinism_is_asked_for():
    program = steps_of(lambda t, _: (t * (1 + 1e-6 * is_recomputing())).sin())
    program(checkpoint)
    torch._C._set_deterministic_algorithms(True)
    with pytest.warns(CheckpointWarning, match="as small as rounding"):
        program(checkpoint)
    torch._C._set_deterministic_algorithms(False)


def frozen_parameter_written_through_data():
    def program_from(first_step):
        def program(ckpt):
            usage = nn.ParameterList([nn.Parameter(to_device(torch.ones(8)), False)])

            def block(t, step):
                if step >= first_step:
                    usage[0].data.mul_(0.5)
                return t.sin()

            return steps_of(block)(ckpt), to_cpu(usage[0].data)

        return program

    assert_same(program_from(0))
    forget_sites()
    with pytest.warns(CheckpointWarning, match="has begun to change parameter"):
        program_from(2)(checkpoint)


def buffer_written_through_data_by_the_forward_alone():
    """The recompute skips the write, so it must be able to see the written values."""

    def program(ckpt):
        block, is_due = nn.Module(), iter([True])
        block.register_buffer("shift", to_device(torch.ones(8)))

        def run(t, _step):
            if next(is_due, False):
                block.shift.data.mul_(0.5)
            return (t + block.shift).sin()

        return steps_of(run)(ckpt), to_cpu(block.shift)

    assert_same(program)


def weight_written_behind_a_flag():
    class Layer(nn.Linear):
        def forward(self, t, step):
            if self.last_step != step:
                self.weight.data.mul_(1 - 1e-5 * step)
                self.last_step = step
            return super().forward(t).tanh()

    def program(ckpt):
        layer = Layer(8, 8).to(NAME)
        layer.last_step = None
        return steps_of(layer)(ckpt), layer

    assert_same(program)


def buffers_are_copied_together():
    """Each BatchNorm used to cost twelve kernel launches more."""

    def copies(norms):
        net = nn.Sequential(*(nn.BatchNorm1d(8) for _ in range(norms))).to(NAME)

        def step():
            checkpoint(net, to_device(leaf())).sum().backward()

        step()
        names = [operator._schema.name for operator, _ in operators_of(step)]
        return sum(name in ("aten::clone", "aten::copy_", "aten::_foreach_copy_") for name in names)

    assert copies(1) == copies(5) > 0


class Stream:
    def __init__(self):
        self.awaited = []

    def wait_stream(self, other):
        self.awaited.append((other, is_recomputing()))


def side_stream():
    """Early stop skips the function's own wait, so its tensors were sampled too soon."""
    main, side = Stream(), Stream()
    device.current_stream = lambda _device=None: main

    def block(t):
        device.set_stream(side)
        try:
            return t.cos().sin()
        finally:
            device.set_stream(main)

    device.set_stream = lambda stream: setattr(device, "current_stream", lambda _=None: stream)
    checkpoint(block, to_device(leaf())).sum().backward()
    del device.set_stream, device.current_stream
    assert main.awaited == [(side, False), (side, True)] and not side.awaited


def tiles():
    """This device's tensors are a subclass, unlike a GPU's."""
    with mock.patch.object(calls, "_ORDINARY", (Pretend,)):
        device_programs.tiles(NAME, autocast=False)


def fit_with_offload():
    device_programs.fit_with_offload(NAME)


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
        assert min(extra) > 0 and extra[0] <= 28 and max(extra[1:]) <= 14


def covered_function():
    def program(ckpt):
        x = leaf()
        with safecheckpoint.patch():
            to_cpu(ckpt(lambda t: F.dropout(t).sin(), to_device(x))).sum().backward()
        return x.grad, torch.rand(2, device=NAME)

    assert_same(program, lambda *args: OffloadingCheckpoint.apply(*args))


def count_in_the_second_pass():
    class Router(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("tokens", to_device(torch.zeros(4)))

        def forward(self, t):
            if torch.is_grad_enabled():
                self.tokens.add_(1)
            return t.sin()

    def program(ckpt):
        router = Router()
        with safecheckpoint.patch():
            to_cpu(ckpt(router, to_device(leaf()))).sum().backward()
        return router.tokens

    assert_same(program, lambda *args: OffloadingCheckpoint.apply(*args))


def slab_that_each_layer_refills():
    """A write through .data moves no version, and on a device its values cannot be looked at."""
    for width in (8, 600):

        def program(ckpt, width=width):
            masters = [to_device(torch.randn(width, width) / width) for _ in range(4)]
            slab, x = to_device(torch.zeros(width, width)), leaf(3, width)

            def layer(t, index):
                if ckpt is not plain:
                    slab.data.copy_(masters[index])
                return F.linear(t, masters[index] if ckpt is plain else slab).sin()

            for _ in range(3):
                h = to_device(x)
                for index in range(4):
                    h = ckpt(layer, h, index)
                to_cpu(h).sum().backward()
            return x.grad

        forget_sites()
        assert outcome(program, stock) == outcome(program, plain)
        assert_same(program)


def audit():
    """Samples wait on the device until the backward has ended."""

    class Drift(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("level", to_device(torch.ones(8)))

        def forward(self, t):
            self.level.mul_(0.5)
            self.last = t.detach() * 2
            return (t + self.level).sin()

    module = Drift()
    with auditing():
        for _ in range(2):
            to_cpu(stock(module, to_device(leaf()))).sum().backward()
        result = ledger.to_dict([])
    found = [(finding["what"], finding["first_step"]) for finding in result["findings"]]
    assert found == [("Drift.level", 1), ("saved tensor 0", 1)] and not result["notes"]


GROUPS = {
    "basics": [attention, random, buffers, autocast, one_wait, one_wait_after_the_first_step,
               one_wait_for_each_region_that_counts,
               late_error, strided_sample, one_time_setup, offloading, argument_is_only_read,
               opaque_wrapper, capture, rows_left_unwritten, frozen_parameter_written_through_data,
               rounding_is_silent_unless_determinism_is_asked_for, weight_written_behind_a_flag,
               buffer_written_through_data_by_the_forward_alone,
               buffers_are_copied_together, side_stream, covered_function],
    "second pass": [count_in_the_second_pass, slab_that_each_layer_refills, audit, tiles,
                    fit_with_offload],
    "llama": [llama_launches, llama],
}  # fmt: skip

try:
    for scenario in GROUPS[sys.argv[1]]:
        scenario()
finally:
    safecheckpoint.patch()  # for its clean exit
print("passed")
