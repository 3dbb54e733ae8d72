"""A region that the compiler cannot have runs on our engine."""

import contextlib
import functools

import pytest
import torch
import torch._dynamo
from compiling import BACKENDS
from helpers import Storages, assert_same, leaf, mlp, plain
from torch import nn
from torch.overrides import TorchFunctionMode

import safecheckpoint
from safecheckpoint import CheckpointWarning


def compiled(ckpt, function, backend="aot_eager", **options):
    """The truth is not compiled."""
    return function if ckpt is plain else torch.compile(function, backend=backend, **options)


class Branching(nn.BatchNorm1d):
    def forward(self, t):
        h = super().forward(t)
        return h.sin() if h.isfinite().all() else h


class Counting(nn.Linear):
    steps = 0

    def forward(self, t):
        self.steps += 1
        return (super().forward(t) * self.steps).sin()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "make", [lambda: Branching(8), lambda: Counting(8, 8)], ids=["if", "write"]
)
def test_a_graph_break_in_the_region(make, backend, ours):
    """Imported, such a region used to get torch's engine, and repeat its side effects."""

    def program(ckpt):
        layers, x = nn.ModuleList([make(), make()]), leaf()

        def model(h):
            for layer in layers:
                h = ckpt(lambda t: layer(t), h)
            return h

        compiled(ckpt, model, backend)(x).sum().backward()
        return x.grad, layers

    assert_same(program, ours)


@pytest.mark.parametrize("nested_breaks", [False, True])
def test_a_region_with_a_graph_break_releases_its_memory(nested_breaks, ours):
    if nested_breaks and not hasattr(torch._dynamo, "disable_nested_graph_breaks"):
        pytest.skip("this torch cannot resume inside a call")
    net, storages, x = mlp(), Storages(), leaf()
    watch = torch.compiler.disable(storages.watch)
    model = torch.compile(lambda t: ours(lambda u: watch(net(u)).sin(), t * 2), backend="aot_eager")
    config = {"nested_graph_breaks": True} if nested_breaks else {}
    with torch._dynamo.config.patch(config), safecheckpoint.report() as seen:
        loss = model(x).sum()
    assert (len(storages), storages.alive()) == (1, 0)
    assert [row["engine"] for row in seen.rows] == ["safecheckpoint"]
    assert torch.equal(*(torch.autograd.grad(y, x)[0] for y in (loss, net(x * 2).sin().sum())))


PHASES = []


@contextlib.contextmanager
def phase(name):
    PHASES.append(name)
    yield


def phases():
    return phase("forward"), phase("recompute")


class Owner:
    def phases(self):
        return phases()


@pytest.mark.parametrize(
    "context_fn",
    [phases, functools.partial(phases), Owner().phases, None],
    ids=["function", "partial", "method", "traced"],
)
def test_ordinary_contexts_are_entered_in_every_step(context_fn, ours):
    """The compiler refuses all contexts but dispatch modes."""

    def program(ckpt):
        net, x = mlp(), leaf()
        model = compiled(ckpt, lambda t: ckpt(net, t, context_fn=context_fn or (lambda: phases())))
        for _ in range(2):
            model(x).sum().backward()
        return x.grad, net

    PHASES.clear()
    assert_same(program, ours)
    assert PHASES == ["forward", "recompute"] * 2


def test_ordinary_contexts_under_fullgraph_name_the_way_out(ours):
    model = compiled(ours, lambda t: ours(torch.sin, t, context_fn=phases), fullgraph=True)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="drop context_fn"):
        model(leaf())


class Shifted(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return result + 1 if function is torch.neg else result


def test_a_function_mode_reaches_the_regions_operators(ours):
    """Dynamo showed the mode only the call as a whole, so the region ran without it."""

    def program(ckpt, **options):
        x = leaf()
        model = compiled(ckpt, lambda t: ckpt(lambda u: torch.neg(u).sin(), t), **options)
        with Shifted():
            out = model(x)
        out.sum().backward()
        return x.grad

    assert_same(program, ours)
    torch._dynamo.reset()
    with pytest.warns(CheckpointWarning, match="function mode Shifted"):
        program(ours, fullgraph=True)


def test_a_backend_that_compiles_nothing(ours):
    """Its graph used to run torch's checkpoint in each step."""

    def program(ckpt):
        net, x = mlp(dropout=0.5).append(nn.BatchNorm1d(8)), leaf()
        compiled(ckpt, lambda t: ckpt(net, t).sin(), "eager", fullgraph=True)(x).sum().backward()
        return x.grad, net

    assert_same(program, ours)


def test_the_report_names_the_line_that_went_to_the_compiler(ours):
    net = mlp()

    def model(t):
        return ours(net, t)

    with safecheckpoint.report() as seen:
        compiled(ours, model)(leaf()).sum().backward()
    line = model.__code__.co_firstlineno + 1
    assert str(seen).startswith(f"Sequential at test_tracing.py:{line} went to the compiler: ")
