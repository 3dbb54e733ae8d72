"""Random streams are rewound for the recompute, and restored after it."""

import functools
import random
import sys
import time
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, in_backward, leaf, mlp, other_thread, train

from safecheckpoint import checkpoint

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


# ---------------------------------------------------------------- beside other threads

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs the threads' clocks")


@pytest.mark.parametrize("asks_in_forward", [False, True])
def test_a_loader_that_draws_from_torchs_stream_repeats_nothing(asks_in_forward):
    """``preserve_rng_state=False`` is how torch's checkpoint is told to leave that stream alone."""
    draws = []

    def block(t):
        if asks_in_forward or in_backward():
            draws.append(loader(torch.rand, ()).item())
        return t.sin().sin()

    with other_thread() as loader:
        for _ in range(3):
            out = checkpoint(block, torch.ones(4, requires_grad=True), preserve_rng_state=False)
            draws.append(loader(torch.rand, ()).item())
            out.sum().backward()
    assert len(set(draws)) == len(draws) >= 6


def test_a_loaders_generator_among_the_arguments_repeats_nothing():
    config, draws = types.SimpleNamespace(gain=2.0, shuffler=random.Random(0)), []
    net = mlp()
    net.register_forward_pre_hook(lambda *_: draws.append(loader(config.shuffler.random)))
    with other_thread() as loader:
        train(checkpoint, lambda t, config: net(t * config.gain), config=config)
    assert len(set(draws)) == len(draws) == 4


@on_linux
@pytest.mark.parametrize("other", ["is idle", "runs during the forward"])
def test_an_unnamed_draw_that_the_samples_miss(other):
    """It was taken for the other thread's, and the gradients were wrong in silence."""

    class Augmentation:
        @staticmethod
        def drop_a_row(t):
            return t.index_fill(0, torch.tensor(np.random.randint(len(t))), 0) + 0

    def block(t):
        if other != "is idle" and not in_backward():
            run(int)
            time.sleep(0.05)  # It has gone back to waiting before the recompute begins.
        return (t + Augmentation.drop_a_row(t.detach())).sin()

    def program(ckpt):
        ckpt(block, x := leaf(4096, 8)).sum().backward()
        return x.grad

    with other_thread() as run:
        time.sleep(0.05)
        assert_same(program)


def test_dropout_without_preserve_rng_state_beside_a_busy_thread():
    def block(t):
        run(int)
        return F.dropout(t).sin()

    with other_thread() as run:
        assert_same(lambda ckpt: train(ckpt, block, preserve_rng_state=False))


def test_a_region_that_seeds_the_stream_and_so_leaves_it_as_it_was():
    """The recompute seeded it again, after the caller had drawn from it."""

    def block(t):
        random.seed(5)
        return (t * random.random()).sin()

    def program(ckpt):
        loss = ckpt(block, ckpt(block, leaf())).sum()
        random.random()
        loss.backward()

    assert_same(program)
