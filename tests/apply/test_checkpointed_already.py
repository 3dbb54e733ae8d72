"""A block that something else checkpoints is recomputed once, also beside apply."""

import contextlib
import functools

import pytest
import torch
import torch.utils.checkpoint
from helpers import Storages, leaf, mlp, outcome, plain, recomputes, stock
from torch import nn

import safecheckpoint
from safecheckpoint import apply, report

CHECKPOINTS = {
    "torch": stock,
    "torch, reentrant": functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=True),
    "ours": safecheckpoint.checkpoint,
    "ours, reentrant": safecheckpoint.reentrant.checkpoint,
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp, self.ckpt = mlp(dropout=0.3), plain

    def forward(self, t):
        return self.ckpt(self.mlp, t)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.ckpt = nn.ModuleList([Block(), Block()]), plain

    def forward(self, t):
        for layer in self.layers:
            t = self.ckpt(layer, t)
        return t.square().sum()


def watch_runs(net):
    storages = Storages()
    for layer in net.layers:
        layer.mlp[1].register_forward_hook(lambda *call: storages.watch(call[-1]))
    return storages


@pytest.mark.parametrize("is_patched", [False, True])
@pytest.mark.parametrize("place", ["around", "inside"])
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_one_recompute_with_the_other_checkpoint_on_or_off(name, place, is_patched, capfd):
    def program(ckpt):
        net, gradients = Net(), []
        for layer in net.layers:
            # A counter would be rewound with the recompute, and a file is not.
            layer.mlp[0].register_forward_hook(lambda *_: print(end="."))
        if ckpt is not plain:
            apply(net)
        for now in (ckpt, plain, ckpt):
            for owner in [net] if place == "around" else net.layers:
                owner.ckpt = now
            net(x := leaf()).backward()
            gradients.append(x.grad)
        return net, gradients

    expected = outcome(program, plain)
    capfd.readouterr()
    with safecheckpoint.patch() if is_patched else contextlib.nullcontext():
        assert outcome(program, CHECKPOINTS[name]) == expected
    assert len(capfd.readouterr().out) == 3 * 2 * 2  # steps, blocks and passes


def test_offloading_is_not_taken_for_a_checkpoint():
    net = Net()
    apply(net)
    with report() as seen, torch.autograd.graph.save_on_cpu():
        net(leaf()).backward()
    assert recomputes(seen) == (2 if torch.__version__ >= (2, 8) else 0)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_block_that_checkpoints_itself_still_frees_its_activations(name):
    net = Net()
    storages = watch_runs(net)
    apply(net)
    for layer in net.layers:
        layer.ckpt = CHECKPOINTS[name]
    loss = net(leaf())
    assert loss.requires_grad and (len(storages), storages.alive()) == (2, 0)
