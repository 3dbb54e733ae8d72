"""Compiled code inside a region."""

import pytest
import torch
import torch._dynamo
from compiling import BACKENDS
from helpers import assert_same, leaf, mlp, run_code

import safecheckpoint
from safecheckpoint._torch.graph_cache import CAN_FIX_ORDER

needs_the_switch = pytest.mark.skipif(
    not CAN_FIX_ORDER, reason="this torch's order cannot be fixed"
)


@pytest.mark.parametrize("backend", BACKENDS)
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
    with pytest.raises(safecheckpoint.CheckpointError, match="values into the tensor 'total'"):
        program(safecheckpoint.reentrant.checkpoint, torch.cos)
    assert not total.requires_grad


SECOND_GRAPH = """
    import torch, safecheckpoint
    from helpers import assert_same, leaf

    class Block(torch.nn.Linear):
        def forward(self, t):
            return super().forward(t.reshape(-1, 4)).tanh().mean(0) * t.sin().sum(0)

    def program(ckpt):
        torch._dynamo.reset()
        net, a, b = Block(4, 4), leaf(3, 4), leaf(5, 4)
        block = torch.compile(net, backend="aot_eager")
        ({}).sum().backward()
        return a.grad, b.grad, net

    assert_same(program)
"""


# The order is fixed once for the whole process, so each case needs a process of its own.
@needs_the_switch
@pytest.mark.slow
@pytest.mark.parametrize(
    "forward",
    [
        "ckpt(block, a) + ckpt(block, b)",
        "ckpt(lambda: block(a) + block(b))",
        "ckpt(block, a) + block(b)",
        "block(a) + ckpt(block, a) + block(b)",
    ],
)
def test_a_block_that_gains_a_second_graph(forward):
    """The recompute used to take the newer graph, which saves other tensors."""
    run_code(SECOND_GRAPH.replace("{}", forward))


@needs_the_switch
@pytest.mark.slow
def test_the_order_stays_torchs_until_a_region_runs_compiled_code():
    output = run_code("""
        import torch
        from safecheckpoint import checkpoint

        def graph_used():
            torch._dynamo.reset()
            graphs = iter(["oldest", "newest"])
            def backend(graph, inputs):
                name = next(graphs)
                return lambda *args: used.append(name) or graph(*args)
            used, block = [], torch.compile(lambda t: t.sin(), backend=backend)
            for size in (3, 5, 3):
                block(torch.ones(size))
            return used[-1]

        x = torch.ones(3, requires_grad=True)
        print(graph_used())
        checkpoint(torch.sin, x).sum().backward()
        print(graph_used())
        checkpoint(torch.compile(lambda t: t.cos(), backend="eager"), x).sum().backward()
        print(graph_used())
    """)
    assert output.split() == ["newest", "newest", "oldest"]
