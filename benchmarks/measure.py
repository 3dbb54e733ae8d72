"""How time and memory are measured."""

import gc
import statistics
import time
import warnings

import torch
from torch.profiler import ProfilerActivity, profile


def tensor_memory(work, device="cpu"):
    """Run ``work``. Return the peak and the final bytes of tensors, over what was there before."""
    if torch.device(device).type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before, torch.cuda.memory_allocated() - before
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torch.profiler")
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            work()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    level = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        level += event.nbytes()
        peak = max(peak, level)
    return peak, level


def time_of(work, device="cpu"):
    wait = torch.cuda.synchronize if torch.device(device).type == "cuda" else lambda: None
    gc.collect()
    wait()
    started = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - started


def interleaved_times(steps, rounds, device="cpu"):
    """Time each step once a round, in rotating order, so that drift hits all alike."""
    names = list(steps)
    times = {name: [] for name in names}
    for round_number in range(-1, rounds):  # one round to warm up
        shift = round_number % len(names)
        for name in names[shift:] + names[:shift]:
            seconds = time_of(steps[name], device)
            if round_number >= 0:
                times[name].append(seconds)
    return times


def median_ratio(times, baseline):
    """The median of the ratios within each round."""
    return statistics.median(a / b for a, b in zip(times, baseline, strict=True))
