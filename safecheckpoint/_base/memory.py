"""How much memory a device has, how much is in use, and the most that ever was.

On an accelerator the figures are the allocator's, and reading them does not synchronise. On the CPU
they are the whole process's resident memory. The user may read the same counters.
"""

from __future__ import annotations

import ctypes
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

_STATUS = Path("/proc/self/status")
_M_MMAP_THRESHOLD = -3  # from malloc.h
_GROUPS = Path("/proc/self/cgroup")
# The folder and the file of a group's limit, in versions 2 and 1 of Linux's control groups.
_GROUP_LIMITS = {
    "": ("/sys/fs/cgroup", "memory.max"),
    "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes"),
}


def is_measurable(device: torch.device) -> bool:
    if device.type == "cpu":
        return os.name == "posix"
    return hasattr(getattr(torch, device.type, None), "max_memory_allocated")


def high_water_mark(device: torch.device) -> int:
    if device.type == "cpu":
        return _of_process("VmHWM")
    return torch.get_device_module(device).max_memory_allocated(device)


def may_search_kernels(device: torch.device) -> bool:
    """Whether ``cudnn.benchmark`` is on, which briefly takes a huge workspace per new shape."""
    return device.type == "cuda" and torch.backends.cudnn.benchmark


def reset_high_water_mark(device: torch.device) -> None:
    torch.get_device_module(device).reset_peak_memory_stats(device)


def in_use(device: torch.device) -> int:
    if device.type == "cpu":
        return _of_process("VmRSS")
    return torch.get_device_module(device).memory_allocated(device)


def capacity(device: torch.device) -> int:
    """The most that ``in_use`` can reach, within the limits that this process has been given."""
    if device.type == "cpu":
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return min([installed, *_limits_of_groups(), *_limits_of_process()])
    module = torch.get_device_module(device)
    share = getattr(module, "get_per_process_memory_fraction", lambda _index: 1)(device.index)
    return int(module.get_device_properties(device).total_memory * share)


def return_freed_blocks() -> None:
    """Make glibc give the memory of each large CPU tensor back to the system when that is freed.

    By default glibc keeps blocks of up to 32 MiB for reuse, and the gaps between them can outgrow
    the step's tensors.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**20)


def _limits_of_groups() -> Iterator[int]:
    """The memory limits of our control group and its ancestors, as set for a container or a job."""
    lines = _GROUPS.read_text().splitlines() if _GROUPS.exists() else []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controllers in _GROUP_LIMITS:
            root, name = _GROUP_LIMITS[controllers]
            for folder in (Path(group), *Path(group).parents):
                path = Path(root, *folder.parts[1:], name)
                if path.exists() and (limit := path.read_text().strip()).isdigit():
                    yield int(limit)


def _limits_of_process() -> Iterator[int]:
    """The process's rlimits, as limits on resident memory.

    An rlimit also counts memory that is only mapped, so its headroom is added to the resident size.
    """
    import resource  # Windows has no such module.

    for kind, counted in ((resource.RLIMIT_DATA, "VmData"), (resource.RLIMIT_AS, "VmSize")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield min(limit, limit - _of_process(counted) + _of_process("VmRSS"))


def _of_process(name: str) -> int:
    """A size from ``/proc/self/status``, in bytes.

    ``getrusage`` is only the fallback: on Linux its peak starts at the parent process's.
    """
    if _STATUS.exists() and (found := re.search(rf"{name}:\s*(\d+) kB", _STATUS.read_text())):
        return int(found[1]) * 1024
    import resource  # Windows has no such module.

    mark = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return mark if sys.platform == "darwin" else mark * 1024
