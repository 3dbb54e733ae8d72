"""Process groups, and whether a stretch of code has communicated through one."""

from __future__ import annotations

import functools
import threading
from typing import Any, cast

import torch
import torch.utils.checkpoint

from .compiler import never_compiled

_C: Any = torch._C


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def collectives_started() -> int | None:
    """A number that grows with each collective, send or receive that this process starts.

    It is None if a backend does not count. Only differences between two readings mean anything.
    """
    groups = list(torch.distributed.distributed_c10d._world.pg_map)
    try:
        collectives = sum(cast(Any, group)._get_sequence_number_for_group() for group in groups)
        return collectives + _transfers.started()
    except (AttributeError, RuntimeError):
        return None


class _Transfers:
    """Counts sends and receives, which NCCL leaves out of a group's sequence number.

    Every send or receive, whether blocking, batched, functional or compiled, ends in one of three
    operators. This class gives those operators a counting kernel under ``BackendSelect``, a
    dispatch key that they do not otherwise use. Each call passes that key just before the device's
    kernel, in inference mode too.
    """

    def __init__(self) -> None:
        self._count = 0
        self._lock = threading.Lock()
        # The kernels stay registered only while this library object is alive.
        self._library: torch.library.Library | None = None

    def started(self) -> int:
        """The count so far. It starts at the first call, so a job with no regions is unaffected."""
        if self._library is None:
            with self._lock:
                self._library = self._library or self._register()
        return self._count

    def _register(self) -> torch.library.Library:
        library, key = torch.library.Library("c10d", "IMPL"), _C.DispatchKey.BackendSelect
        later_keys = _C._dispatch_keyset_full_after(key)

        @never_compiled
        def count(operator: Any, keys: Any, *args: object, **kwargs: object) -> object:
            self._count += 1
            return operator.redispatch(keys & later_keys, *args, **kwargs)

        for name in ("send", "recv_", "recv_any_source_"):
            operator = getattr(torch.ops.c10d, name).default
            library.impl(operator, functools.partial(count, operator), key.name, with_keyset=True)
        return library


_transfers = _Transfers()
