"""fairscale's checkpoint_wrapper under the patch, against the module without it."""

import random

import pytest
import torch
from helpers import Storages, assert_same, leaf, mlp, outcome, plain
from torch import nn

import safecheckpoint
from safecheckpoint import CheckpointError
from safecheckpoint._patch import divert
from safecheckpoint._route import Engine

pytestmark = pytest.mark.needs("fairscale")


@pytest.fixture
def library():
    from fairscale.nn.checkpoint import checkpoint_activations

    return checkpoint_activations


@pytest.fixture
def one_rank(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    yield
    torch.distributed.destroy_process_group()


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


def test_offloading_is_covered(library, patched):
    def program(ckpt):
        block, x = Block(), leaf()
        if ckpt is not plain:
            library.checkpoint_wrapper(block, offload_to_cpu=True)
        block(block(x)).sum().backward()
        return x.grad, list(block.buffers())

    assert_same(program)


def test_its_own_batch_norm_is_covered(library, patched, one_rank):
    """That layer leaves its statistics in a list for the recompute."""
    from fairscale.experimental.nn import SyncBatchNorm

    def program(ckpt):
        block, x = nn.Sequential(SyncBatchNorm(8), Block().layers[:-1]), leaf(2, 8, 3, 8)
        if ckpt is not plain:
            library.checkpoint_wrapper(block)
        for _ in range(2):
            block(x).square().sum().backward()
        return x.grad, block, block[0].saved_for_2nd_fwd

    assert_same(program)


@pytest.mark.parametrize(("engine", "steps"), [(Engine.PLAIN, 1), (Engine.ORIGINAL, 2), (None, 1)])
def test_it_can_be_diverted(library, engine, steps):
    block = library.checkpoint_wrapper(Block())
    with divert(engine):
        block(leaf(), scale=2.0).sum().backward()
    assert (block.steps, block.layers[-1].num_batches_tracked) == (steps, 1)
    assert block.layers[0].weight.grad is not None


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


@pytest.mark.parametrize("limit", [0, "1GiB"])
def test_it_follows_a_budget(library, patched, limit):
    def program(ckpt):
        block, x = Block(), leaf()
        if ckpt is not plain:
            library.checkpoint_wrapper(block)
        with safecheckpoint.budget(limit):
            block(x).sum().backward()
        return x.grad, block

    with safecheckpoint.report() as seen:
        assert outcome(program, None) == outcome(program, plain)
    (row,) = seen.rows
    assert (row["engine"], row["recomputed"]) == ("safecheckpoint", 0 if limit else 1)


class Logging(nn.Linear):
    """It logs in the pass for which ``is_due`` is true."""

    def __init__(self, is_due, prepare=torch.neg):
        super().__init__(8, 8)
        self.is_due, self.prepare, self.sizes = is_due, prepare, []

    def forward(self, t):
        h = super().forward(t).tanh()
        if self.is_due():
            self.sizes.append(self.prepare(h).norm().item())
        return h.sin()


def test_grad_and_second_derivatives(library, patched):
    """Asking for the pass must not be enough to hand a block to fairscale, which refuses these."""

    def program(ckpt):
        block, x = Logging(lambda: not library.is_recomputing(), torch.detach), leaf()
        if ckpt is not plain:
            library.checkpoint_wrapper(block)
        for _ in range(2):
            (slope,) = torch.autograd.grad(block(x).sum(), x, create_graph=True)
            slope.square().sum().backward()
        return x.grad, block, block.sizes

    assert_same(program)


@pytest.mark.parametrize("where", ["forward", "recompute"])
def test_logging_in_one_pass(library, patched, where):
    """It used to raise unless the tensors were detached."""

    def program(ckpt):
        block, x = Logging(lambda: library.is_recomputing() == (where == "recompute")), leaf()
        if ckpt is not plain:
            library.checkpoint_wrapper(block)
        for _ in range(3):
            loss = block(x).sum()
            loss.backward(retain_graph=True)
            loss.backward()
        return x.grad, block, block.sizes if where == "forward" else None

    calls = {" via " in row["name"]: row["calls"] for row in assert_same(program).rows}
    assert calls == {False: 1, True: 2}  # After the first step, fairscale's own Function runs.


def test_a_block_that_differs_for_another_reason_is_loud(library, patched):
    class Drifting(nn.Linear):
        def forward(self, t):
            return (super().forward(t) * random.SystemRandom().random()).sin()

    with pytest.raises(CheckpointError, match="Drifting"):
        library.checkpoint_wrapper(Drifting(8, 8))(leaf()).sum().backward()


def test_a_recompute_that_communicated_is_not_repeated(library, patched, one_rank, capsys):
    def is_due():
        torch.distributed.all_reduce(torch.ones(1))
        print("reduced")
        return not library.is_recomputing()

    with pytest.raises(CheckpointError):
        library.checkpoint_wrapper(Logging(is_due))(leaf()).sum().backward()
    assert capsys.readouterr().out.count("reduced") == 2


def test_a_frozen_offloaded_block_that_reads_an_encoders_states(patched):
    """fairscale detaches the result of a block that has no trained weight or input."""
    from fairscale.nn.checkpoint import checkpoint_wrapper

    class Frozen(nn.Linear):
        def forward(self, t):
            return super().forward(t + self.context).sin()

    def program(ckpt):
        encoder, block = nn.Linear(8, 8), Frozen(8, 8).requires_grad_(False)
        if ckpt is not plain:
            checkpoint_wrapper(block, offload_to_cpu=True)
        block.context = encoder(x := torch.randn(4, 8))
        block(x).sum().backward()
        return encoder

    assert_same(program)
