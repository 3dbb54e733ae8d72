"""The forward of ``reentrant.checkpoint``: run the function, and then put one node behind it.

A node takes over the tensors that its ``forward`` returns, whatever container holds them. So the
function runs first, outside any node, and its results are handed through one afterwards.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..._base.errors import BACKWARD_INSIDE, Obstacle, Site
from ..._base.tensors import tensors_in
from ..._call import Call, Recomputer
from ..._check.choose import Choice
from ..._options import Options
from ..._saved.slot import metadata_of
from ..._state import Record
from ..._torch.engine import next_sequence_number
from ..._torch.modes import unobserved
from ..._torch.tensors import is_parameter, revived, version_of
from .backward import USE_HOOKS, Checkpointed, CheckpointNode, differentiable_write, is_made_since
from .reads import Reads, can_have_gradient, is_differentiable, substituted
from .stored import tensors_by_place

T = TypeVar("T")
_ONLY_OUTPUTS = Choice()


def run_without_graph(
    function: Callable[..., T],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    options: Options,
) -> T:
    site = Site.of_call(function)
    call = Call(function, args, kwargs, options, site, Recomputer.EXECUTOR)
    record, first_node = call.stored.record, next_sequence_number()
    with unobserved():
        existing = {
            id(tensor): tensor for tensor in tensors_by_place(function, args, kwargs).values()
        }
        existing.update(
            (id(tensor), tensor)
            for tensor in (*record.tensors(), *record.parameters(), *call.arguments.inputs)
        )
    with torch.no_grad(), uncached_casts(), call.watching(), Reads(existing) as reads:
        output = function(*args, **kwargs)
    with unobserved():
        constants = _constants(record)
        obstacle, outputs = _obstacle_in(reads, constants, call), []
        if obstacle is None:
            node = Checkpointed(call, list(map(weakref.ref, constants)))
            stored = tensors_by_place(function, args, kwargs)
            outputs = _find_outputs(node, tensors_in(output), stored, reads, first_node)
            if sources := _find_sources(node, record, reads, outputs, first_node):
                _attach(node, outputs, sources, reads, first_node)
        obstacle = call.seal(None, reads.met_function) or obstacle
        if obstacle is not None and not obstacle.is_provisional:
            raise site.error(
                "it cannot be replayed, and there is no graph to keep",
                obstacle.cause,
                f"{obstacle.fix}; or {USE_HOOKS}",
            )
        call.check.expects_rounding = True
        call.check.follow(_ONLY_OUTPUTS, (), outputs)
        call.check.sample(())
    return output


def _constants(record: Record) -> list[Tensor]:
    """The tensors in reach that need no gradient."""
    return [t for t in record.tensors() if not (t.requires_grad or is_parameter(t))]


def _obstacle_in(reads: Reads, constants: list[Tensor], call: Call) -> Obstacle | None:
    """What a graph would have shown, and the record cannot see."""
    if reads.called_backward:
        return BACKWARD_INSIDE
    written = (differentiable_write(call, t) for t in constants if id(t) in reads.results)
    return next(written, None)


def _find_outputs(
    node: Checkpointed,
    returned: list[Tensor],
    stored: Mapping[object, Tensor],
    reads: Reads,
    first_node: int,
) -> list[Tensor]:
    """Every new tensor that has left the function, unless it is known to need no gradient.

    Whether it does need one is found out by the recompute, which has a graph.
    """
    outputs: dict[int, Tensor] = {}
    for place, tensor in (*enumerate(returned), *stored.items()):
        is_new = id(tensor) not in reads.existing and id(tensor) not in outputs
        # A graph that the function made under enable_grad does not reach back to its inputs.
        is_ours = not is_differentiable(tensor) or is_made_since(tensor.grad_fn, first_node)
        is_constant = not isinstance(place, int) and reads.is_constant(tensor)
        if is_new and is_ours and can_have_gradient(tensor) and not is_constant:
            outputs[id(tensor)] = tensor
            node.outputs.append((place, metadata_of(tensor), weakref.ref(tensor)))
    return list(outputs.values())


def _find_sources(
    node: Checkpointed, record: Record, reads: Reads, outputs: list[Tensor], first_node: int
) -> list[Tensor]:
    """The node's inputs: the arguments, then the other differentiable tensors that it read."""
    given = node.call.arguments
    recorded = {id(tensor): tensor for tensor in (*record.tensors(), *given.inputs)}
    arguments = {key: recorded[key] for key in given.substituted if recorded[key].requires_grad}
    others = {
        id(tensor): tensor
        for tensor in revived(reads.sources.values())
        if id(tensor) not in arguments and not is_made_since(tensor.grad_fn, first_node)
    }
    parameters = [parameter for parameter in record.parameters() if parameter.requires_grad]
    # TorchScript and compiled code read their parameters unseen.
    was_blind = reads.met_unknown or not all(map(reads.is_known, outputs))
    if was_blind and not any(id(parameter) in others for parameter in parameters):
        others.update((id(parameter), parameter) for parameter in parameters)
    # A leaf that has died, or that the walk did not find, may have been created by the function.
    # The recompute will then make new ones.
    node.makes_leaves = reads.sources_seen > len(reads.sources) or any(
        key not in recorded and not is_parameter(tensor) for key, tensor in others.items()
    )
    node.arguments = list(arguments)
    node.others = [(tensor, version_of(tensor)) for tensor in others.values()]
    sources = (*arguments.values(), *others.values())
    return list(map(substituted, sources))


def _attach(
    node: Checkpointed, outputs: list[Tensor], sources: list[Tensor], reads: Reads, first_node: int
) -> None:
    found = set(map(id, outputs))
    with_graph = [
        t for t in revived(reads.sources.values()) if is_made_since(t.grad_fn, first_node)
    ]
    lost = [
        tensor
        for tensor in (*revived(reads.results.values()), *with_graph)
        if id(tensor) not in found
    ]
    if outputs:
        CheckpointNode.apply(node, outputs, *sources)
    if lost:
        _Lost.apply(node.call.site, lost, *sources)


@contextmanager
def uncached_casts() -> Iterator[None]:
    """On some releases, a cast cached without a graph would cut that weight's later uses off."""
    was_enabled = torch.is_autocast_cache_enabled()
    try:
        torch.set_autocast_cache_enabled(False)
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


class _Lost(torch.autograd.Function):
    """The node for results stored where the recompute cannot find them. Its backward raises."""

    @staticmethod
    def forward(ctx: Any, site: Site, lost: list[Tensor], *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.site = site
        return tuple(lost)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise ctx.site.error(
            "the loss depends on a tensor that it computed and did not return, which has no graph",
            "an auxiliary loss or a state that is stored out of its reach, as in a thread-local",
            f"return that tensor, or {USE_HOOKS}",
        )
