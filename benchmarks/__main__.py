"""Print the tables of docs/performance.md, and draw its plot."""

import argparse
import contextlib
import functools
import platform
import statistics
from pathlib import Path

import torch
import torch.utils.checkpoint

import safecheckpoint

from . import depth, workloads
from .measure import interleaved_times, median_ratio, tensor_memory

TORCH, PLAIN, OURS = "torch", "no checkpointing", "safecheckpoint"
SHARES = (0, 0.25, 0.5, 0.75, 1.1)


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


def make_step(module, forward, ckpt, scope=contextlib.nullcontext):
    def step():
        with scope():
            loss = forward(ckpt)
        loss.backward()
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


def budget_table(options):
    module, forward = workloads.wide(options.device)
    held = []
    _, activations = tensor_memory(lambda: held.append(forward(ways()[PLAIN])), options.device)
    held.clear()
    steps = {name: make_step(module, forward, way) for name, way in ways().items()}
    budgets = {f"budget at {share:.0%}": int(share * activations) for share in SHARES}
    for name, size in budgets.items():
        scope = functools.partial(safecheckpoint.budget, size)
        steps[name] = make_step(module, forward, safecheckpoint.checkpoint, scope)
    results = compare(steps, options)
    yield f"Of {mebibytes(activations)}", "Time against torch's", "Against plain", "Peak"
    for name in budgets:
        _, ratio, peak, times = results[name]
        against_plain = median_ratio(times, results[PLAIN][3])
        yield name, f"{ratio:.2f}", f"{against_plain:.2f}", mebibytes(peak)
    if options.plot:
        draw(results, list(budgets), options.plot)


def draw(results, budgets, path):
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(7, 3.8), layout="constrained")
    points = {name: (peak / 2**20, ratio) for name, (_, ratio, peak, _) in results.items()}
    axes.plot(*zip(*map(points.get, budgets), strict=True), "o-", label="safecheckpoint.budget")
    for name in budgets:
        label = name.removeprefix("budget at ")
        axes.annotate(label, points[name], xytext=(7, 5), textcoords="offset points")
    peers = [name for name in points if name not in budgets and name != OURS]
    for name, marker in zip(peers, "s^vD", strict=False):
        axes.plot(*points[name], marker, fillstyle="none", markersize=9, label=name)
    axes.set(xlabel="peak tensor memory of a step (MiB)", ylabel="step time, against torch's")
    axes.set(title="12 transformer layers of width 256", xlim=0)
    axes.margins(0.08)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=120)


TABLES = {
    "steps": steps_table,
    "reach": reach_table,
    "scaling": scaling_table,
    "budget": budget_table,
    "depth": lambda options: depth.table(),
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", choices=TABLES, action="append", help="may be repeated")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--plot", type=Path, help="where to save the plot of the budgets")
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
