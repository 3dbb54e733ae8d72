"""``--fit`` runs a long sequence's MLP in tiles."""

import contextlib
import functools

import pytest
import torch
import torch.utils.checkpoint
from helpers import seed, stock
from tiles.language_model import Model, batch, flat_loss
from tiles.test_loss import Operators
from torch import nn
from torch.nn import functional

import safecheckpoint
from benchmarks.measure import tensor_memory
from safecheckpoint._tiles import find_mlp_layers

TOKENS, WIDTH, WIDE = 1024, 8, 128
TILED, WHOLE = "an MLP in tiles", "an MLP in one piece"
pytestmark = pytest.mark.filterwarnings("error::safecheckpoint.CheckpointWarning")


class Gated(nn.Module):
    def __init__(self, linear=nn.Linear):
        super().__init__()
        self.gate, self.up, self.down = (
            linear(WIDTH, WIDE),
            linear(WIDTH, WIDE),
            linear(WIDE, WIDTH),
        )

    def forward(self, h):
        return self.down(functional.silu(self.gate(h)) * self.up(h))


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_and_up, self.down = nn.Linear(WIDTH, 2 * WIDE), nn.Linear(WIDE, WIDTH)

    def forward(self, h):
        gate, up = self.gate_and_up(h).chunk(2, dim=-1)
        return self.down(up * functional.gelu(gate, approximate="tanh"))


class Adapted(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.requires_grad_(False)
        self.first, self.second = nn.Linear(inputs, 2, False), nn.Linear(2, outputs, False)

    def forward(self, h):
        result = super().forward(h)
        return (result + self.second(self.first(h)) * 2).to(result.dtype)


class Transposed(nn.Module):
    """As GPT-2's layers are."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs) / inputs)
        self.bias = nn.Parameter(torch.rand(outputs))

    def forward(self, h):
        result = torch.addmm(self.bias, h.view(-1, h.size(-1)), self.weight)
        return result.view(*h.shape[:-1], -1)


def plain(*middle):
    return nn.Sequential(nn.Linear(WIDTH, WIDE), *middle, nn.Linear(WIDE, WIDTH))


MLPS = {
    "gated": Gated,
    "a fused gate": Fused,
    "adapters": lambda: Gated(Adapted),
    "transposed": lambda: Gated(Transposed),
    "in place": lambda: plain(nn.ReLU(inplace=True), nn.Dropout(0.0)),
    "frozen": lambda: Gated().requires_grad_(False),
}


class Block(nn.Module):
    def __init__(self, mlp, inner=None):
        super().__init__()
        self.norm, self.mlp, self.inner = nn.LayerNorm(WIDTH), mlp, inner

    def forward(self, h):
        normed = self.norm(h)
        return h + (self.mlp(normed) if self.inner is None else self.inner(self.mlp, normed))


class Stack(nn.Module):
    def __init__(self, make, around=None, inner=None):
        super().__init__()
        self.blocks, self.around = nn.ModuleList(Block(make(), inner) for _ in "ab"), around

    def forward(self, h):
        for block in self.blocks:
            h = block(h) if self.around is None else self.around(block, h)
        return h.sin().mean()


def compare(make, tokens=TOKENS, scope=contextlib.nullcontext, tolerance=1e-4):
    """Assert the plain results of two steps. Return the report's engines."""
    outcomes = []
    for way in (contextlib.nullcontext, safecheckpoint.fit):
        seed()
        model = make()
        with way(), safecheckpoint.report() as seen:
            for _ in range(2):
                with scope():
                    loss = model(x := torch.randn(2, tokens // 2, WIDTH, requires_grad=True))
                (loss * 100).backward()
        outcomes.append([loss, x.grad, [each.grad for each in model.parameters()], torch.rand(2)])
    torch.testing.assert_close(*outcomes[::-1], rtol=tolerance, atol=tolerance)
    return {row["engine"] for row in seen.rows} & {TILED, WHOLE}


def step_of(model):
    x = torch.randn(TOKENS, WIDTH, requires_grad=True)
    return lambda: model(x).backward()


@pytest.mark.parametrize("name", MLPS)
def test_kinds_of_mlp(name):
    assert compare(lambda: Stack(MLPS[name])) == {TILED}
    torchs, _ = tensor_memory(step_of(Stack(MLPS[name], around=stock)))
    with safecheckpoint.fit():
        assert tensor_memory(step_of(Stack(MLPS[name])))[0] < 0.45 * torchs


@pytest.mark.parametrize("name", ["gated", "frozen"])
def test_no_product_runs_more_often_than_under_torchs_checkpoint(name):
    with Operators() as torchs:
        step_of(Stack(MLPS[name], around=stock))()
    with safecheckpoint.fit(), Operators() as ours:
        step_of(Stack(MLPS[name]))()
    assert ours.multiplications == torchs.multiplications


@pytest.mark.parametrize("place", ["around", "inner"])
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_beside_the_programs_own_checkpoint(place, is_reentrant):
    def own(*args):
        return torch.utils.checkpoint.checkpoint(*args, use_reentrant=is_reentrant)

    assert compare(lambda: Stack(Gated, **{place: own})) == {TILED}


def test_a_function_that_returns_a_deferred_tensor_keeps_its_place_in_the_graph():
    class Checkpointing(Gated):
        def forward(self, h):
            wide = torch.utils.checkpoint.checkpoint(self.up, h, use_reentrant=True)
            return self.down(wide.tanh())

    # Before torch 2.8 nothing tells the inner checkpoint from the block's, so it stays deferred.
    expected = WHOLE if torch.__version__ >= "2.8" else TILED
    assert compare(lambda: Stack(Checkpointing)) == {expected}


@pytest.mark.parametrize("size", [0, "100KiB", "1GiB"])
def test_under_a_budget(size):
    assert compare(lambda: Stack(Gated), scope=lambda: safecheckpoint.budget(size)) == {TILED}


def test_under_autocast():
    scope = functools.partial(torch.autocast, "cpu")
    assert compare(lambda: Stack(Gated), scope=scope, tolerance=0.1) == {TILED}


@pytest.mark.parametrize("middle", [nn.Dropout(0.2), nn.LayerNorm(WIDE, elementwise_affine=False)])
def test_what_cannot_run_in_tiles_is_right(middle):
    assert compare(lambda: Stack(lambda: plain(nn.GELU(), middle))) == {WHOLE}


def test_activations_that_the_program_stores_and_uses():
    class Sparse(Gated):
        def forward(self, h):
            self.activations = self.up(h).relu()
            return self.down(self.activations)

    class Penalised(Stack):
        def forward(self, h):
            loss = super().forward(h)
            return loss + sum(block.mlp.activations.mean() for block in self.blocks)

    assert compare(lambda: Penalised(Sparse)) == {TILED, WHOLE}


@pytest.mark.parametrize(
    "read",
    [
        lambda t: t.detach().std(),
        lambda t: t.detach().cpu(),
        lambda t: (t > 0).float().mean((0, 1)),
    ],
)
def test_a_hook_that_reads_the_activations_only_once(read):
    def make():
        model, seen = Stack(Gated), {}

        def hook(module, _inputs, output):
            if module not in seen:
                seen[module] = read(output)

        model.blocks[0].mlp.up.register_forward_hook(hook)
        return model

    assert TILED in compare(make)


def test_a_short_sequence_is_left_as_it_is():
    assert compare(lambda: Stack(Gated), tokens=TOKENS - 2, tolerance=0) == set()


def test_apply_stays_with_the_head():
    model = Stack(Gated)
    model.head = nn.Linear(WIDTH, WIDE)
    safecheckpoint.apply(model, head=True)
    with safecheckpoint.report() as seen:
        step_of(model)()
    assert TILED not in {row["engine"] for row in seen.rows}


def test_attentions_projections_are_left_alone():
    class SelfAttention(Gated):
        pass

    block = nn.Sequential(SelfAttention(), mlp := Fused(), nn.Linear(WIDTH, 3 * WIDTH))
    assert find_mlp_layers(block) == [mlp.gate_and_up]


def test_the_way_out_of_a_bottleneck_is_no_mlp():
    gate, down, up = nn.Linear(WIDTH, WIDE), nn.Linear(WIDE, WIDTH), nn.Linear(WIDTH, WIDE)
    block = nn.ModuleList([nn.Linear(WIDTH, 2), nn.Linear(2, WIDTH), gate, down, up])
    assert find_mlp_layers(block) == [gate, up]


def test_a_model_that_is_only_evaluated_has_its_logits_deferred():
    model, data = Model(4000).eval(), batch(4000, (4, 64))
    losses = []

    @torch.no_grad()
    def evaluate():
        losses.append(flat_loss(model(data[0]), data[1]))

    plain_peak, _ = tensor_memory(evaluate)
    with safecheckpoint.fit():
        assert tensor_memory(evaluate)[0] < 0.2 * plain_peak
    torch.testing.assert_close(*losses)


def test_a_generator_that_is_frozen_for_the_critics_step():
    """Its last layer used to get no gradient."""

    def program():
        seed()
        generator = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 60), nn.Tanh())
        critic = nn.Sequential(nn.Linear(60, 8), nn.ReLU(), nn.Linear(8, 1))
        fake = generator(torch.randn(64, 4))
        generator.requires_grad_(False)
        critic(fake.detach()).mean().backward()
        generator.requires_grad_(True)
        critic(fake).square().mean().backward()
        return [each.grad for each in (*generator.parameters(), *critic.parameters())]

    with safecheckpoint.fit(), safecheckpoint.report() as seen:
        ours = program()
    torch.testing.assert_close(ours, program())
    assert {row["engine"] for row in seen.rows} == {"a loss in tiles"}
