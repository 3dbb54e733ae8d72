"""Results that leave ``reentrant.checkpoint`` other than by its return value.

Its forward records no graph, so a loss that a layer stored on itself used to lose its gradient in
silence. It must now get it, or raise, and a constant must never be taken for such a loss.
"""

import pytest
import torch
from helpers import assert_right_or_refused, assert_same, leaf, mlp, train
from torch import nn

from safecheckpoint import reentrant


class InNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t):
        return torch.from_numpy(t.detach().numpy() * 2)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def after_a_switch(h):
    with torch.set_grad_enabled(False):
        scale = h.abs().mean()
    return (h / scale).square()


def through_a_view(h):
    terms = torch.zeros(2)
    terms[1].add_(h.square().sum())
    return terms


def under_two_no_grads(h):
    with torch.no_grad(), torch.no_grad():
        return h.square()


def program_that_stores(compute, place):
    elsewhere = []

    class Layer(nn.Linear):
        def forward(self, t):
            h = super().forward(t)
            if place == "attribute":
                self.terms = [compute(h)]
            else:
                (self.terms if place == "list" else elsewhere).append(compute(h))
            return h.tanh()

    def program(ckpt):
        net = Layer(8, 8)
        net.terms = []
        out = ckpt(net, x := leaf())
        (out.sum() + (net.terms or elsewhere)[-1].sum()).backward()
        return x.grad, net

    return program


LOSSES = [torch.square, after_a_switch, through_a_view, InNumpy.apply]
CONSTANTS = [under_two_no_grads, lambda h: h.detach() * 2, lambda h: h.argmax(1), torch.ones_like]


@pytest.mark.parametrize("place", ["attribute", "list"])
@pytest.mark.parametrize("compute", LOSSES + CONSTANTS)
def test_a_result_in_reach_gets_the_gradient_that_is_its_due(compute, place):
    assert_same(program_that_stores(compute, place), reentrant.checkpoint)


@pytest.mark.parametrize("compute", LOSSES)
def test_a_loss_out_of_reach_is_not_dropped_in_silence(compute):
    assert_right_or_refused(program_that_stores(compute, "elsewhere"), reentrant.checkpoint)


def test_the_last_layer_runs_under_enable_grad():
    """Its output had a graph of its own, and the layers before it got no gradient."""

    def program(ckpt):
        def block(t):
            h = net[:3](t)
            with torch.enable_grad():
                return net[3](h)

        net = mlp()
        return train(ckpt, block), net

    assert_right_or_refused(program, reentrant.checkpoint)


def test_a_nested_method_that_uses_no_parameter_of_its_module():
    """The parameters in its reach were taken for ones that it had used."""

    def program(ckpt):
        class Net(nn.Linear):
            def activate(self, h):
                return h.tanh()

            def block(self, t):
                return ckpt(self.activate, self(t))

        return train(ckpt, (net := Net(8, 8)).block), net

    assert_same(program, reentrant.checkpoint)


def test_an_average_under_two_no_grad_blocks():
    """Leaving the inner block was taken for turning gradients back on."""

    class Averaging(nn.Linear):
        def forward(self, t):
            h = super().forward(t)
            with torch.no_grad(), torch.no_grad():
                self.average.lerp_(h.mean(0), 0.1)
            return h

    def program(ckpt):
        net = Averaging(8, 8)
        net.register_buffer("average", torch.zeros(8))
        return train(ckpt, net), net

    assert_same(program, reentrant.checkpoint)
