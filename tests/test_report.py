"""report(): one row for each call site."""

import gc
import pickle
import random

import pytest
import torch
from helpers import leaf, rows
from torch import nn

from safecheckpoint import CheckpointWarning, budget, checkpoint, report


def test_the_table():
    norm = nn.Sequential(nn.BatchNorm1d(16), nn.Tanh())
    with report() as table, pytest.warns(CheckpointWarning):
        for _ in range(3):
            h = checkpoint(lambda t: (t * random.random()).sin().cos(), leaf(16, 16))
            h = checkpoint(norm, h)
            h = checkpoint(lambda t: t.mul_(2).exp(), h * 1)
            with budget("1MB"):
                h = checkpoint(torch.exp, h)
            h.sum().backward()
    drawn, normed, changed, fitted = rows(table)
    assert drawn["call site"].startswith("test_the_table.<locals>.<lambda> at test_report.py:")
    assert [row["calls"] for row in rows(table)] == ["3"] * 4
    assert [row["recomputed"] for row in rows(table)] == ["3", "3", "0", "0"]
    assert (drawn["released/call"], drawn["kept/call"], drawn["rewound"]) == (
        "2.0 KiB",
        "0 B",
        "random",
    )
    assert "BatchNorm1d.running_mean" in normed["rewound"]
    assert changed["kept/call"] == "1.0 KiB" and "input in place" in changed["kept because"]
    assert (fitted["kept/call"], fitted["kept because"]) == ("1.0 KiB", "within the budget")


def test_what_a_budget_releases_later_counts_as_released():
    with report() as table, budget(1024):
        h = leaf(16, 16)
        for _ in range(4):
            h = checkpoint(torch.tanh, h)
    assert (rows(table)[0]["released/call"], rows(table)[0]["kept/call"]) == ("768 B", "256 B")


def test_it_does_not_grow_with_the_steps():
    net = nn.BatchNorm1d(8)

    def size_after(steps):
        for _ in range(steps):
            checkpoint(net, leaf()).sum().backward()
        gc.collect()
        return len(pickle.dumps(vars(table)))

    with report() as table:
        assert abs(size_after(5) - size_after(200)) < 8


def test_reports_nest_and_end():
    with report() as outer:
        checkpoint(torch.exp, leaf())
        with report() as inner:
            checkpoint(torch.sin, leaf())
    checkpoint(torch.cos, leaf())
    assert (len(rows(outer)), len(rows(inner))) == (2, 1)


def test_names_stay_text():
    def block(t):
        return t.sin()

    block.__qualname__ = "{0}%s\x1b[2J\nnext"
    with report() as table:
        checkpoint(block, leaf())
    assert rows(table)[0]["call site"].startswith(r"{0}%s\x1b[2J\nnext at")
