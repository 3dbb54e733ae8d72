"""The switches that choose a kernel or a precision, and so can change an operator's numbers.

All are read several times for each region, so a getter is torch's own C function where there is
one. Some setters warn or raise on a build without their backend. That is harmless: a setter is
called only to restore a value that has changed since it was read, and on such a build the value
cannot change. tests/state/test_switches.py fails when a release of torch brings a switch that is
missing here.
"""

from __future__ import annotations

import functools
import operator
import struct
from collections.abc import Callable
from typing import Any

import torch
import torch.backends.mha
import torch.backends.opt_einsum
import torch.utils.checkpoint

Setting = tuple[str, Callable[[], Any], Callable[[Any], Any]]

UNREADABLE = object()  # what a getter gives where torch refuses to tell
_ABSENT = object()
_C: Any = torch._C
attention_order: Callable[[], list[int]] = _C._get_sdp_priority_order

# The getters of the switches that code is known to set and reset with no ``with`` block. Early stop
# could skip the reset. Checking every switch for a skipped reset would cost a tiny region 4%.
SET_BY_HAND = (
    torch.get_default_dtype, _C._get_deterministic_algorithms, _C._get_float32_matmul_precision,
    _C._get_cudnn_enabled, _C._get_cudnn_allow_tf32, _C._get_cudnn_deterministic,
    _C._get_mkldnn_enabled, _C._get_flash_sdp_enabled, _C._get_mem_efficient_sdp_enabled,
)  # fmt: skip

# For each switch listed, ``torch._C`` has ``_get_<switch>`` and ``_set_<switch>``, in the releases
# that have the switch.
_PAIRS = {
    "attention backend": ["sdp_priority_order", "rocm_fa_preferred_backend"],
    "attention precision": ["math_sdp_allow_fp16_bf16_reduction"],
    "deterministic algorithms": ["deterministic_fill_uninitialized_memory"],
    # ``benchmark`` decides whether the algorithm is chosen by a heuristic or by timing.
    "cuDNN flags": [
        "cudnn_enabled",
        "cudnn_deterministic",
        "cudnn_benchmark",
        "cudnn_depthwise_kernel",
    ],
    "MIOpen flags": ["miopen_immediate"],
    "oneDNN flags": ["mkldnn_enabled", "mkldnn_deterministic", "onednn_allow_tf32"],
    "NNPACK flags": ["nnpack_enabled"],
    "matmul precision": [
        "cublas_allow_bf16_reduced_precision_reduction",
        "cublas_allow_fp16_reduced_precision_reduction",
        "cublas_allow_fp16_accumulation",
        "cpu_allow_fp16_reduced_precision_reduction",
    ],
    "matmul backend": [
        "blas_preferred_backend",
        "sm_carveout_experimental",
        "cublaslt_prefer_grouped_gemm",
    ],
    "linalg backend": ["linalg_preferred_backend"],
    "quantized engine": ["qengine"],
    "native kernels": ["native_aot_enabled", "native_aot_unconditional_masked"],
}
# The switches whose getter and setter do not follow that pattern, as (name, getter, setter).
_ODD_PAIRS = [
    *(
        ("attention backend", f"_get_{backend}_sdp_enabled", f"_set_sdp_use_{backend}")
        for backend in ("flash", "mem_efficient", "math", "cudnn", "overrideable")
    ),
    ("cuDNN flags", "_cuda_get_cudnn_benchmark_limit", "_cuda_set_cudnn_benchmark_limit"),
    ("matmul backend", "_cuda_tunableop_is_enabled", "_cuda_tunableop_enable"),
    (
        "matmul backend",
        "_cuda_tunableop_wildcard_fallback_is_enabled",
        "_cuda_tunableop_wildcard_fallback_enable",
    ),
]


def _if_readable(read: Callable[[], Any]) -> Callable[[], Any]:
    """From 2.9 the old precision getters raise once the new setters have been used."""

    @functools.wraps(read)
    def guarded() -> Any:
        try:
            return read()
        except RuntimeError:
            return UNREADABLE

    return guarded


def thread_settings() -> list[Setting]:
    """The switches that each thread has for itself, autocast aside. They have no names."""
    # set_flush_denormal has no getter. It also applies to Python's floats, so a denormal float is
    # falsy exactly while flushing is on.
    (denormal,) = struct.unpack("<d", (1).to_bytes(8, "little"))
    return [
        ("", functools.partial(operator.not_, denormal), torch.set_flush_denormal),
        *_if_present("", "_get_graph_executor_optimize", "_set_graph_executor_optimize"),
    ]


def process_settings() -> list[Setting]:
    """The switches as (name, get, set), in an order in which they can be set one after another."""
    settings: list[Setting] = [
        ("default dtype", torch.get_default_dtype, torch.set_default_dtype),
        ("deterministic algorithms", _C._get_deterministic_algorithms, _set_deterministic),
        ("deterministic algorithms", _C._get_deterministic_algorithms_warn_only, _set_warn_only),
        _variable("attention backend", torch.backends.mha, "_is_fastpath_enabled"),
    ]
    for name, switches in _PAIRS.items():
        for switch in switches:
            settings += _if_present(name, f"_get_{switch}", f"_set_{switch}")
    for name, getter, setter in _ODD_PAIRS:
        settings += _if_present(name, getter, setter)
    # torch.backends.opt_einsum is a wrapper around the real module. ``flags()`` writes to the real
    # module and an assignment writes to the wrapper, so both are covered.
    wrapper: Any = torch.backends.opt_einsum
    for module in (wrapper, wrapper.m):
        settings += [_variable("einsum path", module, key) for key in ("enabled", "strategy")]
    # The order matters. An operator's precision getter returns the value inherited from its
    # parents, so those are restored first. The old setters overwrite the operators' own values, so
    # they also come before the operators.
    settings += _precisions(("generic", "all"), ("cuda", "all"), ("mkldnn", "all"))
    settings += [
        ("cuDNN flags", _if_readable(_C._get_cudnn_allow_tf32), _C._set_cudnn_allow_tf32),
        (
            "matmul precision",
            _if_readable(_C._get_float32_matmul_precision),
            _C._set_float32_matmul_precision,
        ),
    ]
    for backend in ("cuda", "mkldnn"):
        settings += _precisions((backend, "matmul"), (backend, "conv"), (backend, "rnn"))
    return settings


def _if_present(name: str, getter: str, setter: str) -> list[Setting]:
    if not hasattr(_C, getter):
        return []
    get, put = getattr(_C, getter), getattr(_C, setter)
    # Newer releases keep a reduction's flag and its split-k flag as a pair, and set them together.
    return [(name, get, lambda value: put(*value) if type(value) is tuple else put(value))]


def _variable(name: str, module: object, key: str) -> Setting:
    variables = vars(module)

    def put(value: object) -> None:
        if value is _ABSENT:
            del variables[key]
        else:
            variables[key] = value

    return name, functools.partial(variables.get, key, _ABSENT), put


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
    """Set a precision, by inheritance if possible: an explicit value stops following its parent."""
    _C._set_fp32_precision_setter(*target, "none")
    if _C._get_fp32_precision_getter(*target) != value:
        _C._set_fp32_precision_setter(*target, value)
