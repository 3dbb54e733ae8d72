"""Random streams are rewound for the recompute, and restored after it."""

import functools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, leaf

NOISE = {
    "torch": lambda: lambda: torch.rand(8),
    "random": lambda: lambda: torch.full((8,), random.random()),
    "gauss": lambda: lambda: torch.full((8,), random.gauss(0, 1)),
    "numpy": lambda: lambda: torch.tensor(np.random.rand(8), dtype=torch.float32),
    # Every other draw comes from a cached value, and leaves the underlying state alone.
    "numpy normal": lambda: lambda: torch.full((8,), np.random.randn()),
    "Generator": lambda: functools.partial(torch.rand, 8, generator=torch.Generator()),
    "Random": lambda: lambda source=random.Random(1): torch.full((8,), source.random()),  # noqa: B008
    "default_rng": lambda: lambda source=np.random.default_rng(1): torch.tensor(source.random(8)),  # noqa: B008
    "RandomState": lambda: lambda source=np.random.RandomState(1): torch.tensor(source.rand(8)),  # noqa: B008
}


@pytest.mark.parametrize("preserve", [True, False])
@pytest.mark.parametrize("source", NOISE)
def test_random_streams(source, preserve):
    def program(ckpt):
        draw, x = NOISE[source](), leaf()
        h = x
        for _ in range(3):
            h = ckpt(lambda t: (t * draw()).sin(), h, preserve_rng_state=preserve)
        h.sum().backward()
        return x.grad, draw()

    assert_same(program)


def test_a_region_that_forks_the_stream():
    def block(t):
        with torch.random.fork_rng(devices=[]):
            return F.dropout(t).sin()

    def program(ckpt):
        x = leaf()
        loss = ckpt(block, x).sum() * torch.rand(())
        loss.backward()
        return x.grad

    assert_same(program)


@pytest.mark.parametrize("inplace", [False, True])
def test_rrelu_fills_its_noise_after_saving_it(inplace):
    def program(ckpt):
        x = leaf(32, 32)
        loss = ckpt(lambda t: F.rrelu(t * 2, training=True, inplace=inplace), x).sum()
        litter = [torch.full((32, 32), 9.0) for _ in range(32)]
        loss.backward()
        return x.grad, len(litter)

    assert_same(program)
