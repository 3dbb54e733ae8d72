"""budget(): what is kept, and the sizes that it reads."""

import pytest
import torch
from helpers import Storages, bits, leaf, mlp, outcome, plain, recomputes
from torch import nn

from benchmarks.measure import tensor_memory
from safecheckpoint import budget, checkpoint, is_recomputing, report
from safecheckpoint._base.sizes import parse_size

UNIT = 64 * 64 * 4


def chain(x, sizes, log, storages):
    """Region i saves three storages, each of sizes[i] units, and can rebuild none of them."""

    def block(t, index):
        if is_recomputing():
            log.append(index)
        wide = storages.watch(t.repeat(sizes[index], 1))
        return storages.watch(wide.sin().exp() - 1).T.cos().sum() * 1e-6 + t

    for index in range(len(sizes)):
        x = checkpoint(block, x, index)
    return x.sum()


@pytest.mark.parametrize(
    ("units", "sizes", "recomputed"),
    [
        (0, [1] * 4, [3, 2, 1, 0]),
        (2, [1] * 4, [3, 2, 1, 0]),
        (3, [1] * 4, [2, 1, 0]),
        (8, [1] * 4, [1, 0]),
        (12, [1] * 4, []),
        (9, [1, 1, 1, 2], [1, 0]),
        (6, [1, 1, 5, 1], [2, 0]),  # one that cannot fit does not push the others out
    ],
)
def test_the_oldest_are_released(units, sizes, recomputed, no_gc):
    log, storages = [], Storages()
    with budget(units * UNIT):
        loss = chain(leaf(64, 64), sizes, log, storages)
    assert storages.alive() == 2 * (len(sizes) - len(recomputed))
    loss.backward()
    assert log == recomputed and storages.alive() == 0


@pytest.mark.parametrize("size", [3 * UNIT, 7 * UNIT, 20 * UNIT])
def test_what_is_kept_never_exceeds_it(size):
    """Changing shapes, nested regions, and several forwards before a backward."""
    net = mlp(64, dropout=0.2)

    def forwards(limit):
        losses = []

        def work():
            with budget(limit):
                for rows in (64, 16, 100, 32):
                    h = checkpoint(lambda t: checkpoint(net, net(t)).sin(), leaf(rows, 64))
                    losses.append(checkpoint(net, h).sum())

        return tensor_memory(work)[1]

    assert 0 < forwards(size) - forwards(0) <= size


def test_parameters_are_not_counted_and_finished_steps_make_room():
    net = nn.Linear(256, 256)
    with budget(256 * 4), report() as counted:
        for _ in range(3):
            checkpoint(net, leaf(1, 256)).sum().backward()
    assert recomputes(counted) == 0


def test_zero_holds_nothing_even_during_the_forward(no_gc):
    storages, alive = Storages(), []

    def block(t):
        for _ in range(3):
            t = storages.watch(t * 2).sin()
        alive.append(storages.alive())
        return t

    checkpoint(block, leaf())
    with budget(0):
        checkpoint(block, leaf())
    assert alive == [3, 0]


@pytest.mark.parametrize("size", [0, 1000, 2500, "1GiB"])
def test_results_are_the_same_at_every_size(size):
    def program(ckpt):
        nets, h = nn.ModuleList(mlp(dropout=0.5).append(nn.BatchNorm1d(8)) for _ in "abc"), leaf()
        with budget(size):
            for net in [*nets, *nets]:
                h = ckpt(net, h)
        h.square().sum().backward()
        return bits(nets)

    assert outcome(program, checkpoint) == outcome(program, plain)


def test_the_innermost_budget_decides_and_ends_with_its_block():
    with report() as counted:
        with budget("1g"):
            with budget(0):
                first = checkpoint(torch.exp, leaf())
            second = checkpoint(torch.exp, leaf())
        third = checkpoint(torch.exp, leaf())
    counts = []
    for out in (first, second, third):
        out.sum().backward()
        counts.append(recomputes(counted))
    assert counts == [1, 1, 2]


@pytest.mark.parametrize(
    ("size", "expected"),
    [("2GiB", 2**31), ("2 GB", 2 * 10**9), ("1.5g", 3 * 2**29), (" 512 mib ", 2**29),
     ("4Gi", 2**32), ("1kB", 1000), (".5T", 2**39), ("1024", 1024), ("1_000 bytes", 1000),
     ("1e9", 10**9), (0, 0), (4096, 4096), (2e9, 2 * 10**9)],
)  # fmt: skip
def test_sizes(size, expected):
    assert parse_size(size) == expected


@pytest.mark.parametrize(
    "size",
    ["", "GB", "-1g", "2 gigs", "1,5g", "50%", "2GiB; ls", "9" * 10**6, "1e999", "0.5", -1, 0.5,
     float("nan"), float("inf"), None, True, b"2g", [2]],
    ids=lambda size: repr(size)[:12],
)  # fmt: skip
def test_anything_else_is_refused(size):
    with pytest.raises((ValueError, TypeError), match="such as '2GiB'"):
        budget(size)
