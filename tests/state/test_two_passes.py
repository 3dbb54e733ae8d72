"""Programs that count on their recompute. The truth has its weights resident, and no stash."""

import collections
import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from helpers import Storages, assert_same, in_backward, leaf, loss_of, outcome, plain, stock, train
from torch import nn

import safecheckpoint
from safecheckpoint import CheckpointError, checkpoint

DEPTH, STEPS = 5, 3
widths = pytest.mark.parametrize(
    "width", [8, 160, 600], ids=["tiny", "copied", "too large to copy"]
)


class Block(nn.Module):
    def __init__(self, width, is_frozen=True):
        super().__init__()
        self.base = nn.Linear(width, width, bias=False).requires_grad_(not is_frozen)
        self.gain = nn.Parameter(torch.rand(width))

    def forward(self, t):
        return (self.base(t) * self.gain).tanh()


def blocks_of(width, is_frozen=True):
    return nn.ModuleList(Block(width, is_frozen) for _ in range(DEPTH))


def run_stack(ckpt, layers, width, after_each=lambda layer: None):
    x = leaf(3, width)
    for _ in range(STEPS):
        h = x
        for layer in layers:
            h = ckpt(layer, h)
            after_each(layer)
        loss_of(h).backward()
    return x.grad


def gradients(module):
    return [parameter.grad for parameter in module.parameters()]


def assert_as_on_torch(program):
    """It is right on torch's checkpoint, and here every call is recomputed, with no warning."""
    assert outcome(program, stock) == outcome(program, plain)
    report = assert_same(program)
    assert sum(row["recomputed"] for row in report.rows) == sum(row["calls"] for row in report.rows)


class Ring:
    def __init__(self, blocks, is_bound=False):
        self.masters = [block.base.weight.detach().clone() for block in blocks]
        self.slots, self.holds = [master.clone() for master in self.masters[:2]], [0, 1]
        self.is_bound = is_bound
        for index, block in enumerate(blocks):
            block.base.weight.data = self.slots[index % 2]
            block.register_forward_pre_hook(functools.partial(self.load, index))

    def load(self, index, block, _args):
        if self.holds[index % 2] != index:
            self.slots[index % 2].copy_(self.masters[index])
            self.holds[index % 2] = index
        if not self.is_bound:
            block.base.weight.data = self.slots[index % 2]


@widths
@pytest.mark.parametrize("is_bound", [False, True], ids=["rebound", "bound once"])
@pytest.mark.parametrize("is_frozen", [True, False], ids=["frozen", "trained"])
def test_weights_through_a_ring_of_slots(width, is_frozen, is_bound):
    def program(ckpt):
        blocks = blocks_of(width, is_frozen)
        if ckpt is not plain:
            Ring(blocks, is_bound)
        return run_stack(ckpt, blocks, width), gradients(blocks)

    assert_as_on_torch(program)


@pytest.mark.parametrize("is_frozen", [True, False], ids=["frozen", "trained"])
def test_a_swapped_block_is_evicted_again(is_frozen):
    def fetch(block, *_):
        if not block.resident:
            block.base.weight.data, block.resident = block.parked.clone(), True

    def evict(block, *_):
        if block.resident:
            block.base.weight.data, block.resident = torch.empty(0), False

    def program(ckpt):
        blocks, left = blocks_of(8, is_frozen), []
        for block in blocks:
            block.parked, block.resident = block.base.weight.detach().clone(), True
            block.register_forward_pre_hook(fetch)
        for _ in range(STEPS):
            for block in blocks:
                evict(block)
            left.append(sum(block.base.weight.numel() for block in blocks))
            h = leaf()
            for block in blocks:
                h = ckpt(block, h)
                if ckpt is not plain and is_frozen:
                    evict(block)
            loss_of(h).backward()
        return left, gradients(blocks)

    assert_as_on_torch(program)


@pytest.mark.parametrize("where", ["hook", "closure"])
def test_a_managers_list_of_loaded_blocks(where):
    class Manager:
        def __init__(self, blocks):
            self.blocks, self.loaded, self.loads = blocks, list(range(DEPTH)), 0
            self.parked = [block.base.weight.detach().clone() for block in blocks]

        def need(self, index, *_):
            if index not in self.loaded:
                self.blocks[index].base.weight.data = self.parked[index].clone()
                self.loaded.append(index)
            for other in [each for each in self.loaded if each != index][:-1]:
                self.blocks[other].base.weight.data = torch.empty(0)
                self.loaded.remove(other)

    def program(ckpt):
        blocks = layers = blocks_of(8)
        manager = Manager(blocks)

        def step(index, t):
            manager.need(index)
            return blocks[index](t)

        if ckpt is not plain and where == "closure":
            layers = [functools.partial(step, index) for index in range(DEPTH)]
        elif ckpt is not plain:
            for index, block in enumerate(blocks):
                block.register_forward_pre_hook(functools.partial(manager.need, index))
        gradient = run_stack(ckpt, layers, 8)
        resident = {n for n, block in enumerate(blocks) if block.base.weight.numel()}
        return gradient, gradients(blocks), resident == set(manager.loaded)

    assert_as_on_torch(program)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t, weight):
        ctx.weight = weight
        return t @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.weight, None


FILLS = {
    "copy_": lambda slab, master: slab.copy_(master),
    ".data": lambda slab, master: (slab.data.copy_(master), slab)[1],
    "out=": lambda slab, master: torch.mul(master, 1.0, out=slab),
    "computed": lambda slab, master: slab.copy_(master.clone()),
    "index": lambda slab, master: (slab.__setitem__(slice(None), master), slab)[1],
}


@widths
@pytest.mark.parametrize("fill", FILLS)
@pytest.mark.parametrize("use", [F.linear, Product.apply], ids=["saved", "on ctx"])
@pytest.mark.parametrize("owner", ["closure", "buffer"])
def test_a_slab_that_each_layer_refills(width, fill, use, owner):
    class Layer(nn.Module):
        def __init__(self, slab):
            super().__init__()
            self.master = torch.randn(width, width) / width
            self.register_buffer("slab", slab)

        def forward(self, t):
            weight = self.master if self.slab is None else FILLS[fill](self.slab, self.master)
            return use(t, weight).tanh()

    def program(ckpt):
        slab = None if ckpt is plain else torch.zeros(width, width)
        layers = [Layer(slab) for _ in range(DEPTH)]
        if owner == "closure" and ckpt is not plain:

            def layer(master, t):
                return use(t, FILLS[fill](slab, master)).tanh()

            layers = [functools.partial(layer, each.master) for each in layers]
        return run_stack(ckpt, layers, width)

    assert_as_on_torch(program)


@widths
@pytest.mark.filterwarnings("ignore:.*too large to copy in advance")
def test_a_slab_under_calls_that_each_have_a_line_of_their_own(width):
    def program(ckpt):
        slab, masters, x = torch.zeros(width, width), torch.randn(2, width, width), leaf(3, width)

        def layer(t, index):
            return F.linear(
                t, masters[index] if ckpt is plain else slab.copy_(masters[index])
            ).sin()

        for _ in range(STEPS):
            h = ckpt(layer, x, 0)
            loss_of(ckpt(layer, h, 1)).backward()
        return x.grad

    # Nothing overwrites the last call's slab, so the first step keeps that call if it has no copy.
    assert sum(row["recomputed"] for row in assert_same(program).rows) >= 2 * STEPS - 1


@pytest.mark.parametrize("size", [None, "1GiB"])
@pytest.mark.parametrize("how", ["slab", "prefetch", "freed storage"])
def test_blocks_that_are_used_twice_and_loaded_by_hooks_out_of_reach(how, size):
    order = [0, 1, 1, 2, 3, 0, 4]

    def program(ckpt):
        blocks = blocks_of(8)
        masters = [block.base.weight.detach().clone() for block in blocks]
        slots = [torch.zeros(8, 8) for _ in range(1 if how == "slab" else 2)]

        def load(index, *_):
            weight = blocks[index].base.weight
            if how == "freed storage":
                weight.untyped_storage().resize_(weight.nbytes)
                weight.data.copy_(masters[index])
                return
            for each in range(index, min(index + len(slots), DEPTH)):
                slots[each % len(slots)].data.copy_(masters[each])
                blocks[each].base.weight.data = slots[each % len(slots)]

        def evict(block):
            if how == "freed storage" and ckpt is not plain:
                block.base.weight.untyped_storage().resize_(0)

        for index, block in enumerate(blocks if ckpt is not plain else ()):
            block.register_forward_pre_hook(functools.partial(load, index))
        with safecheckpoint.budget(size) if size else contextlib.nullcontext():
            return run_stack(ckpt, [blocks[n] for n in order], 8, evict), gradients(blocks)

    assert_same(program)


HARMLESS_LOADS = {
    "reset": lambda m, t: m.state.copy_(m.start),
    "zeroed and saved": lambda m, t: m.state.data.fill_(0.5),
    "shifted": lambda m, t: (m.state.copy_(m.start), m.start.copy_(t.detach()[0]))[0].clone(),
    "last input": lambda m, t: m.state.copy_(t.detach()[0]).clone(),
}


@pytest.mark.parametrize("load", HARMLESS_LOADS)
def test_a_harmless_load_does_not_stop_the_rewinding(load):
    """Such a site was taken for one that streams weights, and its other writes were repeated."""

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("state", torch.zeros(8))
            self.register_buffer("start", torch.rand(8))
            self.temperature, self.is_odd, self.log = 1.0, False, []

        def forward(self, t):
            self.temperature, self.is_odd = self.temperature * 0.9, not self.is_odd
            self.log.append(self.temperature)
            state = HARMLESS_LOADS[load](self, t)
            h = t * state if load == "zeroed and saved" else t + state
            return (h * self.temperature + self.is_odd).sin()

    def program(ckpt):
        layer = Layer()
        return train(ckpt, layer, steps=4, calls=3), layer, layer.temperature, layer.log

    assert_same(program)


def test_a_budget_keeps_no_block_whose_weights_are_streamed():
    def program(ckpt):
        blocks = blocks_of(8)
        if ckpt is not plain:
            Ring(blocks)
        with safecheckpoint.budget("1GiB"):
            return run_stack(ckpt, blocks, 8), gradients(blocks)

    assert_same(program)


def test_updates_beside_a_load_still_happen_once():
    class Counting(Block):
        def __init__(self):
            super().__init__(8)
            self.norm, self.calls = nn.BatchNorm1d(8), 0

        def forward(self, t):
            self.calls += 1
            return super().forward(self.norm(t))

    def program(ckpt):
        blocks = nn.ModuleList(Counting() for _ in range(DEPTH))
        if ckpt is not plain:
            Ring(blocks)
        return run_stack(ckpt, blocks, 8), [(each.norm, each.calls) for each in blocks]

    assert_same(program)


@pytest.mark.filterwarnings("ignore:.*keeps its activations")  # The first call is not watched.
@pytest.mark.parametrize("home", ["buffer", "large buffer", "parameter"])
def test_a_statistic_that_is_overwritten_and_then_read_keeps_its_last_value(home):
    class Centred(nn.Module):
        def __init__(self):
            super().__init__()
            mean = torch.zeros(2**16 if home == "large buffer" else 1, 8)
            if home == "parameter":
                self.mean = nn.Parameter(mean, requires_grad=False)
            else:
                self.register_buffer("mean", mean)

        def forward(self, t):
            self.mean.copy_(t.detach().mean(0))
            return (t - self.mean[0]).sin()

    assert_same(lambda ckpt: (train(ckpt, layer := Centred(), steps=3, calls=3), layer))


def test_a_large_bank_that_is_only_stored_into_has_no_copy_and_keeps_its_last_values():
    def program(ckpt):
        bank, activations = torch.zeros(2**16, 8), Storages()

        def embed(t):
            bank[:6] = t.detach()
            return activations.watch(t.sin()).cos()

        for _ in range(2):  # The first step holds its activations until a recompute is exact.
            h = leaf()
            for _ in range(4):
                h = ckpt(embed, h)
            alive = activations.alive()
            loss_of(h).backward()
        return bank, ckpt is plain or alive == 0

    assert_same(program)


class Stashing(nn.Linear):
    """It puts its scale aside in the forward, and takes it back in the recompute."""

    def __init__(self, where):
        super().__init__(8, 8)
        self.where, self.scale, self.queue, self.by_key = where, 1.0, collections.deque(), {}
        self.weight.scales = []

    def forward(self, t, key, shared):
        queue = {"deque": self.queue, "parameter": self.weight.scales, "list": shared["queue"]}
        table = {"dict": self.by_key, "argument": shared, "number": vars(self.weight)}
        if in_backward():
            if self.where in table:
                scale = table[self.where].pop(key)
            else:
                scale = queue[self.where][0]
                del queue[self.where][0]
        else:
            scale, self.scale = self.scale, 1 / t.detach().abs().max().item()
            if self.where in table:
                table[self.where][key] = scale
            elif self.where in queue:
                queue[self.where].append(scale)
        return super().forward(t * scale).tanh()


@pytest.mark.parametrize("where", ["deque", "parameter", "list", "dict", "argument", "number"])
@pytest.mark.parametrize("in_flight", [1, 3])
def test_what_the_recompute_takes_back_is_gone(where, in_flight):
    def program(ckpt):
        layer, shared = Stashing(None if ckpt is plain else where), {"queue": []}
        for _ in range(STEPS):
            outputs = [ckpt(layer, leaf(), f"key{n}", shared) for n in range(in_flight)]
            for output in outputs:
                loss_of(output).backward()
        stashes = layer.queue, layer.by_key, layer.weight.scales, shared["queue"]
        return layer, layer.scale, list(map(len, (*stashes, shared, vars(layer.weight))))

    assert_as_on_torch(program)


def test_a_parametrization_that_comes_and_goes_writes_nothing():
    class Adapted(Block):
        def forward(self, t):
            nn.utils.parametrize.register_parametrization(self.base, "weight", nn.Tanh())
            try:
                return super().forward(t)
            finally:
                nn.utils.parametrize.remove_parametrizations(self.base, "weight", False)

    def program(ckpt):
        blocks = nn.ModuleList(Adapted(8) for _ in range(DEPTH))
        return run_stack(ckpt, blocks, 8), blocks

    [row] = assert_same(program).rows
    assert row["recomputed"] == row["calls"]


class Moded(nn.Linear):
    """The trainer sets a mode for the backward, in which the layer does not count."""

    def __init__(self):
        super().__init__(8, 8)
        self.is_backward, self.seen = False, []

    def forward(self, t):
        self.seen.append(self.is_backward)
        return F.dropout(super().forward(t)).sin()


def test_without_rewinding_a_program_sees_what_it_sees_on_torch():
    def program(ckpt):
        layer, x = Moded(), leaf()
        with safecheckpoint.options(rewind=False), torch.autocast("cpu"):
            output = ckpt(layer, x)
        layer.is_backward = True
        loss_of(output).backward()
        return x.grad, layer, layer.seen

    ours = outcome(program, checkpoint)
    assert ours == outcome(program, stock) and ours[0][2] == [False, True]
    assert ours[0][:2] == outcome(program, plain)[0][:2]


@widths
@pytest.mark.parametrize("engine", [checkpoint, safecheckpoint.reentrant.checkpoint])
def test_without_rewinding_weights_can_be_streamed(width, engine):
    def program(ckpt):
        blocks = blocks_of(width)
        if ckpt is not plain:
            Ring(blocks)
        with safecheckpoint.options(rewind=False):
            return run_stack(ckpt, blocks, width), gradients(blocks)

    assert_same(program, engine)


@pytest.mark.parametrize("change", ["mode", "stream"])
def test_without_rewinding_the_check_stays_on(change):
    layer = nn.Sequential(nn.Dropout(), nn.Tanh())
    with safecheckpoint.options(rewind=False):
        output = checkpoint(layer, leaf(), preserve_rng_state=change != "stream")
    layer.train(change != "mode")
    with pytest.raises(CheckpointError, match="rewind=False or --no-rewind leaves it so"):
        output.sum().backward()


def test_an_error_names_the_way_out():
    class Drifting(nn.Module):
        calls = 0

        def forward(self, t):
            self.calls += 1
            return (t * next(numbers)).sin()

    numbers = iter(range(1, 99))
    with pytest.raises(CheckpointError, match=r"options\(rewind=False\).*--no-rewind"):
        checkpoint(Drifting(), leaf()).sum().backward()


def test_rewind_must_be_a_bool():
    with pytest.raises(TypeError, match="rewind must be True or False"):
        safecheckpoint.options(rewind="no")
