"""Seeded random programs, compared with plain autograd bit for bit."""

import contextlib
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import leaf, outcome, plain, recomputes
from torch import nn

import safecheckpoint


class Drift(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(8))
        self.calls = 0

    def forward(self, t):
        self.calls += 1
        out = (t - self.mean) / self.calls
        self.mean.lerp_(t.detach().float().mean(0), 0.3)
        return out.tanh()


OPERATORS = [
    lambda t: F.dropout(t, 0.3),
    lambda t: (t * 2).relu_(),
    lambda t: (t + 1).mul_(0.5).sin(),
    lambda t: t * random.uniform(0.5, 1.5),
    lambda t: t.softmax(1) + t,
    lambda t: t.T.contiguous().T.cos(),
    lambda t: torch.where(t > 0, t, t.exp()),
    lambda t: F.rrelu(t.float(), training=True),
]


def build(choose, ckpt, modules, depth):
    steps = []
    for _ in range(choose.randint(1, 4)):
        if depth < 3 and choose.random() < 0.35:
            inner = build(choose, ckpt, modules, depth + 1)
            options = {"early_stop": choose.random() < 0.8}
            steps.append(lambda t, inner=inner, options=options: ckpt(inner, t, **options))
        else:
            steps.append(choose.choice([*modules, *OPERATORS]))
    has_skip = choose.random() < 0.3

    def block(t):
        h = t
        for step in steps:
            h = step(h)
        return h + t if has_skip else h

    return block


def run(number, ckpt):
    choose = random.Random(number)
    modules = nn.ModuleList(
        [
            nn.Linear(8, 8),
            nn.Linear(8, 8),
            nn.BatchNorm1d(8),
            nn.LayerNorm(8),
            nn.Dropout(),
            Drift(),
        ]
    )
    blocks = [build(choose, ckpt, modules, 0) for _ in range(3)]
    x, results = leaf(), []
    for _ in range(2):
        size = choose.choice([None, None, 0, 600, 2000])
        with (
            contextlib.nullcontext() if size is None else safecheckpoint.budget(size),
            torch.autocast("cpu", enabled=choose.random() < 0.2),
        ):
            h, losses = x, []
            for block in blocks:
                h = ckpt(block, h)
                losses.append(h.float().square().mean())
        if choose.random() < 0.3:
            modules.train(not modules.training)
        if choose.random() < 0.4:
            results += torch.autograd.grad(choose.choice(losses), x, retain_graph=True)
        if choose.random() < 0.4:
            choose.choice(losses).backward(retain_graph=True)
        sum(losses).backward()
        results.append(h)
    return results, x.grad, modules, modules[-1].calls


@pytest.mark.parametrize("batch", range(6))
def test_random_programs(batch):
    with safecheckpoint.report() as report:
        for number in range(batch * 40, batch * 40 + 40):
            expected = outcome(lambda ckpt: run(number, ckpt), plain)
            got = outcome(lambda ckpt: run(number, ckpt), safecheckpoint.checkpoint)
            assert got == expected, f"program {number}"
    assert recomputes(report) > 200
