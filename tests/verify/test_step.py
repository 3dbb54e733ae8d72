"""safecheckpoint.verify gives each verdict on the right evidence, and leaves no trace."""

import collections
import contextlib
import copy
import json
import os
import random

import numpy as np
import pytest
import torch
from helpers import bits, leaf, mlp
from torch import nn
from torch.utils.checkpoint import checkpoint as torchs_checkpoint

import safecheckpoint
from safecheckpoint import verify


def checkpoint(function, *args, use_reentrant=False):
    return torchs_checkpoint(function, *args, use_reentrant=use_reentrant)


def normed():
    return nn.ModuleDict({"block": nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh())})


def names(result, kind):
    return [each.name for each in result.differences if each.kind == kind]


def unseeded():
    """A number between 0 and 1 that no seed controls."""
    return int.from_bytes(os.urandom(4), "big") / 2**32


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_sound_step_with_a_harmless_write(reentrant):
    net = mlp(dropout=0.5)
    net.register_forward_pre_hook(lambda module, args: setattr(module, "size", len(args[0])))
    result = verify(lambda: checkpoint(net, leaf(), use_reentrant=reentrant).sum().backward())
    assert result and result.verdict == "same" and not result.notes


@pytest.mark.parametrize(
    "call", [checkpoint, safecheckpoint.checkpoint, safecheckpoint.reentrant.checkpoint]
)
def test_buffers_are_named_whichever_checkpoint_the_step_calls(call):
    net = normed()
    result = verify(lambda: call(net.block, leaf()).square().sum().backward())
    assert not result and result.exit_code == 1
    assert names(result, "buffer") == [
        f"block.1.{name}" for name in ("running_mean", "running_var", "num_batches_tracked")
    ]
    # Two updates with a momentum of 0.1 give 0.19 of the mean, where one gives 0.1.
    assert result.differences[0].relative == pytest.approx(0.9)
    assert "test_step.py:" in result.call_sites[0] and "patch()" in str(result)
    assert json.loads(json.dumps(result.to_dict()))["version"] == 1


def test_a_missing_gradient_shows_although_an_earlier_step_left_one():
    net, head = normed().eval(), nn.Linear(8, 1)
    net.block(leaf()).sum().backward()

    def step():
        head(checkpoint(net.block, torch.randn(6, 8), use_reentrant=True)).sum().backward()

    result = verify(step)
    assert result.exit_code == 1 and "block.0.weight has no gradient" in str(result)
    assert "use_reentrant=True" in result.cause


@pytest.mark.parametrize("source", ["random", "numpy.random", "generator"])
def test_random_streams(source):
    net, generator = mlp(), torch.Generator()
    draw = {
        "random": random.random,
        "numpy.random": np.random.rand,
        "generator": lambda: torch.rand((), generator=generator),
    }[source]

    def step(generator=generator):
        checkpoint(lambda x: net(x * draw()), leaf()).sum().backward()

    result = verify(step)
    assert result.exit_code == 1 and names(result, "random stream") == [source]


@pytest.mark.parametrize("base", [random.Random, np.random.RandomState])
def test_a_subclass_of_a_generator_is_compared_and_put_back(base):
    """It used to move on with each run, so there was no verdict."""
    kind = type("Mine", (base,), {})
    net, sources = mlp(), collections.OrderedDict(noise=kind(1))

    def step():
        checkpoint(lambda x: net(x * sources["noise"].random()), leaf()).sum().backward()

    assert names(verify(step), "random stream") == ["sources['noise']"]
    assert sources["noise"].random() == kind(1).random()


def test_bare_tensors_and_the_results_of_grad():
    weights, x = [leaf(8, 8), leaf(8, 8)], leaf()

    def loss():
        h = x
        for weight in weights:
            h = checkpoint(lambda t: (t @ weight).tanh(), h)
        return h.sum()

    def step():
        assert len(weights) == 2
        loss().backward()

    assert "weights[0]" in names(verify(step), "gradient")
    assert names(verify(lambda: torch.autograd.grad(loss(), x)), "result")
    assert x.grad is None and weights[0].grad is None


@pytest.mark.parametrize("autocast", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_another_order_of_summing_is_no_fault_even_under_adam(autocast):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.01)

    def step():
        for _ in range(3):
            h = leaf(2, 5, 8)
            with torch.autocast("cpu", enabled=autocast):
                for _ in range(3):
                    h = checkpoint(lambda t: layer(layer(t)), h, use_reentrant=True)
            optimizer.zero_grad()
            h.float().sin().sum().backward()
            optimizer.step()

    result = verify(step)
    assert result.exit_code == 0 and "rounding" in result.notes[0]


def test_a_slow_average_is_not_taken_for_rounding():
    """The allowance for bfloat16 gradients used to cover buffers too."""
    net = mlp()
    net.register_buffer("average", torch.ones(8))

    def block(x):
        net.average.lerp_(x.detach().mean(0), 1e-3)
        return net(x)

    def step():
        with torch.autocast("cpu"):
            h = checkpoint(block, leaf(), use_reentrant=True)
        h.sum().backward()

    assert names(verify(step), "buffer") == ["average"]


@pytest.mark.parametrize("faulty", [False, True])
def test_noisy_kernels_are_judged_against_two_plain_runs(faulty):
    net = normed().train(faulty)

    def step():
        h = checkpoint(net.block, leaf())
        noise = torch.tensor([unseeded() for _ in range(8)])
        (h * (1 + 1e-3 * noise)).sum().backward()

    result = verify(step)
    assert result.exit_code == int(faulty) and "not deterministic" in result.notes[0]
    assert not names(result, "gradient")


def test_no_verdict_on_a_step_that_differs_from_itself():
    net = normed()

    def step():
        data = torch.tensor([unseeded() for _ in range(48)]).view(6, 8)
        checkpoint(net.block, data).square().sum().backward()

    result = verify(step)
    assert result.exit_code == 2 and "differs from itself" in result.summary


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda: leaf().sum().backward(), "no checkpointed call"),
        (lambda: checkpoint(torch.sin, leaf()), "no backward"),
        (lambda: {}["my key"], "KeyError: 'my key'"),
        (lambda: torch.empty(2**60, dtype=torch.uint8), "smaller batch"),
    ],
)
def test_no_verdict_has_a_reason(step, reason):
    result = verify(step)
    assert result.exit_code == 2 and reason in str(result)


def test_a_step_that_only_torchs_checkpoint_fails():
    net = mlp()
    result = verify(lambda: checkpoint(net, torch.ones(8), use_reentrant=True).sum().backward())
    assert result.exit_code == 1 and "does not require grad" in result.error


def test_a_difference_of_ours_asks_for_a_bug_report():
    net = mlp()
    notes = os.pipe()
    os.set_blocking(notes[0], False)

    def block(x):
        if safecheckpoint.is_recomputing():
            os.write(notes[1], b"x")  # No rewinding can take this back.
        return net(x)

    def step():
        checkpoint(block, leaf()).sum().backward()
        os.write(notes[1], b"x")
        return torch.tensor(len(os.read(notes[0], 10)))

    result = verify(step)
    for end in notes:
        os.close(end)
    assert result.exit_code == 3 and "bug report" in result.advice
    assert torch.__version__ in str(result) and names(result, "result") == ["returned tensor 0"]


@pytest.mark.parametrize("interrupted", [False, True])
def test_everything_is_as_it_was_afterwards(interrupted):
    net = normed()
    optimizer = torch.optim.AdamW(net.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def step(then=None):
        checkpoint(net.block, leaf() * random.random() * np.random.rand()).sin().sum().backward()
        optimizer.step()
        scheduler.step()
        net.block[0].bias.data = net.block[0].bias.data * 2
        net.steps = getattr(net, "steps", 0) + 1
        if then:
            raise then

    def state():
        streams = [torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()]
        tensors = [(id(p.grad), p.data_ptr()) for p in net.parameters()]
        dicts = copy.deepcopy([optimizer.state_dict(), scheduler.state_dict()])
        return bits([net, streams, tensors, dicts, net.steps]), nn.Module.__init__

    step()
    before = state()
    if interrupted:
        with pytest.raises(KeyboardInterrupt):
            verify(lambda: step(KeyboardInterrupt))
    else:
        assert verify(step).exit_code == 1
    assert state() == before


def test_a_step_that_builds_its_own_model_under_the_patch(patched):
    def step():
        net = copy.deepcopy(normed())
        checkpoint(net.block, leaf()).sum().backward()

    assert "block.1.running_mean" in names(verify(step), "buffer")
    assert safecheckpoint.is_patched()


@pytest.mark.parametrize("step", [None, nn.Tanh(), lambda batch: None])
def test_what_is_not_a_step(step):
    with pytest.raises(TypeError, match="Pass a function that runs one step"):
        verify(step)


def test_a_tensor_that_belongs_to_no_module_is_put_back():
    """It used to move on with each run, so there was no verdict, and it stayed changed."""
    net, centre = mlp(), torch.zeros(8)

    def block(t):
        h = net(t) - centre
        centre.lerp_(h.detach().mean(0), 0.5)
        return h.tanh()

    assert verify(lambda: checkpoint(block, leaf()).sum().backward()).exit_code == 1
    assert not centre.any()


def test_a_step_that_closes_over_a_variable_with_no_value_yet():
    """Reading the step's variables used to raise "Cell is empty"."""
    net = mlp()

    def step():
        nonlocal loss
        loss = checkpoint(net, leaf()).sum()
        loss.backward()

    loss: torch.Tensor
    assert verify(step)


def test_a_buffer_that_the_step_ties_to_its_graph():
    """Putting it back used to raise, as only a leaf's requires_grad can be set."""
    net = mlp()
    net.register_buffer("total", torch.zeros(()))

    def step():
        net.total += checkpoint(net, leaf()).sum()
        net.total.backward()

    assert verify(step)
    assert net.total == 0 and not net.total.requires_grad


@pytest.mark.parametrize("critic_is_checkpointed", [False, True])
def test_a_call_that_no_backward_went_through_proves_nothing(critic_is_checkpointed):
    """The critic's steps of a GAN used to clear a generator that torch gets wrong."""
    generator, critic = normed().block, mlp()

    def step():
        fake = checkpoint(generator, leaf()).detach()
        call = torchs_checkpoint if critic_is_checkpointed else lambda f, x, **_: f(x)
        call(critic, fake, use_reentrant=False).sum().backward()

    result = verify(step)
    if critic_is_checkpointed:
        assert result and len(result.notes) == 1 and "does not cover it" in result.notes[0]
    else:
        assert result.exit_code == 2 and "more steps" in result.advice


def bound_late(layers, h):
    for layer in layers:
        h = checkpoint(lambda t: layer(t).tanh(), h)
    return h.sum()


def test_gradients_that_are_not_finite_prove_nothing():
    """They used to pass for agreement."""
    layers = [nn.Linear(8, 8) for _ in range(2)]
    result = verify(lambda: (bound_late(layers, leaf()) * torch.nan).backward())
    assert result.exit_code == 2 and "not finite" in result.summary


def test_steps_that_a_fused_optimizer_skips_do_not_count():
    """They used to use up all the steps of a run before one gradient was finite."""
    layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
    optimizer, scaler = torch.optim.AdamW(layers.parameters(), fused=True), torch.GradScaler("cpu")

    def step():
        for factor in (torch.nan, torch.nan, 1.0):
            optimizer.zero_grad()
            scaler.scale(bound_late(layers, leaf()) * factor).backward()
            scaler.step(optimizer)
            scaler.update()

    result = verify(step)
    assert result.exit_code == 1 and result.differences[0].moment == "step 1"


def test_resuming_from_an_earlier_run_is_not_taken_for_noise(tmp_path):
    """Ten times that drift used to be allowed, which hid real faults."""
    net, saved = mlp(), tmp_path / "last.pt"
    optimizer = torch.optim.SGD(net.parameters(), lr=1e-4)
    torch.save(net.state_dict(), saved)

    def step():
        net.load_state_dict(torch.load(saved))
        checkpoint(net, leaf()).sum().backward()
        optimizer.step()
        torch.save(net.state_dict(), saved)

    result = verify(step)
    assert result.exit_code == 2 and "left behind" in result.cause


def test_an_error_that_the_step_catches_is_not_blamed_on_its_buffers():
    net = normed()

    def step():
        x = leaf()
        with contextlib.suppress(RuntimeError):
            torch.autograd.grad(checkpoint(net.block, x, use_reentrant=True).sum(), x)

    result = verify(step)
    assert result.exit_code == 1 and "caught an error" in result.cause
