"""A small model without checkpoints, and the comparison of a program with and without fit."""

import contextlib
import io
from typing import NamedTuple

import torch
from helpers import seed
from torch import nn
from torch.nn import functional

import safecheckpoint

WIDTH, WORDS = 8, 40


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 16), nn.Linear(16, WIDTH)

    def forward(self, x):
        return x + self.down(functional.gelu(self.up(self.norm(x))))

    def balance(self, x):
        return self.up(x).softmax(-1).mean((0, 1)).square().sum()


class Model(nn.Module):
    def __init__(self, block=Block, blocks=2):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(block() for _ in range(blocks))
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, tokens):
        h = self.embed(tokens)
        for block in self.blocks:
            h = block(h)
        return self.head(h)


def tokens(length=6):
    return torch.randint(WORDS, (4, length))


def loss_of(model, length=6):
    return functional.cross_entropy(model(tokens(length)).flatten(0, 1), tokens(length).flatten())


def train(model, loss=loss_of, steps=3):
    """Returns the losses and the model's state."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(steps):
        optimizer.zero_grad()
        (value := loss(model)).backward()
        optimizer.step()
        losses.append(value.detach())
    return losses, model.state_dict()


class Outcome(NamedTuple):
    recomputes: int
    said: str  # on stderr


def compare(program, **options):
    """Assert that it returns the same under fit, and leaves the same random state."""
    seed()
    expected = program(), torch.rand(2)
    seed()
    with (
        contextlib.redirect_stderr(io.StringIO()) as said,
        safecheckpoint.fit(**options),
        safecheckpoint.report() as seen,
    ):
        result = program(), torch.rand(2)
    torch.testing.assert_close(result, expected)
    return Outcome(sum(row["recomputed"] for row in seen.rows), said.getvalue())


def assert_recomputed(program, times=6):
    outcome = compare(program)
    assert outcome.recomputes == times and "did not" not in outcome.said, outcome


def assert_left_alone(program, reason):
    outcome = compare(program)
    assert outcome.recomputes == 0 and reason in outcome.said, outcome
