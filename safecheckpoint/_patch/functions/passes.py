"""The two calls that a library's checkpoint makes of its callable.

The first call is recorded, and a later one with inputs of the same shapes is its recompute. The
library stays in charge of the inputs and the gradients, so only state is rewound and outputs are
compared.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from ... import _report
from ..._base.errors import Obstacle, Site, warn_once
from ..._base.tensors import has_graph, tensors_in, version_counter_of
from ..._call import Attempt, Call, Recomputer, recompute_checked
from ..._check.check import of_arguments
from ..._check.choose import Choice
from ..._options import Options
from ..._saved.slot import Metadata, describe, metadata_of
from ..._torch.compiler import never_compiled
from ..._torch.engine import current_node
from ..._torch.modes import unobserved
from ..._torch.tensors import version_of
from ...reentrant._checkpoint.forward import uncached_casts
from ...reentrant._checkpoint.reads import is_differentiable
from .outside import Outside, map_results, needs_an_edge
from .sources import Sources
from .stand_in import StandIn
from .variables import variables_of

SEEN = "safecheckpoint.covered"  # the key that marks a node whose backward has called a stand-in
_ONLY_OUTPUTS = Choice()
_Function = Callable[..., object]
_OUT_OF_REACH = Obstacle(
    "it reads a tensor that has a graph, which the library does not know of and we cannot replace",
    "pass that tensor as an argument, or use safecheckpoint.checkpoint",
)


def site_via(owner: str, function: object) -> Site:
    """``owner`` names the library's checkpoint, so that reports and errors show it."""
    site = Site.of_call(function)
    return Site(site.file, site.line, f"{site.name} via {owner}")


def run_covered(
    library: _Function, site: Site, function: _Function, args: Sequence[object], position: int = 0
) -> object:
    """Return ``library(stand_in, *args)``. Its Function takes the callable at ``position``."""
    passes = _Passes(function, site, set(map(id, args)))
    try:
        result = library(StandIn(function, passes.run), *args)
    finally:
        passes.is_in_forward = False
    with unobserved():
        return passes.outside.attach(result, [*args[:position], None, *args[position:]])


class _Passes:
    def __init__(self, function: _Function, site: Site, arguments: Container[int]) -> None:
        """``arguments`` holds the ids of the arguments that the library was given."""
        self.function, self.site, self.arguments = function, site, arguments
        # ``had_graph`` says whether the library ran the forward with gradients on.
        self.outside, self.had_graph = Outside(), False
        self.is_in_forward = True
        self.call: Call | None = None  # None if later calls run without a rewind or a check
        self.reason = "its forward did not call the callable exactly once"  # why ``call`` is None
        self.inputs: list[Metadata] | None = None  # the metadata of the first call's inputs
        # Each input's version in the forward, with a tensor that shares its counter but not its
        # memory.
        self.versions: list[tuple[Tensor, int]] = []
        self.outputs: list[Metadata] = []

    @never_compiled
    def run(self, /, *args: object, **kwargs: object) -> object:
        run: functools.partial[object] = functools.partial(self.function, *args, **kwargs)
        with unobserved():
            inputs = inputs_among((*args, *kwargs.values()))
            metadata = list(map(metadata_of, inputs))
        if self.is_in_forward:
            is_first, self.inputs, self.call = self.inputs is None, metadata, None
            return self._record(args, kwargs, inputs) if is_first else run()
        if (node := current_node()) is not None:
            node.metadata[SEEN] = True
        if not self.had_graph and torch.is_grad_enabled():
            run = functools.partial(self._cut_off, run, inputs)
        if self.call is not None and metadata == self.inputs:
            return recompute_checked(self.call, functools.partial(self._recompute, run, inputs))
        reason = "its backward passes other inputs than its forward" if self.call else self.reason
        _report.note_left_alone(self.site, reason)
        return run()

    def _record(
        self, args: Sequence[object], kwargs: dict[str, object], inputs: list[Tensor]
    ) -> object:
        with unobserved():
            held = list(map(_if_holdable, args)), {k: _if_holdable(v) for k, v in kwargs.items()}
        call = Call(self.function, *held, Options.of({}), self.site, Recomputer.LIBRARY)
        with unobserved():
            counters = [version_counter_of(t) for t in inputs if not t.is_inference()]
            self.versions = [(counter, version_of(counter)) for counter in counters]
            call.check.sample_arguments(inputs)
            self.had_graph = torch.is_grad_enabled()
            is_compiled = any(part.notes.has_compiled_code for part in call.stored.record.parts)
            passed, in_reach = ([], []) if self.had_graph else self._outside_of(call, args, kwargs)
            # A mode cannot see into compiled code, so assume that every tensor in a variable that
            # the callable names is used.
            if is_compiled:
                named = {id(tensor) for *_, tensor in variables_of(self.function)}
                in_reach = [tensor for tensor in in_reach if id(tensor) in named]
        call.check.expects_rounding = not self.had_graph
        sources = Sources(in_reach)
        # Autocast must not cache a cast made without a graph: on some releases, later uses of that
        # weight would get no gradient.
        casts = nullcontext() if self.had_graph else uncached_casts()
        run = functools.partial(self.function, *args, **kwargs)
        with casts, call.watching():
            output = sources.run(run) if in_reach and not is_compiled else run()
        with unobserved():
            obstacle = call.seal(None, has_users_function=True)
            outputs = tensors_in(output)
            self.outside.note(passed, in_reach if is_compiled else sources.of(outputs), is_compiled)
            output = map_results(functools.partial(self._own_result, inputs), output)
            self.outputs = list(map(metadata_of, outputs))
            call.check.follow(_ONLY_OUTPUTS, (), outputs)
            call.check.sample(())
        if obstacle is None or obstacle.can_repeat:
            self.call = call
        if obstacle is not None and not obstacle.is_provisional:
            self._meet(obstacle)
        return output

    def _outside_of(
        self, call: Call, args: Sequence[object], kwargs: dict[str, object]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors that may need an edge: the callable's arguments, and others in its reach."""
        values, function = [*args, *kwargs.values()], self.function
        # Every library detaches its first input, but many pass the other inputs on unchanged.
        given = inputs_among(values)
        passed = [t for t in given[1:] if has_graph(t) or id(t) not in self.arguments]
        while type(function) is functools.partial:
            passed += inputs_among((*function.args, *function.keywords.values()))
            function = function.func
        known, record = set(map(id, (*given, *passed))), call.stored.record
        in_reach = filter(needs_an_edge, (*record.tensors(), *tensors_in(values)))
        others = [t for t in in_reach if id(t) not in known and id(t) not in self.arguments]
        return list(filter(needs_an_edge, passed)), others

    def _own_result(self, inputs: list[Tensor], tensor: Tensor) -> Tensor:
        """Return an alias of an output that is an input or needs a gradient already.

        A layer may return its position bias unchanged. The library would then empty the caller's
        tensor, or replace its ``grad_fn``.
        """
        is_input = any(tensor is each for each in inputs)
        if self.had_graph:
            return tensor.view_as(tensor) if is_input else tensor
        return tensor.detach() if is_input or is_differentiable(tensor) else tensor

    def _cut_off(self, run: functools.partial[object], inputs: list[Tensor]) -> object:
        output, leads_outside = self.outside.recompute(run, inputs)
        if leads_outside:
            announce(self.site, "a gradient may be lost or wrong", _OUT_OF_REACH)
        return output

    def _meet(self, obstacle: Obstacle) -> None:
        """Announce an obstacle. The library recomputes the call anyway: it has no graph to keep."""
        self.reason = obstacle.cause
        problem = "a write will be repeated" if self.call else "it is not rewound or checked"
        announce(self.site, problem, obstacle)

    def _recompute(
        self, run: Callable[[], object], inputs: list[Tensor], attempt: Attempt
    ) -> object:
        with unobserved():
            # A library may compress its inputs, which changes the outputs by the user's own choice.
            # So sample the inputs too, and let a difference in them excuse one in the outputs,
            # unless an input was overwritten in place.
            samples = attempt.evidence.samples
            if samples is not None and all(version_of(t) == then for t, then in self.versions):
                samples.take(of_arguments(inputs))
                samples.join()
        torch.clear_autocast_cache()  # A cached cast belongs to another graph.
        output = attempt.run(run)
        with unobserved():
            attempt.outputs = compared = []
            for tensor, then in zip(tensors_in(output), self.outputs, strict=False):
                # A tensor without values stands for an output that no gradient depends on.
                compared.append(tensor if tensor.requires_grad else torch.empty(0, device="meta"))
                if tensor.requires_grad and (now := metadata_of(tensor)) != then:
                    attempt.evidence.other_metadata = (
                        f"one of its outputs had {describe(then)} in the forward, but "
                        f"{describe(now)} when recomputed"
                    )
        return output


def inputs_among(values: Iterable[object]) -> list[Tensor]:
    """The tensors among these values, including those in tuples.

    Lists and other objects are left out, since they may have grown between the passes.
    """
    return [t for value in values if isinstance(value, (Tensor, tuple)) for t in tensors_in(value)]


def _if_holdable(value: object) -> object:
    """Drop a value that holds tensors, since the library may offload them or swap their data."""
    return None if isinstance(value, (Tensor, tuple, list, dict)) and tensors_in(value) else value


def announce(site: Site, problem: str, obstacle: Obstacle) -> None:
    if Options.of({}).on_keep == "raise":
        raise site.refusal(problem, obstacle)
    message = f"{site}: {problem}, because {obstacle.cause}. To avoid that, {obstacle.fix}."
    warn_once(site, obstacle.cause, message)
