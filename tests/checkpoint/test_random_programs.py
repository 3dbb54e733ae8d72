"""Seeded random programs, compared with plain autograd bit for bit."""

import collections
import contextlib
import functools
import queue
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    forget_sites,
    in_backward,
    leaf,
    loss_of,
    other_thread,
    outcome,
    plain,
    recomputes,
    stock,
)
from torch import nn
from torch.utils.checkpoint import set_checkpoint_early_stop

import safecheckpoint


class Drift(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(8))
        self.calls = 0

    def forward(self, t):
        self.calls += 1
        out = (t - self.mean) / self.calls
        self.mean.lerp_(t.detach().float().mean(0), 0.3)
        return out.tanh()


OPERATORS = [
    lambda t: F.dropout(t, 0.3),
    lambda t: (t * 2).relu_(),
    lambda t: (t + 1).mul_(0.5).sin(),
    lambda t: t * random.uniform(0.5, 1.5),
    lambda t: t.softmax(1) + t,
    lambda t: t.T.contiguous().T.cos(),
    lambda t: torch.where(t > 0, t, t.exp()),
    lambda t: F.rrelu(t.float(), training=True),
]


def build(choose, ckpt, modules, depth):
    steps = []
    for _ in range(choose.randint(1, 4)):
        if depth < 3 and choose.random() < 0.35:
            inner = build(choose, ckpt, modules, depth + 1)
            options = {"early_stop": choose.random() < 0.8}
            steps.append(lambda t, inner=inner, options=options: ckpt(inner, t, **options))
        else:
            steps.append(choose.choice([*modules, *OPERATORS]))
    has_skip = choose.random() < 0.3

    def block(t):
        h = t
        for step in steps:
            h = step(h)
        return h + t if has_skip else h

    return block


def run(number, ckpt):
    choose = random.Random(number)
    modules = nn.ModuleList(
        [
            nn.Linear(8, 8),
            nn.Linear(8, 8),
            nn.BatchNorm1d(8),
            nn.LayerNorm(8),
            nn.Dropout(),
            Drift(),
        ]
    )
    blocks = [build(choose, ckpt, modules, 0) for _ in range(3)]
    x, results = leaf(), []
    for _ in range(2):
        size = choose.choice([None, None, 0, 600, 2000])
        with (
            contextlib.nullcontext() if size is None else safecheckpoint.budget(size),
            torch.autocast("cpu", enabled=choose.random() < 0.2),
        ):
            h, losses = x, []
            for block in blocks:
                h = ckpt(block, h)
                losses.append(h.float().square().mean())
        if choose.random() < 0.3:
            modules.train(not modules.training)
        if choose.random() < 0.4:
            results += torch.autograd.grad(choose.choice(losses), x, retain_graph=True)
        if choose.random() < 0.4:
            choose.choice(losses).backward(retain_graph=True)
        sum(losses).backward()
        results.append(h)
    return results, x.grad, modules, modules[-1].calls


@pytest.mark.parametrize(
    "batch", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 6))]
)
def test_random_programs(batch):
    with safecheckpoint.report() as report:
        for number in range(batch * 40, batch * 40 + 40):
            expected = outcome(lambda ckpt: run(number, ckpt), plain)
            got = outcome(lambda ckpt: run(number, ckpt), safecheckpoint.checkpoint)
            assert got == expected, f"program {number}"
    assert recomputes(report) > 200


# ---------------------------------------------------------------- three ways: no harm


class SetUp(nn.Module):
    """Makes a table on its first call. The mark that says so may be out of reach."""

    def __init__(self, is_marked_in_reach):
        super().__init__()
        self.table, self.first = None, None if is_marked_in_reach else iter([True])

    def forward(self, t):
        if self.table is None if self.first is None else next(self.first, False):
            self.table = torch.linspace(1, 2, 8)
        return (t * self.table).sin()


class Paired(nn.Linear):
    """Its last save lies between a push and its pop."""

    def __init__(self):
        super().__init__(8, 8)
        self.scopes = []

    def forward(self, t):
        self.scopes.append(None)
        out = super().forward(t * len(self.scopes)).tanh()
        self.scopes.pop()
        return out


class Scaled(nn.Module):
    """Reads an attribute that the program may change between the passes."""

    gain = 1.0

    def forward(self, t):
        return (t * self.gain).sin()


class Interrupted(nn.Module):
    """In a recompute, lets an outsider deliver the mail that is waiting."""

    def __init__(self, deliver):
        super().__init__()
        self.deliver = deliver

    def forward(self, t):
        if in_backward():
            self.deliver()
        return t.cos()


UNUSED = [
    lambda: torch.empty(4, dtype=torch.uint4),
    lambda: torch.eye(2).to_sparse(),
    lambda: [torch.full((2,), torch.nan)],
    lambda: nn.ModuleList(nn.BatchNorm1d(2) for _ in range(42)),
]


def run_with_hazards(number, ckpt, outsider):
    choose, mail = random.Random(number), queue.SimpleQueue()

    def deliver():
        while not mail.empty():
            outsider(mail.get())

    # Half of the programs have only what torch's checkpoint can get right.
    is_gentle, scaled, paired = choose.random() < 0.5, Scaled(), Paired()
    model = nn.ModuleList([nn.Linear(8, 8), nn.Dropout(), scaled, Interrupted(deliver)])
    model += [SetUp(choose.random() < 0.5), SetUp(choose.random() < 0.5)]
    if not is_gentle:
        model += [paired, nn.BatchNorm1d(8), Drift()]
    layers, model.inbox, model.unused = list(model), [], choose.choice(UNUSED)()

    def region(depth):
        steps = [
            region(depth + 1) if depth < 2 and choose.random() < 0.2 else choose.choice(layers)
            for _ in range(choose.randint(1, 3))
        ]
        early_stop = choose.random() < 0.8

        def block(t):
            len(model)  # The whole model is in reach.
            for step in steps:
                t = step(t)
            return t

        def call(t):
            with set_checkpoint_early_stop(early_stop):
                return ckpt(block, t)

        return call

    regions, x = [region(0) for _ in range(2)], leaf()
    for step in range(3):
        loss = loss_of(regions[1](regions[0](x)))
        if choose.random() < 0.3:
            model.epoch = step
        if not is_gentle and choose.random() < 0.5:
            scaled.gain += 0.5
        if step:  # Set-up can fail a first attempt, after which every write is undone.
            mail.put(lambda: (model.inbox.append(step), setattr(model, "stop", step)))
        loss.backward()
        deliver()
    state = [module for module in layers if module.state_dict()]
    return x.grad, state, model.inbox, model.stop, getattr(model, "epoch", None), paired.scopes


def attempt(program, ckpt):
    """The outcome or None for an error, and whether we said anything."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            return outcome(program, ckpt), bool(caught)
        except Exception:
            return None, True


@pytest.mark.parametrize("batch", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
def test_what_is_right_on_torchs_checkpoint_is_right_on_ours(batch):
    """Where torch's is wrong, ours must be right or loud."""
    tally = collections.Counter()
    with other_thread() as outsider, safecheckpoint.report() as report:
        for number in range(batch * 100, batch * 100 + (100 if batch else 25)):
            program = functools.partial(run_with_hazards, number, outsider=outsider)
            expected = outcome(program, plain)
            forget_sites()
            if attempt(program, stock)[0] == expected:
                assert outcome(program, safecheckpoint.checkpoint) == expected, f"program {number}"
                tally["both"] += 1
            else:
                got, is_loud = attempt(program, safecheckpoint.checkpoint)
                assert got == expected or is_loud, f"program {number}"
                tally["only ours" if got == expected else "refused"] += 1
    assert (
        min(tally["both"], tally["only ours"]) > 3 * tally["refused"] and recomputes(report) > 100
    )
