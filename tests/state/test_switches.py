"""Every switch that torch has is either rewound, or is listed here with the reason why not."""

import contextlib
import importlib
import json
import pkgutil
import re
import warnings

import pytest
import torch
from helpers import assert_same, leaf, other_thread, python
from torch import backends

from safecheckpoint import checkpoint

C = torch._C


def flip(value):
    return tuple(not part for part in value) if isinstance(value, tuple) else not value


def another(*values):
    return lambda usual: next((value for value in values if value != usual), usual)


def member(name):
    return lambda usual: getattr(type(usual), name)


# By setter: the getter, and how to get another value from the usual one.
REWOUND = {
    **{
        f"_set_{name}": (f"_get_{name}", flip)
        for name in [
            "cpu_allow_fp16_reduced_precision_reduction", "cublas_allow_fp16_accumulation",
            "cublas_allow_bf16_reduced_precision_reduction", "cublas_allow_tf32",
            "cublas_allow_fp16_reduced_precision_reduction", "cudnn_allow_tf32", "cudnn_benchmark",
            "cublaslt_prefer_grouped_gemm",
            "cudnn_deterministic", "cudnn_enabled", "deterministic_algorithms",
            "deterministic_fill_uninitialized_memory", "graph_executor_optimize",
            "math_sdp_allow_fp16_bf16_reduction", "miopen_immediate", "mkldnn_deterministic",
            "mkldnn_enabled", "nnpack_enabled", "onednn_allow_tf32", "native_aot_enabled",
            "native_aot_unconditional_masked",
        ]
    },
    **{
        f"_set_sdp_use_{name}": (f"_get_{name}_sdp_enabled", flip)
        for name in ("cudnn", "flash", "math", "mem_efficient", "overrideable")
    },
    "_cuda_set_cudnn_benchmark_limit": ("_cuda_get_cudnn_benchmark_limit", another(3)),
    "_cuda_tunableop_enable": ("_cuda_tunableop_is_enabled", flip),
    "_cuda_tunableop_wildcard_fallback_enable": (
        "_cuda_tunableop_wildcard_fallback_is_enabled", flip
    ),
    "_set_blas_preferred_backend": ("_get_blas_preferred_backend", member("Cublaslt")),
    "_set_cudnn_depthwise_kernel": ("_get_cudnn_depthwise_kernel", another("native")),
    "_set_default_dtype": ("get_default_dtype", another(torch.float64)),
    "_set_float32_matmul_precision": ("_get_float32_matmul_precision", another("medium")),
    "_set_linalg_preferred_backend": ("_get_linalg_preferred_backend", member("Cusolver")),
    "_set_qengine": ("_get_qengine", lambda usual: another(*C._supported_qengines())(usual)),
    "_set_rocm_fa_preferred_backend": ("_get_rocm_fa_preferred_backend", member("AOTriton")),
    "_set_sdp_priority_order": ("_get_sdp_priority_order", lambda usual: usual[::-1]),
    "_set_sm_carveout_experimental": ("_get_sm_carveout_experimental", another(8)),
    "set_num_threads": ("get_num_threads", another(1, 2)),
}  # fmt: skip
# These have tests of their own, below or in test_ambient.py.
ALSO_REWOUND = "_set_fp32_precision_setter set_flush_denormal set_autocast_.*"

LEFT_ALONE = {
    "It is about one tensor or storage": """
        _set_conj _set_neg _set_tensor_metadata _set_storage_(data_ptr_)?access_error_msg
        _set_(throw|warn_deprecated)_on_mutable_data_ptr _set_fake_.* _set_real_tensor""",
    "It only checks, warns or records": """
        _set_backcompat_(broadcast|keepdim)_warn _set_check_sparse_tensor_invariants _set_warnAlways
        _set_print_stack_traces_on_fatal_signal _set_warn_on_accumulate_grad_stream_mismatch
        set_anomaly_enabled set_vital _cuda_set_sync_debug_mode _cuda_record_untuned_enable
        _set_autograd_fallback_mode _set_dtensor_allow_implicit_replication""",
    "It is about memory": """
        _cuda_cudaCachingAllocator_(enable|set_allocator_settings) _cuda_setCheckpointPoolState
        _(cuda|mps|xpu)_setMemoryFraction _cuda_setMemoryMetadata _set_cached_tensors_enabled
        _cudnn_set_conv_benchmark_empty_cache _set_default_mobile_cpu_allocator""",
    "It says where work runs": """
        _(cuda|xpu)_set(Device|Stream) _set_override_stale_capture_stream set_num_interop_threads
        _set_multithreading_enabled _set_thread_name _set_worker_(pids|signal_handlers)""",
    "It belongs to autograd, a mode or a tracer, and to no kernel": """
        _set_(fwd_)?grad_enabled _set_grad_layout_enforcement_enabled _set_graph_exec_group
        _set_view_replay_enabled _set_dispatch_mode _set_torch_function_state
        _set_skip_next_torch_function _set_meta_in_tls_dispatch_include _set_only_lift_cpu_tensors
        _set_tracing_state _set_value_trace _set_generator_metaclass
        _set_should_use_format_with_string_table""",
    "It steers a search whose result is kept, so the recompute finds the forward's kernel": """
        _cuda_tunableop_tuning_enable _cuda_tunableop_set_.*""",
    # The rest can change numbers. Only the check sees that.
    "It goes with kernels that are registered, and the flag alone would be half of it": """
        _set_sdp_use_fa[34]""",
    "It is allocated for each stream, and its default is read from the device": """
        _cuda_setCublas(Lt)?WorkspaceSize""",
    "It is deprecated. Its dtype is rewound, and its device is not": "_set_default_tensor_type",
}

# What each module of torch.backends lets a program set. Most lead to a setter above.
BACKENDS = {
    "cuda": """
        allow_fp16_bf16_reduction_math_sdp enable_(cudnn|flash|math|mem_efficient)_sdp
        preferred_(blas|linalg|rocm_fa)_library""",
    "cudnn": """
        enabled deterministic benchmark benchmark_limit allow_tf32 fp32_precision depthwise_kernel
        set_flags""",
    "mha": "set_fastpath_enabled",
    "miopen": "immediate set_flags",
    "mkldnn": "enabled deterministic allow_tf32 fp32_precision set_flags",
    "nnpack": "set_flags",
    "opt_einsum": "set_flags",
    "python_native": "available_dsls all_dsls",  # It registers kernels, which is left alone.
    "quantized": "engine supported_engines",
    "xnnpack": "enabled",  # It cannot be assigned.
}


def not_among(names, patterns):
    return [name for name in names if not re.fullmatch("|".join(patterns.split()), name)]


def test_torch_has_no_setter_that_is_not_accounted_for():
    """If this fails, add the switch to _torch/settings.py and REWOUND, or to LEFT_ALONE."""
    form = r"_?set_.*|_(cuda|xpu|mps|cudnn|mkldnn)\w*(_set.*|_enable)"
    setters = [name for name in dir(C) if re.fullmatch(form, name)]
    assert len(setters) > 50
    assert not_among(setters, " ".join([*REWOUND, ALSO_REWOUND, *LEFT_ALONE.values()])) == []


def test_torch_backends_has_no_switch_that_is_not_accounted_for():
    """A switch that is kept in Python has no setter in torch._C."""
    for name in (each.name for each in pkgutil.iter_modules(backends.__path__)):
        if not name.startswith("_"):
            module = importlib.import_module(f"torch.backends.{name}")
            found = [key for key, value in vars(type(module)).items() if hasattr(value, "__set__")]
            functions = dir(getattr(module, "m", module))
            found += filter(re.compile("(set|enable|disable|allow|preferred)_").match, functions)
            public = [key for key in found if not key.startswith("_")]
            assert not_among(public, BACKENDS.get(name, "")) == [], name


def readings(read, write, other, around):
    """The value in the forward, in the recompute, and afterwards. Then what they should be."""
    usual, seen = read(), []
    then, today = (other, usual) if around == "forward" else (usual, other)
    try:
        write(then)
        out = checkpoint(lambda t: seen.append(read()) or t.sin(), leaf())
        write(today)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            out.sum().backward()
        seen.append(read())
    finally:
        write(usual)
    return list(map(repr, seen)), list(map(repr, [then, then, today]))


def switches():
    """Each as (name, read, write, another value), made when its turn comes."""
    for setter, (getter, change) in REWOUND.items():
        if hasattr(C, setter):
            read, put = getattr(C, getter), getattr(C, setter)
            yield setter, read, lambda v: put(*v) if type(v) is tuple else put(v), change(read())
    if isinstance(C._get_cublas_allow_bf16_reduced_precision_reduction(), tuple):
        put = C._set_cublas_allow_fp16_reduced_precision_reduction
        put(False, True)
        read = C._get_cublas_allow_fp16_reduced_precision_reduction
        yield "split-k alone", read, lambda pair: put(*pair), (False, False)
    mha, einsum = backends.mha, backends.opt_einsum
    yield "fast path", mha.get_fastpath_enabled, mha.set_fastpath_enabled, False
    for name, module in (("einsum flags", einsum.m), ("einsum attribute", einsum)):
        yield name, lambda: einsum.strategy, lambda v: setattr(module, "strategy", v), "greedy"
    yield "denormals", lambda: not torch.tensor(1e-30).mul(1e-10), torch.set_flush_denormal, True
    # The old getters raise once these have been used, so they come last.
    for backend in ("mkldnn", "cuda") if hasattr(C, "_set_fp32_precision_setter") else ():
        for target in ((backend, operator) for operator in ("matmul", "conv", "rnn")):
            usual = C._get_fp32_precision_getter(*target)
            yield (
                " ".join(target),
                lambda: C._get_fp32_precision_getter(*target),
                lambda value: C._set_fp32_precision_setter(*target, value),
                another("ieee", "tf32")(usual),
            )


def try_every_switch():
    results = {}
    for name, read, write, other in switches():
        usual, can_change = read(), False
        with contextlib.suppress(RuntimeError):  # This build lacks the backend.
            write(other)
            can_change = read() != usual
            write(usual)
        for around in ("forward", "backward") if can_change else ():
            results[f"{name}, {around}"] = readings(read, write, other, around)
    print(json.dumps(results))


def test_each_switch_is_rewound_and_restored():
    """The reductions of cuBLAS and many others were not. Some cannot be undone in a process."""
    done = python("-c", "from tests.state.test_switches import *; try_every_switch()")
    results = json.loads(done.stdout.splitlines()[-1])
    assert {name: seen for name, (seen, right) in results.items() if seen != right} == {}
    assert len(results) > 60


def test_the_math_backends_reduction_gives_the_plain_gradient():
    def program(ckpt):
        x = leaf(2, 16, 8, dtype=torch.bfloat16)
        backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
        try:
            out = ckpt(torch.nn.functional.scaled_dot_product_attention, x, x, x)
        finally:
            backends.cuda.allow_fp16_bf16_reduction_math_sdp(False)
        out.square().sum().backward()
        return x.grad

    assert_same(program)


def test_a_backward_on_another_thread_leaves_the_number_of_threads_alone(monkeypatch):
    """A device's thread can have another count for good, and setting it is slow."""
    out = checkpoint(torch.sin, leaf())
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: pytest.fail("it was set"))
    with other_thread() as run:
        run(out.sum().backward)
