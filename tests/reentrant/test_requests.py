"""A mistake in a request, or in what a backward returns, is named."""

import pytest
import torch
from helpers import leaf

from safecheckpoint import reentrant
from tests.reentrant.nesting import nest, with_backward


def forgets(ctx, g):
    reentrant.backward(leaf(3), g)
    return g


def yields_a_tensor(ctx, g):
    yield g


def unused(ctx, g):
    yield reentrant.grad(leaf(3), leaf(3), g)


def wrong_shape(ctx, g):
    yield reentrant.backward(leaf(4), g)


def no_graph(ctx, g):
    yield reentrant.backward(leaf(3) * 2, g)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (forgets, "never yielded"),
        (yields_a_tensor, "yielded a Tensor"),
        (unused, "allow_unused"),
        (wrong_shape, "Mismatch in shape"),
        (no_graph, "enable_grad"),
        (lambda ctx, g: (g, g), "incorrect number of gradients"),
        (lambda ctx, g: torch.ones(7), "invalid gradient"),
    ],
)
def test_mistakes_are_named(backward, message, nested):
    apply = with_backward(backward)
    out = nest(apply, leaf(3)) if nested else apply(leaf(3))
    with pytest.raises((RuntimeError, TypeError), match=message):
        out.sum().backward()


def test_a_request_outside_a_backward():
    with pytest.raises(RuntimeError, match="only the backward"):
        reentrant.backward(leaf(1))
