"""Time and repeated FLOPs against the peak of memory, for each way to make a step fit."""

import functools
import math
from dataclasses import dataclass

import torch
from torch.utils import checkpoint as stock
from torch.utils.flop_counter import FlopCounterMode

import safecheckpoint

from . import stacks
from .measure import interleaved_times, median_ratio, tensor_memory

PLAIN, OURS, PARTITIONER = "no checkpointing", "safecheckpoint.budget", "the partitioner"
STACKS = {"Llama": stacks.Llama, "GPT": stacks.GPT}
# Of the activations that the plain forward holds.
SHARES = (0, 0.14, 0.21, 0.42, 0.56, 0.75, 1.1)
PARTITIONER_BUDGETS = (0.1, 0.5, 1.0)

aten = torch.ops.aten
MATMULS = [
    aten.mm.default,
    aten.addmm.default,
    aten.bmm.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
]


@dataclass
class Point:
    way: str  # Points of one way are joined by a line.
    setting: str  # which of its points this is, if it has several
    peak: float  # as a share of the plain step's
    repeated: float  # matmul and attention FLOPs, as a share of the forward's
    time: float = math.nan  # against the plain step's


def counted_flops(work):
    """Of matrix products and attention. torch's counter has no formula for the CPU's attention."""

    def attention(query, key, *args, **kwargs):
        return 4 * math.prod(query) * key[-2]

    formulas = {aten._scaled_dot_product_flash_attention_for_cpu: attention}
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        work()
    return counter.get_total_flops()


def profiled_flops(work):
    """The same for a compiled step, which would not run compiled under the counter.

    It would not do for the others: it also counts an operator that an early stop cuts off.
    """
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profiler:
        work()
    total = 0
    for event in profiler.profiler.kineto_results.events():
        name = event.name()
        if name in ("aten::mm", "aten::bmm", "aten::addmm"):
            left, right = event.shapes()[name == "aten::addmm" :][:2]
            total += 2 * math.prod(left) * right[-1]
        elif name.startswith("aten::_scaled_dot_product") and not name.endswith(("ward", "math")):
            query, key = event.shapes()[:2]
            total += 4 * math.prod(query) * key[-2]
    return total


def call(function, *args):
    return function(*args)


def partitioned(forward, share):
    """The whole stack as one graph, run by eager kernels, so that only the partition differs."""
    from torch._functorch import config

    def whole():
        return forward(call)

    # The compiler keeps its graphs by code object, and would reuse another share's.
    whole.__code__ = whole.__code__.replace(co_name=f"whole_{share}")
    compiled = torch.compile(whole, backend="aot_eager_decomp_partition", fullgraph=True)
    with config.patch(activation_memory_budget=share):
        compiled().backward()
    return compiled


def forwards(forward, peers, options):
    """Each way's forward, by way and setting."""

    def within(size):
        with safecheckpoint.budget(size):
            return forward(safecheckpoint.checkpoint)

    held = []
    _, activations = tensor_memory(lambda: held.append(forward(call)), options.device)
    held.clear()
    contexts = functools.partial(stock.create_selective_checkpoint_contexts, MATMULS)
    selective = functools.partial(stock.checkpoint, use_reentrant=False, context_fn=contexts)
    ways = {**peers, "torch, selective": selective}
    found = {(name, ""): functools.partial(forward, way) for name, way in ways.items()}
    for share in SHARES:
        found[OURS, f"budget at {share:.0%}"] = functools.partial(within, int(share * activations))
    for share in PARTITIONER_BUDGETS if options.partitioner else ():
        found[PARTITIONER, f"partitioner at {share}"] = partitioned(forward, share)
    return found


def measure(kind, peers, options):
    module, forward = stacks.stack(kind, options.device, options.layers, options.width)

    def step(run):
        run().backward()
        module.zero_grad(set_to_none=False)  # The gradients stay, and so are not in the peak.

    steps = {
        key: functools.partial(step, run) for key, run in forwards(forward, peers, options).items()
    }
    plain, in_forward = (PLAIN, ""), counted_flops(functools.partial(forward, call))
    in_plain = {count: count(steps[plain]) for count in (counted_flops, profiled_flops)}
    plain_peak, points = tensor_memory(steps[plain], options.device)[0], {}
    for key, run in steps.items():
        count = profiled_flops if key[0] == PARTITIONER else counted_flops
        repeated = (count(run) - in_plain[count]) / in_forward
        points[key] = Point(*key, tensor_memory(run, options.device)[0] / plain_peak, repeated)
    if options.rounds:
        times = interleaved_times(steps, options.rounds, options.device)
        for key, point in points.items():
            point.time = median_ratio(times[key], times[plain])
    return list(points.values())


def table(peers, options):
    """``peers`` are the other ways to checkpoint a layer, by name, and ``PLAIN`` is among them."""
    yield "Stack", "Way", "Peak", "FLOPs repeated", "Time"
    results = {}
    for title in options.stack or STACKS:
        results[title] = measure(STACKS[title], peers, options)
        for point in results[title]:
            cells = f"{point.peak:.0%}", f"{point.repeated:.0%}", f"{point.time:.2f}"
            yield title, point.setting or point.way, *cells
    if options.plots:
        draw(results, options.plots / "budget.png")


def draw(results, path):
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot, ticker

    labels = {"repeated": "forward FLOPs repeated", "time": "time, against the plain step"}
    figure, grid = pyplot.subplots(
        2, len(results), figsize=(9, 6.5), layout="constrained", sharex=True, squeeze=False
    )
    for column, (title, points) in zip(grid.T, results.items(), strict=True):
        for axes, (name, label) in zip(column, labels.items(), strict=True):
            ways = dict.fromkeys(point.way for point in points)
            for way, marker in zip(ways, "s^vDoP*X", strict=False):
                line = sorted((p.peak, getattr(p, name)) for p in points if p.way == way)
                fill = "full" if way == OURS else "none"
                axes.plot(*zip(*line, strict=True), marker=marker, fillstyle=fill, label=way)
            axes.set(ylabel=label, xlim=(0, 1.1))
            axes.xaxis.set_major_formatter(ticker.PercentFormatter(1))
            axes.grid(alpha=0.3)
        column[0].set_title(f"{title} layers")
        column[0].yaxis.set_major_formatter(ticker.PercentFormatter(1))
        column[1].set_xlabel("peak memory, against the plain step")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=110)
