"""What the walk must find by following names, and what it must not touch on the way."""

import contextlib
import functools
import types
import weakref

import numpy as np
import pytest
import torch
from helpers import assert_same, leaf, loss_of, mlp, python_calls, run_code, train
from torch import nn

from safecheckpoint import checkpoint

# ---------------------------------------------------------------- a method's own object


def logged(method):
    @functools.wraps(method)
    def wrapper(*args):
        return method(*args)

    return wrapper


class Base:
    def direct(self, t):
        self.calls += 1
        return self.net(t * self.scale)


class Methods(Base):
    @property
    def gain(self):
        self.calls += 1
        return self.scale

    @contextlib.contextmanager
    def scaled(self):
        yield self.gain

    def direct(self, t):
        return super().direct(t).sin()

    def by_property(self, t):
        return self.net(t * self.gain)

    def by_string(self, t):
        return self.net(t * getattr(self, "sc" + "ale"))

    def by_context(self, t):
        with self.scaled() as gain:
            return self.net(t * gain)

    def by_comprehension(self, t):
        return sum([self.direct(t) for _ in range(2)])

    def by_helper(self, t):
        return Base.direct(self, t)

    @logged
    def by_decorator(self, t):
        return self.direct(t)

    by_partial = functools.partialmethod(direct)


class ModuleWithMethods(Methods, nn.Module):
    pass


@pytest.mark.parametrize("kind", [Methods, ModuleWithMethods])
@pytest.mark.parametrize("method", ["direct", *(n for n in vars(Methods) if n.startswith("by_"))])
def test_every_way_from_a_method_to_an_attribute(method, kind):
    def program(ckpt):
        owner = kind()
        owner.net, owner.scale, owner.calls = nn.Sequential(mlp(), nn.BatchNorm1d(8)), 1.0, 0
        for _ in range(2):
            loss = loss_of(ckpt(getattr(owner, method), leaf()))
            owner.scale += 1
            loss.backward()
        return owner.net, owner.calls

    assert_same(program)


def test_a_long_log_beside_a_method_costs_no_python_calls():
    """A list of 4,000 logged scalars made a step 18 times slower."""

    def work(logged):
        owner = ModuleWithMethods()
        owner.net, owner.scale, owner.calls = mlp(), 1.0, 0
        owner.history = [torch.zeros(()) for _ in range(logged)]
        train(checkpoint, owner.direct)
        return python_calls(lambda: train(checkpoint, owner.direct))

    assert work(4000) <= work(1) + 10


def test_a_list_that_is_an_attribute_and_an_argument_is_rewound_in_place():
    class Stack(nn.Linear):
        def forward(self, t, items):
            items.append(len(items))
            return super().forward(t * len(self.items)).tanh()

    def program(ckpt):
        net = Stack(8, 8)
        items = net.items = [0]
        loss_of(ckpt(net, ckpt(net, leaf(), items), items)).backward()
        return net, items, net.items is items

    assert_same(program)


# ---------------------------------------------------------------- globals

SCRIPTS = {
    "the loop's variable": """
for index, layer in enumerate(layers):
    skip = h
    h = ckpt(lambda t: layer(t * (index + 1)) + skip, h)
result = index, layer is layers[-1]
""",
    "a number that a helper reads": """
def scaled(t): return t * scale
scale = 2
h = ckpt(lambda t: layers[0](scaled(t)), h)
scale = 3
result = None
""",
    "a module that a forward names": """
class Shared(nn.Module):
    def forward(self, t): return first(t)
first, net = layers[0], Shared()
h = ckpt(net, h)
result = None
""",
    "the same under a lambda": """
class Shared(nn.Module):
    def forward(self, t): return first(t)
first, net = layers[0], nn.Sequential(Shared())
h = ckpt(lambda t: net(t), h)
result = None
""",
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_globals_are_rewound(name):
    """In a script a loop's variable is a global, and the recompute saw its last value."""

    def program(ckpt):
        layers = [nn.Sequential(mlp(), nn.BatchNorm1d(8)) for _ in range(3)]
        script = {"__name__": "script", "nn": nn, "ckpt": ckpt, "layers": layers, "h": leaf()}
        exec(SCRIPTS[name], script)
        before = dict(script)
        loss_of(script["h"]).backward()
        assert all(script[key] is value for key, value in before.items())
        return layers, script["result"]

    assert_same(program)


# ---------------------------------------------------------------- looking without touching


def freed():
    tensor = torch.ones(8)
    tensor.untyped_storage().resize_(0)
    return tensor


class Gathering(dict):
    """As DeepSpeed's table of parameters, which gathers one when it is read."""

    def __getitem__(self, *_):
        raise AssertionError("it was read through its own methods")

    items = values = get = copy = __iter__ = __getitem__


class Remote:
    def __getattr__(self, name):
        raise AssertionError(f"it was asked for {name}")


UNUSED = {
    "uint4": lambda: torch.empty(8, dtype=torch.uint4),
    "bits": lambda: torch.empty(8, dtype=torch.bits8),
    "sparse": lambda: torch.eye(3).to_sparse(),
    "meta": lambda: torch.ones(3, device="meta"),
    "expanded": lambda: torch.ones(1).expand(10**6, 10**6),
    "freed": freed,
    "NaN": lambda: torch.full((3,), torch.nan),
    "read-only array": lambda: np.broadcast_to(np.ones(1), (5,)),
    "array of objects": lambda: np.array([{}, 1], dtype=object),
    "dict that gathers": lambda: Gathering(weight=torch.ones(2)),
    "proxy": Remote,
    "dead proxy": lambda: [weakref.proxy(Remote())],
}


@pytest.mark.parametrize("place", ["attribute", "argument", "closure"])
@pytest.mark.parametrize("name", UNUSED)
def test_what_the_region_does_not_use_does_no_harm(name, place):
    """Copying or comparing such values used to raise, or crash."""

    def program(ckpt):
        net, value = mlp(), UNUSED[name]()
        if place == "attribute":
            net.extra = value
            return train(ckpt, net), net
        if place == "argument":
            return train(ckpt, lambda t, extra: net(t), extra=value), net
        return train(ckpt, lambda t: (value, net(t))[1]), net

    assert_same(program)


def test_an_unread_entry_of_an_argument_may_be_edited():
    """Masking the labels in place after the forward was taken for a changed input."""

    def program(ckpt):
        net, batch = mlp(), {"x": leaf(), "labels": torch.arange(6)}
        logits = ckpt(lambda b: net(b["x"]), batch)
        batch["labels"][0] = -100
        nn.functional.cross_entropy(logits, batch["labels"]).backward()
        return net, batch["labels"]

    assert_same(program)


@pytest.mark.slow
def test_memory_that_is_gone_is_neither_read_nor_written():
    """A closed mapping, and a buffer that an offloader frees after each use, were segfaults."""
    code = """
        import tempfile, warnings, numpy as np, torch
        from helpers import assert_same, checkpoint, leaf, mlp, nn, outcome, plain, train

        def mapped(ckpt):
            with tempfile.TemporaryFile() as file:
                array = np.memmap(file, np.float32, "w+", shape=8)
            net = mlp()
            net.array, net.tensor = array, torch.from_numpy(array)
            array._mmap.close()
            return train(ckpt, net)

        class Offloaded(nn.Linear):
            def fetch(self, *_):
                self.shift.untyped_storage().resize_(32)
                self.shift.fill_(0.5)

            def forward(self, t):
                self.fetch()
                h = t + self.shift
                self.shift.untyped_storage().resize_(0)
                return super().forward(h).tanh()

        def offloaded(ckpt):
            net = Offloaded(8, 8)
            net.register_buffer("shift", torch.ones(8))
            for _ in range(2):
                out = ckpt(net, leaf())
                out.register_hook(net.fetch)
                out.sum().backward()
            return net.weight.grad

        assert_same(mapped)
        assert outcome(offloaded, checkpoint) == outcome(offloaded, plain)
    """
    run_code(code)


@pytest.mark.slow
def test_numpys_stream_is_first_imported_inside_a_region():
    """numpy loads it on first use, so there was no state from before the forward."""
    code = """
        import numpy as np, torch, safecheckpoint
        x = torch.ones(3, requires_grad=True)
        y = safecheckpoint.checkpoint(lambda t: (t * (2 + np.random.rand())).square(), x)
        y.sum().backward()
        print(torch.allclose(x.grad, 2 * y))
    """
    assert run_code(code) == "True"


# ---------------------------------------------------------------- values that the forward replaces


@pytest.mark.parametrize(
    "wrap",
    [
        lambda t: types.SimpleNamespace(mean=t),
        lambda t: torch.distributions.Normal(t, 1.0),
    ],
)
@pytest.mark.parametrize("rows", [6, 4096])
def test_a_replaced_value_is_still_there_if_the_forward_read_it(wrap, rows):
    """The child only assigns it, and its parent reads the old one first."""

    class Child(nn.Linear):
        def forward(self, t):
            out = super().forward(t).tanh()
            self.last = wrap(out.detach() * 2)
            return out

    class Parent(nn.Sequential):
        def forward(self, t):
            return self[0](t * self[0].last.mean)

    def program(ckpt):
        net = Parent(Child(8, 8))
        net[0].last = wrap(torch.ones(rows, 8))
        for _ in range(2):
            loss_of(ckpt(net, ckpt(net, leaf(rows, 8)))).backward()
        return net

    assert_same(program)
