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
from ..._call import TOO_MANY_MODULES, Call
from ..._check.choose import Choice
from ..._options import Options
from ..._saved.slot import metadata_of
from ..._state import Reach, TooManyModules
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
    try:
        call = Call(function, args, kwargs, options, site, detaches_arguments=True)
    except TooManyModules:
        raise site.refusal("it cannot be replayed", TOO_MANY_MODULES) from None
    assert call.reach is not None
    reach, first_node = call.reach, next_sequence_number()
    with unobserved():
        constants = _constants(reach)
        existing = {
            id(tensor): tensor for tensor in tensors_by_place(function, args, kwargs).values()
        }
        existing.update((key, found.tensor) for key, found in reach.tensors.items())
        existing.update((id(tensor), tensor) for tensor, _ in constants)
    with torch.no_grad(), uncached_casts(), Reads(existing) as reads:
        output = function(*args, **kwargs)
    with unobserved():
        obstacle, outputs = _obstacle_in(reads, constants), []
        if obstacle is None:
            node = Checkpointed(call, [(weakref.ref(tensor), name) for tensor, name in constants])
            stored = tensors_by_place(function, args, kwargs)
            outputs = _find_outputs(node, tensors_in(output), stored, reads, first_node)
            if sources := _find_sources(node, reach, reads, outputs, first_node):
                _attach(node, outputs, sources, reads, first_node)
        if obstacle := call.seal((), None, reads.met_function) or obstacle:
            raise site.error(
                "it cannot be replayed, and there is no graph to keep",
                obstacle.cause,
                f"{obstacle.fix}; or {USE_HOOKS}",
            )
        call.check.expects_rounding = True
        call.check.follow(_ONLY_OUTPUTS, (), outputs)
        call.check.sample(())
    return output


def _constants(reach: Reach) -> list[tuple[Tensor, str]]:
    """The tensors in reach that need no gradient, with their names."""
    found = [(f.tensor, f.name) for f in reach.tensors.values() if not f.tensor.requires_grad]
    for reading in (reading for visit in reach.visits for reading in visit.readings()):
        found += zip(reading.weights(), reading.block.buffer_names, strict=False)
    return found


def _obstacle_in(reads: Reads, constants: list[tuple[Tensor, str]]) -> Obstacle | None:
    """What a graph would have shown, and the snapshot cannot see."""
    if reads.called_backward:
        return BACKWARD_INSIDE
    written = (name for tensor, name in constants if id(tensor) in reads.results)
    return next(map(differentiable_write, written), None)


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
    node: Checkpointed, reach: Reach, reads: Reads, outputs: list[Tensor], first_node: int
) -> list[Tensor]:
    """The node's inputs: the arguments, then the other differentiable tensors that it read."""
    arguments = {
        key: found
        for key, found in reach.tensors.items()
        if found.is_replaced and found.tensor.requires_grad
    }
    # The recompute gets copies of the arguments, but its closure still has the originals.
    others = {
        key: tensor
        for tensor in revived(reads.sources.values())
        if (
            (key := id(tensor)) not in arguments
            or arguments[key].is_named
            or arguments[key].is_owned
        )
        and not is_made_since(tensor.grad_fn, first_node)
    }
    parameters = [found.tensor for found in reach.tensors.values() if is_parameter(found.tensor)]
    parameters += reach.parameters()
    parameters = [parameter for parameter in parameters if parameter.requires_grad]
    # TorchScript and compiled code read their parameters unseen.
    was_blind = reads.met_unknown or not all(map(reads.is_known, outputs))
    if was_blind and not any(id(parameter) in others for parameter in parameters):
        others.update((id(parameter), parameter) for parameter in parameters)
    # Leaves that have died, or that the walk did not find, may be its own: the recompute will then
    # make new ones.
    node.makes_leaves = reads.sources_seen > len(reads.sources) or any(
        key not in reach.tensors and not is_parameter(tensor) for key, tensor in others.items()
    )
    node.arguments = [found.frozen for found in arguments.values()]
    node.others = [(tensor, version_of(tensor)) for tensor in others.values()]
    sources = (*(found.tensor for found in arguments.values()), *others.values())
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
    """Stands behind results that are alive in some place that the recompute could not look in."""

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
