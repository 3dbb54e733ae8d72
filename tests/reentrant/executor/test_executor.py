"""reentrant.Function: flat where promised, and always equal to plain nesting."""

import contextlib
import inspect
import random
import threading
import traceback

import pytest
import torch
from helpers import bits, leaf, run_code, seed

from safecheckpoint import ReentrantDepthError, checkpoint, reentrant


def nesting_function(stackless):
    """``apply(body, *inputs)`` runs ``body`` without a graph, and again inside the backward."""

    def steps(ctx, gradients, ask_grad, ask_backward):
        inputs = [t.detach().requires_grad_(t.requires_grad) for t in ctx.saved_tensors]
        with torch.enable_grad():
            outputs = ctx.body(*inputs)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        if getattr(ctx.body, "accumulates", True):
            yield ask_backward(outputs, gradients)
            return None, *(t.grad for t in inputs)
        wanted = [t for t in inputs if t.requires_grad]
        found = iter((yield ask_grad(outputs, wanted, gradients, allow_unused=True)))
        return None, *(next(found) if t.requires_grad else None for t in inputs)

    class Nest(reentrant.Function if stackless else torch.autograd.Function):
        @staticmethod
        def forward(ctx, body, *inputs):
            ctx.body = body
            ctx.save_for_backward(*inputs)
            return getattr(body, "shortcut", body)(*inputs)

        @staticmethod
        def backward(ctx, *gradients):
            if stackless:
                return steps(ctx, gradients, reentrant.grad, reentrant.backward)
            running = steps(ctx, gradients, torch.autograd.grad, torch.autograd.backward)
            try:
                running.send(next(running))
            except StopIteration as stop:
                return stop.value

    return Nest.apply


nest, nest_plainly = nesting_function(True), nesting_function(False)


def stack_depth():
    return len(inspect.stack(0))


def recurse(apply, shape, levels, x, on_level=lambda level: None, accumulates=True):
    """Each level's body is ``shape`` around the next level."""

    def level(number, t):
        def body(u):
            on_level(number)
            return u.sin() if number == levels else shape(lambda v: level(number + 1, v), u)

        body.shortcut, body.accumulates = torch.clone, accumulates
        return apply(body, t)

    return level(1, x)


FLAT_SHAPES = {
    "bare": lambda w, apply: lambda inner, t: inner(t),
    "operators around": lambda w, apply: lambda inner, t: inner(t.sin() * 2).cos().exp(),
    "skip": lambda w, apply: lambda inner, t: inner(t).tanh() + t,
    "weight before": lambda w, apply: lambda inner, t: inner((t * w).tanh()).sin(),
    "weight after": lambda w, apply: lambda inner, t: (inner(t.sin()) * w).tanh(),
    "skip and weight": lambda w, apply: lambda inner, t: inner(t) * w + t * w,
    "chain": lambda w, apply: lambda inner, t: apply(torch.sin, inner(apply(torch.cos, t)) * 2),
    "siblings": lambda w, apply: (
        lambda inner, t: apply(torch.sin, t * w) + inner(t * 2).cos() + apply(torch.cos, t)
    ),
    "siblings with skips": lambda w, apply: (
        lambda inner, t: (apply(torch.sin, t) + t) * (inner(t) + t)
    ),
}
NESTED_SHAPES = {
    "weight on both sides": lambda w, apply: lambda inner, t: inner(t * w) * w,
    "skip from the middle": lambda w, apply: lambda inner, t: (lambda h: inner(h) + h)(t.sin()),
}


@pytest.mark.parametrize("accumulates", [True, False], ids=["backward", "grad"])
@pytest.mark.parametrize("name", [*FLAT_SHAPES, *NESTED_SHAPES])
def test_shapes(name, accumulates):
    def run(apply):
        seed()
        x, w, places = leaf(3), leaf(3), []
        shape = {**FLAT_SHAPES, **NESTED_SHAPES}[name](w, apply)

        def note(level):
            places.append((stack_depth(), threading.get_ident()))

        recurse(apply, shape, 12, x, note, accumulates).sum().backward()
        return bits([x.grad, w.grad]), places

    (expected, _), (got, places) = run(nest_plainly), run(nest)
    assert got == expected and len(places) == 12
    assert len(set(places)) == 1 or name in NESTED_SHAPES


def test_2000_levels_under_a_low_recursion_limit_holding_a_lock():
    assert (
        run_code("""
        import sys, threading, torch
        from safecheckpoint import reentrant
        lock, threads = threading.RLock(), set()

        class Down(reentrant.Function):
            @staticmethod
            def forward(ctx, x, left):
                ctx.left = left
                return x.clone()

            @staticmethod
            def backward(ctx, g):
                threads.add((threading.get_ident(), threading.active_count()))
                if not ctx.left:
                    return g, None
                with lock, torch.enable_grad():
                    x = torch.zeros(1, requires_grad=True)
                    (gx,) = yield reentrant.grad(Down.apply(x * 1, ctx.left - 1) * 1, x, g)
                return gx + 1, None

        x = torch.zeros(1, requires_grad=True)
        sys.setrecursionlimit(100)
        Down.apply(x, 2000).backward()
        print(x.grad.item(), threads == {(threading.get_ident(), 1)})
        """)
        == "2001.0 True"
    )


def test_20000_siblings():
    """The timeout is the check: quadratic work would take many minutes."""
    assert (
        run_code("""
        import torch
        from tests.reentrant.executor.test_executor import nest
        x = torch.ones(1, requires_grad=True)
        def body(t):
            return torch.stack([nest(torch.neg, t * 2) for _ in range(20_000)]).sum()
        body.shortcut = torch.sum
        nest(body, x).backward()
        print(x.grad.item())
        """)
        == "-40000.0"
    )


def test_nested_work_finishes_before_a_sibling_starts():
    def run(apply):
        order = []

        def shape(inner, t):
            return inner(t) + inner(t * 2)

        recurse(apply, shape, 4, leaf(1), order.append).backward()
        return order

    assert run(nest) == run(nest_plainly) == [1, 2, 3, 4, 4, 3, 4, 4, 2, 3, 4, 4, 3, 4, 4]


class Graphs:
    """Builds one random graph, with either kind of Function, and logs what its hooks see."""

    def __init__(self, number, apply):
        self.number, self.apply, self.log, self.escaped = number, apply, {}, []
        self.weights = [leaf(3) for _ in range(3)]
        if number % 3 == 0:
            self.weights[0].register_hook(self.hook("weight"))

    def hook(self, name):
        def record(gradient):
            if gradient is not None:
                self.log.setdefault(name, []).append(bits(gradient))
                return gradient * 0.5

        return record

    def body(self, key, depth):
        def run(*inputs):
            choose, values = random.Random(key), list(inputs)
            for step in range(choose.randint(1, 6)):
                name = f"{key}/{step}"
                values.append(self.operator(choose, name, depth, values))
                roll = choose.random()
                if roll < 0.15 and values[-1].requires_grad:
                    values[-1].register_hook(self.hook(name))
                elif roll < 0.25 and values[-1].requires_grad:
                    values[-1].retain_grad()
                    self.escaped.append(values[-1])
            return values[-1] + values[-2] if choose.random() < 0.4 else values[-1] * 1

        run.accumulates = random.Random(key).random() < 0.6
        return run

    def operator(self, choose, name, depth, values):
        a = values[-1] if choose.random() < 0.6 else choose.choice(values)
        b, weight, roll = choose.choice(values), choose.choice(self.weights), choose.random()
        if roll < 0.3 and depth < 3:
            return self.apply(
                self.body(name, depth + 1), *choose.choice([(a,), (a, b), (a, weight)])
            )
        if roll < 0.37:
            return self.apply(lambda t, u: (t.sin(), u * t), a, b)[choose.randint(0, 1)]
        if roll < 0.42:
            return nest_plainly(torch.cos, a)
        if roll < 0.46:
            return checkpoint(lambda t: t.sin() * weight, a)
        if roll < 0.5:
            out = self.apply(torch.tanh, a)
            if out.requires_grad and a.is_leaf:
                (slope,) = torch.autograd.grad(out.sum(), a, retain_graph=True)
                self.log.setdefault(name, []).append(bits(slope))
            return out
        return choose.choice([a.sin, lambda: a * b, lambda: a * weight, lambda: (a * 2).add_(b)])()

    def run(self):
        x = leaf(3)
        self.apply(self.body(str(self.number), 0), x).sum().backward()
        return x.grad, [w.grad for w in self.weights], [t.grad for t in self.escaped], self.log


@pytest.mark.parametrize("batch", range(4))
def test_random_graphs_equal_plain_nesting(batch, monkeypatch):
    plans, make_plan = [], reentrant._executor.make_plan
    monkeypatch.setattr(
        reentrant._executor, "make_plan", lambda r: plans.append(make_plan(r)) or plans[-1]
    )
    for number in range(batch * 250, batch * 250 + 250):
        seed(number)
        expected = bits(Graphs(number, nest_plainly).run())
        seed(number)
        assert bits(Graphs(number, nest).run()) == expected, f"graph {number}"
    assert sum(plan is not None for plan in plans) > 100


class Mixed(reentrant.Function):
    @staticmethod
    def forward(ctx, a, scale, b):
        ctx.save_for_backward(a, b)
        ctx.scale = scale
        order = a.argsort()
        ctx.mark_non_differentiable(order)
        return a.sin() * b * scale, "label", order, b.exp()

    @staticmethod
    def backward(ctx, g, label, order, h):
        assert label is None and order.dtype == torch.int64
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            a, b = (t.view_as(t) for t in ctx.saved_tensors)
            first, second = a.sin() * b * ctx.scale, b.exp()
        ga = gb = None
        if ctx.needs_input_grad[0]:
            ga = yield from Mixed.slope([first], a, [g], create_graph)
        if ctx.needs_input_grad[2]:
            gb = yield from Mixed.slope([first, second], b, [g, h], create_graph)
        return ga, None, gb

    @staticmethod
    def slope(outputs, wrt, gradients, create_graph):
        return (yield reentrant.grad(outputs, wrt, gradients, True, create_graph))[0]


def test_gradcheck():
    def function(a, b):
        first, _, _, second = Mixed.apply(a, 2.0, b)
        return first, second

    inputs = leaf(3, dtype=torch.float64), leaf(3, dtype=torch.float64)
    assert torch.autograd.gradcheck(function, inputs)
    assert torch.autograd.gradgradcheck(function, inputs)
    assert torch.autograd.gradcheck(lambda a, b: nest(function, a, b), inputs)
    assert torch.autograd.gradcheck(lambda b: nest(function, inputs[0].detach(), b)[0], inputs[1:])


def test_an_unused_output_gets_zeros():
    a, b = leaf(3), leaf(3)
    nest(lambda t, u: Mixed.apply(t, 2.0, u)[3], a, b).sum().backward()
    assert torch.equal(a.grad, torch.zeros(3)) and torch.equal(b.grad, b.exp())


def test_a_function_behind_a_none_gradient_still_runs():
    def run(apply):
        seed()
        x = leaf(3)

        def ignore_first(t, u):
            return u * 2

        def body(t):
            return apply(
                ignore_first, nest_plainly(torch.sin, t).cos(), torch.ones(3).requires_grad_()
            )

        apply(body, x).sum().backward()
        return x.grad

    assert run(nest).tolist() == run(nest_plainly).tolist() == [0.0] * 3


def test_hooks_on_the_node_itself():
    def run(apply):
        def body(t):
            out = apply(torch.sin, t)
            if out.requires_grad:
                out.grad_fn.register_prehook(lambda g: (g[0] * 2,))
                out.grad_fn.register_hook(lambda g, _: (g[0] + 1,))
            return out

        seed()
        x = leaf(3)
        apply(body, x).sum().backward()
        return bits(x.grad)

    assert run(nest) == run(nest_plainly)


def with_backward(backward):
    class Custom(reentrant.Function):
        @staticmethod
        def forward(ctx, t):
            return t.clone()

    Custom.backward = staticmethod(backward)
    return Custom.apply


@pytest.mark.parametrize("retain", [True, False])
def test_yielding_one_graph_twice(retain):
    def backward(ctx, g):
        x = leaf(3)
        with torch.enable_grad():
            y = nest(torch.neg, x)
        (first,) = yield reentrant.grad(y, x, g, retain_graph=retain)
        (second,) = yield reentrant.grad(y, x, g)
        return first + second

    x = leaf(3)
    with contextlib.nullcontext() if retain else pytest.raises(RuntimeError, match="second time"):
        with_backward(backward)(x).sum().backward()
        assert x.grad.tolist() == [-2.0] * 3


def test_grad_mode_is_each_levels_own():
    seen = []

    def inner(ctx, g):
        seen.append(torch.is_grad_enabled())
        return g

    def outer(ctx, g):
        with torch.enable_grad():
            yield reentrant.backward(with_backward(inner)(leaf(3)), g)
            seen.append(torch.is_grad_enabled())
        seen.append(torch.is_grad_enabled())
        return g

    with_backward(outer)(leaf(3)).sum().backward()
    assert seen == [False, True, False]


def forgets(ctx, g):
    reentrant.backward(leaf(3), g)
    return g


def yields_a_tensor(ctx, g):
    yield g


def unused(ctx, g):
    yield reentrant.grad(leaf(3), leaf(3), g)


def wrong_shape(ctx, g):
    yield reentrant.backward(leaf(4), g)


def no_graph(ctx, g):
    yield reentrant.backward(leaf(3) * 2, g)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (forgets, "never yielded"),
        (yields_a_tensor, "yielded a Tensor"),
        (unused, "allow_unused"),
        (wrong_shape, "Mismatch in shape"),
        (no_graph, "enable_grad"),
        (lambda ctx, g: (g, g), "incorrect number of gradients"),
        (lambda ctx, g: torch.ones(7), "invalid gradient"),
    ],
)
def test_mistakes_are_named(backward, message, nested):
    apply = with_backward(backward)
    out = nest(apply, leaf(3)) if nested else apply(leaf(3))
    with pytest.raises((RuntimeError, TypeError), match=message):
        out.sum().backward()


def test_a_request_outside_a_backward():
    with pytest.raises(RuntimeError, match="only the backward"):
        reentrant.backward(leaf(1))


def descend(levels, at_bottom, unwound):
    def backward(ctx, g):
        if not levels:
            at_bottom()
            return g
        try:
            with torch.enable_grad():
                y = descend(levels - 1, at_bottom, unwound)(leaf(1)) * 2
            yield reentrant.backward(y, g)
        finally:
            unwound.append(levels)
        return g

    return with_backward(backward)


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_error_unwinds_every_level(error):
    def fail():
        raise error("at the bottom")

    unwound = []
    with pytest.raises(error) as raised:
        descend(500, fail, unwound)(leaf(1)).backward()
    frames = traceback.extract_tb(raised.value.__traceback__)
    assert unwound == list(range(1, 501)) and len(frames) < 80 and frames[-1].name == "fail"
    x = leaf(1)
    descend(3, lambda: None, [])(x).backward()
    assert x.grad.item() == 1


def test_a_level_can_catch_an_error_and_go_on():
    def backward(ctx, g):
        try:
            with torch.enable_grad():
                yield reentrant.backward(descend(5, lambda: 1 / 0, [])(leaf(1)), g)
        except ZeroDivisionError:
            return g * 7

    x = leaf(1)
    nest(with_backward(backward), x).backward()
    assert x.grad.item() == 7


def test_ctrl_c_at_any_moment():
    assert (
        run_code("""
        import signal, torch
        from safecheckpoint import reentrant
        open_levels = set()

        class Endless(reentrant.Function):
            @staticmethod
            def forward(ctx, x):
                return x.clone()

            @staticmethod
            def backward(ctx, g):
                with torch.enable_grad():
                    y = Endless.apply(torch.ones(1, requires_grad=True) * 2) * 2
                try:
                    open_levels.add(id(ctx))
                    yield reentrant.backward(y, g)
                finally:
                    open_levels.discard(id(ctx))

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for trial in range(30):
            loss = Endless.apply(torch.ones(1, requires_grad=True))
            try:
                with reentrant.limits(max_depth=10**7):
                    signal.setitimer(signal.ITIMER_REAL, 0.02 + trial * 0.00037)
                    loss.backward()
            except KeyboardInterrupt:
                assert not open_levels and torch.is_grad_enabled()
        print("interrupted")
        """)
        == "interrupted"
    )


def test_the_bound():
    with reentrant.limits(max_depth=20):
        descend(20, lambda: None, [])(leaf(1)).backward()
        with pytest.raises(ReentrantDepthError, match=r"20 deep.*Custom.*limits\(max_depth="):
            descend(21, lambda: None, [])(leaf(1)).backward()
    descend(21, lambda: None, [])(leaf(1)).backward()


@pytest.mark.parametrize(("value", "error"), [(0, ValueError), (1.5, TypeError), (None, TypeError)])
def test_a_bad_bound(value, error):
    with pytest.raises(error, match="max_depth"):
        reentrant.limits(max_depth=value)
