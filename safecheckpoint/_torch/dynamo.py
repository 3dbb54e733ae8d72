"""Dynamo at a call of torch's checkpoint: what it knows there, and what can be asked of it.

Importing dynamo takes seconds, so it is imported only inside functions that run while it traces.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch._guards
from torch.fx import GraphModule

Backend = Callable[[GraphModule, list[Any]], Callable[..., Any]]

# The class through which dynamo traces a call of torch's checkpoint, and its module.
TRACER_MODULE = "torch._dynamo.variables.higher_order_ops"
TRACER_CLASS = "CheckpointHigherOrderVariable"
_CONTEXT_FN_KEY = "_checkpoint_context_fn"
_torch: Any = torch


@dataclass(frozen=True, slots=True)
class TracedCall:
    """A checkpointed call at which dynamo has arrived."""

    frame: Any  # dynamo's interpreter for the frame that makes the call
    function: Any  # dynamo's VariableTracker for the checkpointed function
    context_fn: Any  # dynamo's VariableTracker for the context_fn, or None

    def surprises(self) -> Iterator[str]:
        if not hasattr(getattr(self.frame, "output", None), "compiler_fn"):
            yield "dynamo does not hold its backend where it used to"

    def lines(self) -> Iterator[tuple[str, int]]:
        """The file and line of each traced frame, from the innermost outwards."""
        frame = self.frame
        while frame is not None:
            yield frame.f_code.co_filename, frame.lineno
            frame = getattr(frame, "parent", None)

    def function_name(self) -> str:
        function = self.function.realize()
        while isinstance(function, _torch._dynamo.variables.functions.FunctoolsPartialVariable):
            function = function.func.realize()
        if hasattr(function, "get_code"):
            code = function.get_code()
            return getattr(code, "co_qualname", code.co_name)  # Python 3.11
        return type(function.value).__name__ if hasattr(function, "value") else "a function"

    def real_context_fn(self) -> Callable[[], Any] | None:
        """The context_fn itself. Raises NotImplementedError if dynamo cannot put it in a graph."""
        if self.context_fn is None:
            return None
        variable, kinds = self.context_fn.realize(), _torch._dynamo.variables.functions
        if isinstance(variable, kinds.NestedUserFunctionVariable | kinds.UserMethodVariable):
            raise NotImplementedError
        return variable.as_python_constant()

    def function_modes(self) -> list[type]:
        """The classes of the user's function modes that are active around the call."""
        stack = getattr(
            getattr(self.frame, "symbolic_torch_function_state", None), "mode_stack", ()
        )
        kinds = [mode.python_type() for mode in stack]
        return [kind for kind in kinds if not kind.__module__.startswith("torch.")]

    def must_not_break(self) -> bool:
        """Whether the user has asked for ``fullgraph=True``."""
        return bool(self.frame.output.root_tx.one_graph)

    def is_exported(self) -> bool:
        return bool(self.frame.output.export)

    def backend(self) -> Backend:
        """What will compile the graph that is being traced."""
        return self.frame.output.compiler_fn

    def replace_backend(self, backend: Backend) -> None:
        """Replace the backend for the graph that is being traced, and for no other."""
        self.frame.output.compiler_fn = backend


def traced_locals(context: Any, *names: str) -> TracedCall:
    """Inside an action of ``while_tracing``, describe the call that dynamo is tracing.

    ``names`` are the local variables of the traced frame that hold the function and the context_fn.
    """
    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    return TracedCall(frame, *(frame.symbolic_locals[name] for name in names))


def while_tracing(action: Callable[[Any], None], function: Any, context_fn: Any) -> None:
    """Have dynamo run ``action`` at trace time. Nothing is added to the graph."""
    from torch._dynamo.comptime import comptime

    comptime(action)


def break_graph(why: str, fix: str) -> NoReturn:
    """End the graph before the call that is being traced. Under fullgraph=True it is an error."""
    from torch._dynamo import exc

    unimplemented: Any = exc.unimplemented
    if "explanation" in inspect.signature(unimplemented).parameters:  # torch 2.10
        unimplemented(gb_type="safecheckpoint", context="", explanation=why, hints=[fix])
    raise unimplemented(f"{why} {fix}")


def was_refused_inside(error: BaseException, file: str) -> bool:
    """Whether dynamo raised this error while it traced a call that came through that file."""
    is_dynamos = type(error).__module__ == "torch._dynamo.exc"
    frames = getattr(error, "real_stack", None) or ()
    return is_dynamos and any(frame.filename == file for frame in frames)


def breaks_at_the_caller() -> AbstractContextManager[Any]:
    """Inside this, a graph break makes dynamo give up the whole call, and not resume within it."""
    if getattr(_torch._dynamo.config, "nested_graph_breaks", False):
        return _torch._dynamo.disable_nested_graph_breaks()
    return nullcontext()


def is_inside_compile() -> bool:
    """Whether the tracer that is recording works for ``torch.compile``, on dynamo's graph."""
    return torch._guards.CompileContext.try_get() is not None


def tagged_caches(tag: str) -> AbstractContextManager[Any]:
    """Add ``tag`` to the on-disk cache keys of whatever is compiled inside the block."""
    config: Any = getattr(torch.compiler, "config", None)
    if not hasattr(config, "cache_key_tag"):  # Before 2.7, no graph with a region is cached whole.
        return nullcontext()
    return config.patch(cache_key_tag=config.cache_key_tag + tag)


def is_region(target: Any) -> bool:
    """Whether a node with this target stands for a checkpointed call in dynamo's graph."""
    return target is _torch.ops.higher_order.tag_activation_checkpoint


def context_fn_of(body: GraphModule) -> Callable[[], Any] | None:
    """The context_fn of the call whose function dynamo has traced into ``body``."""
    return body.meta.get(_CONTEXT_FN_KEY)
