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


class Averaging(nn.Linear):
    """It writes a weight that has no copy, and that its result does not depend on."""

    def __init__(self):
        super().__init__(8, 8)
        self.average = nn.Parameter(torch.zeros(1024, 512), requires_grad=False)

    def forward(self, t):
        self.average.fill_(t.detach().mean())
        return super().forward(t).tanh()


@pytest.mark.parametrize("make", [lambda: nn.Sequential(mlp(), nn.BatchNorm1d(8)), Averaging])
def test_a_model_can_swap_its_tensors_after_a_step(make):
    """``Module.to`` does that to a subclass, and ``swap_tensors`` refuses a weak reference."""

    def program(ckpt):
        train(ckpt, net := make(), steps=3)
        for tensor in (*net.parameters(), *net.buffers()):
            other = tensor.detach() + 1
            if isinstance(tensor, nn.Parameter):
                other = nn.Parameter(other, tensor.requires_grad)
            torch.utils.swap_tensors(tensor, other)
        return train(ckpt, net), net

    assert_same(program)


def test_a_module_that_stores_a_new_tensor_in_each_step_is_not_walked_again():
    class Router(nn.Linear):
        def forward(self, t):
            self.balance = (h := super().forward(t).tanh()).mean()
            return h

    def work(idle):
        net = Router(8, 8)
        for number in range(idle):
            net.add_module(f"idle{number}", nn.Identity())
        train(checkpoint, net, steps=3)
        return python_calls(lambda: train(checkpoint, net))

    assert work(100) == work(1)


def test_a_large_tensor_that_other_code_replaces_is_not_held_until_the_backward(no_collector):
    class Model(nn.Linear):
        def block(self, t):
            return self(t).tanh()

    model = Model(8, 8)
    model.features = torch.zeros(1024, 512)
    for _ in range(3):
        last = weakref.ref(model.features)
        out = checkpoint(model.block, leaf())
        model.features = torch.zeros(1024, 512)
        is_held = last() is not None
        loss_of(out).backward()
    assert not is_held
