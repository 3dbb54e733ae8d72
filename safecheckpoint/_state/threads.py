"""Whether other threads have run, which tells their doing from a region's own.

Most programs have threads that only sleep, such as a progress bar's. Linux counts the processor
time of each thread. Elsewhere any other thread may always have run.
"""

from __future__ import annotations

import sys
import threading
import time

# The processor time of each other thread, by its native id.
Clocks = dict[int | None, int | None]


def processor_time(native_id: int | None) -> int | None:
    """In nanoseconds, or None if it is not known."""
    if sys.platform != "linux" or native_id is None:
        return None
    try:
        # This is the id of that thread's clock. pthread_getcpuclockid crashes if it has ended.
        return time.clock_gettime_ns(~native_id << 3 | 6)
    except OSError:
        return None


def other_clocks() -> Clocks:
    if threading.active_count() == 1:
        return {}
    others = {thread.native_id for thread in threading.enumerate()} - {threading.get_native_id()}
    return {native_id: processor_time(native_id) for native_id in others}


def have_others_run(since: Clocks) -> bool:
    now = other_clocks()
    return now != since or (sys.platform != "linux" and bool(now))
