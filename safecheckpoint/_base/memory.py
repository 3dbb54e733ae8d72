"""How much memory a device has, how much is in use, and the most that ever was.

On an accelerator the figures are the allocator's, and reading them does not synchronise. On the CPU
they are the whole process's resident memory. Nothing here resets a counter: the user may read it.
"""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path

import torch

_STATUS = Path("/proc/self/status")
_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def is_measurable(device: torch.device) -> bool:
    if device.type == "cpu":
        return os.name == "posix"
    return hasattr(getattr(torch, device.type, None), "max_memory_allocated")


def high_water_mark(device: torch.device) -> int:
    if device.type == "cpu":
        return _of_process("VmHWM")
    return torch.get_device_module(device).max_memory_allocated(device)


def in_use(device: torch.device) -> int:
    if device.type == "cpu":
        return _of_process("VmRSS")
    return torch.get_device_module(device).memory_allocated(device)


def capacity(device: torch.device) -> int:
    if device.type != "cpu":
        return torch.get_device_module(device).get_device_properties(device).total_memory
    limits = [path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if path.exists()]
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(int(limit) for limit in limits if limit.isdigit())])


def _of_process(name: str) -> int:
    """Linux's ``getrusage`` would not do, as its mark starts at that of the parent process."""
    if _STATUS.exists() and (found := re.search(rf"{name}:\s*(\d+) kB", _STATUS.read_text())):
        return int(found[1]) * 1024
    import resource  # Windows has no such module.

    mark = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return mark if sys.platform == "darwin" else mark * 1024
