"""The process-wide switches that choose a kernel or a precision."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint

Setting = tuple[str, Callable[[], Any], Callable[[Any], Any]]

_C: Any = torch._C


def _if_readable(read: Callable[[], Any]) -> Callable[[], Any]:
    """From 2.9 the old precision getters raise once the new setters have been used."""

    def guarded() -> Any:
        try:
            return read()
        except RuntimeError:
            return None

    return guarded


def process_settings() -> list[Setting]:
    """The process-wide switches that choose a kernel or a precision: (name, get, set)."""
    settings: list[Setting] = [("default dtype", torch.get_default_dtype, torch.set_default_dtype)]
    for backend in ("flash", "mem_efficient", "math", "cudnn", "overrideable"):
        get, put = (
            getattr(_C, f"_get_{backend}_sdp_enabled"),
            getattr(_C, f"_set_sdp_use_{backend}"),
        )
        settings.append(("attention backend", get, put))
    settings += [
        ("attention backend", _C._get_sdp_priority_order, _C._set_sdp_priority_order),
        ("cuDNN flags", _C._get_cudnn_enabled, _C._set_cudnn_enabled),
        ("cuDNN flags", _C._get_cudnn_deterministic, _C._set_cudnn_deterministic),
        ("cuDNN flags", _if_readable(_C._get_cudnn_allow_tf32), _C._set_cudnn_allow_tf32),
        ("oneDNN flags", _C._get_mkldnn_enabled, _C._set_mkldnn_enabled),
        (
            "matmul precision",
            _if_readable(_C._get_float32_matmul_precision),
            _C._set_float32_matmul_precision,
        ),
    ]
    if hasattr(_C, "_get_fp32_precision_getter"):  # torch 2.9
        for target in (("cuda", "matmul"), ("cuda", "conv"), ("mkldnn", "matmul")):
            get = functools.partial(_C._get_fp32_precision_getter, *target)
            put = functools.partial(_C._set_fp32_precision_setter, *target)
            settings.append(("matmul precision", get, put))
    return settings
