"""Memory is released, peaks where torch's does, and nothing outlives the step."""

import contextvars
import functools
import gc
import weakref

import pytest
import torch
import torch.utils.checkpoint
from helpers import Square, Storages, leaf, mlp, plain, run_code, stock
from torch import nn

from benchmarks import workloads
from benchmarks.measure import tensor_memory
from safecheckpoint import checkpoint, reentrant
from safecheckpoint._region.region import Region


def functions(device):
    x = leaf(128, 128)

    def forward(ckpt):
        h = x
        for _ in range(12):
            h = ckpt(lambda t: Square.apply(Square.apply(t.sin()).cos()).tanh(), h)
        return h.sum()

    return nn.Identity(), forward


MODELS = {
    "transformer": functools.partial(workloads.transformer, layers=8, width=32, batch=8, length=32),
    "siblings": functools.partial(workloads.siblings, regions=100),
    "functions": functions,
}


@pytest.mark.parametrize("retain", [False, True])
@pytest.mark.parametrize("model", MODELS)
def test_peak_is_torchs(model, retain, no_gc):
    module, forward = MODELS[model]("cpu")

    def peak(ckpt):
        forward(ckpt).backward()
        module.zero_grad()
        return tensor_memory(lambda: forward(ckpt).backward(retain_graph=retain))[0]

    ours = peak(checkpoint)
    assert ours <= 1.05 * peak(stock)
    assert model == "siblings" or ours < 0.5 * peak(plain)


def watched_block(storages):
    return lambda t: Square.apply(storages.watch(storages.watch(t * 2).sin())).cos()


@pytest.mark.parametrize("finish", ["backward", "retain", "partial", "fail", "none"])
def test_activations_die_at_the_exit_and_after_the_backward(finish, no_gc):
    storages, x, w = Storages(), leaf(), leaf()
    block = watched_block(storages)
    out = checkpoint(lambda t: block(t) * w, x)
    assert len(storages) == 2 and storages.alive() == 0
    if finish == "fail":
        w.register_hook(lambda g: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            out.sum().backward(retain_graph=True)
        torch.ones(1, requires_grad=True).sum().backward()
    elif finish != "none":
        inputs = [w] if finish == "partial" else None
        out.sum().backward(retain_graph=finish != "backward", inputs=inputs)
    assert len(storages) == (2 if finish == "none" else 4) and storages.alive() == 0


def test_a_dead_branch_is_freed_during_the_forward(no_gc):
    storages, alive = Storages(), []

    def solver(t):
        for _ in range(10):
            storages.watch(t.exp()).sin().sum().item()
        alive.append(storages.alive())
        return t.sin()

    checkpoint(solver, leaf())
    assert alive == [0]


class Noting(nn.Linear):
    def forward(self, t, sink=None):
        h = super().forward(t).tanh()
        note = h.square().mean()
        self.note, self.pair, self.notes = note, (note, 1), {"last": note}
        self.collected.append(note)
        if sink is not None:
            sink.append(note)
        if collector.get() is not None:
            collector.get().append(note)
        return h


class Sink:
    def append(self, note):
        self.note = note


def count_regions():
    return sum(type(item) is Region for item in gc.get_objects())


collector = contextvars.ContextVar("collector", default=None)


@pytest.mark.parametrize("with_backward", [True, False])
@pytest.mark.parametrize("sink", ["list", "object", "closure", "contextvar"])
def test_nothing_piles_up_over_200_steps(sink, with_backward, no_gc):
    """Each of these closes a cycle through the graph, or chains a step to the one before."""
    layer, batches, regions_before = Noting(8, 8), Storages(), count_regions()
    for _ in range(200):
        x, layer.collected, notes = batches.watch(torch.randn(6, 8)), [], []
        token = collector.set([] if sink == "contextvar" else None)
        if sink == "closure":
            out = checkpoint(lambda t: layer(t, notes), x)
        else:
            out = checkpoint(layer, x, Sink() if sink == "object" else [])
        collector.reset(token)
        if with_backward:
            out.sum().backward()
    assert batches.alive() <= 2
    assert count_regions() - regions_before <= 2


@pytest.mark.parametrize("call", [checkpoint, reentrant.checkpoint])
def test_the_step_leaves_no_garbage_and_lets_go_of_the_model(call, no_gc):
    def step():
        net, storages = nn.Sequential(mlp(dropout=0.5), nn.BatchNorm1d(8)), Storages()
        loss = call(lambda t: call(net, t).sin(), storages.watch(leaf() * 2)).sum()
        loss.backward()
        return loss, weakref.ref(net), storages

    step()
    gc.collect()
    _loss, model, storages = step()
    assert model() is None and storages.alive() == 0
    assert gc.collect() == 0


@pytest.mark.slow
def test_large_and_cyclic_inputs_stay_quick():
    """The timeout is the check: walking any of these in full for each call would take minutes."""
    assert (
        run_code("""
        from helpers import *
        million, wide = list(range(10**6)), [[[i] * 1000] * 1000 for i in range(1000)]
        ring = [{}]
        ring[0]["ring"] = ring
        deep = []
        for _ in range(100_000):
            deep = [deep]
        model = nn.ModuleList(nn.Linear(8, 8) for _ in range(5000))

        def program(ckpt):
            x = h = leaf()
            for argument in [million, ring, deep] * 300 + [wide] * 10:
                h = ckpt(lambda t, a: (t * (len(a) > 0)).sin(), h, argument)
            for index in range(50):
                h = ckpt(lambda t: model[index](t).tanh(), h)
            return torch.autograd.grad(h.sum(), x)

        print(recomputes(assert_same(program)))
        """)
        == "960"
    )
