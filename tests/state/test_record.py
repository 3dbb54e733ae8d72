"""A module is walked once. What is kept of that walk must hold nothing, and miss nothing."""

import gc
import weakref

import pytest
import torch
from helpers import assert_same, leaf, loss_of, mlp, python_calls, train
from torch import nn

from safecheckpoint import checkpoint


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_a_dropped_model_and_a_replaced_tensor_are_freed_at_once(no_collector):
    net = mlp()
    net.tables = {"masks": [torch.ones(8)]}
    train(checkpoint, net, steps=3)
    mask, weight = weakref.ref(net.tables["masks"][0]), weakref.ref(net[0].weight)
    net.tables["masks"][0] = None
    assert mask() is None
    del net
    assert weight() is None


def test_a_later_step_costs_no_python_calls_for_modules_that_do_not_run():
    def work(idle):
        net = mlp()
        for number in range(idle):
            net[0].add_module(f"idle{number}", nn.Identity())
        train(checkpoint, net)
        return python_calls(lambda: train(checkpoint, net))

    assert work(100) == work(1)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.state = {"counts": [0]}

    def forward(self, t):
        self.state["counts"][0] += 1
        return (t * self.state["counts"][0]).sin()


CHANGES = {
    "another list": lambda net: net[0].state.update(counts=[5]),
    "another dict": lambda net: setattr(net[0], "state", {"counts": [5]}),
    "another child": lambda net: net.__setitem__(0, Counting()),
    "one more child": lambda net: net.append(Counting()),
    "a key before it": lambda net: setattr(net[0], "state", {"new": [], **net[0].state}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_state_that_is_replaced_between_steps_is_found_again(change):
    def program(ckpt):
        net, gradients = nn.Sequential(Counting()), []
        for _ in range(3):
            gradients += train(ckpt, net)
            CHANGES[change](net)
        return gradients, [child.state for child in net]

    assert_same(program)


def test_calls_that_share_an_argument_each_see_it_as_it_was():
    def block(t, options):
        return (t * options["gains"][0]).sin()

    def program(ckpt):
        h, options = (x := leaf()), {"gains": [1.0]}
        for gain in (2.0, 2.0, 3.0):
            options["gains"] = [gain] if gain != options["gains"][0] else options["gains"]
            h = ckpt(block, h, options)
        loss_of(h).backward()
        return x.grad

    assert_same(program)
