"""The guard for plain nested backward calls. repro/ holds the faults that it cures."""

import pytest
import torch
from helpers import run_code

PRELUDE = """
        import sys, threading, time, traceback, torch, safecheckpoint
        from safecheckpoint import reentrant
        safecheckpoint.patch()

        class Descend(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, left, at_bottom):
                ctx.left, ctx.at_bottom = left, at_bottom
                return x.clone()

            @staticmethod
            def backward(ctx, g):
                descend(ctx.left - 1, ctx.at_bottom) if ctx.left else ctx.at_bottom()
                return g, None, None

        def descend(left, at_bottom):
            with torch.enable_grad():
                x = torch.ones(1, requires_grad=True)
                return torch.autograd.grad(Descend.apply(x, left, at_bottom), x)
"""


@pytest.mark.slow
def test_endless_recursion_ends_in_an_error():
    """On torch's engine this starts threads until the process dies."""
    assert run_code(
        PRELUDE
        + """
        try:
            descend(10**9, None)
        except safecheckpoint.ReentrantDepthError as error:
            print("Descend" in str(error), "10,000" in str(error), "limits(" in str(error))
            print(len(traceback.extract_tb(error.__traceback__)) < 80, threading.active_count())
        with reentrant.limits(max_depth=70):
            print(descend(70, list)[0].item())
        """
    ).split() == ["True", "True", "True", "True", "1", "1.0"]


@pytest.mark.slow
def test_recursion_through_a_hook():
    assert "nested more than 300 deep" in run_code(
        PRELUDE
        + """
        def again(gradient):
            with torch.enable_grad():
                y = torch.ones(1, requires_grad=True) * 2
            y.register_hook(again)
            y.backward()
        try:
            with reentrant.limits(max_depth=300):
                again(None)
        except safecheckpoint.ReentrantDepthError as error:
            print(error)
        """
    )


@pytest.mark.slow
def test_ctrl_c_stops_the_deepest_thread_before_backward_returns():
    """Only the main thread gets a Ctrl-C, so the deepest thread would go on working."""
    assert run_code(
        PRELUDE
        + """
        import os, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def spin():
            try:
                os.kill(os.getpid(), signal.SIGINT)
                while True:
                    time.sleep(0.01)
            finally:
                print("stopped")
        try:
            descend(200, spin)
        except KeyboardInterrupt:
            print("interrupted", threading.active_count(), descend(200, list)[0].item())
        """
    ).split() == ["stopped", "interrupted", "1", "1.0"]


@pytest.mark.slow
def test_modes_and_hooks_cross_to_the_new_threads():
    """A new thread starts without them, so work at depth would go uncounted and unpacked."""
    seen = run_code(
        PRELUDE
        + """
        from torch.utils.flop_counter import FlopCounterMode
        packed = []
        def look():
            with torch.enable_grad(), torch.device("cpu"):
                a = torch.ones(2, 2, requires_grad=True)
                a @ a
            print(threading.current_thread() is not threading.main_thread(), torch.ones(1).device)
        def start():
            with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(1), id):
                descend(150, look)
        with FlopCounterMode(display=False) as counter:
            descend(1, start)
        print(counter.get_total_flops(), len(packed))
        """
    ).split()
    # Releases before 2.8 cannot tell which saved-tensor hooks are active.
    can_read_hooks = hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks")
    assert seen == ["True", "cpu", "16", "2" if can_read_hooks else "0"]


@pytest.mark.slow
def test_the_executor_nests_deeply_where_it_cannot_flatten():
    assert (
        run_code("""
        import threading
        import torch
        from tests.reentrant.nesting import nest, recurse
        x, w = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
        levels = []
        recurse(nest, lambda inner, t: inner(t * w) * w, 1000, x, levels.append).backward()
        print(len(levels), threading.active_count(), torch.allclose(x.grad, x.cos()))
        """)
        == "1000 1 True"
    )


@pytest.mark.slow
def test_an_ordinary_backward_keeps_its_threads():
    lines = run_code("""
        import threading, torch, safecheckpoint, second_device
        try:
            to_device, to_cpu = second_device.movers()
        except SystemExit:
            raise SystemExit(0)
        def threads():
            seen, x = [], torch.ones(1, requires_grad=True)
            there = to_device(x) * 2
            for tensor in (x, there):
                tensor.register_hook(lambda g: seen.append(threading.get_ident()))
            to_cpu(there).backward()
            return seen, x.grad.item()
        before = threads()
        safecheckpoint.patch()
        print(threads() == before, len(set(before[0])))
        """)
    if lines.startswith("skipped"):
        pytest.skip(lines)
    assert lines == "True 2"
