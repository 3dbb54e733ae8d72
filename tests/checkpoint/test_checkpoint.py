"""The drop-in call: options, inputs, outputs and autograd features."""

import collections
import contextlib
import copy
import dataclasses
import functools
import threading

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from helpers import (
    ROOT,
    Storages,
    assert_same,
    bits,
    leaf,
    mlp,
    plain,
    python,
    recomputes,
    run_code,
)
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.flop_counter import FlopCounterMode

import safecheckpoint
from safecheckpoint import CheckpointError, checkpoint, checkpoint_sequential, is_recomputing

keep_matmuls = functools.partial(
    safecheckpoint.create_selective_checkpoint_contexts, [torch.ops.aten.mm.default]
)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"preserve_rng_state": False},
        {"early_stop": False},
        {"debug": True},
        {"context_fn": keep_matmuls},
        {"context_fn": keep_matmuls, "debug": True},
        {"respect_saved_tensors_hooks": True},
        *({"determinism_check": level} for level in ("metadata", "exact", "none")),
    ],
    ids=lambda options: "-".join(options),
)
def test_every_option_gives_the_plain_result(options):
    def program(ckpt):
        net, x, w = mlp(dropout=0.5), leaf(), leaf(8, 8)
        out = ckpt(lambda t, scale: net(t @ w) * scale, x, scale=2.0, **options)
        out.square().sum().backward()
        return out, x.grad, w.grad, net

    assert_same(program)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: checkpoint(torch.sin, leaf(), determinism_check="all"), ValueError, "'exact'"),
        (lambda: checkpoint(leaf()), TypeError, "needs a function"),
        (lambda: checkpoint(None, leaf()), TypeError, "needs a function"),
        (lambda: checkpoint(torch.sin, leaf(), context_fn=(1, 2)), TypeError, "must be a function"),
        (lambda: checkpoint(torch.sin, leaf(), context_fn=list), TypeError, "two context managers"),
        (lambda: checkpoint(scale=2), ValueError, "Unexpected keyword arguments: scale"),
        (lambda: checkpoint_sequential(mlp(), 0, leaf()), ValueError, "between 1 and .* 5"),
        (lambda: checkpoint_sequential(mlp(), 6, leaf()), ValueError, "between 1 and .* 5"),
        (lambda: checkpoint_sequential(mlp(), 2.0, leaf()), TypeError, "integer"),
        (lambda: checkpoint_sequential(mlp(), 2, leaf(), mask=1), ValueError, "mask"),
        (lambda: checkpoint_sequential(mlp(), 1, leaf(), leaf()), TypeError, "only one input"),
        (lambda: checkpoint_sequential(mlp(), 1, leaf(), [leaf()]), TypeError, "not a list"),
        (lambda: checkpoint(torch.sin, leaf(), use_reentrant="no"), TypeError, "True or False"),
        (lambda: safecheckpoint.CheckpointFunction.apply(torch.sin, leaf()), TypeError, "True or"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_torchs_names_are_all_here():
    assert set(torch.utils.checkpoint.__all__) <= set(safecheckpoint.__all__)
    assert all(hasattr(safecheckpoint, name) for name in safecheckpoint.__all__)
    assert issubclass(CheckpointError, torch.utils.checkpoint.CheckpointError)


def test_decorator_on_a_method_passes_every_keyword_on():
    def program(ckpt):
        decorate = (lambda f: f) if ckpt is plain else checkpoint(use_reentrant=False)

        class Block(nn.Linear):
            @decorate
            def forward(self, t, debug):
                return super().forward(t).tanh() * debug

        block, x = Block(8, 8), leaf()
        block(x, debug=3.0).sum().backward()
        return x.grad, block, Block.forward.__name__

    assert_same(program)


def test_a_decorated_module_belongs_to_its_parent():
    """The decorator used to return a function, so the optimizer never saw the weights."""

    def program(ckpt):
        decorate = (lambda module: module) if ckpt is plain else checkpoint()
        net = nn.Sequential(decorate(mlp(dropout=0.5)))
        copy.deepcopy(net)(leaf()).sum().backward()
        net.eval()(leaf()).sum().backward()
        return [p.grad for p in net.parameters()]

    assert_same(program)


TYPED = """
# mypy: warn-unused-ignores
from typing_extensions import assert_type
from safecheckpoint import checkpoint

def count(text: str) -> int:
    return len(text)

assert_type(checkpoint(count, "a", determinism_check="exact"), int)
assert_type(checkpoint(early_stop=False)(count)("a"), int)
checkpoint()(count)(1)  # type: ignore[arg-type]
"""


@pytest.mark.slow
def test_a_type_checker_knows_what_is_returned(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "typed.py").write_text(TYPED)
    # With no options of its own, this run can use the cache of the project's.
    python("-m", "mypy", tmp_path / "typed.py", cwd=ROOT, timeout=900)


def test_checkpoint_function_runs_the_same_engine():
    def program(ckpt):
        net = mlp()
        ckpt(net, torch.randn(6, 8)).sum().backward()
        return net

    assert_same(program, lambda fn, x: safecheckpoint.CheckpointFunction.apply(fn, True, x))


@pytest.mark.parametrize("segments", [2, 3, 7])
def test_sequential_runs_a_repeated_module_each_time(segments):
    """torch's goes through children(), which lists a module once."""

    def program(ckpt):
        shared, x = nn.Linear(8, 8), leaf()
        net = nn.Sequential(shared, nn.Tanh(), shared, nn.Dropout(), shared, nn.Tanh(), shared)
        out = net(x) if ckpt is plain else checkpoint_sequential(net, segments, x)
        out.sum().backward()
        return out, x.grad, net

    assert_same(program)


@dataclasses.dataclass
class Batch:
    features: torch.Tensor
    extras: dict


Pair = collections.namedtuple("Pair", "first second")


@pytest.mark.parametrize("around", [contextlib.nullcontext, save_on_cpu])
def test_any_inputs_and_outputs(around):
    def block(batch, pair, *, names):
        h = (batch.features * batch.extras["gain"][0]).sin() + pair.first.cos()
        return {"batch": Batch(h.tanh(), {}), "rest": [Pair(h.exp(), None), names, pair.second]}

    def program(ckpt):
        a, b, c = leaf(), leaf(), leaf()
        with around():
            out = ckpt(block, Batch(a * 2, {"gain": [b]}), Pair(c, 3), names=("x", "y"))
        (out["batch"].features + out["rest"][0].first).sum().backward()
        return a.grad, b.grad, c.grad, out["rest"][1:]

    assert_same(program)


def test_nothing_requires_grad():
    x = torch.randn(3)
    out = checkpoint(torch.sin, x)
    assert torch.equal(out, x.sin()) and not out.requires_grad


def test_no_grad_is_a_plain_call():
    with torch.no_grad(), safecheckpoint.report() as report:
        assert not checkpoint(mlp(), leaf()).requires_grad
    assert "no checkpointed call" in str(report)


def partial_backward(loss, x, net):
    loss.backward(inputs=[net[3].weight], retain_graph=True)
    loss.backward(inputs=[x])


def twice(loss, x, net):
    loss.backward(retain_graph=True)
    (loss * 3).backward()


def penalty(loss, x, net):
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    (slope.square().sum() + loss).backward()


@pytest.mark.parametrize("finish", [partial_backward, twice, penalty])
@pytest.mark.parametrize("nested", [False, True])
def test_ways_to_call_backward(finish, nested):
    def program(ckpt):
        net, x = mlp(dropout=0.3), leaf()
        block = (lambda t: ckpt(net, ckpt(net, t.sin())).cos()) if nested else net
        finish(ckpt(block, x).square().sum(), x, net)
        return x.grad, net

    assert_same(program)


def test_a_second_backward_needs_retain_graph():
    loss = checkpoint(mlp(), leaf()).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


@pytest.mark.parametrize("scope", [contextlib.nullcontext, lambda: safecheckpoint.budget(0)])
def test_grad_inside_a_region(scope):
    def program(ckpt):
        net, x = mlp(dropout=0.3), leaf()

        def force(t):
            (slope,) = torch.autograd.grad(net(t).sum(), t, create_graph=True)
            return slope.tanh()

        with scope():
            out = ckpt(force, x)
        out.sum().backward()
        return x.grad, net

    assert_same(program)


@pytest.mark.parametrize("backward_inside", [False, True])
def test_autocast_and_dropout(backward_inside):
    def program(ckpt):
        net, x = mlp(dropout=0.5), leaf()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = ckpt(net, ckpt(net, x)).float().sum()
            with torch.autocast("cpu", enabled=False):
                loss = loss + ckpt(net, x).sum()
            if backward_inside:
                loss.backward()
        if not backward_inside:
            loss.backward()
        return x.grad, net

    assert_same(program)


def test_arguments_go_through_the_enclosing_hooks_and_keep_their_class():
    class Tagged(torch.Tensor):
        pass

    seen, storages, packed = [], Storages(), []

    def block(items, *, extra):
        seen.append((type(items[0]), items[0].tag, extra.requires_grad))
        return (items[0] * extra).sin()

    def pack(tensor):
        packed.append(tensor.shape)
        return tensor.detach().clone()

    x = leaf(200, 200)
    with saved_tensors_hooks(pack, lambda tensor: tensor):
        first = storages.watch(x + 1).as_subclass(Tagged)
        first.tag = "mine"
        out = checkpoint(block, [first], extra=storages.watch(x + 2))
    del first
    assert len(packed) == 2 and storages.alive() == 0
    (got,) = torch.autograd.grad(out.sum(), x)
    assert seen == [(Tagged, "mine", True)] * 2
    assert torch.equal(got, torch.autograd.grad(((x + 1) * (x + 2)).sin().sum(), x)[0])


@pytest.mark.parametrize(("respect", "count"), [(True, 3), (False, 2)])
def test_respect_saved_tensors_hooks(respect, count):
    def program(ckpt):
        x, w = leaf(), leaf(8, 8)
        packed.clear()
        with saved_tensors_hooks(lambda t: packed.append(1) or t.detach().clone(), lambda t: t):
            options = {"context_fn": keep_matmuls, "respect_saved_tensors_hooks": respect}
            out = ckpt(lambda t, u: (t @ u).sin(), x, w, **options)
        out.sum().backward()
        return x.grad, w.grad

    packed = []
    assert_same(program)
    assert len(packed) == count


def flops(ckpt, **options):
    net, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)), leaf() * 1
    with FlopCounterMode(display=False) as counter:
        ckpt(net, x, use_reentrant=False, **options).sum().backward()
    return counter.get_total_flops()


def test_the_recompute_does_as_much_work_as_torchs():
    assert flops(plain) < flops(checkpoint) == flops(torch.utils.checkpoint.checkpoint)
    assert flops(checkpoint) < flops(checkpoint, early_stop=False)


def test_selective_checkpointing_skips_what_it_stored():
    policy = [torch.ops.aten.addmm.default]
    contexts = functools.partial(safecheckpoint.create_selective_checkpoint_contexts, policy)
    assert flops(checkpoint, context_fn=contexts) == flops(plain)


@pytest.mark.parametrize(("switch", "ends"), [(True, 1), (False, 2)])
def test_early_stop_switch(switch, ends):
    reached = []

    def block(t):
        h = t.sin().cos()
        reached.append(1)
        return h

    with safecheckpoint.set_checkpoint_early_stop(switch):
        out = checkpoint(block, leaf())
    out.sum().backward()
    assert len(reached) == ends


def test_early_stop_passes_through_except_exception():
    caught = []

    def program(ckpt):
        def block(t):
            try:
                return t.sin().sin()
            except Exception:
                caught.append(1)
                return t

        x = leaf()
        ckpt(block, x).sum().backward()
        return x.grad

    assert_same(program)
    assert not caught


def test_always_call_hooks_run_when_the_recompute_stops():
    net, depth = nn.Linear(8, 8), []
    net.register_forward_pre_hook(lambda *_: depth.append(1))
    net.register_forward_hook(lambda *_: depth.append(-1), always_call=True)
    checkpoint(net, leaf()).sum().backward()
    assert depth == [1, -1, 1, -1]


def test_a_group_shares_one_recompute():
    def program(ckpt):
        a, b = leaf(), leaf()
        first, second = ckpt(lambda t, u: (t.exp().sin(), u.exp().cos()), a, b)
        with safecheckpoint.GraphExecGroup():
            first.sum().backward()
            second.sum().backward()
        return a.grad, b.grad

    assert recomputes(assert_same(program)) == 1


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[1], g * ctx.saved_tensors[0]


def test_saved_tensors_can_be_read_twice_with_one_recompute():
    def program(ckpt):
        x = leaf()
        ckpt(lambda t: Product.apply(t.exp(), t.cos()), x).sum().backward()
        return x.grad

    assert recomputes(assert_same(program)) == 1


def test_a_saved_tensor_can_be_read_outside_a_backward():
    x = leaf()
    out = checkpoint(lambda t: (t * 2).sin(), x)
    assert torch.equal(out.grad_fn._saved_self, x * 2)


def test_is_recomputing():
    seen = []

    def block(t):
        elsewhere = threading.Thread(target=lambda: seen.append(is_recomputing()))
        elsewhere.start()
        elsewhere.join()
        seen.append(is_recomputing())
        return t.sin()

    checkpoint(block, leaf()).sum().backward()
    assert seen == [False, False, False, True]


def test_a_failed_forward_leaves_nothing_behind():
    def fail(t):
        t.sin()
        raise KeyError("bad batch")

    def program(ckpt):
        x = leaf()
        with pytest.raises(KeyError):
            ckpt(fail, x)
        ckpt(torch.tanh, x).sum().backward()
        return x.grad

    assert_same(program)


def test_a_context_may_not_swallow_the_forwards_error():
    def contexts():
        return contextlib.suppress(ZeroDivisionError), contextlib.nullcontext()

    with pytest.raises(CheckpointError, match="suppressed"):
        checkpoint(lambda t: 1 / 0, leaf(), context_fn=contexts)


@pytest.mark.parametrize("kind", ["sparse", "jagged", "complex", "meta", "empty", "inference"])
def test_unusual_tensors(kind):
    def block(t, other):
        if kind == "sparse":
            return torch.sparse.mm((other > 0).float().to_sparse(), t.T).sin()
        if kind == "jagged":
            offsets = F.pad(torch.tensor([1, 2, 3]).cumsum(0), (1, 0))
            return torch.nested.nested_tensor_from_jagged(t, offsets).cos().sin().values()
        if kind == "complex":
            return (torch.fft.fft(t).conj() * other).abs()
        return (t[:0] if kind == "empty" else t + other).exp().sin()

    def program(ckpt):
        x = leaf(device="meta" if kind == "meta" else "cpu")
        with torch.inference_mode(kind == "inference"):
            other = torch.ones_like(x)
        ckpt(block, x, other).sum().backward()
        return x.grad.shape if x.is_meta else x.grad

    assert_same(program)


def test_backward_from_several_threads():
    """The recomputes rewind one global random stream, so they must take turns."""
    assert (
        run_code("""
        import sys, threading, torch
        from helpers import *
        sys.setswitchinterval(1e-5)

        def program(ckpt):
            net, xs = torch.nn.Sequential(mlp(dropout=0.5), nn.BatchNorm1d(8)), [leaf(), leaf()]
            losses = [ckpt(net, ckpt(net, x)).square().sum() for x in xs]
            results = [[] for _ in range(4)]
            def work(i):
                for _ in range(25):
                    results[i] += torch.autograd.grad(losses[i % 2], xs[i % 2], retain_graph=True)
            threads = [threading.Thread(target=work, args=(i,)) for i in range(4)]
            [t.start() for t in threads], [t.join() for t in threads]
            return results, net

        print(recomputes(assert_same(program)))
        """)
        == "200"
    )


def test_a_first_call_imports_nothing():
    """torch's spends about two seconds importing dynamo."""
    assert (
        run_code("""
        import sys, torch
        from safecheckpoint import checkpoint
        net, x = torch.nn.Linear(2, 2), torch.ones(2, requires_grad=True)
        net(x).sum().backward()
        before = set(sys.modules)
        checkpoint(net, x).sum().backward()
        print(sorted(set(sys.modules) - before), "torch._dynamo" in sys.modules)
        """)
        == "[] False"
    )


def test_backward_is_never_called_again():
    net, x = mlp(), leaf()
    expected = torch.autograd.grad(net(x).sum(), x)
    tasks = []
    net[0].weight.register_hook(lambda g: tasks.append(torch._C._current_graph_task_id()))
    loss = checkpoint(net, x, use_reentrant=True).sum()
    loss.register_hook(lambda g: tasks.append(torch._C._current_graph_task_id()))
    loss.backward()
    assert tasks[0] == tasks[1] and bits([x.grad]) == bits(expected)
