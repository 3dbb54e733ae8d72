"""A stop that the executor runs behaves as if the engine had run it."""

import contextlib

import pytest
import torch
from helpers import bits, leaf, seed

from safecheckpoint import reentrant
from tests.reentrant.nesting import nest, nest_plainly, with_backward


class Mixed(reentrant.Function):
    @staticmethod
    def forward(ctx, a, scale, b):
        ctx.save_for_backward(a, b)
        ctx.scale = scale
        order = a.argsort()
        ctx.mark_non_differentiable(order)
        return a.sin() * b * scale, "label", order, b.exp()

    @staticmethod
    def backward(ctx, g, label, order, h):
        assert label is None and order.dtype == torch.int64
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            a, b = (t.view_as(t) for t in ctx.saved_tensors)
            first, second = a.sin() * b * ctx.scale, b.exp()
        ga = gb = None
        if ctx.needs_input_grad[0]:
            ga = yield from Mixed.slope([first], a, [g], create_graph)
        if ctx.needs_input_grad[2]:
            gb = yield from Mixed.slope([first, second], b, [g, h], create_graph)
        return ga, None, gb

    @staticmethod
    def slope(outputs, wrt, gradients, create_graph):
        return (yield reentrant.grad(outputs, wrt, gradients, True, create_graph))[0]


def test_gradcheck():
    def function(a, b):
        first, _, _, second = Mixed.apply(a, 2.0, b)
        return first, second

    inputs = leaf(3, dtype=torch.float64), leaf(3, dtype=torch.float64)
    assert torch.autograd.gradcheck(function, inputs)
    assert torch.autograd.gradgradcheck(function, inputs)
    assert torch.autograd.gradcheck(lambda a, b: nest(function, a, b), inputs)
    assert torch.autograd.gradcheck(lambda b: nest(function, inputs[0].detach(), b)[0], inputs[1:])


def test_an_unused_output_gets_zeros():
    a, b = leaf(3), leaf(3)
    nest(lambda t, u: Mixed.apply(t, 2.0, u)[3], a, b).sum().backward()
    assert torch.equal(a.grad, torch.zeros(3)) and torch.equal(b.grad, b.exp())


def test_a_function_behind_a_none_gradient_still_runs():
    """An engine call cannot start from None, so the nodes behind one were easy to skip."""

    def run(apply):
        seed()
        x = leaf(3)

        def ignore_first(t, u):
            return u * 2

        def body(t):
            return apply(
                ignore_first, nest_plainly(torch.sin, t).cos(), torch.ones(3).requires_grad_()
            )

        apply(body, x).sum().backward()
        return x.grad

    assert run(nest).tolist() == run(nest_plainly).tolist() == [0.0] * 3


def test_hooks_on_the_node_itself():
    """Only the engine calls a node's hooks, so running the node as a stop would skip them."""

    def run(apply):
        def body(t):
            out = apply(torch.sin, t)
            if out.requires_grad:
                out.grad_fn.register_prehook(lambda g: (g[0] * 2,))
                out.grad_fn.register_hook(lambda g, _: (g[0] + 1,))
            return out

        seed()
        x = leaf(3)
        apply(body, x).sum().backward()
        return bits(x.grad)

    assert run(nest) == run(nest_plainly)


@pytest.mark.parametrize("retain", [True, False])
def test_yielding_one_graph_twice(retain):
    def backward(ctx, g):
        x = leaf(3)
        with torch.enable_grad():
            y = nest(torch.neg, x)
        (first,) = yield reentrant.grad(y, x, g, retain_graph=retain)
        (second,) = yield reentrant.grad(y, x, g)
        return first + second

    x = leaf(3)
    with contextlib.nullcontext() if retain else pytest.raises(RuntimeError, match="second time"):
        with_backward(backward)(x).sum().backward()
        assert x.grad.tolist() == [-2.0] * 3
