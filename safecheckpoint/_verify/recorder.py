"""Watch one run: send its checkpointed calls the chosen way, count its steps, observe after each.

A *step* ends when an optimizer steps after a backward. In a program with no optimizer, each
backward is a step. The state is also observed after the very first backward, because a fault is
easiest to read before clipping and an update have spread it over the whole model.
"""

from __future__ import annotations

import functools
import platform
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import __version__
from .._audit import ledger
from .._patch import auditing, divert
from .._patch.edits import assign
from .._patch.imports import when_imported
from .._report import Report
from .._route import Engine
from .._tiles.differentiate import is_differentiating_a_tile
from .._torch.compiler import is_tracing, never_compiled
from .._torch.devices import accelerator_type
from .._torch.engine import ENGINE_ENTRY, current_backward_id, engine_call_facts, graph_dtypes
from .._torch.watching import (
    INDUCTOR_CONFIG,
    deterministic_kernels,
    direct_backwards_through,
    make_inductor_deterministic,
)
from .observer import Observer
from .records import Observation, Recording, Way

_ENGINES = {Way.PLAIN: Engine.PLAIN, Way.TORCH: Engine.ORIGINAL, Way.ALONE: Engine.ORIGINAL}
# This many backward calls count as a step even if no optimizer steps, so that every run ends.
_LONGEST_ACCUMULATION = 256


class Recorder:
    """Fills in a ``Recording``, and calls ``on_observed`` after each observation."""

    def __init__(self, observer: Observer, on_observed: Callable[[], None] = lambda: None) -> None:
        self.recording = Recording(environment=_environment())
        self.steps = 0
        self._observer, self._on_observed = observer, on_observed
        self._report = Report()
        self._backwards = 0  # since the last step
        self._stepped_in_backward = self._is_audited = False
        # The threads that are in a backward. backward() passes through both wrappers that
        # ``watching`` installs, and must count only once.
        self._in_backward: set[int] = set()

    @contextmanager
    def watching(self, way: Way, is_strict: bool) -> Iterator[None]:
        """Record what the process does inside the block. See ``deterministic_kernels``."""
        routed = divert(_ENGINES.get(way), has_tiles=way is Way.FIT)
        with routed, self._report, deterministic_kernels(is_strict), ExitStack() as undo:
            if is_strict:
                ask = functools.partial(make_inductor_deterministic, undo)
                when_imported(undo, INDUCTOR_CONFIG, ask)
            # The audit finds the faulty call, and so the library whose checkpoint is to blame.
            if way is Way.TORCH:
                undo.enter_context(auditing())
                self._is_audited = True
                undo.callback(setattr, self, "_is_audited", False)
            # Copies and unpickled objects are made without __init__.
            for owner in (nn.Module, Optimizer):
                for method in ("__init__", "__setstate__"):
                    assign(undo, owner, method, self._noting(getattr(owner, method)))
            engine = getattr(torch.autograd, ENGINE_ENTRY)
            assign(undo, torch.autograd, ENGINE_ENTRY, self._counting(engine))
            undo.enter_context(direct_backwards_through(self._counting))
            undo.enter_context(register_optimizer_step_post_hook(self._after_optimizer_step))
            yield

    def finish(self, results: dict[str, Tensor]) -> None:
        """Observe what has happened since the last step, if anything has."""
        if self._backwards or results:
            self._observe("the end", False, results)
        self.recording.rows = self._report.rows

    def _noting(self, method: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(method)
        def noted(made: nn.Module | Optimizer, /, *args: object, **kwargs: object) -> None:
            method(made, *args, **kwargs)
            if not torch.compiler.is_compiling():
                self._observer.note(made)

        return noted

    def _counting(self, engine: Callable[..., object]) -> Callable[..., object]:
        @never_compiled
        def counted(*args: object, **kwargs: object) -> object:
            if is_tracing() or is_differentiating_a_tile():
                return engine(*args, **kwargs)
            if current_backward_id() != -1:
                self.recording.nested_backward = True
                return engine(*args, **kwargs)
            if (thread := threading.get_ident()) in self._in_backward:
                return engine(*args, **kwargs)
            roots, creates_graph = engine_call_facts(*args, **kwargs)
            if not self.recording.ran_backward:
                self.recording.coarsest_eps = _coarsest_eps(graph_dtypes(roots))
            try:
                self._in_backward.add(thread)
                returned = engine(*args, **kwargs)
            finally:
                self._in_backward.discard(thread)
            self._after_backward(returned, creates_graph)
            return returned

        return counted

    def _after_backward(self, returned: object, creates_graph: bool) -> None:
        self._backwards += 1
        is_first, self.recording.ran_backward = not self.recording.ran_backward, True
        results = {
            f"result {index} of autograd.grad": gradient
            for index, gradient in enumerate(returned if isinstance(returned, tuple) else ())
            if gradient is not None
        }
        # A backward that creates a graph is a part of the forward of a later one.
        is_step = not creates_graph and not self._observer.has_optimizer()
        if is_step or self._stepped_in_backward or self._backwards >= _LONGEST_ACCUMULATION:
            self._end_step(results)
        elif is_first:
            self._observe("the first backward", False, results)

    @never_compiled
    def _after_optimizer_step(self, optimizer: Optimizer, *_: object) -> None:
        # After an overflow GradScaler skips the step. It still calls a fused optimizer, which skips
        # the update itself if ``found_inf`` is set.
        if getattr(optimizer, "found_inf", None):
            return
        # A step inside a backward comes from a gradient hook, with one optimizer for each
        # parameter.
        if current_backward_id() != -1:
            self._stepped_in_backward = True
        elif self._backwards:
            # With no backward since the last step, the call would come from a second optimizer or
            # from a wrapper around the first, and would not be a new step.
            self._end_step({})

    def _end_step(self, results: dict[str, Tensor]) -> None:
        self.steps, self._backwards, self._stepped_in_backward = self.steps + 1, 0, False
        self._observe(f"step {self.steps}", True, results)

    def _observe(self, moment: str, is_step: bool, results: dict[str, Tensor]) -> None:
        recording = self.recording
        recording.observations.append(Observation(moment, is_step, self._observer.read(results)))
        recording.rows, recording.unreadable = self._report.rows, self._observer.unreadable
        sites = ledger.sites_at_fault() if self._is_audited else []
        recording.at_fault = [
            r for r in recording.rows if (r["file"], r["line"], r["name"]) in sites
        ]
        self._on_observed()


def _coarsest_eps(dtypes: set[torch.dtype]) -> float:
    return max((torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point), default=0.0)


def _environment() -> str:
    return (
        f"safecheckpoint {__version__}, torch {torch.__version__}, Python "
        f"{platform.python_version()}, {platform.system()}, accelerator: {accelerator_type()}"
    )
