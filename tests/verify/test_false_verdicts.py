"""Steps on which verify used to clear a fault, or to blame noise on a checkpoint."""

import array
import itertools
import time

import pytest
import torch
import torch._inductor.config as inductor
from helpers import leaf, mlp
from own_checkpoints import bare, named
from tiles.language_model import Model, batch, flat_loss
from torch import nn
from torch.utils.checkpoint import checkpoint

import safecheckpoint
from safecheckpoint import verify


def step_through(net):
    return lambda: checkpoint(net, leaf(), use_reentrant=False).sum().backward()


class Router(nn.Module):
    """It has no tensor that torch knows of."""

    def __init__(self, write):
        super().__init__()
        self.write = write
        self.calls, self.mean, self.load = 0, 0.0, torch.zeros(8)
        self.history, self.stats = [], {"seen": 0}

    def forward(self, x):
        exec(self.write, {"self": self, "x": x, "time": time})
        return x.tanh()


@pytest.mark.parametrize(
    ("write", "text"),
    [
        ("self.calls += 1", "1.calls is 2, and should be 1"),
        ("self.mean += 0.25", "1.mean is 0.5, and should be 0.25"),
        ("self.load += x.detach().sum(0)", "1.load differs by 100%"),
        ("self.history.append(None)", "1.history is of length 2, and should be of length 1"),
        ("self.stats['seen'] += len(x)", "1.stats['seen'] is 12, and should be 6"),
    ],
)
def test_an_attribute_that_is_updated_twice(write, text):
    result = verify(step_through(nn.Sequential(mlp(), Router(write))))
    assert result.exit_code == 1 and [each.text for each in result.differences] == [text]
    assert result.differences[0].kind == "attribute" and "attributes" in result.cause


@pytest.mark.parametrize(
    "write",
    [
        "self.load = x.sum(0); self.mean = float('nan'); self.calls = 10**400",
        "self.mean = time.perf_counter(); self.calls = time.time_ns()",
    ],
)
def test_an_attribute_that_is_only_set_again_or_holds_a_time(write):
    assert verify(step_through(nn.Sequential(mlp(), Router(write))))


@pytest.mark.slow
def test_the_compilers_own_modules_are_not_compared():
    net = mlp()
    loss = torch.compile(
        lambda x: checkpoint(net, x, use_reentrant=False).sum(), backend="aot_eager"
    )
    assert verify(lambda: loss(leaf()).backward())


def runs():
    """A function that gives the number of the run, from 0. Nothing puts it back."""
    return itertools.count().__next__


def nudged_in(noisy_runs, in_buffer):
    """One bfloat16 ulp in one element. Runs 1 and 2 are the first with ours and with torch's."""
    net, run = mlp().bfloat16(), runs()
    net.register_buffer("mean", torch.ones(8).bfloat16())

    def step():
        x = leaf().detach().bfloat16().requires_grad_()
        checkpoint(net, x, use_reentrant=False).sum().backward()
        if run() in noisy_runs:
            tensor = net.mean if in_buffer else next(net.parameters()).grad
            tensor.view(torch.int16).view(-1)[0] += 1

    return step


@pytest.mark.parametrize("in_buffer", [False, True])
@pytest.mark.parametrize("noisy_runs", [{1}, {2}, {2, 4}, {0, 3}], ids=str)
def test_one_ulp_is_no_fault_although_two_runs_agree(noisy_runs, in_buffer):
    assert verify(nudged_in(noisy_runs, in_buffer)).exit_code == 0


@pytest.mark.parametrize(
    ("noise", "faulty", "exit_code"),
    [(0.02, "second", 1), (0.02, "first", 2), (0.02, None, 2), (0.002, None, 0)],
)
def test_noise_is_measured_for_each_tensor(noise, faulty, exit_code):
    net = nn.ModuleDict({"first": nn.Linear(8, 8), "second": nn.Linear(8, 8)}).bfloat16()
    run = runs()

    def block(x):
        return net.second(net.first(x)).tanh()

    def step():
        checkpoint(block, leaf().bfloat16(), use_reentrant=False).sum().backward()
        generator = torch.Generator().manual_seed(number := run())
        net.first.weight.grad *= 1 + noise * 0.7 * torch.randn(8, 8, generator=generator)
        if faulty and number in (2, 4):  # These are the runs with torch's checkpoint.
            net[faulty].weight.grad *= 1.1
        optimizer.step()

    optimizer = torch.optim.SGD(net.parameters(), lr=0)
    result = verify(step)
    assert result.exit_code == exit_code, result
    if exit_code == 1:
        assert [each.name for each in result.differences] == ["second.weight"]
    elif exit_code == 2:
        assert "could hide" in result.summary and "first.weight" in result.cause


def test_a_slight_fault_in_bfloat16_that_comes_in_every_run_is_reported():
    net = nn.Linear(8, 512).bfloat16()
    net.scale = 1.0

    def block(x):
        net.scale += 0.01
        return net(x) * torch.tensor(net.scale)

    result = verify(
        lambda: checkpoint(block, leaf().bfloat16(), use_reentrant=False).sum().backward()
    )
    assert result.exit_code == 1 and "weight" in [each.name for each in result.differences]


def test_a_gross_difference_that_does_not_come_again_gets_no_verdict():
    net, run = mlp(), runs()

    def step():
        factor = 2 if run() == 2 else 1
        (checkpoint(net, leaf(), use_reentrant=False).sum() * factor).backward()

    assert verify(step).exit_code == 2


def test_deterministic_kernels_are_asked_for_during_the_runs_only():
    net = mlp()

    def step():
        assert torch.are_deterministic_algorithms_enabled()
        assert not torch.is_deterministic_algorithms_warn_only_enabled()
        assert getattr(inductor, "deterministic", True)
        step_through(net)()

    result = verify(step)
    assert result and not result.notes and not torch.are_deterministic_algorithms_enabled()
    assert not getattr(inductor, "deterministic", False)


def test_an_operator_that_has_no_deterministic_kernel_still_runs():
    net = mlp()

    def step():
        torch.zeros(3).put_(torch.tensor([0]), torch.ones(1))
        step_through(net)()

    result = verify(step)
    assert result and "no deterministic kernel" in result.notes[0]


def test_another_error_is_not_blamed_on_determinism():
    def deterministic_step():
        raise KeyError("mine")

    result = verify(deterministic_step)
    assert "KeyError" in str(result) and "no deterministic kernel" not in str(result)


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.BatchNorm1d])
def test_a_model_whose_head_is_deferred(norm):
    """The tiles call autograd in the forward, which used to count as the first backward."""
    model = Model()
    model.layers[0].append(norm(7 if norm is nn.BatchNorm1d else 8))
    safecheckpoint.apply(model, where=list(model.layers).__contains__, head=True)
    tokens, targets = batch()
    result = verify(lambda: flat_loss(model(tokens), targets).backward())
    assert result.exit_code == int(norm is nn.BatchNorm1d), result
    assert {each.kind for each in result.differences} <= {"buffer"}


def test_an_array_that_is_updated_twice():
    net = nn.Sequential(mlp(), Router("self.stats['seen'][0] += 1"))

    def step():
        net[1].stats["seen"] = array.array("i", [0])
        step_through(net)()

    (difference,) = verify(step).differences
    assert difference.text == "1.stats['seen'] is 2, and should be 1"


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.BatchNorm1d])
def test_a_backward_that_calls_the_engine_directly(norm):
    net, engine = nn.Sequential(nn.Linear(8, 8), norm(8)), torch.autograd.Variable._execution_engine

    def step():
        for _ in range(2):
            output = checkpoint(net, leaf(), use_reentrant=False)
            torch.autograd.Variable._execution_engine.run_backward(
                tensors=(output,),
                grad_tensors=(torch.randn_like(output),),
                keep_graph=False,
                create_graph=False,
                inputs=(),
                allow_unreachable=True,
                accumulate_grad=True,
            )

    assert verify(step).exit_code == (norm is nn.BatchNorm1d)
    assert torch.autograd.Variable._execution_engine is engine


@pytest.mark.parametrize("function_is_right", [False, True])
def test_the_checkpoint_that_is_at_fault_is_blamed(function_is_right):
    """Both are in use. The Function rewinds no random stream, and torch's updates a norm twice."""
    first = mlp(dropout=0.0 if function_is_right else 0.5)
    second = mlp().append(nn.BatchNorm1d(8) if function_is_right else nn.Identity())
    result = verify(
        lambda: checkpoint(second, bare(first, leaf()), use_reentrant=False).sin().sum().backward()
    )
    blamed = "torch's checkpoint" if function_is_right else "The Function BareCheckpoint"
    assert result.exit_code == 1 and result.summary.startswith(f"{blamed} changes the result")
    (site,) = result.call_sites
    assert ("BareCheckpoint" in site) != function_is_right


def test_a_function_that_could_not_be_checked_is_named():
    first, second, function = mlp(), mlp(), named("Recompute")
    result = verify(
        lambda: (
            checkpoint(second, function.apply(first, leaf()), use_reentrant=False).sum().backward()
        )
    )
    assert any("Recompute at" in note and "could not be checked" in note for note in result.notes)
