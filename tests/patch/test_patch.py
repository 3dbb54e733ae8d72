"""patch(), unpatch() and is_patched()."""

import copy
import functools
import inspect
import pickle
import sys

import pytest
import torch
import torch.utils.checkpoint as stock
from helpers import assert_same, leaf, mlp, plain
from torch import nn
from torch.distributed._composable import checkpoint as composable
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.utils.checkpoint import CheckpointFunction, checkpoint, checkpoint_sequential

import safecheckpoint
from safecheckpoint import CheckpointError, CheckpointWarning, is_patched, patch, unpatch
from safecheckpoint._patch import divert
from safecheckpoint._route import Engine
from safecheckpoint._torch.entry_points import GENERATORS, HAS_DECORATOR_FORM

BOUND_EARLY = {
    "from-import": checkpoint,
    "partial": functools.partial(checkpoint, use_reentrant=True),
    "non-reentrant": functools.partial(checkpoint, use_reentrant=False, determinism_check="exact"),
    "function": lambda net, x: CheckpointFunction.apply(net, True, x),
    "sequential": lambda net, x: checkpoint_sequential(net, 2, x, use_reentrant=True),
}


def with_statistics():
    return nn.Sequential(nn.BatchNorm1d(8), mlp(dropout=0.5))


def train(ckpt):
    net = with_statistics()
    ckpt(net, torch.randn(6, 8)).sum().backward()
    return net


@pytest.mark.parametrize("name", BOUND_EARLY)
def test_references_bound_before_the_patch(name, patched):
    assert_same(train, BOUND_EARLY[name])


def test_the_decorator_form(patched):
    assert_same(train, lambda net, x: checkpoint(use_reentrant=False)(net)(x))


@pytest.mark.skipif(not HAS_DECORATOR_FORM, reason="torch has no decorator form")
def test_a_function_decorated_before_the_patch():
    decorated = checkpoint(use_reentrant=False)(plain)
    with patch():
        assert_same(train, decorated)


WRAPPERS = {
    "wrapper": checkpoint_wrapper,
    "reentrant wrapper": functools.partial(
        checkpoint_wrapper, checkpoint_impl=CheckpointImpl.REENTRANT
    ),
    "composable": composable,
}


@pytest.mark.filterwarnings("ignore:Please specify")
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("name", WRAPPERS)
def test_module_wrappers(name, nested):
    def program(ckpt):
        wrap = (lambda module: module) if ckpt is plain else WRAPPERS[name]
        inner = with_statistics()
        net = wrap(nn.Sequential(nn.Linear(8, 8), wrap(inner) if nested else inner))
        with patch():
            for _ in range(2):
                net(torch.randn(6, 8)).sum().backward()
        return [p.grad for p in net.parameters()], list(net.buffers())

    assert_same(program)


def test_composable_checks_the_output_and_survives_a_failed_forward(patched):
    scale = functools.partial(torch.full, (6, 8))

    class Masked(nn.Module):
        def forward(self, t):
            return t.sin() * scale(float(safecheckpoint.is_recomputing()))

    net = composable(Masked())
    with pytest.raises(RuntimeError, match="size"):
        net(leaf(5, 5))
    with pytest.raises(CheckpointError, match="Masked"):
        net(leaf()).sum().backward()


def torchs_insides():
    functions = [f for f in vars(stock).values() if inspect.isfunction(f)]
    functions.append(checkpoint.__wrapped__)
    return (
        type(stock),
        list(sys.meta_path),
        dict(vars(stock)),
        dict(vars(torch.autograd)),
        dict(vars(CheckpointFunction)),
        [(f.__code__, f.__defaults__, f.__kwdefaults__, dict(vars(f))) for f in functions],
    )


def test_unpatch_restores_torch_exactly():
    before = torchs_insides()
    signatures = inspect.signature(checkpoint), inspect.signature(checkpoint_sequential)
    patch()
    patch()
    assert is_patched() and torchs_insides() != before
    assert (inspect.signature(checkpoint), inspect.signature(checkpoint_sequential)) == signatures
    unpatch()
    assert not is_patched() and torchs_insides() == before
    unpatch()
    assert train(functools.partial(checkpoint, use_reentrant=False))[0].num_batches_tracked == 2


def records_graph():
    modes = []
    checkpoint(lambda t: modes.append(torch.is_grad_enabled()), leaf(), use_reentrant=True)
    return modes[0]


def test_blocks_nest_and_bring_back_what_was_there():
    with pytest.raises(KeyError), patch():
        with patch(reentrant="executor"):
            with patch():
                assert not records_graph()
            assert not records_graph()
        assert is_patched() and records_graph()
        raise KeyError
    assert not is_patched()


def test_a_backward_after_unpatch():
    def program(ckpt):
        net = with_statistics()
        with patch():
            loss = ckpt(net, leaf()).sum()
        loss.backward()
        return net

    assert_same(program, checkpoint)


def test_patched_models_pickle_and_deepcopy(patched):
    def program(ckpt):
        net = with_statistics()
        net.call = functools.partial(ckpt, use_reentrant=False)
        net = pickle.loads(pickle.dumps(copy.deepcopy(net)))
        net.call(net, leaf()).sum().backward()
        return net

    assert_same(program, checkpoint)


def with_a_new_option(fn, preserve_rng_state=True, offload=False, *args, **kwargs):
    yield


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("checkpoint", plain, "not the wrapper"),
        (GENERATORS[0], None, "missing"),
        (GENERATORS[0], with_a_new_option, r"new parameters \(offload\)"),
    ],
)
def test_an_unknown_torch_is_left_alone(name, value, message, monkeypatch):
    monkeypatch.setattr(stock, name, value)
    before = torchs_insides()
    with pytest.raises(CheckpointError, match=message):
        patch()
    assert not is_patched() and torchs_insides() == before


def test_a_bad_mode():
    with pytest.raises(ValueError, match="'hooks', 'executor', 'torch'"):
        patch(reentrant="stackless")


@pytest.mark.parametrize("name", ["partial", "function", "sequential"])
def test_reentrant_calls_can_stay_torchs(name):
    net = with_statistics()
    with patch(reentrant="torch"), safecheckpoint.report() as seen:
        BOUND_EARLY[name](net, leaf()).sum().backward()
        assert net[0].num_batches_tracked == 2
        assert [(row["engine"], row["calls"]) for row in seen.rows] == [("torch", 1)]
        assert 'went to torch: patch(reentrant="torch")' in str(seen)
        BOUND_EARLY["non-reentrant"](net, leaf()).sum().backward()
        assert net[0].num_batches_tracked == 3


@pytest.mark.parametrize(
    "call",
    [
        lambda: checkpoint_sequential(mlp(), 2, leaf(), leaf()),
        lambda: checkpoint(torch.sin, leaf(), use_reentrant=torch.ones(())),
        lambda: CheckpointFunction.apply(torch.mul, leaf(), leaf()),
    ],
)
def test_an_input_in_the_place_of_a_flag(call, patched):
    """The input used to be dropped in silence."""
    with pytest.raises(TypeError, match="must be True or False, not a Tensor"):
        call()


class Drifting(nn.Module):
    def forward(self, t):
        return (t + safecheckpoint.is_recomputing()).sin()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda net: functools.partial(checkpoint, net, use_reentrant=False),
        lambda net: checkpoint(use_reentrant=False)(net),
        checkpoint_wrapper,
        composable,
    ],
    ids=["call", "decorator", "wrapper", "composable"],
)
def test_torchs_own_default_does_not_overrule_options(wrap, patched):
    with safecheckpoint.options(determinism_check="metadata"):
        wrap(Drifting())(leaf()).sum().backward()
        with pytest.raises(CheckpointError):
            checkpoint(Drifting(), leaf(), determinism_check="default").sum().backward()


@pytest.mark.parametrize("name", ["checkpoint", "CheckpointFunction"])
def test_another_library_replaces_torchs_checkpoint(name, patched):
    """Calls then bypassed the patch in silence."""
    original = getattr(stock, name)
    with pytest.warns(
        CheckpointWarning, match=f"{name} has been replaced at .*test_patch"
    ) as caught:
        for _ in range(2):
            setattr(stock, name, plain)
            assert getattr(stock, name) is plain
            setattr(stock, name, original)
    assert len(caught) == 1


def test_replacing_it_by_something_covered_is_no_warning(patched, monkeypatch):
    for covered in (BOUND_EARLY["partial"], safecheckpoint.checkpoint):
        monkeypatch.setattr(stock, "checkpoint", covered)
        assert_same(train, stock.checkpoint)


@pytest.mark.parametrize(
    ("engine", "updates"), [(Engine.PLAIN, 1), (Engine.ORIGINAL, 2), (None, 1)], ids=str
)
@pytest.mark.parametrize("name", [*BOUND_EARLY, "imported", "composable"][1:])
def test_every_entry_can_be_diverted(name, engine, updates):
    others = {"imported": safecheckpoint.checkpoint, "composable": lambda n, x: composable(n)(x)}
    call = {**BOUND_EARLY, **others}[name]
    if engine is Engine.ORIGINAL and name == "non-reentrant":  # torch has no "exact" check
        call = functools.partial(call, determinism_check="default")
    net = with_statistics()
    with divert(engine), safecheckpoint.report() as seen:
        call(net, leaf()).sum().backward()
    (row,) = seen.rows
    assert net[0].num_batches_tracked == updates
    assert (row["calls"], row["recomputed"]) == (1, engine is None)
