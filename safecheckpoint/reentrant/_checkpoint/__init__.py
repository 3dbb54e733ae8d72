"""``reentrant.checkpoint``: no graph in the forward, a recompute and a nested grad in the backward.

Every differentiable tensor that the function reads becomes a real input of the node, parameters
included. So gradients travel the ordinary way: ``autograd.grad`` finds them, and DDP sees each
parameter once.
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ... import _report
from ..._base.errors import BACKWARD_INSIDE, Obstacle, Site
from ..._base.tensors import owner_of, tensors_in
from ..._check import deferred as _backward
from ..._check.choose import Check
from ..._checkpoint import call as call_on_hooks
from ..._options import Options, require_callable
from ..._saved.slot import describe, metadata_of
from ..._state import TOO_MANY_MODULES, Reach, Replay, TooManyModules, capture, is_recomputing
from ..._state.frozen import thaw
from ..._torch.compiler import is_tracing, never_compiled
from ..._torch.engine import LeafNode, next_sequence_number, sequence_number
from ..._torch.modes import active_transform, unobserved
from ..._torch.tensors import is_parameter, tensor_hooks, version_of
from .._executor.node import SECOND_BACKWARD
from .._function import Function
from .._requests import grad
from .reads import Reads, Substitute, is_differentiable, substituted

_USE_HOOKS = "use safecheckpoint.checkpoint, which records the graph"


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    preserve_rng_state: bool = True,
    determinism_check: str = "default",
    **kwargs: Any,
) -> Any:
    """Return ``function(*args, **kwargs)`` without recording its graph.

    The backward runs the function again and differentiates it, on the stackless executor. State
    is rewound as in ``safecheckpoint.checkpoint``, and the outputs of the two passes are compared.
    """
    settings = {"preserve_rng_state": preserve_rng_state, "determinism_check": determinism_check}
    return call(function, args, kwargs, settings)


def call(function: Any, args: Any, kwargs: dict[str, Any], settings: dict[str, Any]) -> Any:
    if is_tracing() or active_transform():
        return call_on_hooks(function, args, kwargs, settings)
    return _run(function, args, kwargs, settings)


@never_compiled
def _run(function: Any, args: Any, kwargs: dict[str, Any], settings: dict[str, Any]) -> Any:
    options = Options(**settings)
    require_callable(function)
    if options.context_fn is not None or settings.get("debug"):
        raise ValueError(
            "context_fn and debug need the graph that use_reentrant=True does not record. "
            "Pass use_reentrant=False."
        )
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    return _Call(function, args, kwargs, options).forward(function, args, kwargs)


class _Call:
    """One checkpointed call, from its forward to its last backward."""

    def __init__(self, function: Any, args: Any, kwargs: Any, options: Options) -> None:
        site = self.site = Site.of_call(function)
        try:
            self.snapshot, self.reach = capture(
                function, args, kwargs, site, options.preserve_rng_state, detach=True
            )
        except TooManyModules:
            raise site.error("it cannot be replayed", *TOO_MANY_MODULES) from None
        self.check = Check(site, str(options.determinism_check), None)
        self.row = None if is_recomputing() else _report.row_for(site)

    def forward(self, function: Any, args: Any, kwargs: Any) -> Any:
        reach, first_node = self.reach, next_sequence_number()
        del self.reach
        with torch.no_grad(), _uncached_casts(), Reads() as reads:
            output = function(*args, **kwargs)
        with unobserved():
            obstacle = _obstacle_in(reads, reach) or self.snapshot.seal()
        if obstacle is not None:
            raise self.site.error(
                "it cannot be replayed, and there is no graph to keep",
                obstacle.cause,
                f"{obstacle.fix}; or {_USE_HOOKS}",
            )
        with unobserved():
            if sources := self._find_sources(reach, reads, first_node):
                self._attach(tensors_in(output), sources, reach, reads)
        return output

    def _find_sources(self, reach: Reach, reads: Reads, first_node: int) -> list[Tensor]:
        """The node's inputs: the arguments, then the other differentiable tensors it read."""
        arguments = [
            t for t, _ in reach.tensors.values() if id(t) in reach.packed and t.requires_grad
        ]
        # The recompute gets copies of the arguments, but its closure still has the originals.
        others = {
            key: tensor
            for key, tensor in list(reads.sources.items())
            if (key not in reach.packed or key in reach.named)
            and not _is_made_since(tensor.grad_fn, first_node)
        }
        parameters = [p for tree, _ in reach.trees for p in tree.parameters if p.requires_grad]
        if not any(id(parameter) in others for parameter in parameters):
            others.update((id(p), p) for p in parameters)  # TorchScript reads them unseen
        # Leaves that have died, or that the walk did not find, may be its own: the recompute
        # will then make new ones.
        self.makes_leaves = reads.sources_seen > len(reads.sources) or any(
            key not in reach.tensors and not is_parameter(t) for key, t in others.items()
        )
        self.arguments = [reach.packed[id(tensor)] for tensor in arguments]
        self.constants = [
            (weakref.ref(t), name) for t, name in reach.tensors.values() if not t.requires_grad
        ]
        self.others = [(tensor, version_of(tensor)) for tensor in others.values()]
        return [substituted(tensor) for tensor in (*arguments, *others.values())]

    def _attach(
        self, returned: list[Tensor], sources: list[Tensor], reach: Reach, reads: Reads
    ) -> None:
        """A node takes over the tensors that its forward returns, whatever container holds them."""
        outputs = {
            id(tensor): (position, tensor)
            for position, tensor in enumerate(returned)
            if (tensor.is_floating_point() or tensor.is_complex())
            and not is_differentiable(tensor)
            and id(tensor) not in reach.tensors
        }
        self.positions = [position for position, _ in outputs.values()]
        tensors = [tensor for _, tensor in outputs.values()]
        self.metadata = list(map(metadata_of, tensors))
        self.check.sample_outputs(tensors)
        stored = [tensor for key, tensor in list(reads.results.items()) if key not in outputs]
        if tensors:
            _Checkpoint.apply(self, tensors, *sources)
        if stored:
            _Stored.apply(self.site, stored, *sources)

    def differentiate(self, gradients: Any) -> Generator[Any, Any, list[Tensor | None]]:
        if torch.is_grad_enabled():
            raise self.site.error(
                "it cannot be differentiated twice", "a backward with create_graph=True", _USE_HOOKS
            )
        for tensor, version in self.others:
            if version_of(tensor) != version:
                raise self.site.error(
                    f"a tensor of shape {list(tensor.shape)} that it reads has been modified by an "
                    "inplace operation since the forward",
                    "optimizer.step() before backward()",
                    "make that change after the backward",
                )
        started = time.perf_counter()
        outputs, inputs, rewound = self.snapshot.replay(self._recompute)
        if self.row is not None:
            self.row.count_recompute(time.perf_counter() - started, rewound)
        pairs = [
            (output, gradient)
            for output, gradient in zip(outputs, gradients, strict=True)
            if gradient is not None and output.requires_grad
        ]
        if not pairs:
            return [None] * len(inputs)
        # The outer backward will run each parameter's hooks, on its whole gradient.
        with _hooks_suspended(inputs):
            roots, given = zip(*pairs, strict=True)
            return list((yield grad(roots, inputs, given, allow_unused=True)))

    def _recompute(self, replay: Replay) -> tuple[list[Tensor], list[Tensor], list[str]]:
        """Return the outputs, and the leaves that stand for the inputs of the node."""
        # The nested grad must not run into the graph that the outer backward has yet to run.
        with unobserved():
            cut = {id(t): t.detach().requires_grad_() for t, _ in self.others if not t.is_leaf}
        inputs = [thaw(frozen, None, replay, "") for frozen in self.arguments]
        inputs += [cut.get(id(tensor), tensor) for tensor, _ in self.others]
        torch.clear_autocast_cache()  # a cached cast belongs to the outer graph
        first_node = next_sequence_number()
        with torch.enable_grad(), Substitute(cut) if cut else nullcontext():
            returned = tensors_in(replay.function(*replay.args, **replay.kwargs))
        with unobserved():
            self._require_no_differentiable_write(first_node)
            outputs = [returned[place] for place in self.positions if place < len(returned)]
            if self.check.level != "none" or len(outputs) < len(self.positions):
                self._require_same_metadata(outputs, replay.causes)
            _backward.enforce(self.check.verdict({}, outputs, replay.causes))
            self._require_no_other_input(outputs, inputs, first_node)
        return outputs, inputs, replay.rewound

    def _require_no_differentiable_write(self, first_node: int) -> None:
        """In compiled code the forward cannot see one. The recompute's graph shows it."""
        written = None
        for reference, name in self.constants:
            if (tensor := reference()) is not None and _is_made_since(tensor.grad_fn, first_node):
                owner_of(tensor).detach_()
                written = name
        if written is not None:
            raise self.site.error("a gradient would be lost", *_differentiable_write(written))

    def _require_same_metadata(self, outputs: list[Tensor], causes: list[str]) -> None:
        now = list(map(metadata_of, outputs))
        if now != self.metadata:
            then, again = ("; ".join(map(describe, each)) for each in (self.metadata, now))
            problem = (
                f"its outputs had {then} in the forward, but {again or 'none'} when recomputed"
            )
            raise self.check.error(problem, causes)

    def _require_no_other_input(self, outputs: Any, inputs: list[Tensor], first_node: int) -> None:
        expected, seen = set(map(id, inputs)), {None}
        stack = [output.grad_fn for output in outputs]
        while stack:
            if (node := stack.pop()) in seen:
                continue
            seen.add(node)
            if type(node) is LeafNode:
                leaf = node.variable
                may_be_local = self.makes_leaves and not is_parameter(leaf)
                is_stray = id(leaf) not in expected and not may_be_local
            else:
                is_stray = not _is_made_since(node, first_node)
                stack += [child for child, _ in node.next_functions]
            if is_stray:
                raise self.site.error(
                    "it depends on a differentiable tensor that would get no gradient",
                    "a custom Function, TorchScript or compiled code reads a tensor that is not "
                    "among the arguments",
                    f"pass that tensor as an argument, or {_USE_HOOKS}",
                )


def _obstacle_in(reads: Reads, reach: Reach) -> Obstacle | None:
    """What a graph would have shown, and the snapshot cannot see."""
    if reads.called_backward:
        return BACKWARD_INSIDE
    for key, (_, name) in reach.tensors.items():
        if key in reads.results:
            return _differentiable_write(name)
    return None


def _differentiable_write(name: str) -> Obstacle:
    return Obstacle(
        f"it wrote differentiable values into {name} in place",
        "detach them first, or return a new tensor",
    )


def _is_made_since(node: Any, first_node: int) -> bool:
    if node is None:
        return False
    return first_node <= sequence_number(node) < next_sequence_number()


@contextmanager
def _uncached_casts() -> Iterator[None]:
    """On some releases, a cast cached without a graph would cut that weight's later uses off."""
    was_enabled = torch.is_autocast_cache_enabled()
    try:
        torch.set_autocast_cache_enabled(False)
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


@contextmanager
def _hooks_suspended(tensors: list[Tensor]) -> Iterator[None]:
    tables = [(table, dict(table)) for tensor in tensors if (table := tensor_hooks(tensor))]
    try:
        for table, _ in tables:
            table.clear()
        yield
    finally:
        for table, hooks in tables:
            table.update(hooks)


class _Checkpoint(Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, outputs: list[Tensor], *sources: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.reentrant_payload = call
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        if ctx.reentrant_payload is None:
            raise RuntimeError(SECOND_BACKWARD)
        return (None, None, *(yield from ctx.reentrant_payload.differentiate(gradients)))


class _Stored(torch.autograd.Function):
    """Stands behind results that the function stored away, such as an auxiliary loss."""

    @staticmethod
    def forward(ctx: Any, site: Site, stored: list[Tensor], *sources: Tensor) -> Any:
        ctx.site = site
        return tuple(stored)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise ctx.site.error(
            "the loss depends on a tensor that it computed and did not return, which has no graph",
            "an auxiliary loss or a state that is stored in an attribute or collected by a hook",
            f"return that tensor, or {_USE_HOOKS}",
        )
