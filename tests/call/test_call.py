"""One-time set-up inside a region, and the second attempt that it can need.

Set-up code may mark itself as done out of reach. Rewinding its work then left it half done, and
the recompute raised or gave other values, where torch's checkpoint is right.
"""

import contextlib
import functools
import itertools

import pytest
import torch
from helpers import (
    assert_same,
    in_backward,
    leaf,
    loss_of,
    train,
)
from torch import nn

from safecheckpoint import CheckpointError, budget, checkpoint, create_selective_checkpoint_contexts


def by_flag(module, work):
    def prepare():
        if not hasattr(module, "is_ready"):
            module.is_ready = True
            work(module)

    return prepare


def by_cache(module, work):
    return functools.cache(lambda: work(module))


def by_iterator(module, work):
    jobs = iter([work])
    return lambda: [job(module) for job in jobs]


def by_one_shot_hook(module, work):
    def hook(*_):
        work(module)
        handle.remove()

    handle = module.register_forward_pre_hook(hook)
    return int


MARKS = [by_flag, by_cache, by_iterator, by_one_shot_hook]
WORK = {
    "attribute": lambda m: setattr(m, "gain", 2.0),
    "new buffer": lambda m: m.register_buffer("table", torch.arange(8) / 8),
    "random table": lambda m: setattr(m, "table", torch.rand(8)),
    "buffer in place": lambda m: m.scale.mul_(3),
    "item": lambda m: m.sizes.update(width=8),
    "gradient hook": lambda m: m.weight.register_hook(lambda gradient: gradient / 2),
}


class SetUp(nn.Linear):
    def __init__(self, mark=by_cache, work=WORK["attribute"]):
        super().__init__(8, 8)
        self.register_buffer("scale", torch.ones(8))
        self.gain, self.mask, self.sizes, self.prepare = 1.0, 1.0, {}, mark(self, work)

    def forward(self, t):
        self.prepare()
        h = t * (self.scale * self.gain) + getattr(self, "table", 0) + len(self.sizes)
        return super().forward(h * self.mask).tanh()


@pytest.mark.parametrize("work", WORK)
@pytest.mark.parametrize("mark", MARKS)
def test_set_up_happens_once(mark, work):
    def program(ckpt):
        # The second model comes to a call site that has already learnt from the first.
        nets = [SetUp(mark, WORK[work]) for _ in range(2)]
        return [train(ckpt, net, calls=2) for net in nets], nets

    assert_same(program)


@pytest.mark.parametrize("way", ["exact", "metadata", "none", "nested", "budget(0)", "selective"])
def test_set_up_under_each_option(way):
    options = {"determinism_check": way} if way in ("exact", "metadata", "none") else {}
    if way == "selective":
        stored = [torch.ops.aten.addmm.default]
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, stored)

    def program(ckpt):
        net = SetUp()
        function = (lambda t: ckpt(net, t.sin()).sin()) if way == "nested" else net
        with budget(0) if way == "budget(0)" else contextlib.nullcontext():
            return train(ckpt, function, **options), net

    assert_same(program)


@pytest.mark.filterwarnings("ignore::safecheckpoint.CheckpointWarning")
@pytest.mark.parametrize("mark", MARKS)
def test_a_weight_is_rescaled_through_data_once(mark):
    """The rewound flag made the recompute rescale it again, which no version counter shows."""

    def program(ckpt):
        net = SetUp(mark, lambda m: m.weight.data.div_(3))
        return train(ckpt, net), net

    assert_same(program)


def test_a_hook_on_the_accumulated_gradient_is_registered_once():
    def halve(weight):
        weight.grad /= 2

    def program(ckpt):
        net = SetUp(by_flag, lambda m: m.weight.register_post_accumulate_grad_hook(halve))
        return train(ckpt, net), net

    assert_same(program)


def test_set_up_that_rounding_could_explain():
    """Under autocast the half-rewound recompute passed the check, with wrong gradients."""

    def program(ckpt):
        net = SetUp(by_cache, lambda m: setattr(m, "gain", 1.01))
        return train(ckpt, torch.autocast("cpu")(net.forward)), net

    assert_same(program)


def test_a_table_whose_length_is_noted_out_of_reach():
    class Extent:
        length = 0

    class Table:
        def rows(self, length):
            if length > self.extent.length:
                self.values, self.extent.length = torch.arange(length).cos()[:, None], length
            return self.values[:length]

    class Block(nn.Linear):
        def forward(self, t):
            return super().forward(t * self.table.rows(len(t))).tanh()

    def program(ckpt):
        net = Block(8, 8)
        net.table = Table()
        net.table.extent = Extent()
        for length in (4, 4, 6, 5, 9):
            loss_of(ckpt(net, leaf(length, 8))).backward()
        return net

    assert_same(program)


@pytest.mark.filterwarnings("ignore")
def test_observers_that_resize_their_buffers():
    """Quantisation-aware training failed on its first step."""
    quantization = pytest.importorskip("torch.ao.quantization")

    def program(ckpt):
        net = nn.Sequential(nn.Linear(8, 8))
        net.qconfig = quantization.get_default_qat_qconfig("x86")
        return train(ckpt, net := quantization.prepare_qat(net), steps=3), net

    assert_same(program)


def test_a_recompute_that_is_told_to_reuse_the_forwards_record():
    """The rewind took away the routing that context_fn's context was there to replay."""

    class Router(nn.Linear):
        def forward(self, t):
            scores = super().forward(t).softmax(1)
            if not self.is_replaying:
                self.routes.append(scores.detach().topk(3).indices)
            return scores.gather(1, self.routes[-1]).sin()

    def program(ckpt):
        @contextlib.contextmanager
        def replaying():
            net.is_replaying = True
            try:
                yield
            finally:
                net.is_replaying = False

        net = Router(8, 8)
        net.routes, net.is_replaying = [], False
        train(ckpt, net, context_fn=lambda: (contextlib.nullcontext(), replaying()))
        return net, net.routes

    assert_same(program)


def test_set_up_in_a_large_model_takes_one_attempt():
    runs = []

    def program(ckpt):
        blocks = nn.ModuleList(nn.Sequential(SetUp(), nn.BatchNorm1d(8)) for _ in range(16))
        blocks[0][0].prepare()

        def layer(t, index):
            runs.append((index, in_backward()))
            return blocks[index](t)

        h = x = leaf()
        for index in range(2):
            h = ckpt(layer, h, index)
        blocks[9][1].running_mean += 1
        loss_of(h).backward()
        return x.grad, blocks

    assert_same(program)
    assert runs.count((1, True)) == 1


# ---------------------------------------------------------------- what a second attempt must not do


@pytest.mark.parametrize("change", ["one row", "within bfloat16's rounding"])
def test_changes_between_the_passes_stay_rewound(change):
    """No sample shows these changes, so a second attempt that left them in would be believed."""

    def program(ckpt):
        net, gradients = SetUp(), []
        net.mask = torch.ones(512, 8)
        for _ in range(3):
            with torch.autocast("cpu", enabled=change != "one row"):
                loss = loss_of(ckpt(net, x := leaf(512, 8)))
            without_row = net.mask.index_fill(0, torch.tensor(201), 0)
            net.mask = without_row if change == "one row" else net.mask * 1.01
            gradients += torch.autograd.grad(loss, x)
        return gradients

    assert_same(program)


def test_what_the_forward_made_is_not_written_twice():
    class Counting(SetUp):
        def forward(self, t):
            self.prepare()
            self.count += 1
            return super().forward(t)

    def program(ckpt):
        net = Counting(work=lambda m: setattr(m, "count", torch.zeros(())))
        return train(ckpt, net), net.count

    assert_same(program)


def test_statistics_beside_the_set_up_are_updated_once():
    def program(ckpt):
        net = nn.Sequential(SetUp(), nn.BatchNorm1d(8), nn.Dropout())
        return train(ckpt, net), net

    assert_same(program)


def test_a_rescue_does_not_excuse_a_later_mismatch():
    net, drift = SetUp(), itertools.chain([0, 0, 0], itertools.count(1))

    def block(t):
        return net(t + next(drift))

    with pytest.raises(CheckpointError, match="other values"):
        for step in range(2):  # noqa: B007
            train(checkpoint, block, steps=1)
    assert step == 1


def test_running_out_of_memory_is_not_tried_again():
    class Full(SetUp):
        def forward(self, t):
            if in_backward():
                raise torch.OutOfMemoryError(next(runs))
            return super().forward(t)

    runs = iter("abc")
    with pytest.raises(torch.OutOfMemoryError):
        train(checkpoint, Full())
    assert next(runs) == "b"
