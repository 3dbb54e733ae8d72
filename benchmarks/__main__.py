"""Print the tables of docs/performance.md and docs/fitting.md, and draw their plots."""

import argparse
import contextlib
import functools
import platform
import statistics
from pathlib import Path

import torch
import torch.utils.checkpoint

import safecheckpoint
from safecheckpoint._patch import auditing

from . import depth, fitting, jobs, tiles, workloads
from .measure import interleaved_times, median_ratio, tensor_memory, time_of

TORCH, PLAIN, OURS = "torch", "no checkpointing", "safecheckpoint"


class RandomState:
    """torch-remat leaves replaying dropout to the caller. The others all do it."""

    def snapshot(self):
        on_gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
        return torch.get_rng_state(), on_gpu

    def restore(self, state):
        torch.set_rng_state(state[0])
        if state[1] is not None:
            torch.cuda.set_rng_state(state[1])


def ways():
    stock = torch.utils.checkpoint.checkpoint
    found = {
        PLAIN: lambda function, *args: function(*args),
        TORCH: functools.partial(stock, use_reentrant=False),
        "torch, reentrant": functools.partial(stock, use_reentrant=True),
        OURS: safecheckpoint.checkpoint,
    }
    with contextlib.suppress(ImportError):
        import torch_remat

        remat = torch_remat.checkpoint(recompute_state_hooks=(RandomState(),))
        found["torch-remat"] = lambda function, *args: remat(function)(*args)
    return found


def make_step(module, forward, ckpt):
    def step():
        forward(ckpt).backward()
        module.zero_grad()

    return step


def compare(steps, options):
    """For each step that runs: (seconds, time against torch's, peak bytes, all times)."""
    peaks = {}
    for name, step in steps.items():
        try:
            step()
            peaks[name] = tensor_memory(step, options.device)[0]
        except RuntimeError:  # a peer that cannot run this model
            if name in (TORCH, PLAIN, OURS):
                raise
    times = interleaved_times({name: steps[name] for name in peaks}, options.rounds, options.device)
    return {
        name: (statistics.median(own), median_ratio(own, times[TORCH]), peaks[name], own)
        for name, own in times.items()
    }


def mebibytes(count):
    return f"{count / 2**20:,.1f} MiB"


def steps_table(options):
    names = [name for name in ways() if name != TORCH]
    yield "Work", "torch: time, peak", *names
    for title, build in workloads.WORKLOADS.items():
        if options.offline and build is workloads.distilgpt2:
            continue
        model = build(options.device)
        results = compare({name: make_step(*model, way) for name, way in ways().items()}, options)
        seconds, _, peak, _ = results[TORCH]
        cells = (
            f"{results[name][1]:.2f}, {results[name][2] / peak:.2f}" if name in results else "fails"
            for name in names
        )
        yield title, f"{seconds * 1000:,.0f} ms, {mebibytes(peak)}", *cells


def reach_table(options):
    yield "Work", "torch: time, peak", OURS
    for title, build in workloads.WIDE_REACH.items():
        model = build(options.device)
        results = compare(
            {name: make_step(*model, ways()[name]) for name in (TORCH, OURS)}, options
        )
        (seconds, _, peak, _), (_, ratio, our_peak, _) = results[TORCH], results[OURS]
        yield (
            title,
            f"{seconds * 1000:,.0f} ms, {mebibytes(peak)}",
            f"{ratio:.2f}, {our_peak / peak:.2f}",
        )
    torch.distributed.destroy_process_group()


def scaling_table(options):
    yield "Ten times the", "Time: torch", "Time: ours", "Peak: torch", "Peak: ours"
    cases = {
        "regions (200 to 2,000)": (lambda n: workloads.siblings(options.device, 200 * n)),
        "layers (40 to 400)": (lambda n: workloads.narrow(options.device, layers=40 * n)),
    }
    for title, build in cases.items():
        small, large = (
            compare({name: make_step(*model, ways()[name]) for name in (TORCH, OURS)}, options)
            for model in (build(1), build(10))
        )
        growth = (large[name][at] / small[name][at] for at in (0, 2) for name in (TORCH, OURS))
        yield title, *(f"{factor:.1f}x" for factor in growth)


def first_step_table(options):
    """Nothing has been learned about a new model yet, so it is built anew for each round."""
    yield "Blocks", "torch", OURS
    for count in (100, 1000):
        times = {TORCH: [], OURS: []}
        for _ in range(min(options.rounds, 3)):
            for name, own in times.items():
                step = make_step(*workloads.numbered_steps(options.device, count), ways()[name])
                own.append(time_of(step, options.device))
        ratio = median_ratio(times[OURS], times[TORCH])
        yield f"{count:,}", f"{statistics.median(times[TORCH]) * 1000:,.0f} ms", f"{ratio:.2f}"


def ample_table(options):
    yield "Work", PLAIN, "A budget under which everything fits"
    module, forward = workloads.wide(options.device)
    steps = {
        PLAIN: make_step(module, forward, ways()[PLAIN]),
        OURS: make_step(module, workloads.within("1TiB", forward), ways()[OURS]),
    }
    times = interleaved_times(steps, options.rounds, options.device)
    seconds, ratio = statistics.median(times[PLAIN]), median_ratio(times[OURS], times[PLAIN])
    yield "12 layers, width 256", f"{seconds * 1000:,.0f} ms", f"{ratio:.2f}"


def audit_table(options):
    yield "Work", "torch's checkpoint", "Unpatched", "Under the audit"
    module, forward = workloads.wide(options.device)
    for name in (TORCH, "torch, reentrant"):
        step, times = make_step(module, forward, ways()[name]), {False: [], True: []}
        for number in range(2 * options.rounds):
            is_audited = number % 4 in (1, 2)
            with auditing() if is_audited else contextlib.nullcontext():
                step()  # It starts afresh each time, so its first step is left out.
                times[is_audited].append(time_of(step, options.device))
        seconds, ratio = statistics.median(times[False]), median_ratio(times[True], times[False])
        kind = "non-reentrant" if name == TORCH else "reentrant"
        yield "12 layers, width 256", kind, f"{seconds * 1000:,.0f} ms", f"{ratio:.2f}"


def budget_table(options):
    peers = {name: way for name, way in ways().items() if name in (PLAIN, TORCH, "torch-remat")}
    return fitting.table(peers, options)


TABLES = {
    "steps": steps_table,
    "reach": reach_table,
    "scaling": scaling_table,
    "first-step": first_step_table,
    "ample": ample_table,
    "audit": audit_table,
    "budget": budget_table,
    "jobs": jobs.table,
    "length": jobs.length_table,
    "tiles": tiles.table,
    "depth": lambda options: depth.table(),
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", choices=TABLES, action="append", help="may be repeated")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--plots", type=Path, help="the folder for budget.png and length.png")
    parser.add_argument("--offline", action="store_true", help="skip the model that is downloaded")
    budgets = parser.add_argument_group("the budget table")
    budgets.add_argument("--stack", choices=fitting.STACKS, action="append", help="may be repeated")
    budgets.add_argument("--layers", type=int, default=8)
    budgets.add_argument("--width", type=int, default=256)
    budgets.add_argument("--partitioner", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {options.device}")
    for name in options.only or TABLES:
        print()
        for number, row in enumerate(TABLES[name](options)):
            print("| " + " | ".join(row) + " |", flush=True)
            if number == 0:
                print("|---" * len(row) + "|")


if __name__ == "__main__":
    main()
