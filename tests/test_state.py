"""Each kind of state that is rewound. torch's checkpoint gets most of these wrong in silence."""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import random
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, bits, leaf, mlp, needs_torchscript, rows, seed
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from safecheckpoint import checkpoint, is_recomputing

# ---------------------------------------------------------------- random streams

NOISE = {
    "torch": lambda: lambda: torch.rand(8),
    "random": lambda: lambda: torch.full((8,), random.random()),
    "gauss": lambda: lambda: torch.full((8,), random.gauss(0, 1)),
    "numpy": lambda: lambda: torch.tensor(np.random.rand(8), dtype=torch.float32),
    # Every other draw comes from a cached value, and leaves the underlying state alone.
    "numpy normal": lambda: lambda: torch.full((8,), np.random.randn()),
    "Generator": lambda: functools.partial(torch.rand, 8, generator=torch.Generator()),
    "Random": lambda: lambda source=random.Random(1): torch.full((8,), source.random()),  # noqa: B008
    "default_rng": lambda: lambda source=np.random.default_rng(1): torch.tensor(source.random(8)),  # noqa: B008
    "RandomState": lambda: lambda source=np.random.RandomState(1): torch.tensor(source.rand(8)),  # noqa: B008
}


@pytest.mark.parametrize("preserve", [True, False])
@pytest.mark.parametrize("source", NOISE)
def test_random_streams(source, preserve):
    def program(ckpt):
        draw, x = NOISE[source](), leaf()
        h = x
        for _ in range(3):
            h = ckpt(lambda t: (t * draw()).sin(), h, preserve_rng_state=preserve)
        h.sum().backward()
        return x.grad, draw()

    assert_same(program)


def test_a_region_that_forks_the_stream():
    def block(t):
        with torch.random.fork_rng(devices=[]):
            return F.dropout(t).sin()

    def program(ckpt):
        x = leaf()
        loss = ckpt(block, x).sum() * torch.rand(())
        loss.backward()
        return x.grad

    assert_same(program)


@pytest.mark.parametrize("inplace", [False, True])
def test_rrelu_fills_its_noise_after_saving_it(inplace):
    def program(ckpt):
        x = leaf(32, 32)
        loss = ckpt(lambda t: F.rrelu(t * 2, training=True, inplace=inplace), x).sum()
        litter = [torch.full((32, 32), 9.0) for _ in range(32)]
        loss.backward()
        return x.grad, len(litter)

    assert_same(program)


# ---------------------------------------------------------------- ambient settings


class Offset(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result + 1 if func is torch.cos else result


gain = contextvars.ContextVar("gain")


@contextlib.contextmanager
def setting(read, write, value):
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


@contextlib.contextmanager
def with_gain():
    token = gain.set((3.0, "three"))
    try:
        yield
    finally:
        gain.reset(token)


SETTINGS = {
    "autocast": lambda: torch.autocast("cpu", dtype=torch.bfloat16),
    "dtype": lambda: setting(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "attention": lambda: sdpa_kernel(SDPBackend.MATH),
    "function mode": Offset,
    "contextvar": with_gain,
}


@pytest.mark.parametrize("around", ["forward", "backward", "both"])
@pytest.mark.parametrize("name", SETTINGS)
def test_ambient_settings(name, around):
    def block(t):
        h = F.scaled_dot_product_attention(t, t, t)
        return (torch.cos(h) * gain.get((1.0,))[0] * torch.ones(8)).sin()

    def program(ckpt):
        x = leaf(1, 2, 4, 8)
        with SETTINGS[name]() if around != "backward" else contextlib.nullcontext():
            loss = ckpt(block, x).sum()
        with SETTINGS[name]() if around != "forward" else contextlib.nullcontext():
            loss.backward()
        return x.grad

    assert_same(program)


def test_matmul_precision_and_default_device():
    seen = []

    def block(t):
        seen.append((torch.get_float32_matmul_precision(), torch.empty(0).device.type))
        return t.sin()

    x = leaf()
    read, write = torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    with setting(read, write, "high"), torch.device("meta"):
        out = checkpoint(block, x)
    out.sum().backward()
    assert seen == [("high", "meta")] * 2 and read() == "highest"


def test_a_backward_under_inference_mode():
    def program(ckpt):
        net = mlp(dropout=0.5)
        loss = ckpt(net, leaf()).sum()
        with torch.inference_mode():
            loss.backward()
        return net

    assert_same(program)


def test_a_dispatch_mode_is_not_entered_again():
    with FlopCounterMode(display=False) as counter:
        loss = checkpoint(mlp(), leaf() * 1).sum()
    counted = counter.get_total_flops()
    loss.backward()
    assert counter.get_total_flops() == counted > 0


def test_a_collector_in_a_contextvar_is_not_filled_twice():
    collector = contextvars.ContextVar("collector", default=None)

    def block(t):
        if collector.get() is not None:
            collector.get().append(1)
        return t.sin()

    token = collector.set(collected := [])
    out = checkpoint(block, leaf())
    collector.reset(token)
    out.sum().backward()
    assert collected == [1]


def test_a_subclass_keeps_its_overrides_in_the_recompute():
    class Shifted(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs or {})
            return result + 2 if func is torch.cos else result

    def program(ckpt):
        x = leaf()
        ckpt(lambda t: torch.cos(t).exp().sin(), x.as_subclass(Shifted)).sum().backward()
        return x.grad

    assert_same(program)


# ---------------------------------------------------------------- modules


class Stateful(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.update = update
        self.register_buffer("level", torch.ones(8))
        self.steps, self.history, self.scales = 1, [], {"a": 1.0}
        self.stats = types.SimpleNamespace(calls=1)
        self.carry = (torch.zeros(8), torch.zeros(8))

    def forward(self, t):
        scale = self.steps + len(self.history) + sum(self.scales.values()) + self.stats.calls
        out = ((t + self.level + self.carry[1] + getattr(self, "made", 0)) * scale).sin()
        self.update(self, out)
        return out.tanh()


UPDATES = {
    "buffer in place": lambda m, h: m.level.add_(h.detach().mean(0)),
    "buffer through data": lambda m, h: m.level.data.mul_(0.5),
    "buffer data assigned": lambda m, h: setattr(m.level, "data", m.level * 0.5),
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
        ckpt(module, ckpt(module, ckpt(module, x))).sum().backward()
        assert module.history is history
        names = ("steps", "history", "scales", "carry", "made")
        return x.grad, module, module.stats.calls, [getattr(module, n, None) for n in names]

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


# ---------------------------------------------------------------- arguments and closures


class Cache:
    def __init__(self):
        self.layers = [types.SimpleNamespace(keys=torch.zeros(1, 8))]
        self.position = torch.zeros(())


@dataclasses.dataclass(slots=True)
class Cursor:
    step: int = 1


def attend(t, cache):
    layer = cache.layers[0]
    layer.keys = torch.cat([layer.keys, t])
    cache.position += 1
    return (t @ layer.keys.T + cache.position).softmax(1) @ layer.keys


@pytest.mark.parametrize("keep", [True, False], ids=["held", "dropped by the caller"])
def test_a_kv_cache(keep):
    def program(ckpt):
        cache, x = Cache(), leaf()
        loss = ckpt(functools.partial(attend, cache=cache), ckpt(attend, x, cache)).sum()
        cache = cache if keep else Cache()
        loss.backward()
        return x.grad, cache.layers[0].keys, cache.position

    assert_same(program)


def advance(cursor):
    cursor.step += 1
    return cursor.step


ARGUMENTS = {
    "list": (lambda: [2.0, 3.0, 4.0], lambda a: a.pop()),
    "dict": (lambda: {"scale": 2.0}, lambda a: a.pop("scale", 5.0)),
    "deque": (lambda: collections.deque([2.0, 3.0], maxlen=4), lambda a: a.popleft()),
    "set": (set, lambda a: a.add(len(a)) or len(a)),
    "ordered": (lambda: collections.OrderedDict(a=2.0, b=3.0), lambda a: a.popitem(False)[1]),
    "counter": (collections.Counter, lambda a: a.update("x") or a["x"]),
    "nested": (lambda: ({"a": [[2.0, 3.0]]},), lambda a: a[0]["a"][0].pop()),
    "slots": (Cursor, advance),
    "numpy array": (lambda: np.ones(2), lambda a: float(np.add(a, 1, out=a)[0])),
    "small tensor": (lambda: torch.ones(()), lambda a: a.add_(1).clone()),
}


@pytest.mark.parametrize("kind", ARGUMENTS)
def test_arguments_that_the_region_changes(kind):
    make, use = ARGUMENTS[kind]

    def program(ckpt):
        argument, x = make(), leaf()
        h = x
        for _ in range(2):
            h = ckpt(lambda t, a: (t * use(a)).sin(), h, argument)
        h.sum().backward()
        return x.grad, repr(argument)

    assert_same(program)


def test_an_argument_list_that_grows_after_the_call():
    def program(ckpt):
        features = [leaf()]
        for _ in range(3):
            features.append(ckpt(lambda all_so_far: sum(all_so_far).sin(), features))
        features[-1].sum().backward()
        return features[0].grad, features

    assert_same(program)


def test_an_object_that_is_the_function():
    class Scaler:
        scale = 1.0

        def __call__(self, t):
            self.scale += 1
            return (t * self.scale).sin()

    def program(ckpt):
        scaler, x = Scaler(), leaf()
        ckpt(scaler.__call__, ckpt(scaler, x)).sum().backward()
        return x.grad, scaler.scale

    assert_same(program)


def test_loop_variables():
    def program(ckpt):
        layers, x = nn.ModuleList(mlp() for _ in range(3)), leaf()
        h = x
        for number, layer in enumerate(layers):
            skip, options = h * 2, {"gain": number + 1}
            h = ckpt(lambda t: (layer(t) * options["gain"] + skip).sin(), h)
        h.sum().backward()
        return x.grad, layers, number

    assert_same(program)


def test_counters_in_a_closure_count_the_recomputes():
    calls, log, table = 0, [], collections.Counter()

    def block(t):
        nonlocal calls
        calls += is_recomputing()
        log.append(1)
        table["calls"] += 1
        return t.sin()

    checkpoint(block, checkpoint(block, leaf())).sum().backward()
    assert (calls, len(log), table["calls"]) == (2, 4, 4)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_everything_is_restored_after_a_recompute_that_raises(error):
    net, cache = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout()), Cache()

    def block(t, cache):
        h = attend(net(t * random.random()), cache)
        if is_recomputing():
            net.extra = 1
            raise error
        return h.sin()

    with torch.autocast("cpu"), sdpa_kernel(SDPBackend.MATH), Offset():
        loss = checkpoint(block, leaf(), cache).sum()
    net.eval()
    seed(5)

    def state():
        streams = torch.get_rng_state(), random.getstate()
        return bits([list(net.buffers()), cache.layers[0].keys, cache.position, streams])

    before = state()
    with pytest.raises(error):
        loss.backward()
    assert state() == before and not net.training and not hasattr(net, "extra")


def test_the_usual_step_rewinds_nothing():
    def program(ckpt):
        net = nn.TransformerEncoderLayer(8, 2, 16)
        ckpt(net, leaf()).square().sum().backward()
        return net

    assert rows(assert_same(program))[0]["rewound"] == "-"
