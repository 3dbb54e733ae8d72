"""What a module writes is written once, and the recompute sees what the forward saw."""

import contextlib
import functools
import types

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, leaf, mlp, needs_torchscript
from torch import nn

from safecheckpoint import checkpoint, is_recomputing


class Stateful(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.update = update
        self.register_buffer("level", torch.ones(8))
        self.register_buffer("spare", torch.zeros(8))
        self.steps, self.history, self.scales = 1, [], {"a": 1.0}
        self.stats = types.SimpleNamespace(calls=1)
        self.carry = (torch.zeros(8), torch.zeros(8))

    def forward(self, t):
        scale = self.steps + len(self.history) + sum(self.scales.values()) + self.stats.calls
        out = ((t + self.level + self.carry[1] + getattr(self, "made", 0)) * scale).sin()
        self.update(self, out)
        return out.tanh()


def swap_buffers(module, h):
    module.level.data, module.spare.data = module.spare.data, module.level.data
    module.level.add_(h.detach().mean(0))


UPDATES = {
    "buffer in place": lambda m, h: m.level.add_(h.detach().mean(0)),
    "buffer through data": lambda m, h: m.level.data.mul_(0.5),
    "buffer data assigned": lambda m, h: setattr(m.level, "data", m.level * 0.5),
    "buffers swapped": swap_buffers,
    "buffer rebound": lambda m, h: setattr(m, "level", m.level + h.mean(0)),
    "counter": lambda m, h: setattr(m, "steps", m.steps + 1),
    "list": lambda m, h: m.history.append(h.detach()),
    "dict": lambda m, h: m.scales.update({len(m.scales): 0.5}),
    "object": lambda m, h: setattr(m.stats, "calls", m.stats.calls + 1),
    "tuple with a graph": lambda m, h: setattr(m, "carry", (h, h.mean(0))),
    "new attribute": lambda m, h: setattr(m, "made", getattr(m, "made", 0) + 1),
}


@pytest.mark.parametrize("update", UPDATES)
def test_state_that_a_module_writes(update):
    def program(ckpt):
        module, x = Stateful(UPDATES[update]), leaf()
        history = module.history
        ckpt(module, ckpt(module, ckpt(module, ckpt(module, x)))).sum().backward()
        assert module.history is history
        names = ("steps", "history", "scales", "carry", "made")
        return x.grad, module, module.stats.calls, [getattr(module, n, None) for n in names]

    assert_same(program)


@pytest.mark.parametrize("calls", [3, 4])
def test_a_square_buffer_that_is_transposed_in_place(calls):
    """Only its strides change, and those were not put back."""

    def program(ckpt):
        module, h = nn.Module(), (x := leaf(8, 8))
        module.register_buffer("mix", torch.randn(8, 8))
        for _ in range(calls):
            h = ckpt(lambda t: (t + module.mix.t_()).sin(), h)
        h.sum().backward()
        return x.grad, module

    assert_same(program)


def test_blocks_with_the_same_names_and_other_kinds_of_values():
    """Their records share one list of names, which the block that holds a list must not shorten."""

    class Counting(nn.Module):
        def __init__(self, seen):
            super().__init__()
            self.seen = seen

        def forward(self, t):
            self.seen += self.seen
            return (t * (self.seen if isinstance(self.seen, int) else len(self.seen))).sin()

    def program(ckpt):
        blocks, x = [Counting(1), Counting([1]), Counting(1)], leaf()
        functools.reduce(lambda h, block: ckpt(block, h), blocks, x).sum().backward()
        return x.grad, [block.seen for block in blocks]

    assert_same(program)


NORMS = {
    "batch": lambda: nn.BatchNorm1d(8),
    "cumulative": lambda: nn.BatchNorm1d(8, momentum=None),
    "spectral": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
    "old spectral": lambda: nn.utils.spectral_norm(nn.Linear(8, 8)),
}
WAYS_TO_REACH = {
    "module": lambda net: net,
    "method": lambda net: net.forward,
    "closure": lambda net: lambda t: net(t),
    "partial": lambda net: functools.partial(lambda m, t: m(t), net),
    "default": lambda net: lambda t, m=net: m(t),
    "list": lambda net: (lambda nets: lambda t: nets["all"][0](t))({"all": [net]}),
    "object": lambda net: (lambda box: lambda t: box.net(t))(types.SimpleNamespace(net=net)),
    "global": lambda net: eval("lambda t: model(t)", {"model": net}),
    "decorated": lambda net: torch.enable_grad()(lambda t: net(t)),
}


@pytest.mark.parametrize("way", WAYS_TO_REACH)
@pytest.mark.parametrize("norm", NORMS)
def test_statistics_are_updated_once(norm, way):
    def program(ckpt):
        net, x = nn.Sequential(NORMS[norm](), nn.Tanh()), leaf()
        function = WAYS_TO_REACH[way](net)
        (ckpt(function, x) * ckpt(function, x * 2)).sum().backward()
        return x.grad, net

    assert_same(program)


def test_a_buffer_keeps_its_identity_its_address_and_its_version():
    def program(ckpt):
        norm = nn.BatchNorm1d(8)
        loss = ckpt(norm, leaf()).square().sum()
        before = [(id(b), b.data_ptr()) for b in norm.buffers()]
        loss.backward()
        assert [(id(b), b.data_ptr()) for b in norm.buffers()] == before
        return [buffer._version for buffer in norm.buffers()]

    assert_same(program)


@pytest.mark.parametrize("passed", ["arguments", "closure", "arguments under hooks"])
def test_statistics_given_to_batch_norm(passed):
    def program(ckpt):
        x, mean, var = leaf(), torch.zeros(8), torch.ones(8)
        hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda t: t)
        with hooks if "hooks" in passed else contextlib.nullcontext():
            if passed == "closure":
                out = ckpt(lambda t: F.batch_norm(t, mean, var, training=True).sin(), x)
            else:
                out = ckpt(lambda *a: F.batch_norm(*a, training=True).sin(), x, mean, var)
        out.sum().backward()
        return x.grad, mean, var

    assert_same(program)


CHANGES = {
    "eval": lambda net: net.eval(),
    "freeze": lambda net: net[0].requires_grad_(False),
    "rate": lambda net: setattr(net[2], "p", 0.1),
    "child": lambda net: net.__setitem__(1, nn.Sigmoid()),
    "parameter": lambda net: setattr(net[0], "weight", nn.Parameter(torch.ones(8, 8))),
    "longer": lambda net: net.insert(0, nn.Tanh()),
    "buffer": lambda net: net[5].level.add_(1),
    "scales": lambda net: net[5].scales.clear(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changes_between_the_passes(change):
    def program(ckpt):
        net, x = mlp(dropout=0.5).append(Stateful(lambda m, h: None)), leaf()
        parameters = list(net.parameters())
        loss = ckpt(net, x).sum()
        CHANGES[change](net)
        loss.backward()
        flags = [(m.training, type(m).__name__) for m in net], [p.requires_grad for p in parameters]
        return x.grad, [p.grad for p in parameters], net, flags, net[-1].scales

    assert_same(program)


@pytest.mark.parametrize("derived", [False, True])
def test_functional_call(derived):
    def program(ckpt):
        class Model(nn.Sequential):
            def forward(self, t):
                return ckpt(self[0], t)

        model, x = Model(mlp()), leaf()
        sources = {name: leaf(*p.shape) for name, p in model.named_parameters()}
        weights = {name: w * 0.5 if derived else w for name, w in sources.items()}
        loss = torch.func.functional_call(model, weights, (x,)).sum()
        del weights
        loss.backward()
        return x.grad, [w.grad for w in sources.values()], model

    assert_same(program)


def test_a_removed_hook_stays_removed():
    net, calls = mlp(), []
    with net[0].register_forward_hook(lambda *_: calls.append(is_recomputing())):
        loss = checkpoint(net, leaf()).sum()
    loss.backward()
    assert calls == [False]


def test_hooks_that_the_region_registers_are_not_left_twice():
    def program(ckpt):
        net, x = mlp(), leaf()

        def block(t):
            t.register_hook(lambda g: g * 2)
            handle = net[0].register_forward_hook(lambda m, a, out: out + 1)
            out = net(t)
            handle.remove()
            return out

        ckpt(block, x * 1).sum().backward()
        return x.grad, net(x)

    assert_same(program)


@needs_torchscript
def test_a_scripted_module_with_statistics():
    def program(ckpt):
        norm, x = torch.jit.script(nn.BatchNorm1d(8)), leaf()
        with torch.jit.optimized_execution(False):
            ckpt(norm, x).square().sum().backward()
        return x.grad, norm

    assert_same(program)
