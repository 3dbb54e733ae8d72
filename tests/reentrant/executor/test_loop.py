"""The loop keeps the stack flat, and carries errors, Ctrl-C and grad mode through the levels."""

import traceback

import pytest
import torch
from helpers import leaf, run_code

from safecheckpoint import ReentrantDepthError, reentrant
from tests.reentrant.nesting import nest, with_backward


def test_2000_levels_under_a_low_recursion_limit_holding_a_lock():
    """On torch's engine this overflows the stack, or deadlocks once it changes threads."""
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


@pytest.mark.parametrize("bottom", ["pass", "raise KeyError"])
def test_ctrl_c_at_any_moment(bottom):
    """It used to leave a backward or a plan suspended, whose finaliser swallowed a later one."""
    output = run_code(f"""
        import gc, inspect, sys, torch
        from safecheckpoint import reentrant
        open_levels, swallowed = set(), []
        sys.unraisablehook = swallowed.append

        class Nested(reentrant.Function):
            @staticmethod
            def forward(ctx, x, depth):
                ctx.depth = depth
                return x.clone()

            @staticmethod
            def backward(ctx, g):
                if ctx.depth:
                    with torch.enable_grad():
                        y = Nested.apply(torch.ones(1, requires_grad=True) * 2, ctx.depth - 1) * 2
                    try:
                        open_levels.add(ctx.depth)
                        yield reentrant.backward(y, g)
                    finally:
                        open_levels.discard(ctx.depth)
                else:
                    {bottom}
                return g, None

        def run(moment):
            "Returns how many moments there were, and the error, which keeps its frames alive."
            loss, count = Nested.apply(torch.ones(1, requires_grad=True), 3), 0

            # Python runs signal handlers when a function starts and when a built-in one returns.
            def profile(frame, event, _):
                nonlocal count
                is_ours = frame.f_code.co_filename.endswith(("loop.py", "run.py", "errors.py"))
                if is_ours and event in ("call", "c_return"):
                    count += 1
                    if count == moment:
                        raise KeyboardInterrupt

            try:
                sys.setprofile(profile)
                loss.backward()
            except (KeyboardInterrupt, KeyError) as error:
                return count, error
            finally:
                sys.setprofile(None)
            return count, None

        run(None)  # The first backward imports and caches things.
        gc.collect()
        gc.freeze()  # From here on, get_objects() lists only what the runs have left.
        gc.disable()
        moments, _ = run(None)
        for moment in range(1, moments + 1):
            _, error = run(moment)
            assert isinstance(error, KeyboardInterrupt) and not swallowed, moment
            assert not open_levels and torch.is_grad_enabled(), moment
            left = [each for each in gc.get_objects() if inspect.isgenerator(each)]
            assert "GEN_SUSPENDED" not in map(inspect.getgeneratorstate, left), (moment, left)
            del error, left
            gc.collect()
        print(moments)
        """)
    assert int(output) > 100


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
