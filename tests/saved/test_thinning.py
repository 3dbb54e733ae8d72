"""Thinned regions in whole programs, and the order in which regions are released."""

import functools
import gc
import tracemalloc

import pytest
import torch
from helpers import Storages, bits, leaf, outcome, plain, recomputes
from torch import nn
from torch.nn import functional as F

from benchmarks import stacks
from benchmarks.measure import tensor_memory
from safecheckpoint import CheckpointError, budget, checkpoint, is_recomputing, report
from safecheckpoint._base import samples
from safecheckpoint._base.elements import pick
from safecheckpoint._saved import survey
from safecheckpoint._saved.rebuild import Rebuild
from safecheckpoint._torch.operators import SHOWS_PACKED
from tests.saved.test_recipes import ThinEverything

thins = pytest.mark.skipif(not SHOWS_PACKED, reason="this torch does not show what a node saved")
UNIT = 32 * 32 * 4


def total(seen, name):
    return sum(row[name] for row in seen.rows)


def small(kind):
    return stacks.stack(kind, layers=3, width=32, batch=2, length=16)


def kept_by(program):
    with report() as seen, budget("1g"):
        outcome(program, checkpoint)
    return total(seen, "kept_bytes")


def once(module, loss):
    loss.backward()


def twice(module, loss):
    loss.backward(retain_graph=True)
    loss.backward()


def second_order(module, loss):
    gradients = torch.autograd.grad(loss, list(module.parameters()), create_graph=True)
    sum(gradient.square().sum() for gradient in gradients).backward()


def in_parts(module, loss):
    loss.backward(inputs=list(module[-1].parameters()), retain_graph=True)
    loss.backward(inputs=list(module[0].parameters()))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    ("kind", "backward"),
    [(stacks.Llama, once), (stacks.Llama, twice), (stacks.Llama, in_parts), (stacks.GPT, once),
     (stacks.GPT, twice), (stacks.GPT, second_order)],
)  # fmt: skip
def test_transformer_layers_give_the_plain_result(kind, backward, autocast):
    def program(ckpt):
        module, forward = small(kind)
        with torch.autocast("cpu", enabled=autocast):
            loss = forward(ckpt)
        backward(module, loss)
        return module

    expected, size = outcome(program, plain), kept_by(program)
    for share, is_recomputed in ((0.7, False), (0.3, True)):
        with report() as seen, budget(share * size):
            assert outcome(program, checkpoint) == expected
        assert total(seen, "kept_bytes") <= share * size
        assert sum(total(seen, f"{what}_bytes") for what in ("kept", "thinned", "released")) == size
        if SHOWS_PACKED:
            assert total(seen, "thinned_bytes") > 0 and bool(recomputes(seen)) == is_recomputed


@pytest.mark.parametrize("share", [0.1, 0.4, 0.7])
def test_nested_regions(share):
    def program(ckpt):
        module, _ = small(stacks.GPT)
        first, second, third = module
        out = ckpt(lambda t: third(ckpt(second, F.silu(first(t)))), leaf(2, 16, 32))
        twice(module, out.square().sum())
        return module

    expected, size = outcome(program, plain), kept_by(program)
    with report() as seen, budget(share * size):
        assert outcome(program, checkpoint) == expected
    assert total(seen, "kept_bytes") < size


@thins
@pytest.mark.parametrize("retain_graph", [False, True])
def test_the_memory_is_freed_and_stays_free(retain_graph, no_gc):
    module, forward = small(stacks.Llama)
    losses = []

    def step():
        losses.append(forward(checkpoint))
        losses[-1].backward(retain_graph=retain_graph)
        module.zero_grad()

    with budget("1g"):
        size = tensor_memory(lambda: losses.append(forward(checkpoint)))[1]
    with budget(0.6 * size), report() as seen:
        left = tensor_memory(step)[1]
    assert recomputes(seen) == 0
    assert left < (0.62 if retain_graph else 0.1) * size
    assert tensor_memory(losses.clear)[1] <= -size - retain_graph * 0.9 * left


def test_room_is_made_before_a_region_like_the_last_has_ended():
    """So the forward peaks well under the budget and one whole region, and keeps no less."""
    _, forward = stacks.stack(stacks.Llama, layers=6, width=32, batch=2, length=16)
    losses = []

    def within(size):
        with budget(size):
            return tensor_memory(lambda: losses.append(forward(checkpoint)))

    region = within("1g")[1] / 6
    peak, kept = within(2.3 * region)
    assert peak < kept + 0.8 * region
    assert kept > (2.3 - (0.55 if SHOWS_PACKED else 1)) * region


def gated(t, watch=lambda tensor: tensor):
    """Saves two units, and can rebuild the second from the first."""
    return watch(F.silu(t + 2)).sin()


@thins
def test_only_as_many_are_thinned_as_must_be_and_the_oldest_first(no_gc):
    storages, h = Storages(), leaf(32, 32)
    with budget(6 * UNIT), report() as seen:
        for _ in range(4):
            h = checkpoint(lambda t: gated(t, storages.watch), h)
    assert [not each.expired() for each in storages] == [False, False, True, True]
    assert "thinned/call" in str(seen) and total(seen, "thinned_bytes") == 2 * UNIT


@thins
def test_an_operator_without_a_recipe_stays():
    with budget(UNIT), report() as seen:
        checkpoint(lambda t: F.mish(t + 2).sin(), leaf(32, 32)).sum().backward()
    assert recomputes(seen) == 1 and total(seen, "thinned_bytes") == 0


@thins
@pytest.mark.parametrize("first_step", [0, 1])
def test_a_write_that_the_graph_does_not_show(first_step):
    """The trial finds one in the first step. After that the sum does, though no sample would."""
    counts = []

    def block(t, is_written):
        h = F.silu(t + 2)
        if is_written:
            h.data[0, 1] = 7
        return h.sin()

    def program(ckpt):
        x = leaf(32, 32)
        for step in range(3):
            with budget(UNIT), report() as seen:
                ckpt(block, x, step >= first_step).sum().backward()
            counts.append((total(seen, "recomputed"), total(seen, "thinned_bytes")))
        return x.grad

    assert outcome(program, checkpoint) == outcome(program, plain)
    assert counts[:3] == [(0, UNIT) if first_step else (1, 0), (1, 0), (1, 0)]


@thins
def test_where_samples_stay_on_a_device_they_are_compared_when_the_backward_ends(monkeypatch):
    transfers = []
    monkeypatch.setattr(samples, "read_sample", lambda tensor: None)
    monkeypatch.setattr(samples, "sample_of", pick)
    monkeypatch.setattr(
        samples, "bytes_of", lambda joined: transfers.append(1) or joined.numpy().tobytes()
    )

    def block(t, is_written):
        h = F.silu(t + 2)
        if is_written:
            h.data[0, 1] = 7
        return h.sin()

    def program(ckpt, is_written=False):
        h = x = leaf(32, 32)
        with budget(3 * UNIT):
            for _ in range(3):
                h = ckpt(block, h, is_written)
        h.sum().backward()
        return x.grad

    with report() as seen:
        assert outcome(program, checkpoint) == outcome(program, plain)
    assert (total(seen, "thinned_bytes"), recomputes(seen), len(transfers)) == (3 * UNIT, 0, 1)
    written = functools.partial(program, is_written=True)
    with pytest.raises(CheckpointError, match="rebuilt it with other values"):
        written(checkpoint)
    assert outcome(written, checkpoint) == outcome(written, plain)


@thins
@pytest.mark.parametrize("which", [0, 1])
def test_changing_an_operand_or_a_result_in_place_is_refused_as_in_plain_autograd(which):
    def run(ckpt):
        seen = []

        def block(t):
            first = t + 2
            second = F.silu(first)
            if not is_recomputing():
                leak((first, second)[which])
            return second.sin()

        def leak(tensor):
            seen.append(tensor)

        with budget(UNIT), report() as counted:
            out = ckpt(block, leaf(32, 32))
        assert ckpt is plain or total(counted, "thinned_bytes") == UNIT
        seen[0].mul_(2)
        out.sum().backward()

    with pytest.raises(RuntimeError, match="modified by an inplace"):
        run(plain)
    with pytest.raises(CheckpointError, match="modified by an inplace"):
        run(checkpoint)


@thins
@pytest.mark.parametrize("eps", [1e-5, 3e-4])
def test_a_layer_norms_epsilon_is_found_on_its_module(eps):
    def program(ckpt):
        net = nn.Sequential(nn.Tanh(), nn.LayerNorm(32, eps=eps), nn.Linear(32, 32))
        with budget(1.5 * UNIT):
            ckpt(net, leaf(32, 32)).square().sum().backward()
        return bits(net)

    expected = outcome(program, plain)
    with report() as seen:
        assert outcome(program, checkpoint) == expected
    assert total(seen, "thinned_bytes") == UNIT and recomputes(seen) == 0


def noise(level, *shape):
    return level * torch.randn(shape)


def factor_with_a_plain_start(level):
    factor = 1 + noise(level, 32, 32)
    factor[0] = 1
    return factor


# Each matches a wrong recipe while the level is 0.
LUCKY = {
    "noise": lambda h, norm, level: h + noise(level, 32, 32),
    "a number": lambda h, norm, level: h + (1 + level),
    "a factor of ones": lambda h, norm, level: h * factor_with_a_plain_start(level),
    "a mask": lambda h, norm, level: h * (factor_with_a_plain_start(level) * torch.eye(32)),
    "a bias": lambda h, norm, level: F.group_norm(h, 2, norm.weight, noise(level, 32)),
    "a layout": lambda h, norm, level: (
        (h * level).view(2, 4, 8, 16).contiguous(memory_format=torch.channels_last)
    ),
    "an epsilon": lambda h, norm, level: F.layer_norm(h * (1 - 9.99 * level), (32,), eps=1e-9),
    "an epsilon that changes": lambda h, norm, level: norm(h),
}


@thins
@pytest.mark.parametrize("name", LUCKY)
def test_a_recipe_that_matches_by_luck_is_not_trusted_later(name):
    """The fall-back on the whole recompute is an error on a device, or after a weight's update."""

    def program(ckpt):
        norm, x = nn.LayerNorm(32), leaf(32, 32)
        for level in (0.0, 0.1, 0.1):
            norm.eps = 1e-5 + level
            with ThinEverything():
                ckpt(lambda t, a: LUCKY[name](t.exp(), norm, a).sin(), x, level).sum().backward()
        return x.grad, norm

    expected = outcome(program, plain)
    with report() as seen:
        assert outcome(program, checkpoint) == expected
    assert recomputes(seen) == 0


@thins
def test_what_is_learned_about_a_recurrence_takes_little_memory():
    """Each new length used to leave a tuple for every saved tensor."""

    def recurrence(x, turns):
        for _ in range(turns):
            x = x.tanh()
        return x

    tracemalloc.start()
    try:
        for turns in range(300, 305):
            with budget("1g"):
                checkpoint(recurrence, leaf(), turns).sum().backward()
        gc.collect()
        before = tracemalloc.get_traced_memory()[0]
        survey._proofs.clear()
        assert before - tracemalloc.get_traced_memory()[0] < 5 * 1000
    finally:
        tracemalloc.stop()


@thins
def test_weights_that_are_freed_between_the_passes_are_not_read():
    """Sharding frees a weight after the forward, and gathers it again before its backward."""

    def program(ckpt):
        weight, x = nn.Parameter(torch.randn(32)), leaf(32, 32)
        with budget(2 * UNIT):
            h = ckpt(lambda t: (t.exp() * weight).sin(), x)
            values, storage = weight.detach().clone(), weight.untyped_storage()
            storage.resize_(0)
            h = ckpt(torch.exp, h)
        storage.resize_(values.nbytes)
        weight.data.copy_(values)
        h.sum().backward()
        return x.grad, weight.grad

    expected = outcome(program, plain)
    with report() as seen:
        assert outcome(program, checkpoint) == expected
    assert total(seen, "thinned_bytes") == UNIT and recomputes(seen) == 0


@pytest.mark.parametrize("matmuls_first", [True, False])
def test_the_cheapest_are_released_first(matmuls_first):
    weight, repeated = nn.Parameter(torch.randn(128, 128) / 12), []

    def block(t, has_matmuls):
        if is_recomputing():
            repeated.append(has_matmuls)
        return ((t @ weight).sin() @ weight).cos() if has_matmuls else (t + 1).sin().cos().sin()

    h = leaf(8, 128)
    with budget(4 * 4 * UNIT):
        for has_matmuls in [matmuls_first] * 4 + [not matmuls_first] * 4:
            h = checkpoint(block, h, has_matmuls)
    h.sum().backward()
    assert repeated == [False] * 4


@thins
@pytest.mark.parametrize("backward", [once, twice, second_order])
@pytest.mark.parametrize(
    ("turns", "turn"),
    [(200, lambda x, rate: (x * rate).tanh()), (12, lambda x, rate: x + 0.01 * rate * x**2)],
)
def test_a_recurrence_is_not_rebuilt_from_its_start(turns, turn, backward, monkeypatch):
    """A long one used to overflow the stack. In a retained graph each turn doubled the work."""

    def program(ckpt):
        rates = nn.ParameterList([torch.rand(32)])

        def recurrence(x):
            for _ in range(turns):
                x = turn(x, rates[0])
            return x

        backward(rates, ckpt(recurrence, leaf(32, 32)).sum())
        return rates

    expected, size = outcome(program, plain), kept_by(program)
    runs, run = [], Rebuild.run
    monkeypatch.setattr(Rebuild, "run", lambda *args: runs.append(None) or run(*args))
    with report() as seen, budget(0.6 * size):
        assert outcome(program, checkpoint) == expected
    assert total(seen, "thinned_bytes") > 0 and recomputes(seen) == 0
    assert len(runs) < 100 * turns
