"""Losses other than cross-entropy run in tiles too, and give the plain results and gradients."""

import weakref

import numpy as np
import pytest
import torch
from tiles.language_model import CLASSES, WIDTH, Model, assert_tiled, backward_of, batch, flat_loss
from torch import nn
from torch.nn import functional

from benchmarks.measure import tensor_memory
from safecheckpoint import apply

FROM_THE_END = 3 if torch.__version__ >= (2, 13) else 0  # Older releases may refuse that.


def chosen(scores, targets):
    return scores.gather(-1, targets.clamp(min=0)[..., None]).squeeze(-1)


def entropy(logits, _targets):
    return logits.logsumexp(-1) - (logits.softmax(-1) * logits).sum(-1)


def with_a_temperature_in_place(logits, targets):
    logits = logits.float()
    logits /= 0.7
    logits.masked_fill_(torch.arange(logits.shape[-1]) == 2, -30.0)
    return flat_loss(functional.relu(logits, inplace=True), targets)


def with_operands_that_change_later(logits, targets):
    shift, mask = torch.rand(logits.shape[-1]), targets > 9
    scores = (logits + shift)[mask]
    shift.zero_()
    return scores.logsumexp(-1)


def with_a_trained_scale_and_bias(logits, targets):
    scale, bias = torch.rand((), requires_grad=True), torch.rand(7, 1, requires_grad=True)
    loss = flat_loss((logits * scale + bias).tanh(), targets)
    first, second = torch.autograd.grad(loss, [scale, bias], retain_graph=True)
    return loss + first + second.sum()


def gated(logits, _targets):
    gate, value = logits[..., 1:].chunk(2, -1)
    return functional.linear(functional.silu(gate) * value, torch.rand(5, gate.shape[-1]))


LOSSES = {
    "log-probabilities": lambda z, y: chosen(z[:, :-1].log_softmax(-1), y[:, 1:]),
    "by logsumexp": lambda z, y: chosen(z, y) - torch.logsumexp(z, dim=2),
    "by indexing": lambda z, y: z.flatten(0, 1)[torch.arange(y.numel()), y.flatten() % 9 - 3],
    "by a range": lambda z, y: z[0][range(y.shape[1]), y[0] % 9],
    "several by indexing": lambda z, y: z.flatten(0, 1)[
        torch.arange(y.numel())[:, None], torch.randint(9, (y.numel(), 30))
    ],
    "from the end": lambda z, y: z.take_along_dim(y[..., None] % 9 - FROM_THE_END, -1),
    "a tensor as a bound": lambda z, y: flat_loss(z[:, torch.tensor(1) : np.int64(6)], y[:, 1:6]),
    "masked kl_div": lambda z, y: (
        (y > 9)
        * functional.kl_div(z.log_softmax(-1), (z.detach() / 2).softmax(-1), reduction="none").sum(
            -1
        )
    ),
    "keywords": lambda z, _: torch.where(condition=z > 0, input=z, other=0.0).sum(-1),
    "a statistic": lambda z, y: flat_loss(z, y) * z.detach().std(),
    "along a dimension": lambda z, y: torch.take_along_dim(z, y.clamp(min=0)[..., None], dim=-1),
    "nll_loss": lambda z, y: nn.NLLLoss()(nn.LogSoftmax(1)(z.transpose(1, 2)), y),
    "z-loss": lambda z, y: flat_loss(z, y) + z.logsumexp(-1).square().mean(),
    "accuracy": lambda z, y: flat_loss(z, y) + (z.detach().argmax(-1) == y).sum(),
    "entropy": entropy,
    "numpy's names": lambda z, _: z.topk(2, axis=-1).values / z.exp().sum(axis=2, keepdims=True),
    "maximum": lambda z, _: (best := z.max(dim=-1, keepdim=True)).values * best.indices,
    "top-k": lambda z, _: (top := z.softmax(-1).topk(3)).values * top[1],
    "a mean of all": lambda z, _: z.square().mean() + z.abs().sum((0, 2)).mean(),
    "masked rows": lambda z, y: flat_loss(z[y > 9], y[y > 9]),
    "no rows": lambda z, y: flat_loss(z[y > 10**6], y[y > 10**6], reduction="sum"),
    "repeated rows": lambda z, y: flat_loss(z[[0, 0], 2:], y[:2, 2:]),
    "other rows": lambda z, y: flat_loss(z[1:] - z[:-1], y[1:]),
    "some classes": lambda z, y: flat_loss(z[..., 1:-1:2], y.clamp(max=9)),
    "a mask of classes": lambda z, _: torch.where(z > 0, z, -9.0).logsumexp(-1),
    "soft targets": lambda z, _: functional.cross_entropy(z[0], torch.rand(z.shape[1:])),
    "kl_div": lambda z, _: functional.kl_div(
        z.log_softmax(-1), torch.rand(z.shape), reduction="sum"
    ),
    "kl_div with itself": lambda z, _: functional.kl_div(
        z.log_softmax(-1), (z.detach() / 2).log_softmax(-1), reduction="batchmean", log_target=True
    ),
    "mse_loss": lambda z, _: functional.mse_loss(z[:, 1:], z[:, :-1]),
    "in place": with_a_temperature_in_place,
    "operands that change": with_operands_that_change_later,
    "trained operands": with_a_trained_scale_and_bias,
    "a gate": gated,
    "a product": lambda z, _: z.softmax(-1) @ torch.rand(z.shape[-1], 4),
}


@pytest.mark.parametrize("name", LOSSES)
def test_it_stays_deferred(name):
    assert_tiled(backward_of(LOSSES[name]), lambda: Model(is_tied=True), tolerance=1e-4)


@pytest.mark.parametrize("name", LOSSES)
def test_under_autocast(name):
    def program(model, tokens, targets):
        with torch.autocast("cpu"):
            loss = LOSSES[name](model(tokens), targets)
        (loss * torch.rand_like(loss)).mean().backward()
        return loss

    assert_tiled(program, tolerance=0.2)


@pytest.fixture
def in_float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.usefixtures("in_float64")  # The sine of a large sum magnifies its rounding.
@pytest.mark.parametrize("name", LOSSES)
def test_a_second_derivative(name):
    def program(model, tokens, targets):
        loss = LOSSES[name](model(tokens), targets).sin().mean()
        gradients = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        sum(each.square().sum() for each in gradients).backward()
        return gradients

    assert_tiled(program, lambda: Model(is_tied=True), tolerance=1e-5)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_distillation_from_a_teacher(mode):
    def program(model, tokens, _targets):
        tokens = tokens.repeat(4, 1)
        with mode():
            teachers = model(tokens.flip(0)).softmax(-1)
        (teachers - model(tokens).softmax(-1)).abs().sum().backward()

    assert_tiled(program, tolerance=1e-4)


def test_logits_that_are_detached_lead_to_no_old_graph():
    def program(model, tokens, targets):
        old = model(tokens)
        flat_loss(old, targets).backward()
        (model(tokens) - old.detach()).square().mean().backward()

    assert_tiled(program)


def peaks_of(step, model):
    plain, _ = tensor_memory(step)
    apply(model, [], head=True)
    return tensor_memory(step)[0] / plain


@pytest.mark.parametrize("name", ["log-probabilities", "z-loss", "entropy", "top-k", "masked rows"])
def test_the_peak_falls(name):
    model, data = Model(4000), batch(4000, (4, 64))
    assert peaks_of(lambda: backward_of(LOSSES[name])(model, *data), model) < 0.2


def test_the_peak_of_an_evaluation_falls_and_generation_is_untouched():
    model, (tokens, targets) = Model(4000), batch(4000, (4, 64))
    with torch.no_grad():
        assert peaks_of(lambda: flat_loss(model(tokens), targets), model) < 0.2
        assert type(model(tokens[:, -1:])) is torch.Tensor


class Wide(nn.Sequential):
    def __init__(self, dtype, is_trained):
        super().__init__(nn.Linear(128, 128), nn.Linear(128, 4000, bias=False))
        self.to(dtype)[1].requires_grad_(is_trained)


@pytest.mark.parametrize("tokens", [32, 48, 96, 160, 256, 512])
@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("calls", [1, pytest.param(6, marks=pytest.mark.slow)])
def test_deferring_never_raises_the_peak(calls, dtype, is_trained, tokens):
    """48 tokens for a width of 128 are as 1,536 for a model of 8B, where it took 30% more."""
    model, hidden = Wide(dtype, is_trained), torch.rand(tokens, 128, dtype=dtype)

    def step():
        targets = torch.zeros(tokens, dtype=torch.int64)
        sum(flat_loss(model(hidden).float(), targets) for _ in range(calls)).backward()
        model.zero_grad()

    assert peaks_of(step, model) <= 1.0


def test_logits_that_become_real_take_the_plain_memory():
    model, hidden = Wide(torch.float32, is_trained=True), torch.rand(256, 128)
    target = torch.rand(256, 4000)

    def step():
        (model(hidden) * target).cumsum(-1).square().sum().backward()
        model.zero_grad()

    assert peaks_of(step, model) < 1.02


def test_kept_logits_take_little_more_than_plain_ones():
    """Each batch's used to hold a copy of the weight, which is twice their size here."""
    model, hidden = Wide(torch.float32, is_trained=False), torch.rand(64, 128)
    assert peaks_of(lambda: [model(hidden) for _ in range(20)], model) < 1.1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize(
    "part", [lambda z: z[-1:, :2].softmax(-1), lambda z: z[-1].clone(), lambda z: z[[0, 5]]]
)
def test_a_small_part_that_is_kept_holds_no_copy_of_the_weight(part, mode):
    model, hidden = Wide(torch.float32, is_trained=True), torch.rand(512, 128)
    with mode():
        assert peaks_of(lambda: [part(model(hidden)).detach() for _ in range(20)], model) < 1


@pytest.mark.parametrize("keep", [lambda z: z[:, 1:].detach(), lambda z: z > 0])
def test_a_result_without_a_gradient_does_not_keep_the_graph(keep, no_gc):
    model, hidden = Model(), torch.rand(3, 70, WIDTH, requires_grad=True)
    expected = keep(model.head(hidden))
    apply(model, head=True)
    kept, leaf = keep(model.head(hidden)), weakref.ref(hidden)
    del hidden
    assert leaf() is None and type(kept) is not torch.Tensor
    torch.testing.assert_close(kept.cumsum(-1), expected.cumsum(-1))


@pytest.mark.parametrize("rows", [slice(-1, None), slice(-3, None), slice(None)])
@pytest.mark.parametrize("temperature", [None, 0.8])
def test_a_threshold_from_topk_keeps_just_those_classes(rows, temperature):
    """A product of few rows rounds otherwise than that of all, and sampling then met only -inf."""
    apply(model := nn.Sequential(nn.Linear(256, 3000)), head=True)
    for _ in range(4):
        with torch.no_grad():
            logits = model(torch.randn(641, 256))[rows]
            assert type(logits) is not torch.Tensor
            logits = logits if temperature is None else logits / temperature
            logits[logits < logits.topk(1).values] = -torch.inf
        assert (logits.isfinite().sum(-1) == 1).all()


def test_a_result_can_be_written_as_a_plain_one():
    def program(model, tokens, _targets):
        with torch.no_grad():
            ratio = model(tokens.repeat(4, 1).flip(0)).logsumexp(-1)
        ratio -= model(tokens.repeat(4, 1)).logsumexp(-1)
        ratio.square().sum().backward()
        return model(tokens).amax(-1, keepdim=True).detach_()

    assert_tiled(program, tolerance=1e-4)


def test_a_late_hook_takes_about_the_plain_memory():
    model, (tokens, targets) = Model(4000), batch(4000, (4, 64))

    def step():
        loss = flat_loss(logits := model(tokens), targets)
        logits.register_hook(lambda _: None)
        del logits
        loss.backward()

    assert peaks_of(step, model) < 1.05


class WithoutHead(nn.Module):
    def __init__(self, project):
        super().__init__()
        self.project, self.embed = project, nn.Embedding(CLASSES, WIDTH)
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(WIDTH, 1, 32) for _ in "ab"))

    def forward(self, tokens):
        return self.project(self.layers(self.embed(tokens)), self.embed.weight)


@pytest.mark.parametrize("project", [functional.linear, lambda h, weight: h @ weight.T])
def test_a_head_that_is_no_module(project):
    assert_tiled(backward_of(flat_loss), lambda: WithoutHead(project), tolerance=1e-4)
