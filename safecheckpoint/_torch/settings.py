"""The process-wide switches that choose a kernel or a precision."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint

Setting = tuple[str, Callable[[], Any], Callable[[Any], Any]]

_C: Any = torch._C
attention_order: Callable[[], list[int]] = _C._get_sdp_priority_order


def _if_readable(read: Callable[[], Any]) -> Callable[[], Any]:
    """From 2.9 the old precision getters raise once the new setters have been used."""

    def guarded() -> Any:
        try:
            return read()
        except RuntimeError:
            return None

    return guarded


def process_settings() -> list[Setting]:
    """The switches as (name, get, set), in an order in which they can be set one after another."""
    settings: list[Setting] = [("default dtype", torch.get_default_dtype, torch.set_default_dtype)]
    for backend in ("flash", "mem_efficient", "math", "cudnn", "overrideable"):
        get, put = (
            getattr(_C, f"_get_{backend}_sdp_enabled"),
            getattr(_C, f"_set_sdp_use_{backend}"),
        )
        settings.append(("attention backend", get, put))
    settings += [
        ("attention backend", attention_order, _C._set_sdp_priority_order),
        ("deterministic algorithms", _C._get_deterministic_algorithms, _set_deterministic),
        ("deterministic algorithms", _C._get_deterministic_algorithms_warn_only, _set_warn_only),
        ("cuDNN flags", _C._get_cudnn_enabled, _C._set_cudnn_enabled),
        ("cuDNN flags", _C._get_cudnn_deterministic, _C._set_cudnn_deterministic),
        ("oneDNN flags", _C._get_mkldnn_enabled, _C._set_mkldnn_enabled),
    ]
    # A getter returns the value that an operator inherits, so the parents must be right before it
    # is asked. The old setters overwrite the operators' values, so they come before those.
    settings += _precisions(("generic", "all"), ("cuda", "all"), ("mkldnn", "all"))
    settings += [
        ("cuDNN flags", _if_readable(_C._get_cudnn_allow_tf32), _C._set_cudnn_allow_tf32),
        (
            "matmul precision",
            _if_readable(_C._get_float32_matmul_precision),
            _C._set_float32_matmul_precision,
        ),
    ]
    operators = ("cuda", "matmul"), ("cuda", "conv"), ("cuda", "rnn"), ("mkldnn", "matmul")
    return settings + _precisions(*operators)


def _set_deterministic(is_on: bool) -> None:
    _C._set_deterministic_algorithms(is_on, warn_only=_C._get_deterministic_algorithms_warn_only())


def _set_warn_only(warn_only: bool) -> None:
    _C._set_deterministic_algorithms(_C._get_deterministic_algorithms(), warn_only=warn_only)


def _precisions(*targets: tuple[str, str]) -> list[Setting]:
    if not hasattr(_C, "_get_fp32_precision_getter"):  # torch 2.9
        return []
    return [
        (
            "float32 precision",
            functools.partial(_C._get_fp32_precision_getter, *target),
            functools.partial(_set_precision, target),
        )
        for target in targets
    ]


def _set_precision(target: tuple[str, str], value: str) -> None:
    """Inherit the value where that gives the same. Setting it would pin it for good."""
    _C._set_fp32_precision_setter(*target, "none")
    if _C._get_fp32_precision_getter(*target) != value:
        _C._set_fp32_precision_setter(*target, value)
