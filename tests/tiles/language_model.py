"""A small language model, and the comparison of a program on it with plain autograd."""

import torch
from helpers import mlp, seed
from torch import nn
from torch.nn import functional

import safecheckpoint

CLASSES, WIDTH = 37, 8
TILED, REAL = "a loss in tiles", "the real logits"


class Model(nn.Module):
    def __init__(self, classes=CLASSES, bias=True, is_tied=False):
        super().__init__()
        self.embed = nn.Embedding(classes, WIDTH)
        self.layers = nn.Sequential(mlp(WIDTH, dropout=0.1), mlp(WIDTH))
        self.head = nn.Linear(WIDTH, classes, bias=bias)
        if is_tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.layers(self.embed(tokens)))


def batch(classes=CLASSES, shape=(3, 7)):
    tokens, targets = torch.randint(classes, (2, *shape))
    targets[0, :3] = -100
    return tokens, targets


def flat_loss(logits, targets, **options):
    return functional.cross_entropy(logits.flatten(0, -2), targets.flatten(), **options)


def backward_of(loss_of):
    """The program of one step with this function of the logits and the targets."""

    def program(model, tokens, targets):
        loss = loss_of(model(tokens), targets)
        (loss * torch.rand_like(loss)).sum().backward()
        return loss

    return program


def compare(program, make=Model, tolerance=1e-5):
    """Assert the plain results and gradients. Return where the logits went, with the reasons."""
    outcomes = []
    for has_head in (False, True):
        seed()
        model = make()
        if has_head:
            safecheckpoint.apply(model, head=True)
        with safecheckpoint.report() as seen:
            result = program(model, *batch())
        outcomes.append([result, [each.grad for each in model.parameters()], torch.rand(2)])
    torch.testing.assert_close(*outcomes[::-1], rtol=tolerance, atol=tolerance / 10, equal_nan=True)
    return {row["engine"]: row["reason"] for row in seen.rows if row["engine"] in (TILED, REAL)}


def assert_tiled(program, make=Model, **options):
    engines = compare(program, make, **options)
    assert list(engines) == [TILED], engines
