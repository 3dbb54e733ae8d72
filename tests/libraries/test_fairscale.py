"""fairscale's checkpoint_wrapper under the patch, against the module without it."""

import random

import pytest
import torch
from helpers import Storages, assert_same, leaf, mlp, outcome, plain
from torch import nn

import safecheckpoint
from safecheckpoint import CheckpointError, CheckpointWarning

pytestmark = pytest.mark.needs("fairscale")


@pytest.fixture
def library():
    from fairscale.nn.checkpoint import checkpoint_activations

    return checkpoint_activations


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp(dropout=0.5).append(nn.BatchNorm1d(8))
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, t, scale=1.0):
        self.steps += 1
        return (self.layers(t) * random.random() * scale + self.steps).sin()


@pytest.mark.parametrize("needs_gradient", [True, False])
def test_equal_to_checkpointing_off(library, needs_gradient):
    """It used to count each step twice, and draw a new number for the recompute."""

    def program(ckpt):
        block, x = Block(), torch.randn(6, 8, requires_grad=needs_gradient)
        if ckpt is not plain:
            library.checkpoint_wrapper(block)
        with safecheckpoint.patch():
            loss = block(x, scale=2.0).sum()
            loss.backward(retain_graph=True)
            loss.backward()
        return x.grad, block

    assert_same(program)


def test_unpatch_gives_it_back(library):
    block = library.checkpoint_wrapper(Block())
    safecheckpoint.patch()
    safecheckpoint.unpatch()
    block(leaf()).sum().backward()
    assert block.steps == 2


PHASES = []


def test_its_conventions(library, patched):
    storages = Storages()

    class Several(nn.Linear):
        def forward(self, t):
            PHASES.append((library.is_checkpointing(), library.is_recomputing()))
            return [storages.watch(super().forward(t)).sin(), None, "text"]

    PHASES.clear()
    block = library.checkpoint_wrapper(Several(8, 8))
    out = block(leaf())
    assert type(out) is tuple and out[1:] == (None, "text") and storages.alive() == 0
    out[0].sum().backward()
    with library.disable_checkpointing():
        out = block(leaf())
    assert storages.alive() == 1
    assert PHASES == [(True, False), (False, True), (False, False)]


def with_its_own_batch_norm(library):
    from fairscale.experimental.nn import SyncBatchNorm

    return library.checkpoint_wrapper(nn.Sequential(SyncBatchNorm(8), nn.Tanh()))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda library: library.checkpoint_wrapper(mlp(), offload_to_cpu=True), "offload_to_cpu"),
        (with_its_own_batch_norm, "SyncBatchNorm"),
    ],
)
def test_what_only_it_can_do_is_left_to_it(library, make, reason, patched):
    block, x = make(library), leaf(2, 8, 3, 8)
    with safecheckpoint.report() as seen, pytest.warns(CheckpointWarning, match=reason) as caught:
        for _ in range(2):
            out = block(x)
            out.sum().backward()
    assert sum(warning.category is CheckpointWarning for warning in caught) == 1
    assert type(out.grad_fn).__name__ == "CheckpointFunctionBackward"
    assert [(row["engine"], row["calls"]) for row in seen.rows] == [("fairscale", 2)]


@pytest.mark.filterwarnings("ignore::UserWarning:torch")
def test_inside_a_compiled_model(library):
    """The block used to be called with no input, which was a TypeError."""

    def program(ckpt):
        block, x = Block(), leaf()
        net = nn.Sequential(block, nn.Identity())
        if ckpt is not plain:
            library.checkpoint_wrapper(block)
            net = torch.compile(net, backend="aot_eager")
        with safecheckpoint.patch():
            net(x).sum().backward()
        return x.grad, block

    assert_same(program)


@pytest.mark.parametrize("way_out", ["detach", "patch"])
def test_logging_in_one_pass_is_loud_and_its_ways_out_work(way_out, library):
    """The error used to name only the executor, which fairscale's calls do not use."""

    class Logging(nn.Linear):
        detaches = False

        def forward(self, t):
            h = super().forward(t).tanh()
            if not library.is_recomputing():
                self.size = (h.detach() if self.detaches else h).norm().item()
            return h.sin()

    def program(ckpt):
        block, x = Logging(8, 8), leaf()
        if ckpt is not plain:
            library.checkpoint_wrapper(block)
        block(x).sum().backward()
        return x.grad, block.weight.grad

    with safecheckpoint.patch(), pytest.raises(CheckpointError, match='reentrant="torch"'):
        program(None)
    Logging.detaches = way_out == "detach"
    with safecheckpoint.patch(**({"reentrant": "torch"} if way_out == "patch" else {})):
        assert outcome(program, None) == outcome(program, plain)
