"""A compiled region reads a tensor that its graph writes. The truth is the eager, plain call."""

import textwrap

import pytest
import torch
import torch.nn.functional as F
from compiling import BACKENDS, torchs
from helpers import leaf, plain, run_code, seed
from torch import nn

import safecheckpoint
from safecheckpoint import CheckpointWarning
from safecheckpoint._torch import RELEASE, partitioner


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.register_buffer("state", torch.randn(8))
        self.register_buffer("table", torch.randn(4, 8))
        self.norm = nn.BatchNorm1d(8)

    def centred(self, t):
        return (self(t) - self.state).sin()

    @torch.no_grad()
    def update(self, h):
        self.state.lerp_(h.mean(0), 0.5)


def written_in_the_region(ckpt, net, x):
    def block(t):
        out = net.centred(t)
        net.update(out)
        return out

    return ckpt(block, x)


def written_before_the_region(ckpt, net, x):
    net.update(x)
    return ckpt(net.centred, x)


def written_after_the_region(ckpt, net, x):
    out = ckpt(net.centred, x)
    net.update(out)
    return out


def written_by_each_of_two_regions(ckpt, net, x):
    return written_in_the_region(ckpt, net, written_in_the_region(ckpt, net, x))


def written_in_a_nested_region(ckpt, net, x):
    return ckpt(lambda t: written_in_the_region(ckpt, net, t).cos(), x)


def given_new_memory(ckpt, net, x):
    out = ckpt(net.centred, x)
    net.state.data = net.state + 1
    return out


def read_through_a_view(ckpt, net, x):
    out = ckpt(lambda t, column: (net(t) - column.repeat(2)).sin(), x, net.table[:, 1])
    net.table.add_(1)
    return out


def power_iteration(ckpt, net, x):
    def block(t):
        with torch.no_grad():
            right = F.normalize(net.weight.T @ net.state, dim=0)
            net.state.copy_(F.normalize(net.weight @ right, dim=0))
        return F.linear(t, net.weight / (net.state.clone() @ net.weight @ right)).tanh()

    return ckpt(block, x)


def batch_norm(ckpt, net, x):
    return ckpt(lambda t: net.norm(net(t)).tanh(), x)


def train(forward, ckpt, compile=lambda function: function):
    """Two forwards come before the backward, so each must have saved a copy of its own."""
    seed()
    net, inputs = Layer(), [leaf(), leaf()]
    model = compile(lambda t: forward(ckpt, net, t))
    sum(model(x * 1).square().sum() for x in inputs).backward()
    return [x.grad for x in inputs], net.weight.grad, dict(net.named_buffers())


def on(backend):
    return lambda function: torch.compile(function, backend=backend, fullgraph=True)


def assert_compiled_as_plain(forward, ckpt, backend):
    with safecheckpoint.report() as seen:
        found = train(forward, ckpt, on(backend))
    torch.testing.assert_close(found, train(forward, plain), atol=1e-4, rtol=1e-4)
    assert {row["engine"] for row in seen.rows} == {"the compiler"}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "forward",
    [
        written_in_the_region,
        written_before_the_region,
        written_after_the_region,
        written_by_each_of_two_regions,
        written_in_a_nested_region,
        given_new_memory,
        read_through_a_view,
        power_iteration,
        batch_norm,
    ],
)
def test_the_backward_gets_the_value_that_the_forward_read(forward, backend, ours):
    """It used to recompute from the new value, and gave wrong gradients in silence."""
    assert_compiled_as_plain(forward, ours, backend)


@pytest.mark.skipif(RELEASE < (2, 9), reason="autograd's version check reports it instead")
@pytest.mark.parametrize("backend", BACKENDS)
def test_an_input_that_needs_a_gradient_is_changed_in_place(backend, ours):
    def forward(ckpt, net, x):
        return ckpt(lambda t: net(F.leaky_relu_(t)).tanh(), x)

    assert_compiled_as_plain(forward, ours, backend)


def test_other_graphs_are_left_to_torch():
    """The truth here is what torch did before, right or wrong."""

    def with_torchs():
        torch._dynamo.reset()
        net, x = (seed(), Layer())[1], leaf()
        on("aot_eager")(lambda t: written_after_the_region(torchs, net, t))(x).sum().backward()
        return x.grad

    before = with_torchs()
    assert_compiled_as_plain(written_after_the_region, safecheckpoint.checkpoint, "aot_eager")
    assert torch.equal(with_torchs(), before)


def test_an_unknown_partitioner_is_one_warning(ours, monkeypatch):
    def forward(ckpt, net, x):
        return ckpt(net.centred, x)

    monkeypatch.setattr(partitioner, "_SPLIT", "_renamed")
    with pytest.warns(CheckpointWarning, match="guarantees are torch's") as caught:
        for _ in range(2):
            torch._dynamo.reset()
            assert_compiled_as_plain(forward, ours, "aot_eager")
    assert sum(warning.category is CheckpointWarning for warning in caught) == 1


CACHED = """
    import torch, safecheckpoint
    from compiling import torchs
    from torch._dynamo.utils import counters

    def step(ckpt, compile):
        torch._dynamo.reset()
        counters.clear()
        x, centre = torch.linspace(0, 1, 8).requires_grad_(), torch.ones(8)
        def block(t):
            out = (t - centre).sin()
            centre.add_(1)
            return out
        compile(lambda t: ckpt(block, t))(x).sum().backward()
        return x.grad, counters["aot_autograd"]["autograd_cache_hit"]

    expected, _ = step(lambda block, t: block(t), lambda function: function)
    step(torchs, torch.compile)
    _, torchs_hits = step(torchs, torch.compile)
    for patch, ckpt in ((safecheckpoint.unpatch, safecheckpoint.checkpoint),
                        (safecheckpoint.patch, torchs)):
        patch()
        for _ in range(2):
            gradient, hits = step(ckpt, torch.compile)
            torch.testing.assert_close(gradient, expected)
        assert hits == torchs_hits
"""


@pytest.mark.slow
def test_a_cache_that_torch_has_warmed(tmp_path):
    """Inductor would reuse torch's graph, which is wrong. Our own graph must be cached as well."""
    env = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    run_code("import compiling\n" + textwrap.dedent(CACHED), env=env, timeout=600)
