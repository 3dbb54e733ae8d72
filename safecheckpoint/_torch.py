"""Every private torch name that the package uses, and every difference between releases.

Keeping them here means that a new torch release can break only this file. Each shim names the
release that retires it.
"""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from operator import attrgetter, methodcaller
from typing import Any, TypeVar, cast

import torch
import torch.utils.checkpoint
from packaging.version import Version
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils import _python_dispatch, _pytree

F = TypeVar("F", bound=Callable[..., Any])
Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]
Setting = tuple[str, Callable[[], Any], Callable[[Any], Any]]

_C: Any = torch._C
_autograd: Any = _C._autograd
stock: Any = torch.utils.checkpoint
RELEASE = Version(torch.__version__).release[:2]

TorchDispatchMode = _python_dispatch.TorchDispatchMode
tree_map = _pytree.tree_map
tree_leaves = _pytree.tree_leaves

# ---------------------------------------------------------------- tensors

version_of: Callable[[Tensor], int] = attrgetter("_version")
base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")
_NO_DISPATCH = Tensor.__torch_dispatch__


def is_parameter(tensor: Tensor) -> bool:
    """``isinstance(tensor, nn.Parameter)``, which runs Python code, for the usual types at once."""
    kind = type(tensor)
    return kind is not Tensor and (kind is nn.Parameter or isinstance(tensor, nn.Parameter))


def set_version(tensor: Tensor, version: int) -> None:
    try:
        _autograd._unsafe_set_version_counter((tensor,), (version,))
    except TypeError:  # torch 2.6 takes one tensor
        _autograd._unsafe_set_version_counter(tensor, version)


def storage_key(storage: torch.UntypedStorage) -> int:
    return storage._cdata


def is_wrapper(tensor: Tensor) -> bool:
    """Whether a subclass runs the operators itself, so that its own storage is a dummy."""
    return type(tensor).__torch_dispatch__ is not _NO_DISPATCH


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def inner_tensor(wrapper: Any) -> Tensor | None:
    """The data inside a wrapper: a DTensor's local shard, a jagged tensor's values."""
    if hasattr(wrapper, "trigger_wait"):  # a collective's result, perhaps still being written
        return wrapper.trigger_wait()
    if hasattr(wrapper, "__tensor_flatten__"):
        return getattr(wrapper, wrapper.__tensor_flatten__()[0][0])
    if wrapper.is_cpu:
        return next((v for v in vars(wrapper).values() if isinstance(v, Tensor)), None)
    return None


def parts_of(tensor: Any) -> list[Tensor]:
    """The tensors that own a wrapper's or a sparse tensor's memory; empty for a dense tensor."""
    if type(tensor) is not Tensor and hasattr(tensor, "__tensor_flatten__"):
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return [part for part in parts if isinstance(part, Tensor)]
    return [tensor._indices(), tensor._values()] if tensor.is_sparse else []


def raggedness_of(nested: Any) -> tuple[Tensor, Tensor | None, int] | None:
    """The offsets, lengths and ragged dimension of a jagged tensor."""
    if not nested.is_nested or nested.layout is not torch.jagged:
        return None
    return nested.offsets(), nested.lengths(), nested._ragged_idx


def tensor_hooks(tensor: Tensor) -> dict[int, Any] | None:
    return tensor._backward_hooks


# ---------------------------------------------------------------- modules

MODULE_INTERNALS = frozenset(vars(nn.Module()))
MODULE_KEYS = {"training", "_parameters", "_buffers", "_modules"}  # those that are not hooks
module_tables = attrgetter("__dict__", "_parameters", "_buffers", "_modules")
forward_pre_hooks = attrgetter("_forward_pre_hooks")
_cleanup_hooks = attrgetter("_forward_hooks_always_called")
_HOOK_TABLES = [name for name in MODULE_INTERNALS if "hooks" in name]


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    return [getattr(module, name) for name in _HOOK_TABLES]


def has_cleanup_hooks(modules: list[list[nn.Module]]) -> bool:
    """Whether an ``always_call`` forward hook exists. torch runs those only for an Exception."""
    return bool(nn.modules.module._global_forward_hooks_always_called) or any(
        map(_cleanup_hooks, chain.from_iterable(modules))
    )


# ---------------------------------------------------------------- the autograd engine

next_sequence_number: Callable[[], int] = _autograd._get_sequence_nr
sequence_number: Callable[[Any], int] = methodcaller("_sequence_nr")
current_node: Callable[[], Any] = _C._current_autograd_node
current_backward_id: Callable[[], int] = _C._current_graph_task_id
backward_retains_graph: Callable[[], bool] = _autograd._get_current_graph_task_keep_graph
is_multithreading_enabled: Callable[[], bool] = _C._is_multithreading_enabled
set_multithreading_enabled: Callable[[bool], None] = _C._set_multithreading_enabled
input_metadata = attrgetter("_input_metadata")
PythonNode: Any = _C._FunctionBase
LeafNode: Any = _C._functions.AccumulateGrad
_engine: Any = torch.autograd.Variable._execution_engine
run_engine: Callable[..., Any] = _engine.run_backward
at_end_of_backward: Callable[[Callable[[], None]], None] = _engine.queue_callback
ENGINE_ENTRY = "_engine_run_backward"  # the global through which backward() and grad() call it
ENGINE_DEPTH = 60  # nested calls on one thread, after which the engine moves to a pool thread


def set_sequence_number(node: Any, number: int) -> None:
    node._set_sequence_nr(number)


def is_inside_grad_call(thread: int) -> bool:
    """Whether the innermost autograd call on a thread is ``grad()`` and not ``backward()``."""
    frame: Any = sys._current_frames().get(thread)
    while frame is not None:
        if frame.f_globals is vars(torch.autograd) and frame.f_code.co_name in ("grad", "backward"):
            return frame.f_code.co_name == "grad"
        frame = frame.f_back
    return False


def extend_node_class(function: Any, mixin: type) -> None:
    """Give the graph nodes of an autograd Function the methods of a mixin."""
    nodes = function._backward_cls
    function._backward_cls = type(nodes.__name__, (mixin, nodes), {})


# ---------------------------------------------------------------- saved-tensor hooks

push_hooks: Callable[..., None] = _autograd._push_saved_tensors_default_hooks
pop_hooks: Callable[[], None] = _autograd._pop_saved_tensors_default_hooks
HOOKS_REFUSED = "don't yet support saved tensor hooks"  # in torch.func's error
_CAN_READ_HOOKS = hasattr(_autograd, "_top_saved_tensors_default_hooks")  # torch 2.8


def current_hooks() -> Hooks | None:
    """The innermost saved-tensor hooks, on releases that can tell."""
    return _autograd._top_saved_tensors_default_hooks(False) if _CAN_READ_HOOKS else None


def hooks_are_active() -> bool:
    if _CAN_READ_HOOKS:
        return current_hooks() is not None
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("probe"):  # refused under hooks
            return False
    except RuntimeError:
        return True


class _Save(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensors: list[Tensor]) -> Tensor:
        ctx.save_for_backward(*tensors)
        return anchor.clone()


def save_through_hooks(tensor: Tensor) -> Callable[[], Tensor]:
    """Pack a tensor with the active hooks, and return the call that unpacks it."""
    if hooks := current_hooks():
        return functools.partial(hooks[1], hooks[0](tensor))
    holder = _Save.apply(torch.empty(0, requires_grad=True), [tensor.detach()])
    return lambda: holder.grad_fn.saved_tensors[0]


def mark_as_checkpoint_hook(pack: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    """From 2.14, selective checkpointing looks past marked hooks to find the user's."""
    if not SELECTIVE_KNOWS_HOOKS:
        return pack
    marked: Any = functools.partial(pack)
    marked._checkpoint_internal = True
    marked._user_hooks = stock._current_user_saved_tensors_hooks()
    return marked


# ---------------------------------------------------------------- transforms, modes, compile

function_modes: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack
count_function_modes: Callable[[], int] = _C._len_torch_function_stack
dispatch_modes: Callable[[], list[Any]] = _python_dispatch._get_current_dispatch_mode_stack
set_grad_enabled: Callable[[bool], None] = _C._set_grad_enabled


def active_transform() -> str | None:
    """Name what makes saved-tensor hooks unusable here, if anything does."""
    if _C._are_functorch_transforms_active():
        return "a torch.func transform"
    if forward_ad._current_level >= 0:
        return "forward-mode AD"
    if not _autograd._saved_tensors_hooks_is_enabled():
        return "disable_saved_tensors_hooks"
    return None


def is_tracing() -> bool:
    """Whether the compiler, export or make_fx is recording, so that tensors hold no values."""
    if torch.compiler.is_compiling():
        return True
    keys = _C._TorchDispatchModeKey
    return _C._len_torch_dispatch_stack() > 0 and any(
        _C._get_dispatch_mode(key) is not None for key in (keys.PROXY, keys.FAKE)
    )


def set_function_modes(modes: list[Any]) -> None:
    for _ in range(count_function_modes()):
        _C._pop_torch_function_stack()
    for mode in modes:
        _C._push_on_torch_function_stack(mode)


def set_dispatch_modes(modes: list[Any]) -> None:
    for _ in range(_C._len_torch_dispatch_stack()):
        _python_dispatch._pop_mode()
    for mode in modes:
        _python_dispatch._push_mode(mode)


def torch_function_switch() -> Callable[[], AbstractContextManager[None]]:
    """The guard that sets ``__torch_function__`` as it is now: on, off, or off for subclasses."""
    if _C._is_torch_function_enabled():
        return _C._EnableTorchFunction
    if _C._is_torch_function_all_disabled():
        return _C.DisableTorchFunction
    return _C.DisableTorchFunctionSubclass


def _keys_above_kernels() -> Any:
    names = [name for name in _C.DispatchKey.__members__ if name.startswith("Autocast")]
    keys = _C.DispatchKeySet(_C.DispatchKey.ADInplaceOrView)
    for name in (*names, "AutogradFunctionality", "AutogradOther", "AutogradNestedTensor"):
        keys = keys.add(getattr(_C.DispatchKey, name))
    return keys


# Operators without autograd, view tracking and autocast. On small tensors that halves their cost.
bare_kernels: Callable[[], AbstractContextManager[None]] = functools.partial(
    _C._ExcludeDispatchKeyGuard, _keys_above_kernels()
)


def unobserved() -> AbstractContextManager[None]:
    """Hide our own bookkeeping from the user's function modes, dispatch modes and subclasses."""
    return _without_modes() if _C._len_torch_dispatch_stack() else _C.DisableTorchFunction()


@contextmanager
def _without_modes() -> Iterator[None]:
    modes = dispatch_modes()
    set_dispatch_modes([])
    try:
        with _C.DisableTorchFunction():
            yield
    finally:
        set_dispatch_modes(modes)


def never_compiled(function: F) -> F:
    """``torch.compiler.disable`` without its two-second import."""
    frames = _C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):  # torch 2.7
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
        return function

    @functools.wraps(function)
    def uncompiled(*args: Any, **kwargs: Any) -> Any:
        previous = frames.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            frames.set_eval_frame(previous)

    frames.skip_code(cast(Any, uncompiled).__code__)
    return cast(F, uncompiled)


# ---------------------------------------------------------------- devices and settings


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


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def collectives_started() -> int | None:
    """How many collectives this process has started, or None if a backend does not count."""
    groups = list(torch.distributed.distributed_c10d._world.pg_map)
    try:
        return sum(cast(Any, group)._get_sequence_number_for_group() for group in groups)
    except (AttributeError, RuntimeError):
        return None


# ---------------------------------------------------------------- torch.utils.checkpoint

SELECTIVE_KNOWS_HOOKS = hasattr(stock, "_current_user_saved_tensors_hooks")  # torch 2.14
# Before the early_stop argument existed, the switch was True by default, not None.
_HAS_EARLY_STOP_ARGUMENT = "early_stop" in inspect.signature(stock.checkpoint).parameters


def early_stop_setting(argument: bool) -> bool:
    switch = stock._enable_checkpoint_early_stop
    if _HAS_EARLY_STOP_ARGUMENT:
        return argument if switch is None else switch
    return argument and switch


def debug_setting(argument: bool) -> bool:
    switch = stock._checkpoint_debug_enabled
    return argument if switch is None else switch


def route_selective_cache(context: Any, respect: bool | None) -> AbstractContextManager[Any]:
    """Apply ``respect_saved_tensors_hooks``. Enter the result outside the region's own hooks."""
    if not isinstance(context, stock._CachingTorchDispatchMode):
        return nullcontext()
    if SELECTIVE_KNOWS_HOOKS:
        context.respect_saved_tensors_hooks = respect
        return nullcontext()
    return _pack_selective_cache(context) if respect and hooks_are_active() else nullcontext()


@contextmanager
def _pack_selective_cache(context: Any) -> Iterator[None]:
    yield
    for entry in tree_leaves(list(context.storage.values())):
        if not (isinstance(entry, stock._VersionWrapper) and isinstance(entry.val, Tensor)):
            continue
        # A changed entry stays as it is, so that torch still reports the change.
        if entry.version in (None, version_of(entry.val)):
            unpack, entry.val = save_through_hooks(entry.val), None
            entry.get_val = lambda _allow_mutation, unpack=unpack: unpack()


if hasattr(stock, "GraphExecGroup"):  # torch 2.10
    GraphExecGroup = stock.GraphExecGroup
    current_group: Callable[[], object] = _C._get_graph_exec_group
else:
    _group = threading.local()

    def current_group() -> object:
        return getattr(_group, "active", None)

    class GraphExecGroup:  # type: ignore[no-redef]
        """Backward calls inside one group share each region's recompute."""

        def __enter__(self) -> Any:
            if current_group() is not None:
                raise RuntimeError("GraphExecGroup cannot be nested. Leave the outer group first.")
            _group.active = self
            return self

        def __exit__(self, *exc_info: object) -> None:
            _group.active = None


# torch's checkpoint() is a thin wrapper, which calls whatever this attribute of the function
# inside it holds, and otherwise imports dynamo and fills the attribute in.
CHECKPOINT_TARGET = "__dynamo_disable"
# Composable checkpoint drives one of these.
GENERATORS = (
    "_checkpoint_without_reentrant_generator",
    "_checkpoint_without_reentrant_generator_impl",  # torch 2.14
)
DECORATOR_TARGET = "_checkpoint_impl"  # torch 2.14: what decorated functions call
HAS_DECORATOR_FORM = RELEASE >= (2, 14)


def swapped_privates() -> tuple[str, ...]:
    """The private functions that reach torch's engine without going through ``checkpoint``."""
    return (*GENERATORS, DECORATOR_TARGET) if HAS_DECORATOR_FORM else GENERATORS[:1]
