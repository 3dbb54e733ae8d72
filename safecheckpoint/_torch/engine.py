"""The autograd engine: its graph nodes, the running backward call, and its entry point."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextvars import Context
from operator import attrgetter, methodcaller
from typing import Any

import torch
import torch.utils.checkpoint

_C: Any = torch._C
_autograd: Any = _C._autograd

next_sequence_number: Callable[[], int] = _autograd._get_sequence_nr
sequence_number: Callable[[Any], int] = methodcaller("_sequence_nr")
current_node: Callable[[], Any] = _C._current_autograd_node
current_backward_id: Callable[[], int] = _C._current_graph_task_id
backward_retains_graph: Callable[[], bool] = _autograd._get_current_graph_task_keep_graph
is_multithreading_enabled: Callable[[], bool] = _C._is_multithreading_enabled
set_multithreading_enabled: Callable[[bool], None] = _C._set_multithreading_enabled
input_metadata = attrgetter("_input_metadata")
leaf_tensor: Callable[[Any], torch.Tensor] = attrgetter("variable")  # of a LeafNode
PythonNode: Any = _C._FunctionBase
LeafNode: Any = _C._functions.AccumulateGrad
_engine: Any = torch.autograd.Variable._execution_engine
run_engine: Callable[..., Any] = _engine.run_backward
at_end_of_backward: Callable[[Callable[[], None]], None] = _engine.queue_callback
# The global of torch.autograd through which backward() and grad() call the engine.
ENGINE_ENTRY = "_engine_run_backward"
ENGINE_DEPTH = 60  # nested calls on one thread, after which the engine moves to a pool thread

_TORCHS_CONTEXT, _OUR_CONTEXT = "context", "safecheckpoint.context"  # keys of torch's thread state


def callers_context() -> Context | None:
    """Inside a node: the context variables of the code that called the outermost backward.

    A device's thread has variables of its own, but takes over torch's thread state for each node.
    torch 2.13 puts the caller's context there; 2.11 does not, and then this returns None. A nested
    backward replaces that entry and then removes it, so the first call here copies it to a key of
    our own. Nested backwards inherit the copy, and the engine drops it when the node ends.
    """
    if current_backward_id() == -1:
        return None
    if not _C._is_key_in_tls(_OUR_CONTEXT):
        if current_node() is None or not _C._is_key_in_tls(_TORCHS_CONTEXT):
            return None
        _C._stash_obj_in_tls(_OUR_CONTEXT, _C._get_obj_in_tls(_TORCHS_CONTEXT))
    return _C._get_obj_in_tls(_OUR_CONTEXT)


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


def function_of(node: Any) -> type[torch.autograd.Function] | None:
    """The Function that made a graph node, if one did."""
    return getattr(node, "_forward_cls", None)


def run_node(node: Any, gradients: Sequence[torch.Tensor | None]) -> Sequence[torch.Tensor | None]:
    """Run a Function's backward as the engine would. Returns one gradient for each argument."""
    returned = node.apply(*gradients)
    node.maybe_clear_saved_tensors()
    return (returned if isinstance(returned, tuple) else (returned,))[: len(node.needs_input_grad)]


def engine_call_facts(*args: Any, **kwargs: Any) -> tuple[Sequence[Any], bool]:
    """From the arguments of ``ENGINE_ENTRY``: the roots, and whether it creates a graph."""
    return args[0], bool(args[3] if len(args) > 3 else kwargs.get("create_graph"))


def graph_dtypes(roots: Sequence[Any]) -> set[torch.dtype]:
    """The dtypes of the gradients that a backward from these tensors or edges computes."""
    stack: list[Any] = [r.grad_fn if isinstance(r, torch.Tensor) else r[0] for r in roots]
    dtypes: set[torch.dtype] = set()
    seen: set[Any] = {None}
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            dtypes.update(metadata.dtype for metadata in input_metadata(node))
            stack += [child for child, _ in node.next_functions]
    return dtypes
