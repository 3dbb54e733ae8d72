"""The tensor that stands for a wide result. It has the shape and the dtype, and no memory.

An operator on it has one of four results: an answer from its metadata, another deferred tensor, a
narrow one, or what the operator gives on the real tensor. Once that exists, this one only passes
every call on to it.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeGuard

import torch
from torch import Tensor

from .._base.errors import CheckpointError
from .._torch.compiler import never_compiled
from .._torch.modes import active_transform, is_inside_function
from .._torch.tensors import tree_leaves, tree_map
from .._torch.wrappers import (
    BOUND_APPLY_ESCAPES,
    before_set_data,
    leave_graph,
    make_wrapper,
    own_data,
    without_subclasses,
    writes_an_argument,
)
from . import hooks, narrowing, rowwise
from .backward import Attach
from .calls import Call, functions_named, is_constant
from .deferred import Deferred
from .origin import WAY_OUT, current_checkpoint

_METADATA = functions_named(
    "shape size dim ndim ndimension numel nelement __len__ stride is_contiguous dtype device "
    "layout element_size itemsize nbytes is_floating_point is_complex is_cpu is_cuda is_meta "
    "is_sparse is_nested is_quantized get_device requires_grad is_leaf grad_fn _base _is_view"
)
_GRAD_FN = functions_named("grad_fn")
_FACTORIES = functions_named("new_zeros new_ones new_empty new_full new_tensor")
_READS = functions_named(
    "sum mean std var std_mean norm max min amax amin aminmax median quantile histc count_nonzero "
    "tolist cpu to"
) | {torch.linalg.norm, torch.linalg.vector_norm}
_BACKWARDS = {torch.autograd.grad, torch.autograd.backward}
_DEEPEST = 64  # calls in a row. A tile is computed by recursion.
_NO_ADDRESS = (
    "safecheckpoint has deferred this tensor, so it has no memory that native code could read. "
    f"Call that code inside a torch.autograd.Function, or {WAY_OUT}."
)


class DeferredTensor(Tensor):
    deferred: Deferred
    followed: object = None  # the real tensor's ``grad_fn``, if its own node leads there

    @classmethod
    @never_compiled
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        leave_graph()
        call = Call(function, args, kwargs or {})
        if args and is_deferred(args[0]):
            state = state_of(args[0])
            is_own = state.real is None or (function in _GRAD_FN and state.is_at_its_anchor)
            if function in _METADATA and is_own:
                with without_subclasses():
                    return function(*args, **call.kwargs)
            if function in hooks.FUNCTIONS:
                hooks.refuse_if_retained_unseen(args[0], state)
                return hooks.run(function, state, *args[1:], **call.kwargs)
        if BOUND_APPLY_ESCAPES and is_inside_function():
            _refuse_a_wrong_edge(call)
        result = without_real_tensors(call)
        return _on_real_tensors(call) if result is None else result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        operator: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        """C++ code comes here directly. Autograd has run by now, so only values are needed."""

        def values(value: object) -> object:
            if not isinstance(value, cls):
                return value
            if not is_deferred(value):
                return own_data(value)
            state, is_written = value.deferred, writes_an_argument(operator) and value is args[0]
            if is_written or (torch.is_grad_enabled() and _has_left_its_node(value)):
                raise _cannot_follow(state)
            if state.real is None:
                state.origin.note_real(f"{operator} needed it")
                if state.anchor is not None:
                    state.use_anchor()
            return state.values()

        return operator(*tree_map(values, args), **tree_map(values, kwargs or {}))


def is_deferred(value: object) -> TypeGuard[DeferredTensor]:
    """Code that restores a tensor's class with ``as_subclass`` makes ones that hold their data."""
    return isinstance(value, DeferredTensor) and "deferred" in vars(value)


def _real_for_data(value: Tensor) -> Tensor | None:
    return state_of(value).make_real("an assignment to .data") if is_deferred(value) else None


def tensor_for(state: Deferred) -> Tensor:
    before_set_data(_real_for_data)
    make = functools.partial(make_wrapper, DeferredTensor, state.layout, state.device, _NO_ADDRESS)
    tensor: DeferredTensor = make() if state.anchor is None else Attach.apply(state.anchor, make)
    tensor.deferred = state
    state.aliases.append(weakref.ref(tensor))
    if state.anchor is not None:
        with without_subclasses():
            hooks.redirect(tensor.grad_fn, tensor)
    return tensor


def state_of(tensor: DeferredTensor) -> Deferred:
    state = tensor.deferred
    if state.node.is_constant and not state.is_adopted:
        with without_subclasses():
            # A custom Function's forward has returned it, and autograd has given it that node.
            if tensor.requires_grad:
                state.adopt(tensor)
    return state


@contextmanager
def outside_inference_mode() -> Iterator[None]:
    """Leave inference mode, or a student's loss could not save a teacher's copied operands."""
    if not torch.is_inference_mode_enabled():
        yield
        return
    with torch.inference_mode(False), torch.no_grad():
        yield


def can_stay_deferred(state: Deferred) -> bool:
    """False in another checkpoint, whose recompute might find it real and save other tensors."""
    is_at_home = state.origin.checkpoint == current_checkpoint()
    return state.real is None and state.depth < _DEEPEST and is_at_home and not active_transform()


def without_real_tensors(call: Call) -> object:
    """The call's result, or None if the call needs real tensors."""
    function, args, kwargs = call
    tensors = {state_of(each): each for each in (*args, *kwargs.values()) if is_deferred(each)}
    if not (tensors and all(map(can_stay_deferred, tensors))):
        return None
    if function in _FACTORIES and is_deferred(args[0]) and not any(map(is_deferred, args[1:])):
        return function(args[0].deferred.no_rows(), *args[1:], **kwargs)
    if "input" in kwargs and not args and function is not torch.where:
        args, kwargs = [kwargs["input"]], {k: v for k, v in kwargs.items() if k != "input"}
    states = [each.deferred if is_deferred(each) else each for each in (*args, *kwargs.values())]
    call = Call(function, states[: len(args)], dict(zip(kwargs, states[len(args) :], strict=True)))
    with outside_inference_mode():
        if (state := rowwise.defer_write(call)) is not None:
            args[0].deferred = state
            if state.anchor is not None:
                _move_behind(state.anchor, args[0])
            state.aliases.append(weakref.ref(args[0]))
            return args[0]
        if (result := rowwise.defer(call)) is None:
            narrow = narrowing.narrow(call)
            return _read(call) if narrow is None else narrow
        if isinstance(result, tuple):
            return tuple(map(tensor_for, result))
        if result in tensors:
            return tensors[result]
        return narrowing.at_once(result) if result.is_small else tensor_for(result)


def _read(call: Call) -> object:
    """Compute a gradient-free statistic, such as a logged mean, and leave the tensor deferred."""
    function, args, kwargs = call
    state = args[0] if args else None
    if not (isinstance(state, Deferred) and function in _READS and state.origin.is_trained):
        return None
    others = *args[1:], *kwargs.values()
    if (state.anchor is not None and torch.is_grad_enabled()) or not is_constant(others):
        return None
    state.origin.note_size(state.device, state.layout.numel() // 3)
    return function(state.values(), *args[1:], **kwargs)


def _on_real_tensors(call: Call) -> object:
    function, args, kwargs = call
    name, is_found = _name_of(function), False
    # The first argument of a backward is where it starts, and the others are where it ends.
    ends = tree_leaves([args[1:], kwargs.get("inputs")]) if function in _BACKWARDS else []

    def real(value: object) -> object:
        nonlocal is_found
        if not is_deferred(value):
            return value
        is_found, state = True, state_of(value)
        is_end = any(value is end for end in ends)
        return hooks.place_of_gradient(state, name) if is_end else state.make_real(name)

    real_args, real_kwargs = tree_map(real, (tuple(args), dict(kwargs)))
    if not is_found:  # __torch_dispatch__ takes over, as for a tensor in an unknown container.
        with without_subclasses():
            return function(*args, **kwargs)
    result = function(*real_args, **real_kwargs)
    if args and is_deferred(first := args[0]) and _was_written(first) and torch.is_grad_enabled():
        _move_behind(real_args[0], first)
        first.followed = real_args[0].grad_fn
    return result


def _move_behind(place: Tensor, tensor: DeferredTensor) -> None:
    """After a write, give the tensor a new node. Native code sends its gradient straight there."""
    with without_subclasses():
        Attach.apply(place, lambda: tensor)
        hooks.redirect(tensor.grad_fn, tensor)


def _name_of(function: Callable[..., object]) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    is_property = name in ("__get__", "__set__")
    return getattr(getattr(function, "__self__", None), "__name__", name) if is_property else name


def _has_left_its_node(tensor: DeferredTensor) -> bool:
    """Whether the gradient that C++ code sends to its own node would miss a write or a hook."""
    state = tensor.deferred
    if state.node.is_constant:
        return False
    return _was_written(tensor) or state.origin.has_real_hooks


def _was_written(tensor: DeferredTensor) -> bool:
    """Whether a write has moved the real tensor in the graph, and this one has not followed."""
    state = tensor.deferred
    return (
        state.was_written and state.real is not None and state.real.grad_fn is not tensor.followed
    )


def _refuse_a_wrong_edge(call: Call) -> None:
    """A Function whose ``apply`` was not intercepted has an edge to the tensor's own node."""
    for tensor in filter(is_deferred, (*call.args, *call.kwargs.values())):
        if _has_left_its_node(tensor) and not torch.is_inference_mode_enabled():
            raise _cannot_follow(tensor.deferred)


def _cannot_follow(state: Deferred) -> CheckpointError:
    return state.origin.site.error(
        "the gradient of its deferred result cannot be followed",
        "TorchScript, C++ code or an apply that was bound earlier took that, and it was also "
        "changed through a view or given a hook",
        f"pass that code an ordinary tensor, such as torch.stack([logits])[0], or {WAY_OUT}",
    )
