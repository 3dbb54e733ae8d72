"""A region holds no more memory, and does no more work, than under torch's checkpoint."""

import collections
import contextlib
import dataclasses
import functools
import gc
import types
import weakref

import pytest
import torch
from helpers import (
    Square,
    Storages,
    assert_same,
    leaf,
    mlp,
    python_calls,
    stock,
    train,
)
from torch import nn
from torch.distributions import Normal
from torch.utils.flop_counter import FlopCounterMode

from safecheckpoint import checkpoint


@dataclasses.dataclass
class Record:
    value: object


STORES = {
    "tensor": lambda m, t: setattr(m, "last", t),
    "dataclass": lambda m, t: setattr(m, "last", Record(t)),
    "distribution": lambda m, t: setattr(m, "last", Normal(t, 1.0)),
    "namespace": lambda m, t: setattr(m, "last", types.SimpleNamespace(value=t)),
    "list of objects": lambda m, t: setattr(m, "last", [Normal(t, 1.0)]),
    "closure": lambda m, t: setattr(m, "last", lambda: t),
    "item": lambda m, t: m.table.update(last=t),
    "deque": lambda m, t: m.recent.append(t),
}


@pytest.mark.parametrize("store", STORES)
def test_a_stored_side_branch_does_not_chain_the_steps(store):
    """Each record held the last step's value, whose graph held that step's record, and so on."""

    class Policy(nn.Linear):
        def forward(self, t):
            STORES[store](self, super().forward(t).exp())
            return super().forward(t).tanh()

    net, batches = Policy(8, 8), Storages()
    net.table, net.recent = {}, collections.deque(maxlen=1)
    for _ in range(8):
        checkpoint(net, batches.watch(torch.randn(6, 8))).sum().backward()
    assert batches.alive() <= 2


@pytest.mark.parametrize("detaches", [False, True])
def test_a_large_value_that_is_only_replaced_is_not_held(detaches):
    """A layer keeps its last attention map, and each call's record held the one before."""
    maps = Storages()

    class Attention(nn.Linear):
        def forward(self, t):
            weights = maps.watch((super().forward(t) @ t.T).softmax(-1))
            self.last = weights.detach() if detaches else weights
            return t + weights @ t / 8

    def program(ckpt):
        net, h = Attention(8, 8), leaf(512, 8)
        for _ in range(6):
            h = ckpt(net, h)
        assert ckpt is not checkpoint or maps.alive() <= 2
        h.sum().backward()
        return net

    assert_same(program)


@pytest.mark.slow
def test_what_a_call_site_learns_does_not_hold_the_model():
    def run():
        blocks = [nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)) for _ in range(24)]
        train(checkpoint, lambda t: blocks[3](t), steps=3)
        memory.watch(blocks[3][0].weight)
        memory.watch(blocks[3][1].running_mean)

    memory = Storages()
    run()
    gc.collect()
    assert memory.alive() == 0


def test_the_fiftieth_backward_costs_what_the_second_did():
    """Under retain_graph, each backward through a custom Function left a hook behind."""
    loss = checkpoint(lambda t: Square.apply(t.sin()), x := leaf()).sum()
    backward = functools.partial(torch.autograd.grad, loss, x, retain_graph=True)
    calls = [python_calls(backward) for _ in range(50)]
    assert calls[-1] <= calls[1]


def test_a_frozen_last_layer_is_not_run_again_under_autocast():
    """The cast of its weight was taken for another weight, which turned early stop off."""
    net = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 32).requires_grad_(False))

    def flops(ckpt):
        with torch.autocast("cpu"):
            loss = ckpt(net, leaf()).float().sum()
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        return counter.get_total_flops()

    assert flops(checkpoint) == flops(stock)


def test_a_large_codebook_is_updated_once_and_still_recomputed():
    """Writing a buffer of 256 KiB used to cost the region its saving."""

    class Quantiser(nn.Linear):
        def forward(self, t):
            h = super().forward(t) - self.codes[:6]
            self.codes.mul_(0.9)
            return h.square()

    def program(ckpt):
        net = Quantiser(8, 8)
        net.register_buffer("codes", torch.randn(8192, 8))
        return train(ckpt, net), net

    assert_same(program)


def test_a_region_gives_the_collector_no_more_to_do_than_torchs():
    """Each object that lives until the backward brings the next full collection nearer."""
    net, x = mlp(), leaf()

    def objects_held(ckpt):
        ckpt(net, x).sum().backward()
        gc.collect()
        before = len(gc.get_objects())
        outputs = [ckpt(net, x) for _ in range(100)]
        gc.collect()
        return (len(gc.get_objects()) - before) / len(outputs)

    assert objects_held(checkpoint) <= objects_held(stock)


def test_the_last_calls_context_fn_is_not_held():
    """Calls share their options, and a ``context_fn`` may lead to a whole model."""

    def contexts():
        return contextlib.nullcontext(), contextlib.nullcontext()

    checkpoint(torch.sin, leaf(), context_fn=contexts).sum().backward()
    reference, contexts = weakref.ref(contexts), None
    assert reference() is None
