"""The accelerator, whichever kind it is."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.utils.checkpoint

_C: Any = torch._C


def accelerator_type() -> str | None:
    """``torch.accelerator.current_accelerator()``, which raises without one before 2.7."""
    return _type_of(_C._get_accelerator())


@functools.cache
def _type_of(accelerator: torch.device) -> str | None:
    return None if accelerator.type == "cpu" else accelerator.type


def autocast_devices() -> tuple[str, ...]:
    return _autocast_devices(accelerator_type())


@functools.cache
def _autocast_devices(accelerator: str | None) -> tuple[str, ...]:
    usable = accelerator is not None and torch.amp.is_autocast_available(accelerator)
    return ("cpu", accelerator) if accelerator and usable else ("cpu",)


def accelerator_module() -> Any:
    """``torch.cuda``, ``torch.mps`` or the like; None without an accelerator."""
    kind = accelerator_type()
    return None if kind is None else getattr(torch, kind, None)
