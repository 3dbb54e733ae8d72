"""apply(): checkpoint the blocks of a model that has no such calls."""

import copy
import functools
import inspect
import pickle
import re
import weakref

import pytest
import torch
from helpers import Storages, assert_same, bits, leaf, mlp, plain, recomputes
from torch import nn

from safecheckpoint import apply, report


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.BatchNorm1d(8), mlp(dropout=0.3)

    def forward(self, t, debug=1.0):
        return t + self.mlp(self.norm(t)) * debug


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.layers = nn.Linear(8, 8), nn.ModuleList(Block() for _ in range(3))

    def forward(self, t):
        h = self.stem(t)
        for layer in self.layers:
            h = layer(h, debug=0.5)  # a keyword that is also an option of checkpoint
        return h.square().sum()


LAYERS = ["layers.0", "layers.1", "layers.2"]


def recomputes_in_a_step(net):
    with report() as seen:
        net(leaf()).backward()
    return sum(row["recomputed"] for row in seen.rows)


def holding(**children):
    module = nn.Module()
    for name, child in children.items():
        module.add_module(name, child)
    return module


def test_it_gives_the_plain_result_under_the_same_keys():
    def program(ckpt):
        net = Net()
        if ckpt is not plain:
            apply(net)
        net(leaf()).backward()
        return net, list(net.state_dict()), [type(layer) for layer in net.layers]

    assert recomputes(assert_same(program)) == 3


def test_it_releases_the_activations_until_it_is_removed():
    net, storages = Net(), Storages()
    for layer in net.layers:
        layer.mlp[1].register_forward_hook(lambda *call: storages.watch(call[-1]))
    before = [set(vars(layer)) for layer in net.layers]
    handle = apply(net)
    losses = [net(leaf())]
    assert (len(storages), storages.alive()) == (3, 0)
    handle.remove()
    handle.remove()
    losses.append(net(leaf()))
    assert storages.alive() == 3
    assert [set(vars(layer)) for layer in net.layers] == before


def stages():
    return [nn.Sequential(Block(), Block()) for _ in range(2)]


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (Net, LAYERS),
        (
            lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, batch_first=True), 2),
            LAYERS[:2],
        ),
        (
            lambda: holding(encoder=Net(), decoder=Net()),
            [f"{half}.{name}" for half in ("encoder", "decoder") for name in LAYERS],
        ),
        (lambda: nn.Sequential(nn.Linear(8, 8), mlp(), mlp(), nn.Linear(8, 8)), ["1", "2"]),
        (lambda: nn.Sequential(*stages()), ["0.0", "0.1", "1.0", "1.1"]),
        (lambda: nn.ModuleDict({"a": Block(), "b": Block()}), ["a", "b"]),
        (lambda: holding(first=Block(), second=Block(), head=nn.Linear(8, 8)), ["first", "second"]),
        (lambda: nn.ModuleList([Block()] * 4), ["0"]),
        (lambda: nn.ModuleList([Net(), Net()]), ["0", "1"]),
    ],
    ids=[
        "list",
        "torch",
        "two stacks",
        "sequentials",
        "stages",
        "dict",
        "named",
        "shared",
        "outer",
    ],
)
def test_the_repeated_blocks(make, names):
    assert apply(make()).names == names


@pytest.mark.parametrize(
    ("where", "names"),
    [
        (Block, LAYERS),
        ("Block", LAYERS),
        (["BatchNorm1d", "stem"], ["stem", *(f"{name}.norm" for name in LAYERS)]),
        ("layers.*", LAYERS),
        ("layers.[02].mlp", ["layers.0.mlp", "layers.2.mlp"]),
        (re.compile(r"layers\.1"), ["layers.1"]),
        (lambda module: hasattr(module, "norm"), LAYERS),
        (lambda name, _module: name.endswith("s.2"), ["layers.2"]),
        (["stem", Block, nn.BatchNorm1d], ["stem", *LAYERS]),
    ],
)
def test_where(where, names):
    net = Net()
    assert apply(net, where).names == names
    assert recomputes_in_a_step(net) == len(names)


def test_where_takes_the_modules_themselves():
    net = Net()
    assert apply(net, [net.stem, net.layers[1:]]).names == ["stem", *LAYERS[1:]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: apply(mlp()), ValueError, r"(?s)no repeated blocks.*Linear: '0' and 1 more"),
        (lambda: apply(Net(), "layers"), ValueError, r"(?s)'layers'.*Block: 'layers.0' and 2 more"),
        (lambda: apply(nn.Linear(8, 8)), ValueError, "no submodules"),
        (lambda: apply(Net(), 3), TypeError, "where must be"),
        (lambda: apply(Net(), [Block, int]), TypeError, "where must be"),
        (lambda: apply(torch.sin), TypeError, "needs an nn.Module"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("first", "second"), [(None, None), (Block, nn.Sequential), (nn.Sequential, Block)]
)
def test_applying_twice_does_not_nest(first, second):
    net = Net()
    names = apply(net, first).names
    again = apply(net, second)
    assert again.names == names and recomputes_in_a_step(net) == 3
    again.remove()
    assert recomputes_in_a_step(net) == 0


def test_hooks_run_once_and_the_signature_stays():
    net, calls = Net(), []
    block = net.layers[1]
    signature = inspect.signature(block.forward)
    block.register_forward_pre_hook(lambda *_: calls.append("before"))
    apply(net)
    block.register_forward_hook(lambda *_: calls.append("after"))
    assert recomputes_in_a_step(net) == 3 and calls == ["before", "after"]
    assert inspect.signature(block.forward) == signature


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_checkpoints_its_own_blocks(clone):
    net = Net()
    handle = apply(net)
    twin, before = clone(net), bits(net)
    handle.remove()
    assert recomputes_in_a_step(twin) == 3
    assert bits(net) == before and all(p.grad is not None for p in twin.parameters())
    apply(twin).remove()
    assert recomputes_in_a_step(twin) == 0


def test_a_replica_of_data_parallel_runs_its_own_layers():
    net = Net()
    apply(net)
    replica = net.layers[0]._replicate_for_data_parallel()
    replica.norm, replica.mlp = nn.Identity(), nn.Tanh()
    x = leaf()
    with report() as seen:
        out = replica(x)
        out.sum().backward()
    assert torch.equal(out, x + x.tanh()) and recomputes(seen) == 1


def test_a_deleted_model_is_freed_at_once(no_gc):
    net = Net()
    handle, block = apply(net), weakref.ref(net.layers[0])
    del net
    assert block() is None
    handle.remove()


def test_another_librarys_forward_stays_below_and_above():
    def doubled(forward, *args, **kwargs):
        return forward(*args, **kwargs) * 2

    def program(ckpt):
        net = Net()
        below, above = net.layers[:2]
        below.forward = theirs = functools.partial(doubled, below.forward)
        handle = apply(net) if ckpt is not plain else None
        above.forward = functools.partial(doubled, above.forward)
        net(leaf()).backward()
        if handle is not None:
            assert apply(net).names == LAYERS
            handle.remove()
        assert below.forward is theirs and recomputes_in_a_step(net) == 0
        return net

    assert recomputes(assert_same(program)) == 3


@pytest.mark.parametrize(
    "where", [lambda net: net[:2], lambda net: net[:2].children(), lambda _: Block | nn.Conv1d]
)
def test_a_slice_an_iterator_and_a_union(where):
    """A slice of a Sequential matched nothing, and the other two were refused."""
    net = nn.Sequential(Block(), Block(), mlp())
    assert apply(net, where(net)).names == ["0", "1"]


def test_a_single_layer_of_another_kind_in_a_stack_is_a_block():
    class Other(nn.Sequential):
        pass

    model = nn.ModuleList([mlp(), Other(*mlp()), mlp()])
    assert apply(model).names == ["0", "1", "2"]


def test_a_stage_with_several_lists_of_blocks_gives_way_to_them():
    class Stage(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = (nn.ModuleList([mlp(), mlp()]) for _ in range(2))

        def forward(self, x):
            return self.second[0](self.first[0](x))

    names = apply(nn.ModuleList([Stage(), Stage()])).names
    assert len(names) == 8 and names[0] == "0.first.0"
