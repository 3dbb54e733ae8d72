"""The tensor that the output layer returns in place of the logits.

It has their shape and dtype, and no memory. An operator on it has one of four results: an answer
from the metadata, another deferred tensor, the tiled loss, or what it gives on the real logits.

The real logits are made by running the deferred calls as the program wrote them. That is done for
all the tensors of one ``Family`` at once, so that a later write reaches the views of its target and
nothing else. Each deferred tensor is then only a handle on its real one.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.nn import functional

from .._base.errors import CheckpointError
from .._torch.checkpoints import is_inside_checkpoint
from .._torch.compiler import never_compiled
from .._torch.modes import active_transform
from .._torch.sharding import is_sharding_hook
from .._torch.tensors import tree_leaves, tree_map, version_of
from .._torch.wrappers import (
    leave_graph,
    make_wrapper,
    own_data,
    without_subclasses,
    writes_an_argument,
)
from .family import REAL, WITHOUT_HEAD, Family
from .formula import Formula, Product, own_graph
from .loss import tiled_cross_entropy
from .steps import Plan, Step, functions_named

_METADATA = functions_named(
    "shape size dim ndim ndimension numel nelement __len__ stride is_contiguous dtype device "
    "layout element_size itemsize nbytes is_floating_point is_complex is_cpu is_cuda is_meta "
    "is_sparse is_nested is_quantized get_device requires_grad is_leaf grad_fn _base"
)
_SEE_GRADIENT = functions_named("register_hook retain_grad")
_BACKWARDS = {torch.autograd.grad, torch.autograd.backward}


@dataclass(eq=False)
class _State:
    family: Family
    plan: Plan
    step: Callable[..., Tensor]  # makes the real tensor from those of the inputs
    inputs: Sequence[_State]
    real: Tensor | None = None

    def make_real(self) -> None:
        self.real = self.step(*(state.real for state in self.inputs))
        self.inputs = ()  # An intermediate result is freed, as it would have been.


class DeferredLogits(Tensor):
    deferred: _State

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
        kwargs = kwargs or {}
        if args and _is_deferred(args[0]) and args[0].deferred.real is None:
            if function in _METADATA:
                with without_subclasses():
                    return function(*args, **kwargs)
            if (result := _stay_deferred(function, args, kwargs)) is not None:
                return result
        return _on_real_logits(function, args, kwargs)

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
            if not _is_deferred(value):
                return own_data(value)
            state = value.deferred
            if writes_an_argument(operator) and value is args[0]:
                raise _unseen_write(state.family)
            if state.real is None and state.family.has_copies:
                state.family.make_real(str(operator), state.plan.formula.rows.device)
            if state.real is not None:
                return state.real.detach()
            state.family.require_unchanged(str(operator), reads_values=True)
            state.family.note(REAL, f"{operator} needed them")
            with own_graph(state.plan.formula.rows.device), torch.no_grad():
                return state.plan.formula.whole()

        return operator(*tree_map(values, args), **tree_map(values, kwargs or {}))


def _is_deferred(value: object) -> TypeGuard[DeferredLogits]:
    """Code that restores a tensor's class with ``as_subclass`` makes ones that hold their data."""
    return isinstance(value, DeferredLogits) and "deferred" in vars(value)


def defer(family: Family, product: Product, leading: Sequence[int]) -> Tensor:
    """The result of one ``linear``, whose input had these leading dimensions."""
    hidden, weight, _ = product
    rows = torch.arange(len(hidden), device=hidden.device).view(*leading)
    layout = torch.empty(*leading, len(weight), dtype=weight.dtype, device="meta")
    plan = Plan(Formula(product, lambda parts: parts[0], rows, rows.dim()), layout)
    return _new(family, plan, functools.partial(family.linear, family.add(product), leading), ())


def _new(
    family: Family, plan: Plan, step: Callable[..., Tensor], inputs: Sequence[_State]
) -> Tensor:
    state = _State(family, plan, step, inputs)
    family.pending.append(weakref.ref(state))
    return _Link.apply(state, *plan.formula.operands)


class _Link(torch.autograd.Function):
    """The deferred tensor's own node. It runs only for a consumer that ``__torch_function__``
    cannot see, such as a custom Function, which would otherwise cut the graph in silence."""

    @staticmethod
    def forward(ctx: Any, state: _State, *operands: Tensor | None) -> Tensor:
        ctx.family, ctx.formula = state.family, state.plan.formula
        ctx.versions = _versions_of(operands)
        ctx.set_materialize_grads(False)
        logits = make_wrapper(DeferredLogits, state.plan.layout, ctx.formula.rows.device)
        logits.deferred = state
        return logits

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        if ctx.family.has_diverged or ctx.versions != _versions_of(ctx.formula.operands):
            raise _unseen_write(ctx.family)
        return None, *ctx.formula.pull_back(gradient)


def _versions_of(tensors: Sequence[Tensor | None]) -> list[int]:
    return [version_of(tensor) for tensor in tensors if tensor is not None]


def _unseen_write(family: Family) -> CheckpointError:
    return family.site.error(
        "the gradient of its deferred logits cannot be followed",
        "a custom autograd Function or C++ code took them, and they or the layer's weights were "
        "also changed in place or given a hook",
        f"first make an ordinary tensor of them with logits = logits.add_(0), {WITHOUT_HEAD}",
    )


def _stay_deferred(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> object:
    """The call's result, or None if it needs the real logits."""
    first = args[0].deferred
    family, formula = first.family, first.plan.formula
    if function is Tensor.register_hook and is_sharding_hook(args[1]):
        # Every way back from the logits leads through these, and only then to a sharded weight.
        operands = [each for each in formula.operands if each is not None and not each.is_leaf]
        return [operand.register_hook(args[1]) for operand in operands][-1]
    # A checkpoint's recompute might find the logits real, and save other tensors than its forward.
    if not torch.is_grad_enabled() or is_inside_checkpoint() or active_transform():
        return None
    if family.has_copies:
        return None
    if function is functional.cross_entropy:
        family.require_unchanged("cross_entropy", reads_values=False)
        if (loss := tiled_cross_entropy(formula, *args, **kwargs)) is not None:
            family.add_loss(loss)
        return loss
    leading = itertools.takewhile(_is_deferred, args)
    inputs = [logits.deferred for logits in leading]
    if any(state.family is not family or state.real is not None for state in inputs):
        return None
    step = Step(function, args[len(inputs) :], kwargs)
    if (plan := step.plan([state.plan for state in inputs])) is None:
        return None
    return args[0] if plan is first.plan else _new(family, plan, step, inputs)


def _on_real_logits(
    function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    name = _name_of(function)
    sees_gradient = function in _SEE_GRADIENT and not is_sharding_hook(args[-1])
    # The first argument of a backward is where it starts, and the others are where it ends.
    ends = tree_leaves([args[1:], kwargs.get("inputs")]) if function in _BACKWARDS else []
    used: list[tuple[Family, Tensor, int]] = []

    def real(value: object) -> object:
        if not _is_deferred(value):
            return value
        state = value.deferred
        with without_subclasses():
            # On older torch releases, backward(inputs=...) does not come here, and only sets this.
            is_end = value.retains_grad or any(value is end for end in ends)
            is_dirty = version_of(value) > 0  # A custom Function has marked it so.
        if state.family.has_loss and (sees_gradient or is_end):
            raise state.family.site.error(
                f"{name} asks for the gradient of its deferred logits, which is never formed",
                "cross_entropy has already run on them in tiles",
                f"call logits.retain_grad() before the loss, {WITHOUT_HEAD}",
            )
        if is_dirty:
            raise _unseen_write(state.family)
        if state.real is None:
            state.family.make_real(name, state.plan.formula.rows.device)
        assert state.real is not None
        used.append((state.family, state.real, version_of(state.real)))
        return state.real

    real_args, real_kwargs = tree_map(real, (tuple(args), dict(kwargs)))
    if not used:  # __torch_dispatch__ takes over, as for logits in an unknown container.
        with without_subclasses():
            return function(*args, **kwargs)
    result = function(*real_args, **real_kwargs)
    for family, tensor, version in used:
        family.has_diverged |= sees_gradient or version_of(tensor) != version
    return result


def _name_of(function: Callable[..., object]) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    is_property = name in ("__get__", "__set__")
    return getattr(getattr(function, "__self__", None), "__name__", name) if is_property else name
