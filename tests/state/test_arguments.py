"""Arguments and closures that change, in the region or after it."""

import collections
import dataclasses
import functools
import random
import types

import numpy as np
import pytest
import torch
from helpers import Offset, assert_same, bits, leaf, mlp, rows, seed
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from safecheckpoint import checkpoint, is_recomputing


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
