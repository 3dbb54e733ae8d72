"""``budget``, which reads the user's figure and gives the policy for it.

``keeper.py`` has the policy for a size of activations, and ``peak.py`` finds that size from a limit
for the peak.
"""

from __future__ import annotations

from .._base.cache import Cache
from .._base.sizes import parse_peak, parse_size
from .keeper import Budget
from .peak import PeakBudget
from .policy import scope

__all__ = ["Budget", "budget", "scope"]

# One for each limit, so that a block which is entered anew for each step goes on learning.
_by_peak = Cache[PeakBudget]()


def budget(size: str | float | None = None, *, peak: str | float | None = None) -> Budget:
    """Inside the ``with`` block, keep as many activations as fit, and do not recompute them.

    Results are the same at every size. Give one of the two arguments.

    Args:
        size: the most activations to keep on each device. A number of bytes, or text such as
            ``"2GiB"``, ``"2 GB"`` or ``"1.5g"``.
        peak: the most memory that each device may use: such a size, or a share of its memory such
            as ``"90%"``. The first step keeps nothing, and the next few find what fits.

    Example::

        with safecheckpoint.budget(peak="90%"):
            for batch in batches:
                model(batch).backward()
    """
    if (size is None) == (peak is None):
        raise TypeError(
            "budget() takes either a size of activations to keep, such as '2GiB', or a limit for "
            "all memory, such as peak='90%'. "
            + ("It got neither." if size is None else "It got both: leave one out.")
        )
    if size is not None:
        return Budget(parse_size(size))
    assert peak is not None
    limit = parse_peak(peak)
    # 1.0 is all of the memory and 1 is one byte, yet they would be the same key.
    key = isinstance(limit, int), limit
    if key not in _by_peak:
        _by_peak.put(key, PeakBudget(limit))
    return _by_peak[key]
