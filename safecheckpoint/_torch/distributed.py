"""Process groups, and whether a stretch of code has communicated through one."""

from __future__ import annotations

from typing import Any, cast

import torch
import torch.utils.checkpoint


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def collectives_started() -> int | None:
    """How many collectives this process has started, or None if a backend does not count."""
    groups = list(torch.distributed.distributed_c10d._world.pg_map)
    try:
        return sum(cast(Any, group)._get_sequence_number_for_group() for group in groups)
    except (AttributeError, RuntimeError):
        return None
