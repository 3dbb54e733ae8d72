"""A Llama under ``--fit`` on two ranks, with gradients accumulated over batches of other lengths.

The truth is the same job without ``--fit``.
"""

import contextlib
import functools
import os
import sys

import pytest
import torch
import torch.distributed as dist
from helpers import python
from tiles.language_model import TILED
from torch.distributed import fsdp
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import safecheckpoint
from benchmarks.measure import tensor_memory
from safecheckpoint._patch.adapters.output_hooks import is_gathering_hook

WORDS, TOKENS, BATCHES = 3000, 1024, 2
pytestmark = [pytest.mark.slow, pytest.mark.needs("transformers")]


def llama():
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=WORDS, num_hidden_layers=2, **sizes)
    config.use_cache = False
    return transformers.LlamaForCausalLM(config).train()


def loss_of(model, number):
    """The first batch has its loss computed by the model, and the second by the loop."""
    ids = torch.randint(WORDS, (1, TOKENS + 300 * dist.get_rank() + 50 * number))
    if number == 0:
        return model(input_ids=ids, labels=ids).loss
    return functional.cross_entropy(model(input_ids=ids).logits[0, :-1], ids[0, 1:])


def with_torch(wrap, dtype=None):
    model = wrap(llama())
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    scaler = torch.amp.GradScaler("cpu", 1024.0, enabled=dtype is torch.float16)

    def step():
        for number in range(BATCHES):
            is_local = number < BATCHES - 1 and hasattr(model, "no_sync")
            with model.no_sync() if is_local else contextlib.nullcontext():
                with torch.autocast("cpu", dtype, enabled=dtype is not None):
                    loss = loss_of(model, number)
                scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step, lambda: [getattr(p, "full_tensor", p.detach)().clone() for p in model.parameters()]


def fsdp2(model):
    mesh = dist.init_device_mesh("cpu", (2,))
    for part in (*model.model.layers, model):
        fsdp.fully_shard(part, mesh=mesh, reshard_after_forward=True)
    return model


def with_deepspeed(stage, calls_backward_itself=False):
    import deepspeed

    model, sharding = llama(), {"stage": stage, "reduce_bucket_size": 50_000}
    if stage == 3:
        names = ("param_persistence_threshold", "prefetch_bucket_size", "max_reuse_distance")
        sharding |= {f"stage3_{name}": 0 for name in names}
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": BATCHES}
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=1.0),
        config={**config, "zero_allow_untested_optimizer": True, "zero_optimization": sharding},
        dist_init_required=False,
    )
    # One hook that was not known as ZeRO's had each block record the whole engine, for a second.
    layer = model.model.layers[0]
    hooks = [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()]
    assert bool(hooks) == (stage == 3) and all(map(is_gathering_hook, hooks))

    def step():
        for number in range(BATCHES):
            loss = loss_of(engine, number)
            loss.backward() if calls_backward_itself else engine.backward(loss)
            engine.step()

    def weights():
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            return [p.detach().clone() for p in model.parameters()]

    return step, weights


DDP = functools.partial(DistributedDataParallel, find_unused_parameters=True)
JOBS = {
    "DDP": functools.partial(with_torch, DDP),
    "DDP in bfloat16": functools.partial(with_torch, DDP, torch.bfloat16),
    "DDP in float16": functools.partial(with_torch, DDP, torch.float16),
    "FSDP2": functools.partial(with_torch, fsdp2),
    **{f"ZeRO {stage}": functools.partial(with_deepspeed, stage) for stage in range(4)},
    "ZeRO 2 with loss.backward": functools.partial(with_deepspeed, 2, True),
}


def train(job):
    """How far two steps have moved the weights, and the second's peak."""
    step, weights = job()
    torch.manual_seed(dist.get_rank())
    before = weights()
    step()
    peak, _ = tensor_memory(step)
    return torch.cat([(a - b).flatten() for a, b in zip(weights(), before, strict=True)]), peak


def run_rank(rank, file, names):
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", DS_ACCELERATOR="cpu")
    dist.init_process_group("gloo", init_method=f"file://{file}", rank=rank, world_size=2)
    if any("ZeRO" in name for name in names):
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would need compiling.
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False, dist_init_required=False)
    for name in names:
        expected, plain_peak = train(JOBS[name])
        with safecheckpoint.fit(), safecheckpoint.report() as seen:
            moved, peak = train(JOBS[name])
        error = (moved - expected).norm() / expected.norm()
        assert error < (0.02 if "float16" in name else 1e-3), (name, error)
        engines = {row["engine"] for row in seen.rows} - {"safecheckpoint"}
        assert engines == {TILED, "an MLP in tiles"}, (name, str(seen))
        assert peak < 0.2 * plain_peak, (name, peak, plain_peak)
    dist.destroy_process_group()
    print("rank passed")


def run(folder, names):
    env = {"TORCH_EXTENSIONS_DIR": str(folder), "TRITON_CACHE_DIR": str(folder)}
    env["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    done = python(__file__, folder / "store", *names, timeout=600, env=env)
    assert done.stdout.count("rank passed") == 2


def test_with_torchs_wrappers(tmp_path):
    has_fsdp2 = hasattr(torch.cpu.Stream, "record_event")  # Else it needs a GPU.
    run(tmp_path, [name for name in JOBS if "DDP" in name or (name == "FSDP2" and has_fsdp2)])


@pytest.mark.needs("deepspeed")
def test_with_deepspeed(tmp_path):
    run(tmp_path, [name for name in JOBS if "ZeRO" in name])


if __name__ == "__main__":
    arguments = sys.argv[1], sys.argv[2:]
    torch.multiprocessing.start_processes(run_rank, arguments, 2, start_method="fork")
