"""Backpropagate through a 100,000-step recurrence, by recursive ``reentrant.checkpoint``.

Each call splits its stretch of steps into ten checkpointed parts, so the backward holds a few
states for each level of splitting and the graph of one short stretch.

    python examples/long_recurrence.py
"""

import argparse
import functools
import resource
import subprocess
import sys
import time
import warnings
from pathlib import Path

import torch
import torch.utils.checkpoint

from safecheckpoint import reentrant

PARTS, SHORTEST, WIDTH, BATCH = 10, 100, 32, 16
WAYS = {
    "no checkpointing": lambda function, *args: function(*args),
    "torch, non-reentrant": functools.partial(
        torch.utils.checkpoint.checkpoint, use_reentrant=False
    ),
    "torch, reentrant": functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=True),
    "reentrant.checkpoint": reentrant.checkpoint,
}


def gradients(checkpoint, steps):
    torch.manual_seed(0)
    cell = torch.nn.Linear(WIDTH, WIDTH, dtype=torch.float64)
    start = torch.randn(BATCH, WIDTH, dtype=torch.float64, requires_grad=True)

    def advance(h, count):
        if count <= SHORTEST:
            for _ in range(count):
                h = h + (cell(h).tanh() - h) / steps
            return h
        for part in range(PARTS):
            h = checkpoint(advance, h, (count + part) // PARTS)
        return h

    advance(start, steps).square().sum().backward()
    return start.grad, cell.weight.grad, cell.bias.grad


def peak_megabytes():
    """Of the process: with tensors this small, the graph itself is much of the cost."""
    status = Path("/proc/self/status")
    if status.exists():  # getrusage would start from the parent process's peak
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # in bytes on macOS


def measure(way, steps):
    gradients(WAYS[way], 200)  # leaves out what the first call imports
    before, started = peak_megabytes(), time.perf_counter()
    gradients(WAYS[way], steps)
    seconds = time.perf_counter() - started
    print(f"{way:22} {peak_megabytes() - before:8,.1f} MiB {seconds:7.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--only", choices=WAYS, help="measure one way, in this process")
    args = parser.parse_args()
    torch.set_num_threads(1)
    # torch's reentrant mode says this of every call that is nested in its no_grad forward.
    warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
    if args.only:
        measure(args.only, args.steps)
        return
    expected = gradients(WAYS["no checkpointing"], 2000)
    torch.testing.assert_close(gradients(reentrant.checkpoint, 2000), expected, rtol=1e-10, atol=0)
    print("At 2,000 steps the gradients are those of plain autograd.")
    print(f"Added peak memory and time at {args.steps:,} steps:", flush=True)
    for way in WAYS:
        command = [sys.executable, __file__, "--steps", str(args.steps), "--only", way]
        subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
