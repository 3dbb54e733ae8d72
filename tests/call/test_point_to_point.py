"""Sends and receives inside a region, on two gloo ranks whose groups do not count them.

NCCL's do not. A ring exchange then seemed not to communicate, so a rank with a budget kept its
region, and the other rank's recompute waited for it for ever.
"""

import datetime
import os
import sys
import tempfile

import pytest
import torch
import torch.distributed as dist
from helpers import leaf, outcome, plain, python, recomputes

import safecheckpoint
from safecheckpoint._torch.distributed import collectives_started


def blocking(mine, theirs, peer, any_source=False):
    for turn in (0, 1):
        if turn == peer:
            dist.send(mine, peer)
        else:
            assert dist.recv(theirs, None if any_source else peer) == peer


def from_any_source(mine, theirs, peer):
    blocking(mine, theirs, peer, any_source=True)


def overlapped(mine, theirs, peer):
    for work in [dist.isend(mine, peer), dist.irecv(theirs, peer)]:
        work.wait()


def batched(mine, theirs, peer):
    pair = [dist.P2POp(dist.isend, mine, peer), dist.P2POp(dist.irecv, theirs, peer)]
    for work in dist.batch_isend_irecv(pair):
        work.wait()


def in_inference_mode(mine, theirs, peer):
    with torch.inference_mode():
        overlapped(mine, theirs, peer)


def functional(mine, theirs, peer):
    """These are the calls that the compiler emits. They reach the group from C++."""
    operators, group = torch.ops._c10d_functional, dist.group.WORLD.group_name
    for each in [operators.isend(mine, peer, 0, group), operators.irecv(theirs, peer, 0, group)]:
        operators.wait_tensor(each)


def ring(exchange):
    rank = dist.get_rank()

    def block(t):
        theirs = torch.empty_like(t)
        exchange(t.detach() + rank, theirs, 1 - rank)
        return (t * theirs).sin()

    def program(ckpt):
        x = leaf()
        with safecheckpoint.budget(["1GiB", 1][rank]):
            ckpt(block, ckpt(block, ckpt(torch.tanh, x))).sum().backward()
        return x.grad

    with safecheckpoint.report() as report:
        assert outcome(program, safecheckpoint.checkpoint) == outcome(program, plain)
    assert recomputes(report) == [2, 3][rank]  # The region that exchanges nothing may be kept.
    before = collectives_started()
    exchange(torch.ones(1), torch.ones(1), 1 - rank)
    assert collectives_started() == before + 2


def work(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=rank)
    dist.ProcessGroup._get_sequence_number_for_group = lambda group: 0
    exchanges = [blocking, from_any_source, overlapped, batched, in_inference_mode]
    exchanges.append(torch.compile(overlapped, backend="aot_eager"))
    if hasattr(torch.ops._c10d_functional, "isend"):
        exchanges.append(functional)
    for exchange in exchanges:
        ring(exchange)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.slow
def test_a_ring_exchange_with_a_budget_on_one_rank():
    python(__file__, timeout=240)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work, (f"{folder}/store",), nprocs=2)
