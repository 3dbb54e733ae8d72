"""A deep backward leaves threads behind, and a child forked afterwards cannot nest.

Every 60 levels the engine moves to a pool thread, and keeps it. A forked child has the pool but
none of its threads, and hangs or crashes when it hands work to one.
The pool is the engine's answer to https://github.com/pytorch/pytorch/issues/18566

Once a device's thread has started, torch forbids any backward in a forked child. So on a machine
with a GPU the second half says that, and passes. Give "threads" or "fork" to run one half.
It needs Linux, for its list of threads.
"""

import os
import signal
import sys
import time

import torch

FORBIDDEN = 77  # as the child's exit code


class Descend(torch.autograd.Function):
    """Its backward applies it again, and adds one to the gradient for each level."""

    @staticmethod
    def forward(ctx, x, levels):
        ctx.levels = levels
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return (gradient + depth_reached(ctx.levels - 1) if ctx.levels > 1 else gradient), None


def depth_reached(levels):
    with torch.enable_grad():
        x = torch.zeros(1, requires_grad=True)
        Descend.apply(x, levels).backward()
    return int(x.grad.item())


def threads_left():
    before = len(os.listdir("/proc/self/task"))
    assert depth_reached(500) == 500
    time.sleep(0.2)  # a joined thread stays listed for a moment
    left = len(os.listdir("/proc/self/task")) - before
    print("threads left", left, flush=True)
    return left


def child_status():
    child = os.fork()
    if child == 0:
        signal.alarm(10)
        try:
            depth_reached(1)
        except RuntimeError as error:
            os._exit(FORBIDDEN if "fork" in str(error) else 1)
        os._exit(int(depth_reached(100) != 100))
    status = os.waitpid(child, 0)[1]
    if os.waitstatus_to_exitcode(status) == FORBIDDEN:
        print("torch forbids a backward in the child", flush=True)
        return 0
    print("child's status", status, flush=True)
    return status


if sys.platform != "linux":
    print("skipped: it needs Linux")
    sys.exit(77)
torch.set_num_threads(1)
depth_reached(1)
checks = {"fork": child_status, "threads": threads_left}
failures = [checks[name]() for name in sys.argv[1:] or checks]
sys.exit(any(failures))
