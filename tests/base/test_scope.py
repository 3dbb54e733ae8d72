"""``options``, ``budget`` and ``report`` reach the regions that a device's thread makes."""

import inspect
import threading

import pytest
import torch
from helpers import leaf, other_thread, python, recomputes

import safecheckpoint
from safecheckpoint import CheckpointWarning, budget, checkpoint, is_recomputing, options, report
from safecheckpoint._base.scope import Scope


class InBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t, job):
        ctx.job = job
        return t.clone()

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.job()
        return gradient, None


def scenarios():
    """In a process of its own, because a backend cannot be removed."""
    import second_device

    to_device, to_cpu = second_device.movers()
    scope, seen = Scope("test"), []

    def on_device(job, depth=1):
        inner = job if depth == 1 else lambda: on_device(job, depth - 1)
        to_cpu(InBackward.apply(to_device(leaf()), inner)).sum().backward()

    def region(function=lambda t: t.exp().sin()):
        assert threading.current_thread() is not threading.main_thread()
        checkpoint(function, to_device(leaf())).sum().backward()

    def look():
        seen.append(list(scope.all()))

    def enter_and_look():
        scope.enter("inner")
        look()
        scope.leave()
        look()

    try:
        with options(on_mismatch="warn"), pytest.warns(CheckpointWarning):
            on_device(lambda: region(lambda t: (t + is_recomputing()).sin().sin()))

        # torch forgets the caller's context after the first nested backward of a node.
        with budget("1g"), report() as mine:
            on_device(lambda: [region() for _ in range(3)])
        assert sum(row["calls"] for row in mine.rows) == 3 and recomputes(mine) == 0

        with other_thread() as run, report() as mine:
            theirs = report()
            run(theirs.__enter__)
            on_device(region)
            run(theirs.__exit__, None, None, None)
        assert recomputes(mine) == 1 and not theirs.rows

        scope.enter("outer")
        on_device(enter_and_look)
        with safecheckpoint.patch():
            on_device(look, depth=3)
            on_device(look, depth=70)  # The guard moves to a new thread on the way.
        scope.leave()
        on_device(look)
        assert seen == [["outer", "inner"], ["outer"], ["outer"], ["outer"], []]
    finally:
        safecheckpoint.patch()  # for its clean exit


@pytest.mark.skipif(
    "_stash_obj_in_tls" not in inspect.getsource(torch.autograd.graph),
    reason="this torch does not hand the caller's context to a device's thread",
)
def test_blocks_reach_a_devices_thread_and_do_not_stay_there():
    """That thread has context variables of its own, so it used to see no block."""
    python("-c", "from tests.base.test_scope import scenarios; scenarios()")


def test_a_block_that_has_ended_is_not_seen_by_a_later_backward():
    scope, seen = Scope("test"), []
    scope.enter("first")
    InBackward.apply(leaf(), lambda: seen.append(scope.innermost())).sum().backward()
    scope.leave()
    InBackward.apply(leaf(), lambda: seen.append(scope.innermost())).sum().backward()
    assert seen == ["first", None] and scope.innermost() is None
