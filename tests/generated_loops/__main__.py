"""Judge a range of seeds. Print each failure, and then the count of each verdict."""

import argparse
import collections
import sys

import torch

import safecheckpoint

from . import fitted
from .device import install as install_second_device
from .verdicts import FAILURES, Verdict, judge


def judge_fitted(seeds, shown):
    counts = collections.Counter()
    for verdict, description in map(fitted.judge, seeds):
        counts[verdict] += 1
        if verdict in fitted.FAILURES or verdict.name in shown:
            print(verdict.name, description, flush=True)
    for verdict in fitted.Verdict:
        print(f"{verdict.name:<10} {counts[verdict]:>6}  {verdict.value}")
    return int(any(counts[verdict] for verdict in fitted.FAILURES))


def main():
    parser = argparse.ArgumentParser(prog="python -m generated_loops", description=__doc__)
    parser.add_argument("start", type=int, help="the first seed")
    parser.add_argument("stop", type=int, nargs="?", help="one past the last; by default start + 1")
    parser.add_argument("--device", action="store_true", help="run on the second device")
    parser.add_argument(
        "--fit", action="store_true", help="run loops without checkpoints under fit"
    )
    parser.add_argument(
        "--show",
        action="append",
        default=[],
        choices=[verdict.name for verdict in (*Verdict, *fitted.Verdict)],
        help="also print the seeds with this verdict",
    )
    options = parser.parse_args()
    torch.set_num_threads(1)
    seeds = range(options.start, options.start + 1 if options.stop is None else options.stop)
    if options.fit:
        return judge_fitted(seeds, options.show)
    device = install_second_device() if options.device else "cpu"

    counts, recomputes = collections.Counter(), 0
    for seed in seeds:
        result = judge(seed, device)
        counts[result.verdict] += 1
        recomputes += result.recomputes
        if result.verdict in FAILURES or result.verdict.name in options.show:
            print(result, flush=True)
    print(f"{'recomputes':<10} {recomputes:>6}")
    for verdict in Verdict:
        print(f"{verdict.name:<10} {counts[verdict]:>6}  {verdict.value}")

    if options.device:
        safecheckpoint.patch()  # With the patch, the device's thread lets the process exit cleanly.
    return int(any(counts[verdict] for verdict in FAILURES))


if __name__ == "__main__":
    sys.exit(main())
