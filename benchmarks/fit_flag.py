"""Train a Llama under ``run --fit``, in a process of its own, against the library's own switch.

So the figures include all that the flag does, such as its setting for ``malloc`` on the CPU.

    python -m benchmarks.fit_flag [--length TOKENS] [--steps STEPS]
"""

import argparse
import importlib.util
import json
import math
import os
import statistics
import subprocess
import sys
import time

import torch

from safecheckpoint._base import memory

from .tiles import llama, with_switch

_FIT = ("-m", "safecheckpoint", "run", "--fit", sys.executable)
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SWITCH = "the library's switch"
WAYS = {SWITCH: ((), {}), "--fit": (_FIT, {})}
if DEVICE.type == "cuda":
    WAYS["--fit --offload"] = ((*_FIT[:-1], "--offload", sys.executable), {})
else:  # This is the most to which glibc would raise that threshold itself.
    WAYS["--fit without its setting for malloc"] = _FIT, {"MALLOC_MMAP_THRESHOLD_": str(2**25)}


def train(options):
    torch.manual_seed(0)
    sizes = (32_000, 1024, 3584, 16) if DEVICE.type == "cuda" else (16_000, 256, 896, 8)
    model = llama(*sizes).train().to(DEVICE)
    model = with_switch(model) if options.way == SWITCH else model
    text, times = torch.randint(sizes[0], (8, options.length), device=DEVICE), []
    before = memory.in_use(DEVICE)
    for _ in range(options.steps):
        started = time.perf_counter()
        model.zero_grad()
        model(text, labels=text).loss.backward()
        norm = torch.stack([each.grad.norm() for each in model.parameters()]).norm().item()
        times.append(time.perf_counter() - started)
    return memory.high_water_mark(DEVICE) - before, statistics.median(times[1:]), norm


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fit_flag", description=__doc__)
    parser.add_argument("--length", type=int, default=2048 if DEVICE.type == "cuda" else 256)
    parser.add_argument("--steps", type=int, default=6, help="at least 2; the first is not timed")
    parser.add_argument("--way", choices=WAYS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if importlib.util.find_spec("transformers") is None:
        print("Skipped, as transformers is not installed.")
        return 0
    if options.way:
        print(json.dumps(train(options)))
        return 0
    results = {}
    for way, (launcher, settings) in WAYS.items():
        command = [sys.executable, *launcher, "-m", __spec__.name, *sys.argv[1:], f"--way={way}"]
        output = subprocess.check_output(command, env={**os.environ, **settings}, text=True)
        results[way] = json.loads(output.splitlines()[-1])
    print("| Way | Growth of the peak | Ratio | Time | Ratio |", "|---" * 5 + "|", sep="\n")
    floor, usual, norm = results[SWITCH]
    for way, (peak, seconds, _) in results.items():
        cells = f"{peak / 2**20:,.0f} MiB", f"{peak / floor:.2f}", f"{seconds:.2f} s"
        print(f"| {way}", *cells, f"{seconds / usual:.2f} |", sep=" | ")
    return int(not all(math.isclose(each, norm, rel_tol=1e-3) for *_, each in results.values()))


if __name__ == "__main__":
    sys.exit(main())
