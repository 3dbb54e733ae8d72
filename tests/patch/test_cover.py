"""Libraries' own checkpoint Functions under the patch."""

import copy
import functools
import gc
import inspect
import json
import random
import threading
import weakref

import pytest
import torch
from helpers import (
    Storages,
    assert_same,
    forget_sites,
    in_backward,
    leaf,
    loss_of,
    mlp,
    outcome,
    plain,
)
from own_checkpoints import BareCheckpoint, OffloadingCheckpoint, bare, named, offloading
from torch import nn
from torch.autograd import Function

import safecheckpoint
from safecheckpoint import CheckpointError, CheckpointWarning, cover, patch, unpatch
from safecheckpoint._patch import divert
from safecheckpoint._route import Engine


class Noisy(nn.Linear):
    def forward(self, t):
        return (super().forward(t) * random.uniform(1, 2)).sin()


def with_norm():
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh())


BLOCKS = {
    "dropout": lambda: mlp(dropout=0.5),
    "batch norm": with_norm,
    "python's random": lambda: Noisy(8, 8),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
}


def training(make, needs_gradient=True, autocast=False):
    def program(ckpt):
        blocks = nn.ModuleList([make(), make()])
        for _ in range(2):
            h = x = torch.randn(6, 8, requires_grad=needs_gradient)
            with torch.autocast("cpu", enabled=autocast):
                for block in blocks:
                    h = ckpt(block, h)
            loss_of(h).backward()
        return x.grad, blocks

    return program


def updates(apply):
    """How often one step updates a BatchNorm, and the report of that step."""
    block = with_norm()
    with safecheckpoint.report() as seen:
        apply(block, leaf()).sum().backward()
    return int(block[1].num_batches_tracked), seen


# ---------------------------------------------------------------- what is cured


@pytest.mark.parametrize("library", [bare, offloading])
@pytest.mark.parametrize("name", BLOCKS)
def test_state_is_rewound(name, library, patched):
    assert_same(training(BLOCKS[name]), library)


@pytest.mark.parametrize("library", [bare, offloading])
def test_autocast_is_rewound(library, patched):
    assert_same(training(mlp, autocast=True), library)


def test_a_backward_inside_the_autocast_block(patched):
    """The forward's cached casts have no graph, and would cut the weights off."""

    def program(ckpt):
        block = mlp()
        with torch.autocast("cpu"):
            loss_of(ckpt(block, leaf())).backward()
        return block

    assert_same(program, offloading)


@pytest.mark.parametrize("library", [bare, offloading])
def test_frozen_inputs(library, patched):
    assert_same(training(mlp, needs_gradient=False), library)


def test_integer_inputs_alone_are_loud(patched):
    with pytest.warns(CheckpointWarning, match="parameters get no gradient"):
        offloading(nn.Embedding(4, 8), torch.arange(4))


def test_a_loop_variable_and_a_module_among_the_arguments(patched):
    def program(ckpt):
        layers, h = nn.ModuleList(mlp() for _ in range(3)), leaf()
        norms = nn.ModuleList(with_norm() for _ in layers)
        for layer, norm in zip(layers, norms, strict=True):
            h = ckpt(lambda t, then: then(layer(t)), h, norm)
        loss_of(h).backward()
        return layers, norms

    assert_same(program, offloading)


def test_nested_and_retained(patched):
    def program(ckpt):
        first, second = with_norm(), Noisy(8, 8)
        loss = loss_of(ckpt(lambda t: ckpt(second, ckpt(first, t)), leaf()))
        loss.backward(retain_graph=True)
        loss.backward()
        return first, second

    assert_same(program, offloading)


def test_a_tensor_in_a_partial_keeps_its_gradient(patched):
    def program(ckpt):
        x, scale = leaf(), leaf()
        loss_of(ckpt(functools.partial(torch.mul, other=scale.sin()), x)).backward()
        return x.grad, scale.grad

    assert_same(program, offloading)


def test_a_buffer_that_is_updated_and_then_saved(patched):
    class Decaying(nn.Linear):
        def __init__(self):
            super().__init__(8, 8)
            self.register_buffer("scale", torch.ones(8))

        def forward(self, t):
            return super().forward(t) * self.scale.mul_(0.5)

    assert_same(training(Decaying), offloading)


def test_what_cannot_be_rewound_is_an_error(patched):
    local = threading.local()
    local.gain = 2
    loss = offloading(lambda t: (t * local.gain).sin(), leaf()).sum()
    local.gain = 3
    with pytest.raises(CheckpointError, match=r"via OffloadingCheckpoint.*other values"):
        loss.backward()


def test_an_overwritten_input_is_an_error(patched):
    h = leaf() * 2
    loss = bare(mlp(), h).sum()
    h += 1
    with pytest.raises(CheckpointError, match="other values"):
        loss.backward()


def test_a_write_that_has_no_copy_is_right_or_loud(patched):
    class Changing(nn.Linear):
        def forward(self, t):
            with torch.no_grad():
                self.change(self.weight)
            return super().forward(t)

    Changing.change = staticmethod(lambda weight: weight.clamp_(-1, 1))
    assert_same(training(lambda: nn.Sequential(Changing(8, 8), nn.Dropout())), bare)
    forget_sites()
    Changing.change = staticmethod(lambda weight: weight.mul_(0.5))
    with pytest.raises(CheckpointError, match=r"Changing\.weight"):
        offloading(Changing(8, 8), leaf()).sum().backward()


# ---------------------------------------------------------------- what stays as it is


class Counting(nn.Linear):
    def __init__(self, counts_now):
        super().__init__(8, 8)
        self.register_buffer("tokens", torch.zeros(()))
        self.counts_now = counts_now

    def forward(self, t):
        if self.counts_now():
            self.tokens += len(t)
        return super().forward(t).tanh()


@pytest.mark.parametrize(
    "counts_now", [torch.is_grad_enabled, lambda: not OffloadingCheckpoint.is_second_pass]
)
def test_a_layer_that_counts_in_one_pass(counts_now, patched):
    assert_same(training(lambda: Counting(counts_now)), offloading)


def test_a_layer_that_counts_in_the_second_pass_of_two_calls(patched):
    def program(ckpt):
        block = Counting(torch.is_grad_enabled)
        loss_of(ckpt(block, ckpt(block, leaf()))).backward()
        return block

    assert_same(program, offloading)


def test_a_python_counter_that_moves_in_the_second_pass_of_two_calls(patched):
    class Counter(nn.Linear):
        def forward(self, t):
            self.count += torch.is_grad_enabled()
            return super().forward(t).tanh()

    def program(ckpt):
        block = Counter(8, 8)
        block.count = 0
        loss_of(ckpt(block, ckpt(block, leaf()))).backward()
        return block, block.count

    assert_same(program, offloading)


def test_a_log_beside_an_update_that_must_be_rewound(patched):
    class Logged(nn.Linear):
        def forward(self, t):
            self.log.append(self.scale)
            self.scale *= 0.5
            return super().forward(t * self.scale).tanh()

    def program(ckpt):
        block = Logged(8, 8)
        block.log, block.scale = [], 1.0
        loss_of(ckpt(block, ckpt(block, leaf()))).backward()
        return block, block.log, block.scale

    assert_same(program, offloading)


def test_a_layer_that_leaves_something_for_the_second_pass(patched):
    class Stashing(nn.Linear):
        def __init__(self):
            super().__init__(8, 8)
            self.stash = []

        def forward(self, t):
            if in_backward():
                return super().forward(t * self.stash.pop())
            self.stash.append(t.detach().abs().max())
            return super().forward(t * self.stash[-1])

    assert_same(lambda ckpt: training(Stashing)(ckpt)[0], offloading)


def test_a_stream_that_the_library_rewinds_itself(patched):
    class Streams:
        second = None

    def forward(ctx, block, x):
        ctx.second = Streams.second
        return OffloadingCheckpoint.forward(ctx, block, x)

    def backward(ctx, gradient):
        today, Streams.second = Streams.second, ctx.second
        gradients = OffloadingCheckpoint.backward(ctx, gradient)
        Streams.second = today
        return gradients

    class Sharded(nn.Linear):
        def forward(self, t):
            with torch.random.fork_rng([]):
                torch.set_rng_state(Streams.second)
                t, Streams.second = torch.dropout(t, 0.5, True), torch.get_rng_state()
            return super().forward(torch.dropout(t, 0.5, True))

    def program(ckpt):
        Streams.second = torch.Generator().manual_seed(1).get_state()
        return training(lambda: Sharded(8, 8))(ckpt), Streams.second

    assert_same(program, named("ShardedCheckpoint", forward=forward, backward=backward).apply)


def test_the_stand_in_passes_for_the_module(patched):
    block = mlp()

    def forward(ctx, given, x):
        assert isinstance(given, nn.Sequential) and given == block and {block: 1}[given]
        assert (len(given), given[0], list(given), repr(given)) == (
            5,
            block[0],
            [*block],
            f"{block}",
        )
        assert vars(given) is vars(block) and type(copy.deepcopy(given)) is nn.Sequential
        given.mark = 1
        return OffloadingCheckpoint.forward(ctx, given, x)

    named("CuriousCheckpoint", forward=forward).apply(block, leaf()).sum().backward()
    assert block.mark == 1


def test_the_stand_in_passes_for_a_function(patched):
    def block(t):
        return t.sin()

    def forward(ctx, given, x):
        assert given and given.__name__ == "block" and str(inspect.signature(given)) == "(t)"
        return OffloadingCheckpoint.forward(ctx, given, x)

    named("CuriousCheckpoint", forward=forward).apply(block, leaf()).sum().backward()


@pytest.mark.parametrize("tiles_forward", [False, True])
def test_tiles_just_run_and_the_report_says_so(tiles_forward, patched):
    def forward(ctx, block, x):
        ctx.block, ctx.x = block, x
        return torch.cat([block(tile) for tile in x.chunk(2 if tiles_forward else 1)])

    def backward(ctx, gradient):
        x = ctx.x.detach().requires_grad_()
        with torch.enable_grad():
            for tile, part in zip(x.chunk(2), gradient.chunk(2), strict=True):
                ctx.block(tile).backward(part)
        return None, x.grad

    block, x = mlp(), leaf()
    with safecheckpoint.report() as seen:
        named("TiledCheckpoint", forward=forward, backward=backward).apply(
            block, x
        ).sum().backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(block(x).sum(), x)[0])
    assert ("exactly once" if tiles_forward else "other inputs") in str(seen)


def test_a_compressed_input_is_no_error(patched):
    def forward(ctx, block, x):
        y = OffloadingCheckpoint.forward(ctx, block, x)
        ctx.copy = ctx.copy.bfloat16().float()
        return y

    with pytest.warns(CheckpointWarning, match="recomputed from other values"):
        named("SmallCheckpoint", forward=forward).apply(mlp(), leaf()).sum().backward()


def test_no_input_is_held_and_all_is_freed_with_the_graph(patched, no_gc):
    storages, block = Storages(), with_norm()
    loss, reference = offloading(block, storages.watch(leaf() * 2)).sum(), weakref.ref(block)
    assert storages.alive() == 0
    loss.backward()
    del block, loss
    assert reference() is None


def test_a_frozen_block_gets_no_backward(patched):
    assert not offloading(mlp().requires_grad_(False), torch.randn(6, 8)).requires_grad


# ---------------------------------------------------------------- which classes


def test_a_later_class_and_a_subclass_are_covered_once(patched):
    class LaterCheckpoint(OffloadingCheckpoint):
        @classmethod
        def apply(cls, block, x):
            return super().apply(block, x) * 1

    count, seen = updates(LaterCheckpoint.apply)
    (row,) = seen.rows
    assert (count, row["name"], row["recomputed"]) == (1, "Sequential via LaterCheckpoint", 1)


def test_another_name_is_reported_until_it_is_covered(patched):
    cls = named("Twice")
    count, seen = updates(cls.apply)
    assert count == 2 and "Twice at own_checkpoints.py" in str(seen)
    assert "cover(Twice) or run --cover Twice" in json.dumps(seen.to_dict())
    assert cover(cls) is cover(cls) is cls
    assert_same(training(with_norm), cls.apply)


def test_cover_waits_for_the_patch_and_finds_a_later_callable():
    @cover
    class Late(Function):
        @staticmethod
        def forward(ctx, x, block):
            return OffloadingCheckpoint.forward(ctx, block, x)

        @staticmethod
        def backward(ctx, gradient):
            return OffloadingCheckpoint.backward(ctx, gradient)[::-1]

    assert updates(lambda block, x: Late.apply(x, block))[0] == 2
    for _ in range(2):
        with patch():
            assert_same(training(with_norm, False), lambda block, x: Late.apply(x, block))


@pytest.mark.parametrize("wrong", [nn.Linear, offloading, BareCheckpoint.apply, "Twice", Function])
def test_cover_needs_a_function(wrong):
    with pytest.raises(TypeError, match="needs a subclass of"):
        cover(wrong)


@pytest.mark.parametrize(
    ("module", "library"),
    [
        ("megatron.core.tensor_parallel.random", "Megatron"),
        ("transformer_engine.pytorch.distributed", "Transformer Engine"),
    ],
)
def test_libraries_that_manage_both_passes_are_left_alone(module, library, patched):
    cls = named("CheckpointFunction", module)
    count, seen = updates(cls.apply)
    assert count == 2 and f"left alone in its backward: {library} manages" in str(seen)
    assert updates(cover(cls).apply)[0] == 1


def test_an_apply_from_before_the_patch_is_reported():
    apply = OffloadingCheckpoint.apply
    with patch():
        assert "bound before the patch" in str(updates(apply)[1])


def test_reentrant_torch_leaves_them_alone():
    with patch(reentrant="torch"):
        for apply in (offloading, cover(named("Twice")).apply):
            count, seen = updates(apply)
            assert count == 2 and 'patch(reentrant="torch") is on' in str(seen)


def test_unpatch_undoes_it_all():
    own = named("OwnCheckpoint", apply=lambda *args: None)
    classes = (Function, OffloadingCheckpoint, own)
    before = [dict(vars(cls)) for cls in classes]
    patch()
    later, covered = named("LaterCheckpoint"), cover(named("Twice"))
    bound = later.apply
    unpatch()
    assert [dict(vars(cls)) for cls in classes] == before
    assert "apply" not in {**vars(later), **vars(covered), **vars(named("LastCheckpoint"))}
    assert updates(bound)[0] == 2


def test_a_short_lived_class_is_freed(patched):
    reference = weakref.ref(cover(named("BriefCheckpoint")))
    gc.collect()
    assert reference() is None


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning")
def test_inside_compiled_code(patched):
    assert_same(training(with_norm), torch.compile(offloading, backend="aot_eager"))


# ---------------------------------------------------------------- comparing runs


@pytest.mark.parametrize("library", [bare, offloading])
@pytest.mark.parametrize("name", BLOCKS)
def test_the_plain_run_is_the_plain_call(name, library):
    program = training(BLOCKS[name], needs_gradient=False)
    with divert(Engine.PLAIN), safecheckpoint.report() as seen:
        assert outcome(program, library) == outcome(program, plain)
    assert [row["engine"] for row in seen.rows] == ["a plain call"]


def test_the_plain_run_of_a_forward_that_empties_or_detaches_its_input():
    def empties(ctx, block, x):
        y = OffloadingCheckpoint.forward(ctx, block, x)
        x.data = torch.empty(0)
        return y

    def detaches(ctx, block, x):
        return OffloadingCheckpoint.forward(ctx, block, x.detach())

    for forward in (empties, detaches):
        program = training(with_norm)
        with divert(Engine.PLAIN):
            apply = named("OtherCheckpoint", forward=forward).apply
            assert outcome(program, apply) == outcome(program, plain)


def test_the_plain_run_of_a_forward_that_detaches_its_result_is_loud():
    cls = named("OtherCheckpoint", forward=lambda ctx, block, x: block(x).detach_())
    with divert(Engine.PLAIN), pytest.raises(CheckpointError, match="checkpointing off"):
        cls.apply(mlp(), leaf())


@pytest.mark.parametrize(
    ("name", "make", "code"),
    [("OwnCheckpoint", with_norm, 1), ("OwnCheckpoint", mlp, 0), ("Twice", with_norm, 2)],
)
def test_verify(name, make, code):
    cls, block, x = named(name), make(), leaf()
    verification = safecheckpoint.verify(lambda: loss_of(cls.apply(block, x)).backward())
    assert verification.exit_code == code, verification
    assert ("cover(Twice)" in str(verification)) == (code == 2)
