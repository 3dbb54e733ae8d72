"""torch.compile around a checkpoint, and inside one."""

import functools

import pytest
import torch
import torch._dynamo
from helpers import assert_same, leaf, mlp, plain
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.checkpoint import checkpoint as stock
from torch.utils.checkpoint import checkpoint_sequential as stock_sequential

import safecheckpoint

# The compiler warns about its own internals, differently in each release.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")

keep_matmuls = functools.partial(
    safecheckpoint.create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]
)


def contexts():
    return keep_matmuls()


bound_early = functools.partial(stock, use_reentrant=False)
decorated = safecheckpoint.checkpoint(use_reentrant=False)(lambda net, x: net(x))
CALLS = {
    "ours": lambda net, x: safecheckpoint.checkpoint(net, x, determinism_check="exact"),
    "selective": lambda net, x: safecheckpoint.checkpoint(net, x, context_fn=keep_matmuls),
    "selective function": lambda net, x: safecheckpoint.checkpoint(net, x, context_fn=contexts),
    "decorated": decorated,
    "sequential": lambda net, x: safecheckpoint.checkpoint_sequential(net, 2, x),
    "reentrant": lambda net, x: safecheckpoint.reentrant.checkpoint(net, x),
    "patched": lambda net, x: stock(net, x, use_reentrant=True),
    "patched partial": lambda net, x: bound_early(net, x),
    "patched sequential": lambda net, x: stock_sequential(net, 2, x, use_reentrant=False),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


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


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("breaks", [False, True], ids=["one graph", "graph break"])
def test_a_compiled_block_inside_a_region(breaks, backend):
    def program(ckpt):
        net, x = mlp(dropout=0.5).append(torch.nn.BatchNorm1d(8)), leaf()

        def block(t):
            h = net(t)
            if breaks:
                torch._dynamo.graph_break()
            return h.sin()

        compiled = torch.compile(block, backend=backend)
        for step in range(3):
            with torch._dynamo.config.patch(error_on_recompile=step > 0):
                ckpt(compiled, x).sum().backward()
        torch._dynamo.reset()
        return x.grad, net

    assert_same(program)


@pytest.mark.parametrize("call", [safecheckpoint.checkpoint, safecheckpoint.reentrant.checkpoint])
def test_a_compiled_module_that_is_switched_to_eval(call):
    def program(ckpt):
        net, x = mlp().append(torch.nn.BatchNorm1d(8)), leaf()
        compiled = torch.compile(net, backend="aot_eager")
        loss = ckpt(compiled, x).square().sum()
        compiled.eval()
        loss.backward()
        torch._dynamo.reset()
        return x.grad, net

    assert_same(program, call)


def test_a_compiled_write_to_a_buffer_is_refused_only_if_differentiable():
    def program(ckpt, prepare=torch.Tensor.detach):
        x = leaf()

        def block(t):
            total.add_(prepare(t).sum(0))
            return t.sin()

        try:
            out = ckpt(torch.compile(block, backend="aot_eager"), x)
            (out.sum() + total.sum()).backward()
        finally:
            torch._dynamo.reset()
        return x.grad

    total = torch.zeros(8)
    assert_same(program, safecheckpoint.reentrant.checkpoint)
    with pytest.raises(safecheckpoint.CheckpointError, match="differentiable values into total"):
        program(safecheckpoint.reentrant.checkpoint, torch.cos)
    assert not total.requires_grad


def test_a_graph_break_inside_the_checkpoint_falls_back_to_our_engine(patched):
    def program(ckpt):
        net, x = torch.nn.BatchNorm1d(8), leaf()

        def block(t):
            torch._dynamo.graph_break()
            return net(t).sin()

        def step():
            ckpt(block, x, use_reentrant=False).sum().backward()

        (step if ckpt is plain else torch.compile(step, backend="eager"))()
        return x.grad, net

    assert_same(program, stock)


def test_make_fx_traces_through_torchs_checkpoint(patched):
    from torch.fx.experimental.proxy_tensor import make_fx

    def slope(t):
        return torch.autograd.grad(safecheckpoint.checkpoint(lambda u: u.exp().sin(), t).sum(), t)

    x = leaf()
    assert torch.equal(make_fx(slope, tracing_mode="fake")(leaf())(x)[0], slope(x)[0])
