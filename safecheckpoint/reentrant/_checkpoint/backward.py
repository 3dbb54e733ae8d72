"""The backward of ``reentrant.checkpoint``: recompute with a graph, and yield the nested grad.

The forward could only guess what the function depends on. The recompute's graph shows it, so this
is also where a gradient that would be lost becomes an error.
"""

from __future__ import annotations

import weakref
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ..._base.errors import Obstacle
from ..._base.tensors import has_graph, owner_of, tensors_in
from ..._call import Attempt, Call, recompute_checked
from ..._check.messages import mismatch_error
from ..._saved.slot import Metadata, describe, metadata_of
from ..._torch.engine import LeafNode, leaf_tensor, next_sequence_number, sequence_number
from ..._torch.modes import unobserved
from ..._torch.tensors import base_of, is_parameter, tensor_hooks, version_of
from .._executor.node import SECOND_BACKWARD
from .._function import Function
from .._requests import grad
from .reads import Substitute
from .stored import tensors_by_place

USE_HOOKS = (
    "use safecheckpoint.checkpoint, which records the graph, or the patch without "
    'reentrant="executor"'
)
_Gradients = Sequence[Tensor | None]


@dataclass(eq=False)
class Checkpointed:
    """What the node of one call knows. The forward fills it in."""

    call: Call
    constants: list[weakref.ref[Tensor]]  # the tensors in reach that need no gradient
    # For each output: its position among the returned tensors, or the place where it was stored.
    outputs: list[tuple[object, Metadata, weakref.ref[Tensor]]] = field(default_factory=list)
    arguments: Sequence[int] = ()  # the first inputs, by the ids that they had
    others: Sequence[tuple[Tensor, int]] = ()  # the other inputs, with their versions
    makes_leaves: bool = False  # whether the function may create tensors that require grad

    def differentiate(self, gradients: _Gradients) -> Generator[object, Any, _Gradients]:
        site = self.call.site
        if torch.is_grad_enabled():
            raise site.error(
                "it cannot be differentiated twice", "a backward with create_graph=True", USE_HOOKS
            )
        for tensor, version in self.others:
            if version_of(tensor) != version:
                raise site.error(
                    f"a tensor of shape {list(tensor.shape)} that it reads has been modified by an "
                    "inplace operation since the forward",
                    "optimizer.step() before backward()",
                    "make that change after the backward",
                )
        outputs, inputs = recompute_checked(self.call, self._recompute)
        roots, given = [], []
        for output, gradient in zip(outputs, gradients, strict=True):
            if gradient is not None and output is None:
                raise site.error(
                    "the loss depends on a tensor that it did not return, and did not store again "
                    "when it was recomputed",
                    "an auxiliary loss that is collected only in the forward",
                    f"return that tensor, or {USE_HOOKS}",
                )
            if gradient is not None and output is not None and output.requires_grad:
                roots.append(output)
                given.append(gradient)
        self._free_constants(outputs)
        if not roots:
            return [None] * len(inputs)
        # The outer backward will run each parameter's hooks, on its whole gradient.
        with _hooks_suspended(inputs):
            return list((yield grad(roots, inputs, given, allow_unused=True)))

    def _recompute(self, attempt: Attempt) -> tuple[list[Tensor | None], list[Tensor]]:
        """Return the outputs, and the leaves that stand for the inputs of the node."""
        # The nested grad must not run into the graph that the outer backward has yet to run.
        with unobserved():
            cut = {id(t): t.detach().requires_grad_() for t, _ in self.others if not t.is_leaf}
        thawed = attempt.replay.thawer.thawed if attempt.replay.thawer else {}
        inputs = [cast(Tensor, thawed[key]) for key in self.arguments]
        inputs += [cut.get(id(tensor), tensor) for tensor, _ in self.others]
        torch.clear_autocast_cache()  # A cached cast belongs to the outer graph.
        first_node = next_sequence_number()
        with torch.enable_grad(), Substitute(cut) if cut else nullcontext():
            returned = tensors_in(attempt.run(attempt.function))
        with unobserved():
            self._require_no_differentiable_write(first_node)
            outputs = self._find_outputs(attempt, returned)
            # A tensor without values stands for an output that is not there to be compared.
            attempt.outputs = [torch.empty(0, device="meta") if t is None else t for t in outputs]
            self._require_no_other_input([t for t in outputs if t is not None], inputs, first_node)
        return outputs, inputs

    def _find_outputs(self, attempt: Attempt, returned: list[Tensor]) -> list[Tensor | None]:
        function, by_place = attempt.function, dict[object, Tensor](enumerate(returned))
        if not all(isinstance(place, int) for place, _, _ in self.outputs):
            by_place.update(tensors_by_place(function.func, function.args, function.keywords))
        outputs: list[Tensor | None] = []
        for place, metadata, original in self.outputs:
            output = by_place.get(place)
            if output is None and isinstance(place, int):
                problem = f"it returned only {len(returned)} tensors when it was recomputed"
                raise mismatch_error(self.call.check, problem, attempt.clues(), True)
            if output is original():  # The recompute did not replace the forward's tensor.
                output = None
            now = metadata if output is None else metadata_of(output)
            if now != metadata and self.call.check.compares_metadata:
                attempt.evidence.other_metadata = (
                    f"one of its outputs had {describe(metadata)} in the forward, but "
                    f"{describe(now)} when recomputed"
                )
            outputs.append(output)
        return outputs

    def _free_constants(self, outputs: list[Tensor | None]) -> None:
        """A stored tensor that turns out to need no gradient may be used again in later steps."""
        for (place, _, original), output in zip(self.outputs, outputs, strict=True):
            if isinstance(place, int) or output is None or output.requires_grad:
                continue
            if (tensor := original()) is not None and has_graph(tensor) and base_of(tensor) is None:
                tensor.detach_()

    def _require_no_differentiable_write(self, first_node: int) -> None:
        """Refuse a differentiable write to a constant. Compiled code hides one from the forward."""
        written = None
        for reference in self.constants:
            if (tensor := reference()) is not None and is_made_since(tensor.grad_fn, first_node):
                owner_of(tensor).detach_()
                written = tensor
        if written is not None:
            obstacle = differentiable_write(self.call, written)
            raise self.call.site.refusal("a gradient would be lost", obstacle)

    def _require_no_other_input(
        self, outputs: list[Tensor], inputs: list[Tensor], first_node: int
    ) -> None:
        expected, seen = set(map(id, inputs)), set()
        stack = [output.grad_fn for output in outputs]
        while stack:
            if (node := stack.pop()) is None or node in seen:
                continue
            seen.add(node)
            if type(node) is LeafNode:
                leaf = leaf_tensor(node)
                may_be_local = self.makes_leaves and not is_parameter(leaf)
                is_stray = id(leaf) not in expected and not may_be_local
            else:
                is_stray = not is_made_since(node, first_node)
                stack += [child for child, _ in node.next_functions]
            if is_stray:
                raise self.call.site.error(
                    "it depends on a differentiable tensor that would get no gradient",
                    "a custom Function, TorchScript or compiled code reads a tensor that is not "
                    "among the arguments",
                    f"pass that tensor as an argument, or {USE_HOOKS}",
                )


def differentiable_write(call: Call, tensor: Tensor) -> Obstacle:
    name = call.names().of_tensor(id(tensor), is_parameter=False)
    return Obstacle(
        f"it wrote differentiable values into {name} in place",
        "detach them first, or return a new tensor",
    )


def is_made_since(node: Node | None, first_node: int) -> bool:
    return node is not None and first_node <= sequence_number(node) < next_sequence_number()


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


class CheckpointNode(Function):
    @staticmethod
    def forward(
        ctx: Any, checkpointed: Checkpointed, outputs: list[Tensor], *sources: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.reentrant_payload = checkpointed
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Generator[object, object, _Gradients]:
        if ctx.reentrant_payload is None:
            raise RuntimeError(SECOND_BACKWARD)
        return (None, None, *(yield from ctx.reentrant_payload.differentiate(gradients)))
