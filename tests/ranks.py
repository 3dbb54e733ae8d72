"""Scenarios for two gloo ranks on loopback: ``python -m ranks NAME...``."""

import datetime
import functools
import itertools
import os
import sys
import tempfile
import traceback
import types
import warnings

import torch
import torch.distributed as dist
from helpers import assert_same, bits, mlp, outcome, plain, recomputes
from torch import nn
from torch.distributed._composable import checkpoint as composable
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import safecheckpoint
from safecheckpoint._torch.distributed import collectives_started


class Stack(nn.Module):
    def __init__(self, ckpt, make=lambda: mlp(dropout=0.2), order=(0, 1, 2), reentrant=False):
        super().__init__()
        self.blocks = nn.ModuleList(make() for _ in range(3))
        self.head = nn.Linear(8, 8)
        self.call, self.order = functools.partial(ckpt, use_reentrant=reentrant), order

    def forward(self, h):
        for index in self.order:
            h = self.call(self.blocks[index], h)
        return self.head(h)


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def train(model, forwards=1, same_data=False):
    torch.manual_seed(1 if same_data else 1 + dist.get_rank())
    optimizer, results = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(3):
        optimizer.zero_grad()
        loss = sum(model(torch.randn(6, 8)).float().square().mean() for _ in range(forwards))
        loss.backward()
        results.append(bits([loss, [local(p.grad) for p in model.parameters()]]))
        optimizer.step()
    return results, list(model.buffers())


def same(program):
    return assert_same(program, checkpoint)


def with_norm():
    return mlp(dropout=0.2).append(nn.BatchNorm1d(8))


def ddp():
    for reentrant in (False, True):
        for stack, options, forwards in [
            ({"order": (0, 1, 0, 2)}, {}, 1),
            ({"order": (0, 2)}, {"find_unused_parameters": True}, 1),
            ({"order": (0, 1, 0, 2)}, {"static_graph": True}, 1),
            ({"make": with_norm}, {}, 1),
            ({"make": with_norm}, {"broadcast_buffers": False}, 2),
            ({}, {}, 2),
        ]:

            def program(ckpt):
                model = Stack(ckpt, reentrant=reentrant, **stack)
                return train(DistributedDataParallel(model, **options), forwards)

            same(program)


def ddp_on_the_executor():
    def gradients(ckpt):
        torch.manual_seed(0)
        model = DistributedDataParallel(Stack(ckpt, order=(0, 1, 0, 2), reentrant=True))
        train(model)
        return [p.grad for p in model.parameters()]

    with safecheckpoint.patch(reentrant="executor"):
        torch.testing.assert_close(gradients(checkpoint), gradients(plain))


def mesh():
    return init_device_mesh("cpu", (2,))


def fsdp2():
    for where in ("inside", "outside", "leaves", "root", "composable"):
        for reshard in (True, False):
            for dtype in (None, torch.bfloat16):

                def program(ckpt):
                    policy = MixedPrecisionPolicy(param_dtype=dtype)
                    shard = functools.partial(
                        fully_shard, mesh=mesh(), reshard_after_forward=reshard, mp_policy=policy
                    )
                    wraps = {"outside": checkpoint_wrapper, "composable": composable}
                    model = Stack(plain if where in wraps else ckpt)
                    for index, block in enumerate(model.blocks):
                        if where in wraps and ckpt is not plain:
                            block = model.blocks[index] = wraps[where](block)
                        if where == "leaves":
                            shard(block[0]), shard(block[3])
                        elif where != "root":
                            shard(block)
                    return train(shard(model))

                same(program)


def blocks_that_apply_has_checkpointed(parallelise):
    for apply_first in (True, False):

        def program(ckpt):
            model = Stack(plain, make=with_norm)
            if ckpt is not plain and apply_first:
                safecheckpoint.apply(model)
            parallel = parallelise(model)
            if ckpt is not plain and not apply_first:
                safecheckpoint.apply(parallel)
            return train(parallel)

        same(program)


def apply_with_ddp():
    blocks_that_apply_has_checkpointed(DistributedDataParallel)


def apply_with_fsdp2():
    def shard(model):
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh())
        return model

    blocks_that_apply_has_checkpointed(shard)


def pipeline():
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

    rank = dist.get_rank()
    for make_schedule in (ScheduleGPipe, Schedule1F1B):

        def program(ckpt):
            torch.manual_seed(rank)
            # No BatchNorm: to learn its shapes, a stage first runs on uninitialised memory.
            model = Stack(ckpt)
            stage = PipelineStage(model, rank, 2, torch.device("cpu"))
            schedule = make_schedule(stage, 4, loss_fn=nn.functional.mse_loss)
            batch = torch.randn(24, 8)
            schedule.step(target=batch) if rank else schedule.step(batch)
            return model

        same(program)


def fsdp2_with_frozen_weights():
    def program(ckpt):
        model = Stack(ckpt, make=with_norm)
        for block in model.blocks:
            block[3].requires_grad_(False)
            fully_shard(block, mesh=mesh())
        return train(fully_shard(model, mesh=mesh()))

    same(program)


def fsdp1():
    for inside in (True, False):
        for use_orig_params in (False, True):
            for dtype in (None, torch.bfloat16):

                def program(ckpt):
                    wrap = functools.partial(
                        FullyShardedDataParallel,
                        device_id=torch.device("cpu"),
                        use_orig_params=use_orig_params,
                        mixed_precision=MixedPrecision(param_dtype=dtype),
                    )
                    model = Stack(ckpt if inside else plain)
                    for index, block in enumerate(model.blocks):
                        is_wrapped = not inside and ckpt is not plain
                        model.blocks[index] = wrap(
                            checkpoint_wrapper(block) if is_wrapped else block
                        )
                    return train(wrap(model))

                same(program)


def parallel_stack(ckpt):
    model = Stack(ckpt, make=lambda: mlp()[:4])
    for block in model.blocks:
        parallelize_module(block, mesh(), {"0": ColwiseParallel(), "3": RowwiseParallel()})
    return model


def train_parallel(model):
    model.head.requires_grad_(False)  # the optimizer cannot mix tensors and DTensors
    return train(model, same_data=True)


def tensor_parallel():
    same(lambda ckpt: train_parallel(parallel_stack(ckpt)))


def the_check_starts_no_collective():
    def collectives(level):
        model = parallel_stack(functools.partial(checkpoint, determinism_check=level))
        before = collectives_started()
        train_parallel(model)
        return collectives_started() - before

    assert collectives("default") == collectives("none") > 0


def different_budgets():
    """One rank has room for everything and the other for nothing."""
    size = ["1GiB", 1][dist.get_rank()]
    with safecheckpoint.budget(size):
        tensor_parallel()

        def program(ckpt):
            return train(DistributedDataParallel(Stack(ckpt)))

        with safecheckpoint.report() as report:
            assert outcome(program, checkpoint) == outcome(program, plain)
    assert recomputes(report) == [0, 9][dist.get_rank()]


def a_function_that_torch_does_not_count():
    """It talks to the other rank by its own means, so both must recompute it, whatever fits."""
    store, turns = dist.distributed_c10d._get_default_store(), itertools.count()

    class Meet(torch.autograd.Function):
        @staticmethod
        def forward(ctx, t):
            store.set(f"{(turn := next(turns))} {dist.get_rank()}", "here")
            store.wait([f"{turn} {1 - dist.get_rank()}"], datetime.timedelta(seconds=20))
            return t.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    def program(ckpt):
        return train(Stack(lambda block, h, **_: ckpt(lambda t: Meet.apply(block(t)).sin(), h)))

    with safecheckpoint.budget(["1GiB", 1][dist.get_rank()]):
        same(program)


def error_on_one_rank():
    def drift(module, args):
        return args[0] + (safecheckpoint.is_recomputing() and dist.get_rank() == 1)

    model = Stack(checkpoint)
    model.blocks[1].register_forward_pre_hook(drift)
    train(DistributedDataParallel(model))


def accelerate_helper():
    """It passes preserve_rng_state=False around dropout."""
    import transformers
    from accelerate import FullyShardedDataParallelPlugin
    from accelerate.utils.fsdp_utils import fsdp2_apply_ac

    def program(ckpt):
        config = transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=2, n_head=4)
        model = transformers.GPT2LMHeadModel(config).train()
        if ckpt is not plain:
            plugin = FullyShardedDataParallelPlugin(
                fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
            )
            plugin.set_auto_wrap_policy(model)
            state = types.SimpleNamespace(fsdp_plugin=plugin)
            fsdp2_apply_ac(types.SimpleNamespace(state=state), model)
        for block in model.transformer.h:
            fully_shard(block, mesh=mesh())
        fully_shard(model, mesh=mesh())
        batch = torch.randint(64, (2, 12))
        model(batch, labels=batch, use_cache=False).loss.backward()
        return [local(p.grad) for p in model.parameters()]

    same(program)


def work(rank, store, names):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    timeout = datetime.timedelta(minutes=10)  # longer than the tests wait, so that a hang fails
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=rank)
    warnings.simplefilter("error", safecheckpoint.CheckpointWarning)
    safecheckpoint.patch()
    for name in names:
        try:
            globals()[name]()
        except BaseException:
            traceback.print_exc()  # spawn reports only the rank that it sees fail first
            raise
        print(f"{name}: ok", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        arguments = f"{folder}/store", sys.argv[1:]
        # A fork needs no second import of torch, but a GPU's process cannot be forked.
        method = "spawn" if torch.cuda.is_available() else "fork"
        torch.multiprocessing.start_processes(work, arguments, 2, start_method=method)
