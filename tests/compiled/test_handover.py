"""Each form of the call reaches the tracer, and costs what torch's checkpoint costs there."""

import functools

import pytest
import torch
import torch._dynamo
from compiling import saved_bytes, torchs
from helpers import leaf, mlp, plain
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.checkpoint import checkpoint as stock
from torch.utils.checkpoint import checkpoint_sequential as stock_sequential

import safecheckpoint

keep_matmuls = functools.partial(
    safecheckpoint.create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]
)


def contexts():
    return keep_matmuls()


bound_early = functools.partial(stock, use_reentrant=False)
decorated = safecheckpoint.checkpoint(use_reentrant=False)(lambda net, x: net(x))
with_debug = safecheckpoint.checkpoint()(lambda net, debug: net(debug))
CALLS = {
    "ours": lambda net, x: safecheckpoint.checkpoint(net, x, determinism_check="exact"),
    "selective": lambda net, x: safecheckpoint.checkpoint(net, x, context_fn=keep_matmuls),
    "selective function": lambda net, x: safecheckpoint.checkpoint(net, x, context_fn=contexts),
    "decorated": decorated,
    "decorated module": lambda net, x: safecheckpoint.checkpoint()(net)(x),
    "keyword named like an option": lambda net, x: with_debug(net, debug=x),
    "sequential": lambda net, x: safecheckpoint.checkpoint_sequential(net, 2, x),
    "reentrant": lambda net, x: safecheckpoint.reentrant.checkpoint(net, x),
    "patched": lambda net, x: stock(net, x, use_reentrant=True),
    "patched partial": lambda net, x: bound_early(net, x),
    "patched sequential": lambda net, x: stock_sequential(net, 2, x, use_reentrant=False),
}


def compile_and_count(function, **options):
    """Return the compiled function, and the number of tanh in each graph that it compiles."""
    counts = []

    def note(graph, _inputs):
        counts.append(sum(node.target is torch.ops.aten.tanh.default for node in graph.graph.nodes))
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=note, partition_fn=min_cut_rematerialization_partition)
    return torch.compile(function, backend=backend, **options), counts


@pytest.mark.parametrize("with_patch", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_fullgraph_recomputes_and_compiles_once(name, with_patch, request):
    if with_patch or name.startswith("patched"):
        request.getfixturevalue("patched")
    net, call = mlp(), CALLS[name]
    compiled, counts = compile_and_count(lambda t: call(net, t).sum(), fullgraph=True)
    for _ in range(3):
        x = leaf()
        expected = torch.autograd.grad(net(x).sum(), [x, *net.parameters()])
        torch.testing.assert_close(
            torch.autograd.grad(compiled(x), [x, *net.parameters()]), expected
        )
    forward, backward = counts
    assert forward == 2 and backward >= 1


@pytest.mark.slow
def test_the_same_graphs_and_saved_bytes_as_with_torchs(ours):
    def measure(ckpt):
        torch._dynamo.reset()
        nets = mlp(dropout=0.5), mlp().append(torch.nn.BatchNorm1d(8))
        model, graphs = compile_and_count(lambda t: ckpt(nets[1], ckpt(nets[0], t)).sin())
        return [saved_bytes(model, leaf(rows, 8)) for rows in (64, 64, 32, 16)], graphs

    with_ours = measure(ours)
    safecheckpoint.unpatch()
    assert with_ours == measure(torchs)
    assert with_ours[0][0] < measure(plain)[0][0]


def test_blocks_that_apply_has_checkpointed():
    net, x = torch.nn.Sequential(mlp(), mlp()), leaf()
    expected = torch.autograd.grad(net(x).sum(), [x, *net.parameters()])
    handle = safecheckpoint.apply(net)
    compiled, counts = compile_and_count(net, fullgraph=True)
    for _ in range(2):
        found = torch.autograd.grad(compiled(x).sum(), [x, *net.parameters()])
        torch.testing.assert_close(found, expected)
    assert len(counts) == 2 and counts[1] > 0
    handle.remove()
    compiled(x).sum().backward()
    assert counts[2:] == [4, 0]


def test_export_goes_through(ours):
    class Model(torch.nn.Linear):
        def forward(self, t):
            return ours(super().forward, t).sin()

    model, x = Model(8, 8), leaf()
    assert torch.equal(torch.export.export(model, (x,), strict=False).module()(x), model(x))


@pytest.mark.parametrize("with_patch", [False, True])
def test_make_fx_traces_through_torchs_checkpoint(with_patch, request):
    from torch.fx.experimental.proxy_tensor import make_fx

    if with_patch:
        request.getfixturevalue("patched")

    def slope(t):
        return torch.autograd.grad(safecheckpoint.checkpoint(lambda u: u.exp().sin(), t).sum(), t)

    x = leaf()
    with safecheckpoint.report() as seen:
        traced = make_fx(slope, tracing_mode="fake")(leaf())
    assert torch.equal(traced(x)[0], slope(x)[0])
    assert [(row["engine"], row["calls"]) for row in seen.rows] == [("torch", 1)]
