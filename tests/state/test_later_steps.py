"""What a call site did in earlier steps must not change the result of this one."""

import contextlib
import gc
import tracemalloc
import types

import pytest
import torch
from helpers import (
    Storages,
    assert_same,
    leaf,
    loss_of,
    mlp,
    recomputes,
)
from torch import nn
from torch.distributions import Normal

from safecheckpoint import CheckpointError, budget, checkpoint, report

# ---------------------------------------------------------------- writes behind a flag


class Trainer:
    def block(self, t):
        if self.is_due:
            self.net.weight.data.mul_(1 - self.decay)
            self.is_due = not self.clears_flag
        return self.net(t).tanh()


class Layer(Trainer, nn.Module):
    pass


@pytest.mark.parametrize("kind", [Trainer, Layer])
@pytest.mark.parametrize("cleared_by", ["the forward", "the caller"])
def test_a_weight_decays_behind_a_flag_after_a_warm_up(kind, cleared_by):
    """Only small weights were guarded once a site was trusted, and only under a module's flag."""

    def program(ckpt):
        owner = kind()
        owner.net, owner.clears_flag = nn.Linear(600, 600), cleared_by == "the forward"
        for step in range(4):
            owner.is_due, owner.decay = True, 1e-5 * max(step - 1, 0)
            loss = loss_of(ckpt(owner.block, leaf(2, 600)))
            owner.is_due = False
            loss.backward()
        return owner.net

    assert_same(program)


def test_set_up_behind_a_flag_adds_to_a_list_in_the_closure():
    """That list is not rewound, so rewinding the flag added to it again."""

    def program(ckpt):
        net, announcements = mlp(), []
        net.is_ready = False

        def block(t):
            if not net.is_ready:
                announcements.append("ready")
                net.is_ready = True
            return net(t)

        loss_of(ckpt(block, leaf())).backward()
        return net, announcements

    assert_same(program)


def test_arguments_are_unpacked_before_the_set_up_is_undone():
    """An unpack hook can be an outer region's, whose recompute needs what was set up."""
    net, seen = mlp(), []
    net.table = None

    def block(t):
        if net.table is None:
            net.table = torch.linspace(1, 2, 8)
        return net(t * net.table)

    def unpack(tensor):
        seen.append(net.table is not None)
        return tensor

    with report() as done:
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, unpack):
            out = checkpoint(block, leaf())
        out.sum().backward()
    assert seen == [True] and recomputes(done) == 1


# ---------------------------------------------------------------- writes that start late


@pytest.mark.parametrize("rows", [2**11, 2**11 + 1, 2**15])
def test_a_few_rows_of_a_buffer_are_written_through_data(rows):
    def program(ckpt):
        net = mlp()
        net.register_buffer("totals", torch.zeros(rows, 8))

        def block(t, counts):
            if counts:
                net.totals.data[3] += t.detach().sum(0)
            return net(t)

        for step in range(4):
            loss_of(ckpt(block, leaf(), step > 1)).backward()
        return net

    assert_same(program)


def late_teacher(teach, has_buffer=True):
    def program(ckpt):
        blocks = nn.ModuleList(mlp() for _ in range(10))
        blocks[-1].requires_grad_(False)
        blocks[-1].register_buffer("mean", torch.zeros(8) if has_buffer else None)
        is_warm = [False]

        def block(index, t):
            if is_warm[0] and index == 1:
                t = teach(blocks[-1], t)
            return blocks[index](t)

        for step in range(6):
            h, is_warm[0] = leaf(), step > 3
            for index in range(3):
                h = ckpt(block, index, h)
            loss_of(h).backward()
        return blocks

    return program


@pytest.mark.parametrize("is_read", [False, True])
def test_a_block_that_was_idle_begins_to_write_through_data(is_read):
    def teach(teacher, t):
        teacher.mean.data.lerp_(t.detach().mean(0), 0.1)
        return t - teacher.mean if is_read else t

    assert_same(late_teacher(teach))


def test_a_weight_below_a_member_that_is_written_before_the_member_is_called():
    """Until it is called, what is below a member of a long list is checked, and not rewound."""

    def teach(teacher, t):
        teacher[0].weight.mul_(0.5)
        return teacher(t)

    with pytest.raises(CheckpointError, match=r"parameter Linear\.weight"):
        late_teacher(teach, has_buffer=False)(checkpoint)


def test_a_forward_that_gives_its_module_a_new_parameter():
    """That was taken for the work of sharding, and happened twice."""

    class Renewing(nn.Linear):
        def forward(self, t):
            self.bias = nn.Parameter(self.bias.detach() / 2, requires_grad=False)
            return super().forward(t).tanh()

    def program(ckpt):
        loss_of(ckpt(net := Renewing(8, 8), leaf())).backward()
        return net

    assert_same(program)


@pytest.mark.parametrize("place", ["buffer", "parameter"])
def test_budget_zero_with_a_write_that_has_no_copy(place):
    """This is right on torch's checkpoint, and was an error."""

    def program(ckpt):
        net, table = mlp(), torch.zeros(2**16, 8)
        net.table = nn.Buffer(table) if place == "buffer" else nn.Parameter(table, False)
        with budget(0):
            out = ckpt(lambda t: net(t * net.table.fill_(2)[0]), leaf())
        loss_of(out).backward()
        return net

    assert_same(program)


def test_a_large_table_that_was_read_is_changed_in_one_row_before_the_backward():
    """The samples miss that row, but the checksum does not."""
    table = torch.ones(2**16, 8)
    loss = checkpoint(lambda t: (t + table).sin(), leaf(8)).sum()
    table[3] = 0
    with pytest.raises(CheckpointError, match="'table' in its closure was changed in place"):
        loss.backward()


# ---------------------------------------------------------------- reads that start late


@pytest.mark.parametrize("read", [torch.mean, len, lambda last: last.shape[1]])
def test_a_replaced_map_is_first_read_in_a_later_step(read):
    """One call was watched, and the later ones let go of what they had read."""

    class Remembering(nn.Linear):
        last, reads = None, False

        def forward(self, t):
            h = super().forward(t) + (read(self.last) / 1000 if self.reads else 0)
            self.last = h.detach()
            return h.tanh()

    def program(ckpt):
        net = Remembering(8, 8)
        for step in range(4):
            net.reads = step == 3
            loss_of(ckpt(net, ckpt(net, leaf(4096, 8)))).backward()
        return net

    assert_same(program)


def test_only_the_length_of_the_labels_is_read_before_they_are_masked():
    def program(ckpt):
        net, batch = mlp(), {"x": leaf(), "labels": torch.arange(6)}
        logits = ckpt(lambda b: net(b["x"] / b["labels"].size(0)), batch)
        batch["labels"][0] = -100
        nn.functional.cross_entropy(logits, batch["labels"]).backward()
        return net

    assert_same(program)


# ---------------------------------------------------------------- nothing piles up

WRAPS = {
    "distribution": lambda t: Normal(t, 1.0),
    "dict of those": lambda t: {"prior": Normal(t, 1.0)},
    "namespace": lambda t: types.SimpleNamespace(inner=types.SimpleNamespace(value=t)),
    "closure": lambda t: lambda: t,
    "bound method": lambda t: t.sum,
    "its method": lambda t: Normal(t, 1.0).sample,
    "long list": lambda t: [t] * 300,
}


@pytest.mark.parametrize("size", [None, "1GiB"])
@pytest.mark.parametrize("stored_by", ["the forward", "the caller"])
@pytest.mark.parametrize("wrap", WRAPS)
def test_a_stored_result_does_not_keep_every_step_alive(wrap, stored_by, size):
    """It was let go only if the forward had replaced it, and only by a recompute."""

    class Gated(nn.Linear):
        def forward(self, t):
            h = super().forward(t)
            gate = h.sigmoid()
            if stored_by == "the forward":
                self.last = WRAPS[wrap](gate)
            return h.tanh(), gate

    net, batches = Gated(8, 8), Storages()
    with contextlib.nullcontext() if size is None else budget(size):
        for _ in range(10):
            h, gate = checkpoint(net, batches.watch(torch.randn(6, 8)))
            if stored_by == "the caller":
                net.last = WRAPS[wrap](gate)
            h.sum().backward()
    gc.collect()
    assert batches.alive() <= 2


@pytest.mark.slow
@pytest.mark.parametrize("size", [None, "1GiB"])
def test_what_is_learned_of_a_recurrence_does_not_grow_with_its_lengths(size, monkeypatch):
    """A smaller cache is full sooner. Without any bound, this holds over 600 KiB."""
    monkeypatch.setattr("safecheckpoint._base.cache._MOST", 256)
    cell = nn.Linear(8, 8)

    def unroll(h, length):
        for _ in range(length):
            h = cell(h).tanh().sin()
        return h

    tracemalloc.start()
    with contextlib.nullcontext() if size is None else budget(size):
        for length in range(20, 80):
            checkpoint(unroll, leaf(), length).sum().backward()
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 256 * 2**10
