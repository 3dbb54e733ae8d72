"""The head under DDP and FSDP. The truth is the same wrapping without it."""

import functools
import sys

import pytest
import torch
import torch.distributed as dist
from helpers import python
from tiles.language_model import REAL, TILED, Model, batch, flat_loss
from torch.distributed import fsdp
from torch.nn.parallel import DistributedDataParallel

import safecheckpoint


class WithLoss(Model):
    def forward(self, tokens, targets=None):
        logits = super().forward(tokens)
        return logits, None if targets is None else flat_loss(logits, targets)


def fsdp1(model, parts=()):
    policy = fsdp.wrap.CustomPolicy(lambda module: module in parts)
    return fsdp.FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=torch.device("cpu"), use_orig_params=True
    )


def fsdp2(model, parts=()):
    for part in (*parts, model):
        fsdp.fully_shard(part, mesh=dist.init_device_mesh("cpu", (2,)), reshard_after_forward=True)
    return model


def with_parts(wrap):
    return lambda model: wrap(model, [*model.layers, model.head])


WAYS = [
    (DistributedDataParallel, TILED),
    (functools.partial(DistributedDataParallel, find_unused_parameters=True), TILED),
    (functools.partial(DistributedDataParallel, static_graph=True), TILED),
    (fsdp1, TILED),
    (with_parts(fsdp1), TILED),
]
if hasattr(torch.cpu.Stream, "record_event"):  # Else FSDP2 needs a GPU.
    WAYS += [(fsdp2, TILED), (with_parts(fsdp2), TILED)]


def train(wrap, has_head, loss):
    torch.manual_seed(0)
    model = WithLoss()
    if has_head:
        safecheckpoint.apply(model, head=True)
    model = wrap(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    torch.manual_seed(dist.get_rank())
    for _ in range(2):
        tokens, targets = batch()
        logits, value = model(tokens, targets if loss == "inside" else None)
        if loss != "inside":
            value = flat_loss(logits if loss == "outside" else logits.cumsum(-1), targets)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
    return [getattr(each, "to_local", each.detach)() for each in model.parameters()]


def run_rank(rank, file):
    dist.init_process_group("gloo", init_method=f"file://{file}", rank=rank, world_size=2)
    for wrap, engine in WAYS:
        for loss in ("inside", "outside", "real"):
            with safecheckpoint.report() as seen:
                ours = train(wrap, True, loss)
            torch.testing.assert_close(ours, train(wrap, False, loss))
            engines = {row["engine"] for row in seen.rows}
            assert (REAL in engines) == (engine == REAL or loss == "real"), (wrap, loss, seen)
    dist.destroy_process_group()
    print("ok")


@pytest.mark.slow
def test_the_weights_after_two_steps(tmp_path):
    assert python(__file__, tmp_path / "store", timeout=240).stdout.count("ok") == 2


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run_rank, (sys.argv[1],), 2, start_method="fork")
