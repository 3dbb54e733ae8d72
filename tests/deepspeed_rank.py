"""Scenarios for DeepSpeed on the CPU, as one gloo rank: ``python -m deepspeed_rank NAME...``.

DeepSpeed keeps a process group and its configuration in globals, so it gets a process of its own.
"""

import contextlib
import functools
import os
import sys
import tempfile
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.utils.checkpoint
from helpers import Storages, assert_same, leaf, mlp, outcome, plain
from torch import nn

import safecheckpoint
from safecheckpoint import CheckpointWarning
from safecheckpoint._audit import ledger
from safecheckpoint._patch import auditing

torchs = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)


def with_norm():
    return mlp(dropout=0.3).append(nn.BatchNorm1d(8))


class Stack(nn.Module):
    def __init__(self, ckpt, make):
        super().__init__()
        self.blocks = nn.ModuleList(make() for _ in range(4))
        self.ckpt, self.most_gathered = ckpt, 0

    def count_gathered(self, _gradient=None):
        """ZeRO-3 leaves a parameter empty while it is sharded."""
        count = sum(p.numel() > 0 for p in self.parameters())
        self.most_gathered = max(self.most_gathered, count)
        return count

    def forward(self, h):
        for block in self.blocks:
            h = self.ckpt(block, h)
            h.register_hook(lambda _gradient: (self.count_gathered(), None)[1])
        return h.square().mean()


def train(ckpt, stage, make=with_norm):
    """The results of three steps, and how many parameters were gathered at most and at last."""
    sharding = {"stage": stage, "reduce_bucket_size": 500}
    if stage == 3:
        names = ("param_persistence_threshold", "prefetch_bucket_size", "max_reuse_distance")
        sharding |= {f"stage3_{name}": 0 for name in names}
    config = {"train_batch_size": 6, "zero_allow_untested_optimizer": True}
    net = Stack(ckpt, make)
    engine, *_ = deepspeed.initialize(
        model=net,
        optimizer=torch.optim.SGD([p for p in net.parameters() if p.requires_grad], lr=0.1),
        config={**config, "zero_optimization": sharding},
        dist_init_required=False,
    )
    losses = []
    for _ in range(3):
        losses.append(engine(torch.randn(6, 8)))  # The input needs no gradient.
        engine.backward(losses[-1])
        left = net.count_gathered()
        engine.step()
    engine.destroy()
    return (losses, list(net.buffers())), (net.most_gathered, left)


# ---------------------------------------------------------------- its own checkpoint


def under_zero(stage):
    """It used to give no gradients with frozen inputs, and to update BatchNorm twice."""
    for ckpt in (library.checkpoint, library.non_reentrant_checkpoint):
        assert_same(lambda ckpt: train(ckpt, stage)[0], ckpt)


zero1, zero2, zero3 = (functools.partial(under_zero, stage) for stage in (1, 2, 3))


def return_values():
    def returned(output):
        result = library.checkpoint(lambda t, *, make: make(t.sin()), leaf(), make=output)
        return [type(item) for item in result] if type(result) is tuple else type(result)

    def all_forms():
        outputs = []
        applied = library.CheckpointFunction.apply(lambda t: (t.sin(), 3), outputs, leaf())
        forms = (lambda h: h, lambda h: [h], lambda h: (h,), lambda h: [h, None, h.argmax(), "a"])
        return [returned(form) for form in forms], len(applied), outputs[1:]

    with safecheckpoint.report() as seen:
        ours = all_forms()
    assert {row["engine"] for row in seen.rows} == {"safecheckpoint"}
    safecheckpoint.unpatch()
    assert ours == all_forms()


def random_tracker():
    class Tracker(library.CudaRNGStatesTracker):
        """DeepSpeed's own ``fork`` works only on an accelerator."""

        @contextlib.contextmanager
        def fork(self):
            with torch.random.fork_rng():
                torch.set_rng_state(self.states_["rank"])
                yield
                self.states_["rank"] = torch.get_rng_state()

    def block(t):
        with library.get_cuda_rng_tracker().fork():
            return nn.functional.dropout(t).sin()

    def program(ckpt):
        tracker = library._CUDA_RNG_STATE_TRACKER = Tracker()
        tracker.set_states({"rank": torch.Generator().manual_seed(7).get_state()})
        x = leaf()
        loss = ckpt(block, ckpt(block, x)).sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return x.grad, tracker.get_states()

    try:
        assert_same(program, library.checkpoint)
    finally:
        library.get_cuda_rng_tracker().reset()


def memory_options():
    """These calls used to be left to DeepSpeed, unchecked."""

    def program(ckpt):
        blocks, h = nn.ModuleList(with_norm() for _ in range(2)), torch.randn(6, 8)
        for block in blocks:
            h = ckpt(block, h * 2)
        h.square().sum().backward()
        return blocks

    partition = {"partition_activations": True}
    contiguous = {**partition, "contiguous_checkpointing": True, "num_checkpoints": 2}
    # On the CPU, DeepSpeed loses its inputs if it offloads them without partitioning them.
    offloaded = {**partition, "checkpoint_in_cpu": True}
    try:
        for options in (offloaded, partition, contiguous, {"synchronize": True}):
            for ckpt in (library.checkpoint, library.non_reentrant_checkpoint):
                library.configure(None, **options)
                (row,) = assert_same(program, ckpt).rows
                assert " via " in row["name"] and row["recomputed"] == 2
    finally:
        library.configure(None)


def arguments_that_are_used_again():
    """Partitioning empties them: a condition for every block, a residual, a batch and a weight."""

    def program(ckpt):
        blocks, project = nn.ModuleList(mlp() for _ in range(3)), nn.Linear(8, 8)
        h = batch = torch.randn(6, 8)
        condition, gain = project(batch), nn.Parameter(torch.randn(8))
        for block in blocks:
            update, condition = ckpt(lambda t, c, g: (block(t) * c * g, c), h, condition, gain)
            h = h + update
        with torch.no_grad():
            again = ckpt(blocks[0], batch)
        (h * batch).sum().backward()
        return blocks, project, gain, gain.grad, condition, again, batch

    try:
        library.configure(None, partition_activations=True)
        for ckpt in (library.checkpoint, library.non_reentrant_checkpoint):
            assert_same(program, ckpt)
            storages = Storages()
            output = ckpt(mlp(), storages.watch(leaf() * 2))
            assert output.requires_grad and storages.alive() == 0
    finally:
        library.configure(None)


def constant_outputs():
    """A constant among the outputs used to need no gradient, so that the backward raised."""

    def program(ckpt):
        block, x = with_norm(), leaf()
        outputs = ckpt(lambda t, mask: (block(t), mask, torch.zeros(())), x, torch.ones(3))
        outputs[2].add_(1)
        roots = outputs[:1] if ckpt is plain else outputs
        torch.autograd.backward(roots, [t.detach().sin() for t in roots])
        return x.grad, block, outputs

    assert_same(program, library.checkpoint)
    assert_same(program, lambda f, *args: library.CheckpointFunction.apply(f, [], *args))


def budget_and_grad():
    def program(ckpt):
        block, x = with_norm(), leaf()
        return torch.autograd.grad(ckpt(block, x).square().sum(), [x, *block.parameters()]), block

    for ckpt in (library.checkpoint, library.non_reentrant_checkpoint):
        assert_same(program, ckpt)
        with safecheckpoint.budget("1GiB"), safecheckpoint.report() as seen:
            assert outcome(program, ckpt) == outcome(program, plain)
        assert [(row["calls"], row["recomputed"]) for row in seen.rows] == [(1, 0)]


def ways_out():
    with safecheckpoint.patch("torch"), safecheckpoint.report() as seen:
        library.checkpoint(torch.sin, leaf())
    assert [(row["engine"], row["calls"]) for row in seen.rows] == [("DeepSpeed", 1)]
    for switch in (functools.partial(safecheckpoint.patch, "torch"), safecheckpoint.unpatch):
        switch()
        norm = nn.BatchNorm1d(8)
        library.checkpoint(norm, leaf()).sum().backward()
        assert norm.num_batches_tracked == 2


# ---------------------------------------------------------------- torch's checkpoint under ZeRO-3


class Adapted(nn.Module):
    """A frozen layer with a trainable one beside it."""

    def __init__(self):
        super().__init__()
        self.base, self.adapter = nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 8)

    def forward(self, t):
        return (self.base(t) + self.adapter(t)).tanh()


class WritesItsInput(nn.Linear):
    def forward(self, t):
        return super().forward(t.clamp_(-9, 9)).sin()


def zero3_gathers_no_more_than_with_torchs():
    """Reading a module's parameters used to gather them, and they then stayed gathered."""
    for make in (Adapted, mlp):
        safecheckpoint.unpatch()
        torch.manual_seed(0)
        _, (torchs_most, torchs_left) = train(torchs, 3, make)
        safecheckpoint.patch()
        torch.manual_seed(0)
        _, (most, left) = train(torchs, 3, make)
        assert left == torchs_left and most <= torchs_most + len(list(make().parameters()))
        assert_same(lambda ckpt: train(ckpt, 3, make)[0], torchs)


def zero3_with_kept_activations():
    """A kept region used to hold an alias of each weight, whose data ZeRO-3 then swapped."""

    def program(ckpt, make=mlp):
        return train(ckpt, 3, make)[0]

    with safecheckpoint.budget("1GiB"):
        assert outcome(program, torchs) == outcome(program, plain)
    unrepeatable = functools.partial(program, make=lambda: WritesItsInput(8, 8))
    with pytest.warns(CheckpointWarning, match="keeps its activations"):
        assert outcome(unrepeatable, torchs) == outcome(unrepeatable, plain)


def blamed_by_verify_and_the_audit():
    net, other = with_norm(), mlp()

    def step():
        library.checkpoint(net, torchs(other, leaf())).sin().sum().backward()

    assert safecheckpoint.verify(step).summary.startswith("DeepSpeed's checkpoint changes")
    safecheckpoint.unpatch()
    with auditing():
        step()
        findings = ledger.to_dict([])["findings"]
    assert "BatchNorm1d.running_mean" in [finding["what"] for finding in findings]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(DS_ACCELERATOR="cpu", RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        os.environ.update(TORCH_EXTENSIONS_DIR=folder, TRITON_CACHE_DIR=folder)
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
        safecheckpoint.patch()  # before the import, and again after it for each scenario
        import deepspeed

        library = deepspeed.checkpointing
        dist.init_process_group("gloo", f"file://{folder}/store", world_size=1, rank=0)
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would need compiling.
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False, dist_init_required=False)
        warnings.simplefilter("error", CheckpointWarning)
        for name in sys.argv[1:]:
            safecheckpoint.patch("hooks")
            try:
                globals()[name]()
                print(f"{name}: ok", flush=True)
            except (Exception, pytest.fail.Exception):
                print(f"{name}: failed\n{traceback.format_exc()}", flush=True)
        dist.destroy_process_group()
