"""The check: no miss, and no false alarm."""

import contextlib
import threading
import types

import pytest
import torch
from helpers import assert_same, leaf, mlp, recomputes, run_code
from torch import nn

import safecheckpoint
from safecheckpoint import CheckpointError, CheckpointWarning, checkpoint, is_recomputing

# A module object is not walked, so what it holds is out of a region's reach.
outside = types.ModuleType("outside")
outside.gain = 2.0


def by_hidden_number():
    def change():
        outside.gain += 1

    return lambda t: t * torch.full((8,), outside.gain).expand_as(t).clone(), change


def by_hidden_tensor():
    def change():
        outside.weight = torch.randn(8, 8)

    change()
    return lambda t: t @ outside.weight, change


def by_hidden_layer():
    def change():
        outside.layer = nn.Linear(8, 8)

    change()
    return lambda t: outside.layer(t), change


def by_thread_local():
    local = threading.local()
    local.limit = 0.0
    return lambda t: t.masked_fill(t > local.limit, 0), lambda: setattr(local, "limit", 0.8)


def by_data():
    layer = nn.Linear(8, 8)
    return lambda t: layer(t).tanh(), lambda: layer.bias.data.add_(0.5)


def by_removed_hook():
    layer = nn.Tanh()
    return layer, layer.register_forward_pre_hook(lambda m, args: args[0] + 1).remove


def by_hidden_generator():
    outside.generator = torch.Generator()
    return lambda t: t * torch.rand(t.shape, generator=outside.generator), lambda: None


CAUSES = [by_hidden_number, by_hidden_tensor, by_hidden_layer, by_thread_local, by_data,
          by_removed_hook, by_hidden_generator]  # fmt: skip
PLACES = {
    "first": lambda op: lambda t: op(t).sin().cos(),
    "last": lambda op: lambda t: op(t.sin().cos()),
    "last, then summed": lambda op: lambda t: op(t.sin()).sum(),
    "beside": lambda op: lambda t: op(t) + t.exp().sin(),
    "in an object": lambda op: lambda t: types.SimpleNamespace(value=op(t.sin())),
}


@pytest.mark.parametrize("scope", [contextlib.nullcontext, lambda: safecheckpoint.budget(0)])
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("cause", CAUSES)
def test_no_miss(cause, place, scope):
    operator, change = cause()
    with scope():
        out = checkpoint(PLACES[place](operator), leaf(50, 8))
    change()
    with pytest.raises(CheckpointError, match="other values"):
        getattr(out, "value", out).sum().backward()


def test_no_miss_on_a_result_that_is_stored_and_not_returned():
    operator, _ = by_hidden_generator()
    stored = []
    checkpoint(lambda t: stored.append(operator(t)), leaf())
    with pytest.raises(CheckpointError):
        stored[0].sum().backward()


def test_a_tiny_tensor_that_only_the_backward_reads():
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, t):
            ctx.save_for_backward(torch.tensor(outside.strength))
            return t.clone()

        @staticmethod
        def backward(ctx, g):
            return -g * ctx.saved_tensors[0]

    def program(ckpt):
        x, outside.strength = leaf(), 1.0
        loss = ckpt(Reverse.apply, x).sum()
        outside.strength = 2.0
        loss.backward()
        return x.grad

    assert_same(program)


def test_a_small_step_on_a_weight_that_is_not_saved():
    """Under autocast only the cast is saved, and the change is well within bfloat16's rounding."""
    net = mlp()
    with torch.autocast("cpu"):
        loss = checkpoint(net, leaf()).sum()
    with torch.no_grad():
        net[0].weight.mul_(1.01)
    with pytest.raises(CheckpointError, match=r"Linear\.weight was modified"):
        loss.backward()


def differs(forward, recompute):
    return lambda t: recompute(t) if is_recomputing() else forward(t)


def one_element_off(t):
    bump = torch.zeros_like(t)
    bump[1, 1] = 1e-3
    return (t + bump).sin()


DIFFERENCES = {
    "count": differs(lambda t: t.sin().sin(), torch.sin),
    "dtype": differs(lambda t: (t * 1).sin(), lambda t: t.double().sin()),
    "values": differs(lambda t: (t * 1).sin(), lambda t: (t * 1.01).sin()),
    "one element": differs(lambda t: (t * 1).sin(), one_element_off),
}


@pytest.mark.parametrize(
    ("level", "caught"), [("none", 1), ("metadata", 2), ("default", 3), ("exact", 4)]
)
@pytest.mark.filterwarnings("ignore:.*No sample shows it")
def test_levels(level, caught):
    noticed = []
    for name, block in DIFFERENCES.items():
        try:
            checkpoint(block, leaf(100, 100), determinism_check=level).sum().backward()
        except CheckpointError:
            noticed.append(name)
    assert noticed == list(DIFFERENCES)[:caught]


@pytest.mark.parametrize("rows", [100, 1000])
def test_one_element_that_no_sample_has_is_noticed(rows):
    """The larger tensor's checksum is made of sums, and the smaller one's is a hash."""
    with pytest.warns(CheckpointWarning, match="in a few elements"):
        checkpoint(DIFFERENCES["one element"], leaf(rows, 100)).sum().backward()


def test_the_error_says_where_what_why_and_what_to_do():
    operator, change = by_data()
    loss = checkpoint(operator, leaf()).sum()
    change()
    with pytest.raises(CheckpointError) as raised:
        loss.backward()
    where, why, what, _ = str(raised.value).splitlines()
    assert "by_data.<locals>.<lambda>" in where and f"{__file__}:" in where
    assert "an element was" in where and ".data" in why and what.startswith("What to do")


@pytest.mark.parametrize("by_switch", [False, True])
def test_debug_shows_the_first_operator_that_differs(by_switch):
    def block(t):
        for _ in range(100):
            t = t.sin()
        return torch.mul(t, outside.gain).cos()

    outside.gain = 2.0
    with safecheckpoint.set_checkpoint_debug_enabled(by_switch or None):
        loss = checkpoint(block, leaf(), debug=not by_switch).sum()
    outside.gain = 3.0
    with pytest.raises(CheckpointError, match="part at operator 101") as raised:
        loss.backward()
    lines = str(raised.value).splitlines()
    assert len(lines) < 12 and "aten.mul" in lines[-1] and "3.0" in lines[-1]
    assert f"{__file__}:{block.__code__.co_firstlineno + 3}" in lines[-1]


IN_PLACE = {
    "weight": lambda net, x, out: net[3].weight.detach().add_(1),
    "input": lambda net, x, out: x.detach().mul_(2),
    "output": lambda net, x, out: out.mul_(2),
}


@pytest.mark.parametrize("size", [None, 0, "1GiB"])
@pytest.mark.parametrize("target", IN_PLACE)
def test_what_raises_without_checkpointing_raises_with_it(target, size):
    for call in (lambda net, x: net(x), checkpoint):
        net, x = mlp(), leaf()
        with contextlib.nullcontext() if size is None else safecheckpoint.budget(size):
            out = call(net, x)
        IN_PLACE[target](net, x, out)
        loss = out.sum()
        del out
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("size", [None, 0])
def test_an_in_place_change_inside_the_region(size):
    with contextlib.nullcontext() if size is None else safecheckpoint.budget(size):
        loss = checkpoint(lambda t: t.exp().add_(1).sin().cos(), leaf()).sum()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_input_changed_after_the_forward():
    h = leaf() * 2
    h += checkpoint(lambda t: (t + 1).sin(), h)
    with pytest.raises(CheckpointError, match=r"h = h \+"):
        h.sum().backward()


# ---------------------------------------------------------------- no false alarm


class WithScratch(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t):
        # Stands for whatever torch.empty happens to hold, which differs between the passes.
        ctx.save_for_backward(t, torch.empty(500).fill_(float(is_recomputing())))
        return t.sin()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0].cos()


@pytest.mark.parametrize("level", ["default", "exact"])
@pytest.mark.parametrize("place", ["first", "last", "beside"])
def test_scratch(place, level):
    def program(ckpt):
        x = leaf()
        ckpt(PLACES[place](WithScratch.apply), x, determinism_check=level).sum().backward()
        return x.grad

    assert_same(program)


@pytest.mark.parametrize("level", ["default", "exact"])
def test_nan_and_inf(level):
    def program(ckpt):
        x = torch.tensor([float("nan"), float("inf"), -1.0, 0.0, 2.0], requires_grad=True)
        ckpt(lambda t: (t.log() * t).exp(), x, determinism_check=level).sum().backward()
        return x.grad

    assert_same(program)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
@pytest.mark.parametrize("trial", range(5))
def test_rounding(precision, trial):
    """Adding in another order, as atomic kernels do, wobbles every later tensor.

    The CPU's kernels do not, so there it may be a real change, and is worth a warning.
    """
    torch.manual_seed(trial)
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    net = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, dtype=dtype)
    results = []

    def block(t):
        terms = list(t) if is_recomputing() else list(t)[::-1]
        results.append(sum(terms))
        noise = (results[-1] - t.sum(0)).float().tanh()
        out = net(results[-1]).float().softmax(-1)
        return out + noise if precision == "float32" else out

    with safecheckpoint.report() as report, torch.autocast("cpu", enabled=precision == "autocast"):
        loss = checkpoint(block, leaf(8, 20, 32, dtype=dtype)).square().sum()
    with pytest.warns(CheckpointWarning, match="as small as rounding") as caught:
        loss.backward()
    assert len(caught) == 1 and recomputes(report) == 1 and not torch.equal(*results)


def test_logging_that_is_skipped_in_the_recompute():
    def block(t):
        out = t.sin().cos()
        if not is_recomputing():
            out.norm().item()
        return out

    def program(ckpt):
        x = leaf()
        ckpt(block, x).sum().backward()
        return x.grad

    assert_same(program)


def test_a_weight_whose_storage_was_freed_is_not_read():
    assert (
        run_code("""
        from helpers import *
        def program(ckpt):
            x, w = leaf(), leaf(8, 8)
            def block(t):
                full = w * 2
                out = (t @ full.T).sin()
                if not safecheckpoint.is_recomputing() and ckpt is not plain:
                    full.untyped_storage().resize_(0)
                return out
            ckpt(block, x).sum().backward()
            return x.grad, w.grad
        print(recomputes(assert_same(program)))
        """)
        == "1"
    )
