"""reentrant.checkpoint: the plain gradients, or a clear error."""

import dataclasses
import inspect
import random
import threading

import pytest
import torch
import torch.utils.checkpoint
from helpers import Storages, assert_same, leaf, mlp, needs_torchscript, outcome, plain, recomputes
from torch import nn

import safecheckpoint
from safecheckpoint import CheckpointError, reentrant


def assert_close(program, ckpt=reentrant.checkpoint):
    """A gradient that several regions share is summed region by region, so it may round apart."""
    torch.manual_seed(0)
    expected = program(plain)
    torch.manual_seed(0)
    with safecheckpoint.report() as report:
        torch.testing.assert_close(program(ckpt), expected)
    assert recomputes(report) > 0


def test_the_forward_records_no_graph():
    storages, modes = Storages(), []

    def block(t):
        modes.append(torch.is_grad_enabled())
        return storages.watch(t * 2).sin()

    out = reentrant.checkpoint(block, leaf())
    assert storages.alive() == 0
    out.sum().backward()
    assert modes == [False, True]


@pytest.mark.parametrize("input_needs_grad", [False, True])
def test_state_is_rewound_and_parameters_get_gradients(input_needs_grad):
    def program(ckpt):
        layers = nn.ModuleList(nn.Sequential(mlp(dropout=0.5), nn.BatchNorm1d(8)) for _ in "abc")
        x = h = torch.randn(6, 8, requires_grad=input_needs_grad)
        for layer in layers:
            h = ckpt(lambda t, gain: layer(t) * gain * random.random(), h, gain=2.0)
        layers.eval()
        h.square().sum().backward()
        return x.grad, layers

    assert_same(program, reentrant.checkpoint)


@dataclasses.dataclass
class Result:
    hidden: torch.Tensor
    rest: list


def test_containers_views_and_outputs_that_pass_through():
    def program(ckpt):
        x, y, mask = leaf(), leaf(), torch.ones(8)

        def block(items, mask):
            h = items["x"].sin() * items["y"][0]
            return Result(h, [items["x"], items["y"][0].T, mask, h.argmax(), "text", h])

        result = ckpt(block, {"x": x * 2, "y": (y,)}, mask)
        first, view, same_mask, index, _, again = result.rest
        (result.hidden + first * view.T + again).sum().backward()
        return x.grad, y.grad, torch.tensor([same_mask.requires_grad, index.requires_grad])

    assert_close(program)


def test_grad_and_inputs_and_retain_graph():
    def program(ckpt):
        net, x = mlp(), leaf()
        loss = ckpt(net, x).sum()
        gradients = torch.autograd.grad(loss, [x, net[0].weight], retain_graph=True)
        loss.backward(inputs=[net[3].bias])
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()
        return gradients, net

    assert_same(program, reentrant.checkpoint)


def test_a_hook_on_a_shared_weight_runs_once():
    def program(ckpt):
        net, seen = mlp(), []
        net[0].weight.register_hook(lambda g: seen.append(g) or g * 3)
        ckpt(lambda t: ckpt(net, ckpt(net, t)), ckpt(net, leaf())).sum().backward()
        return seen, net[0].weight.grad

    assert_close(program)


@pytest.mark.parametrize("nested", [False, True])
def test_a_closure_over_a_tensor_with_a_history(nested):
    def program(ckpt):
        w, x = leaf(8), leaf()
        derived, h = w.exp(), x * 2

        def block(t):
            return (t * derived * w + h).sin()

        function = (lambda t: ckpt(block, t).cos()) if nested else block
        ckpt(function, ckpt(function, h)).sum().backward()
        return w.grad, x.grad

    assert_close(program)


@pytest.mark.parametrize("backward_inside", [False, True])
def test_a_weight_used_inside_and_outside_under_autocast(backward_inside):
    def gradients(ckpt):
        torch.manual_seed(0)
        net, x = mlp(), leaf()
        with torch.autocast("cpu"):
            loss = (ckpt(net, x) + net(x * 2)).float().sum()
            if backward_inside:
                loss.backward()
        if not backward_inside:
            loss.backward()
        return [p.grad for p in net.parameters()]

    torch.testing.assert_close(gradients(reentrant.checkpoint), gradients(plain), rtol=0, atol=0.1)


def test_a_cached_constant_that_only_borrows_a_dtype():
    def program(ckpt):
        module, mask, x = nn.Identity(), torch.ones(8), leaf()

        def block(t):
            module.scale = torch.full((8,), 2.0, dtype=torch.float64).type_as(t)
            return (t * module.scale * mask.to(t)).sin()

        (ckpt(block, x) * module.scale).sum().backward()
        return x.grad

    assert_close(program)


def test_a_transform_inside():
    def program(ckpt):
        x, slope = leaf(), torch.func.grad(lambda u: u.sin().sum())
        ckpt(lambda t: (t - slope(t)).tanh(), x).sum().backward()
        return x.grad

    assert_close(program)


@needs_torchscript
def test_torchscript_inside():
    def program(ckpt):
        x, scripted = leaf(), torch.jit.script(mlp())
        ckpt(lambda t: scripted(t).sin(), x).sum().backward()
        return x.grad, [p.grad for p in scripted.parameters()]

    assert_close(program)


def test_stored_constants_stay_without_a_gradient():
    net = mlp()

    def block(t):
        h = net(t)
        net.auxiliary = h.square().mean()
        net.logged = h.detach().mean()
        with torch.no_grad():
            net.norm = h.norm()
        return h

    reentrant.checkpoint(block, leaf()).sum().backward()
    assert net.auxiliary.requires_grad
    assert not net.logged.requires_grad and not net.norm.requires_grad


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t):
        return t * 2

    @staticmethod
    def backward(ctx, g):
        return g * 2


def twice_differentiated():
    x = leaf()
    torch.autograd.grad(reentrant.checkpoint(torch.sin, x).sum(), x, create_graph=True)


def stepped():
    net = mlp()
    loss = reentrant.checkpoint(net, leaf()).sum()
    net[0].bias.detach().add_(1)
    loss.backward()


def drifted():
    net = mlp()
    loss = reentrant.checkpoint(net, leaf()).sum()
    net[3].bias.data.add_(1)
    loss.backward()


def through_a_function():
    derived = leaf() * 2
    reentrant.checkpoint(lambda t: t * Opaque.apply(derived), leaf()).sum().backward()


def stored_out_of_reach():
    local = threading.local()
    out = reentrant.checkpoint(lambda t: setattr(local, "loss", t * 2) or t.sin(), leaf())
    (out.sum() + local.loss.sum()).backward()


def backward_inside():
    def block(t):
        with torch.enable_grad():
            leaf().sum().backward()
        return t.sin()

    reentrant.checkpoint(block, leaf())


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (twice_differentiated, "create_graph"),
        (stepped, "inplace operation"),
        (drifted, "other values"),
        (through_a_function, "would get no gradient"),
        (backward_inside, r"backward\(\) ran inside"),
        (lambda: reentrant.checkpoint(torch.relu_, leaf() * 2), "input in place"),
        (lambda: reentrant.checkpoint(torch.Tensor.add_, torch.ones(8), leaf(8)), "wrote diff"),
        (stored_out_of_reach, "did not return"),
        (lambda: reentrant.checkpoint(nn.LazyLinear(2), leaf()), "lazy module"),
    ],
)
def test_what_it_cannot_do_is_an_error(program, message):
    with pytest.raises(CheckpointError, match=message):
        program()


@pytest.mark.parametrize(
    ("mode", "use_reentrant", "records"),
    [("executor", True, False), ("executor", False, True), ("hooks", True, True)],
)
def test_the_patch_routes_reentrant_calls(mode, use_reentrant, records):
    modes = []

    def program(ckpt):
        net = mlp(dropout=0.5)
        modes.clear()
        out = ckpt(
            lambda t: modes.append(torch.is_grad_enabled()) or net(t),
            torch.randn(6, 8),
            use_reentrant=use_reentrant,
        )
        out.sum().backward()
        return net

    with safecheckpoint.patch(reentrant=mode):
        assert_same(program, torch.utils.checkpoint.checkpoint)
    assert modes == [records, True]


def test_mixed_with_the_hook_engine():
    def program(ckpt):
        other = plain if ckpt is plain else safecheckpoint.checkpoint
        nets, x = [mlp(dropout=0.5) for _ in "ab"], leaf()
        other(lambda t: ckpt(lambda u: other(nets[0], u.sin()), nets[1](t)), x).sum().backward()
        return x.grad, nets

    assert outcome(program, reentrant.checkpoint) == outcome(program, plain)


def test_recursion_stays_flat():
    def program(ckpt):
        w, x, depths = leaf(4), leaf(4), set()

        def run(h, steps):
            if safecheckpoint.is_recomputing() and torch.is_grad_enabled():
                depths.add(len(inspect.stack(0)))
            return h if not steps else ckpt(run, (h * w).tanh(), steps - 1)

        run(x, 40).sum().backward()
        assert len(depths) <= 1
        return x.grad, w.grad

    assert_close(program)
