"""Memory sizes as people type them and read them. It imports no torch: the command line uses it."""

from __future__ import annotations

import math
import numbers
import re
from fractions import Fraction

_SIZE = re.compile(
    r"(?P<number>(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e\+?\d{1,2})?)\s*"
    r"(?:(?P<prefix>[kmgt])(?P<unit>i?b?)|b|bytes?)?",
    re.ASCII,
)
_PERCENT = re.compile(r"(\d{1,3}(?:\.\d{1,9})?)\s*%", re.ASCII)
_LONGEST = 64
_HELP = "Give a number of bytes, or a size such as '2GiB', '2 GB', '1.5g' or '512m'."


def parse_size(size: str | float) -> int:
    """KB, MB, GB and TB are powers of 1000. KiB and the like, and a bare letter, are of 1024."""
    if isinstance(size, str):
        match = _SIZE.fullmatch(size.strip().lower()) if len(size) <= _LONGEST else None
        if match is None:
            raise ValueError(f"{size[:_LONGEST]!r} is not a memory size. {_HELP}")
        power = " kmgt".index(match["prefix"] or " ")
        unit = (1000 if match["unit"] == "b" else 1024) ** power
        amount: Fraction | float = Fraction(match["number"].replace("_", "")) * unit
        is_bytes = power == 0
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        amount, is_bytes = size, True
    else:
        raise TypeError(f"A memory size cannot be a {type(size).__name__}. {_HELP}")
    # 0.5 is more likely meant as a share of something than as half a byte.
    if not 0 <= amount < math.inf or (is_bytes and 0 < amount < 1):
        raise ValueError(f"{size!r} is not a memory size. {_HELP}")
    return int(amount)


def format_size(count: int) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if count >= 1024**power:
            return f"{count / 1024**power:.1f} {unit}"
    return f"{count} B"


def parse_peak(peak: str | float) -> int | Fraction:
    """A limit for the peak: a number of bytes, or for ``"90%"`` a share of the device's memory."""
    if not (isinstance(peak, str) and peak.rstrip().endswith("%")):
        if (size := parse_size(peak)) <= 100:  # No step fits in that, so a share must be meant.
            raise ValueError(
                f"{peak!r} would be {size} bytes. Write '90%' for a share, or '20GiB'."
            )
        return size
    match = _PERCENT.fullmatch(peak.strip())
    if match is None or not 0 < Fraction(match[1]) <= 100:
        raise ValueError(
            f"{peak[:_LONGEST]!r} is not a share of the memory. Give a percentage above 0 and up "
            "to 100, such as '90%', or a size such as '20GiB'."
        )
    return Fraction(match[1]) / 100
