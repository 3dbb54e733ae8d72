"""Requests are flat where promised, and always equal to plain nesting."""

import inspect
import random
import threading

import pytest
import torch
from helpers import bits, leaf, run_code, seed

from safecheckpoint import checkpoint
from safecheckpoint.reentrant._executor import loop
from tests.reentrant.nesting import nest, nest_plainly, recurse


def stack_depth():
    return len(inspect.stack(0))


FLAT_SHAPES = {
    "bare": lambda w, apply: lambda inner, t: inner(t),
    "operators around": lambda w, apply: lambda inner, t: inner(t.sin() * 2).cos().exp(),
    "skip": lambda w, apply: lambda inner, t: inner(t).tanh() + t,
    "weight before": lambda w, apply: lambda inner, t: inner((t * w).tanh()).sin(),
    "weight after": lambda w, apply: lambda inner, t: (inner(t.sin()) * w).tanh(),
    "skip and weight": lambda w, apply: lambda inner, t: inner(t) * w + t * w,
    "chain": lambda w, apply: lambda inner, t: apply(torch.sin, inner(apply(torch.cos, t)) * 2),
    "siblings": lambda w, apply: (
        lambda inner, t: apply(torch.sin, t * w) + inner(t * 2).cos() + apply(torch.cos, t)
    ),
    "siblings with skips": lambda w, apply: (
        lambda inner, t: (apply(torch.sin, t) + t) * (inner(t) + t)
    ),
}
NESTED_SHAPES = {
    "weight on both sides": lambda w, apply: lambda inner, t: inner(t * w) * w,
    "skip from the middle": lambda w, apply: lambda inner, t: (lambda h: inner(h) + h)(t.sin()),
}


@pytest.mark.parametrize("accumulates", [True, False], ids=["backward", "grad"])
@pytest.mark.parametrize("name", [*FLAT_SHAPES, *NESTED_SHAPES])
def test_shapes(name, accumulates):
    def run(apply):
        seed()
        x, w, places = leaf(3), leaf(3), []
        shape = {**FLAT_SHAPES, **NESTED_SHAPES}[name](w, apply)

        def note(level):
            places.append((stack_depth(), threading.get_ident()))

        recurse(apply, shape, 12, x, note, accumulates).sum().backward()
        return bits([x.grad, w.grad]), places

    (expected, _), (got, places) = run(nest_plainly), run(nest)
    assert got == expected and len(places) == 12
    assert len(set(places)) == 1 or name in NESTED_SHAPES


@pytest.mark.slow
def test_20000_siblings():
    """The timeout is the check: quadratic work would take many minutes."""
    assert (
        run_code("""
        import torch
        from tests.reentrant.nesting import nest
        x = torch.ones(1, requires_grad=True)
        def body(t):
            return torch.stack([nest(torch.neg, t * 2) for _ in range(20_000)]).sum()
        body.shortcut = torch.sum
        nest(body, x).backward()
        print(x.grad.item())
        """)
        == "-40000.0"
    )


def test_nested_work_finishes_before_a_sibling_starts():
    def run(apply):
        order = []

        def shape(inner, t):
            return inner(t) + inner(t * 2)

        recurse(apply, shape, 4, leaf(1), order.append).backward()
        return order

    assert run(nest) == run(nest_plainly) == [1, 2, 3, 4, 4, 3, 4, 4, 2, 3, 4, 4, 3, 4, 4]


class Graphs:
    """Builds one random graph, with either kind of Function, and logs what its hooks see."""

    def __init__(self, number, apply):
        self.number, self.apply, self.log, self.escaped = number, apply, {}, []
        self.weights = [leaf(3) for _ in range(3)]
        if number % 3 == 0:
            self.weights[0].register_hook(self.hook("weight"))

    def hook(self, name):
        def record(gradient):
            if gradient is not None:
                self.log.setdefault(name, []).append(bits(gradient))
                return gradient * 0.5

        return record

    def body(self, key, depth):
        def run(*inputs):
            choose, values = random.Random(key), list(inputs)
            for step in range(choose.randint(1, 6)):
                name = f"{key}/{step}"
                values.append(self.operator(choose, name, depth, values))
                roll = choose.random()
                if roll < 0.15 and values[-1].requires_grad:
                    values[-1].register_hook(self.hook(name))
                elif roll < 0.25 and values[-1].requires_grad:
                    values[-1].retain_grad()
                    self.escaped.append(values[-1])
            return values[-1] + values[-2] if choose.random() < 0.4 else values[-1] * 1

        run.accumulates = random.Random(key).random() < 0.6
        return run

    def operator(self, choose, name, depth, values):
        a = values[-1] if choose.random() < 0.6 else choose.choice(values)
        b, weight, roll = choose.choice(values), choose.choice(self.weights), choose.random()
        if roll < 0.3 and depth < 3:
            return self.apply(
                self.body(name, depth + 1), *choose.choice([(a,), (a, b), (a, weight)])
            )
        if roll < 0.37:
            return self.apply(lambda t, u: (t.sin(), u * t), a, b)[choose.randint(0, 1)]
        if roll < 0.42:
            return nest_plainly(torch.cos, a)
        if roll < 0.46:
            return checkpoint(lambda t: t.sin() * weight, a)
        if roll < 0.5:
            out = self.apply(torch.tanh, a)
            if out.requires_grad and a.is_leaf:
                (slope,) = torch.autograd.grad(out.sum(), a, retain_graph=True)
                self.log.setdefault(name, []).append(bits(slope))
            return out
        return choose.choice([a.sin, lambda: a * b, lambda: a * weight, lambda: (a * 2).add_(b)])()

    def run(self):
        x = leaf(3)
        self.apply(self.body(str(self.number), 0), x).sum().backward()
        return x.grad, [w.grad for w in self.weights], [t.grad for t in self.escaped], self.log


@pytest.mark.parametrize(
    "batch", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))]
)
def test_random_graphs_equal_plain_nesting(batch, monkeypatch):
    plans, make_plan = [], loop.make_plan
    monkeypatch.setattr(loop, "make_plan", lambda r: plans.append(make_plan(r)) or plans[-1])
    for number in range(batch * 250, batch * 250 + 250):
        seed(number)
        expected = bits(Graphs(number, nest_plainly).run())
        seed(number)
        assert bits(Graphs(number, nest).run()) == expected, f"graph {number}"
    assert sum(plan is not None for plan in plans) > 100
