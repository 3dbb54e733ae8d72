"""Nested backward calls, on the executor and on torch's engine. Each run gets its own process."""

import inspect
import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import torch

from safecheckpoint import reentrant

COMPARED_LEVELS, DEEPEST = 100_000, 1_000_000
frames = set()


def forward(ctx, x, left):
    ctx.left = left
    return x.clone()


def below(ctx):
    if ctx.left % 10_000 == 0:
        frames.add(len(inspect.stack(0)))
    with torch.enable_grad():
        x = torch.zeros(1, requires_grad=True)
        return x, ctx._forward_cls.apply(x, ctx.left - 1)


class Stackless(reentrant.Function):
    forward = staticmethod(forward)

    @staticmethod
    def backward(ctx, g):
        if not ctx.left:
            return g, None
        x, y = below(ctx)
        (slope,) = yield reentrant.grad(y, x, g)
        return slope + 1, None


class Stock(torch.autograd.Function):
    forward = staticmethod(forward)

    @staticmethod
    def backward(ctx, g):
        if not ctx.left:
            return g, None
        x, y = below(ctx)
        (slope,) = torch.autograd.grad(y, x, g)
        return slope + 1, None


def peak_megabytes():
    status = Path("/proc/self/status")
    if status.exists():  # getrusage would start from the parent process's peak
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # in bytes on macOS


def count_threads():
    """The engine's threads are not Python's, so ask the system where it can tell."""
    return len(os.listdir("/proc/self/task")) if os.path.isdir("/proc") else 0


def measure(name, levels):
    function = {"ours": Stackless, "torch": Stock}[name]
    function.apply(torch.zeros(1, requires_grad=True), 3).backward()
    frames.clear()
    threads_before = count_threads()
    x, before, started = torch.zeros(1, requires_grad=True), peak_megabytes(), time.perf_counter()
    with reentrant.limits(max_depth=levels):
        function.apply(x, levels).backward()
    seconds = time.perf_counter() - started
    assert x.grad.item() == levels + 1
    return {
        "seconds": seconds,
        "megabytes": peak_megabytes() - before,
        "threads": count_threads() - threads_before,
        "frames": sorted(frames),
    }


def in_process(name, levels):
    command = [sys.executable, "-m", "benchmarks.depth", name, str(levels)]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    # torch's run may abort at exit, after it has printed its result.
    done = subprocess.run(command, stdout=subprocess.PIPE, env=environment, timeout=1800)
    return json.loads(done.stdout)


def table():
    yield "Engine", "Levels", "Time", "Peak memory", "Threads left", "Python frames"
    for name, levels in (("torch", COMPARED_LEVELS), ("ours", COMPARED_LEVELS), ("ours", DEEPEST)):
        run = in_process(name, levels)
        if name == "torch":
            stock = run
        time_, memory = f"{run['seconds']:.1f} s", f"{run['megabytes']:,.0f} MiB"
        if run is not stock and levels == COMPARED_LEVELS:
            time_ += f" ({run['seconds'] / stock['seconds']:.2f})"
            memory += f" ({run['megabytes'] / stock['megabytes']:.2f})"
        low, high = run["frames"][0], run["frames"][-1]
        depth = f"{low}" if low == high else f"{low} to {high}"
        yield name, f"{levels:,}", time_, memory, str(run["threads"]), depth


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], int(sys.argv[2]))), flush=True)
