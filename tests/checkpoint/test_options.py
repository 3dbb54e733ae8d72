"""``options`` and ``leave_alone``: the ways out, for calls that the user does not own."""

import copy
import gc
import random
import warnings
import weakref

import pytest
import torch
from helpers import assert_same, in_backward, leaf, mlp, train
from torch import nn

from safecheckpoint import (
    CheckpointError,
    CheckpointWarning,
    checkpoint,
    leave_alone,
    options,
    reentrant,
)


def drifting(t):
    return (t + in_backward()).sin()


def is_caught(out):
    try:
        out.sum().backward()
    except CheckpointError:
        return True
    return False


@pytest.mark.parametrize("ckpt", [checkpoint, reentrant.checkpoint])
def test_the_block_counts_for_the_forwards_inside_it(ckpt):
    before = ckpt(drifting, leaf())
    with options(determinism_check="metadata"):
        inside = ckpt(drifting, leaf())
        assert is_caught(before)
    assert not is_caught(inside)
    assert is_caught(ckpt(drifting, leaf()))


def test_an_exception_ends_the_block():
    with pytest.raises(KeyError), options(determinism_check="none"):
        raise KeyError
    assert is_caught(checkpoint(drifting, leaf()))


def test_an_inner_block_changes_only_what_it_names():
    with options(determinism_check="none", on_keep="raise"):
        with options(determinism_check="default"):
            assert is_caught(checkpoint(drifting, leaf()))
            with pytest.raises(CheckpointError, match="on_keep"):
                checkpoint(torch.tanh_, leaf() * 2)
        assert not is_caught(checkpoint(drifting, leaf()))


@pytest.mark.parametrize(("block", "argument"), [("none", "default"), ("exact", "none")])
def test_an_explicit_argument_wins(block, argument):
    with options(determinism_check=block):
        out = checkpoint(drifting, leaf(), determinism_check=argument)
    assert is_caught(out) == (argument == "default")


def test_a_nested_call_keeps_its_options_when_the_backward_comes_later():
    def outer(t):
        return checkpoint(drifting, t.sin()).sin()

    with options(determinism_check="metadata"):
        out = checkpoint(outer, leaf())
    assert not is_caught(out)


@pytest.mark.parametrize("ckpt", [checkpoint, reentrant.checkpoint])
def test_on_mismatch_warns_once_and_goes_on(ckpt):
    with pytest.warns(CheckpointWarning, match="other values") as caught:
        for _ in range(3):
            with options(on_mismatch="warn"):
                out = ckpt(drifting, x := leaf())
            out.sum().backward()
    assert len(caught) == 1 and torch.equal(x.grad, (x + 1).cos())


def test_on_keep_raises_each_time_and_names_the_cause():
    with options(on_keep="raise"):
        for _ in range(2):
            with pytest.raises(CheckpointError, match=r"(?s)on_keep.*input in place"):
                checkpoint(torch.tanh_, leaf() * 2)
        assert_same(lambda ckpt: train(ckpt, mlp()))


@pytest.mark.parametrize("value", ["loud", True, ["warn"]])
@pytest.mark.parametrize(
    ("name", "good"),
    [
        ("determinism_check", "'default', 'metadata', 'exact', 'none'"),
        ("on_mismatch", "'raise', 'warn'"),
        ("on_keep", "'warn', 'raise'"),
    ],
)
def test_a_bad_value_lists_the_good_ones(name, good, value):
    with pytest.raises(ValueError, match=f"{name} must be one of {good}"):
        options(**{name: value})


def test_one_site_warns_once_for_each_cause():
    """All of a library's models share one site, so the first warning used to hide the rest."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            for layer in (nn.Tanh(), nn.ELU(inplace=True), nn.LazyLinear(8)):
                checkpoint(layer, leaf() * 2)
    first, second = (str(w.message) for w in caught if w.category is CheckpointWarning)
    assert "input in place" in first and "lazy module" in second


# ---------------------------------------------------------------- leave_alone


class Counting(nn.Linear):
    """Each count is 1 after a step if it is rewound, and 2 if it is left alone."""

    def __init__(self):
        super().__init__(8, 8)
        self.calls, self.log, self.table = 0, [], {"a": 0, "b": 0}
        self.register_buffer("total", torch.zeros(()))
        self.norm = nn.BatchNorm1d(8)

    def forward(self, t):
        self.calls += 1
        self.late = getattr(self, "late", 0) + 1
        self.log.append(None)
        self.table["a"] += 1
        self.table["b"] += 1
        self.total.add_(1)
        return self.norm(super().forward(t)).tanh()

    def counted_twice(self):
        counts = {"calls": self.calls, "late": self.late, "log": len(self.log), **self.table}
        counts |= {"total": self.total, "norm": self.norm.num_batches_tracked}
        assert all(count in (1, 2) for count in counts.values())
        return " ".join(name for name, count in counts.items() if count == 2)


@pytest.mark.parametrize("is_child", [False, True])
@pytest.mark.parametrize(
    ("what", "twice"),
    [
        (lambda m: [m], "calls late log a b total norm"),
        (lambda m: [m, "calls", "log"], "calls log"),
        (lambda m: [m, "late"], "late"),
        (lambda m: [m, "total"], "total"),
        (lambda m: [m, "norm"], "norm"),
        (lambda m: [m.norm], "norm"),
        (lambda m: [m.total], "total"),
        (lambda m: [m.log], "log"),
        (lambda m: [m.table, "b"], "b"),
    ],
)
def test_only_what_is_left_alone_sees_both_passes(what, twice, is_child):
    net = Counting()
    leave_alone(*what(net))
    train(checkpoint, nn.Sequential(net) if is_child else net, steps=1)
    assert net.counted_twice() == twice


def test_the_other_attributes_of_a_module_are_still_rewound():
    """Rewinding them deleted the module's tables of hooks, and the recompute crashed."""

    def program(ckpt):
        net, x = mlp(dropout=0.5), leaf()
        for module in net.modules():
            leave_alone(module, "calls")
        out = ckpt(net, x)
        net.eval()
        out.sum().backward()
        return x.grad, net

    assert_same(program)


def test_an_attribute_that_is_left_alone_is_not_rewound_with_the_others():
    class Trainer:
        def block(self, t):
            seen.append((self.phase, self.epoch))
            return (t + self.epoch).sin()

    trainer, seen = Trainer(), []
    trainer.phase, trainer.epoch = "forward", 0
    leave_alone(trainer, "phase")
    out = checkpoint(trainer.block, leaf())
    trainer.phase, trainer.epoch = "backward", 1
    out.sum().backward()
    assert seen == [("forward", 0), ("backward", 1), ("backward", 0)]


def test_a_generator_that_is_left_alone_moves_on():
    generator, draws = random.Random(0), []
    leave_alone(generator)
    train(checkpoint, lambda t: (draws.append(generator.random()), t.sin())[1], steps=1)
    assert len(set(draws)) == 2


def test_leave_alone_counts_after_a_first_call_too():
    net = Counting()
    earlier = checkpoint(net, leaf())
    leave_alone(net, "calls")
    train(checkpoint, net, steps=1)
    assert net.calls == 3 and net.late == 2 and earlier.requires_grad


def test_leave_alone_neither_holds_the_object_nor_passes_to_a_copy():
    net = Counting()
    leave_alone(net)
    reference, net = weakref.ref(net), copy.deepcopy(net)
    gc.collect()
    train(checkpoint, net, steps=1)
    assert reference() is None and net.counted_twice() == ""


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((3,), TypeError, "the object that holds the state"),
        ((nn.Tanh(), ["a", "b"]), TypeError, "each on its own"),
        ((nn.Tanh(), "norm.calls"), ValueError, r"leave_alone\(obj.norm, 'calls'\)"),
    ],
)
def test_leave_alone_names_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        leave_alone(*arguments)
