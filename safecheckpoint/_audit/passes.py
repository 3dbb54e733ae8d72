"""One checkpointed call under audit: what its forward did, against what each recompute does.

Nothing here may change or stop the program. So it only reads, and a read that fails is a note.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from .._base.errors import Site
from .._base.samples import Samples, autocast_tolerance
from .._base.tensors import is_capturing, tensors_in
from .._torch.compiler import never_compiled
from .._torch.devices import accelerator_type
from .._torch.engine import backward_retains_graph, current_backward_id
from .._torch.modes import unobserved
from .ledger import Finding, Moment, ledger
from .places import Places
from .readings import Reading, stored_without_graph, updated_twice


class _Pass:
    """What is known of one run of the function."""

    after: Reading

    def __init__(self, places: Places) -> None:
        self.before = Reading(places)
        self.samples = Samples(is_exact=False)
        # By the samples' keys: a saved tensor's is its position, and the n-th output's is -1 - n.
        self.shapes: dict[int, object] = {}
        self.saves = 0
        # The constants that were saved after the last differentiable tensor. A difference in an
        # earlier one shows in that tensor, unless it is in a kernel's scratch, and does no harm.
        self.trailing: list[tuple[int, Tensor]] = []

    def sample(self, tensors: Sequence[tuple[int, Tensor]]) -> None:
        self.shapes.update((key, tensor.shape) for key, tensor in tensors if not tensor.is_nested)
        self.samples.take((key, tensor.detach()) for key, tensor in tensors)
        self.samples.join()

    def end(self, places: Places) -> None:
        self.after, trailing, self.trailing = Reading(places), self.trailing, []
        self.sample([(key, t) for key, t in trailing if id(t) not in self.after.tensors])


class Passes:
    """Call ``begin`` and ``end`` around the forward, and around each recompute."""

    def __init__(
        self, site: Site, function: object, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> None:
        self.site = site
        self._tolerance = autocast_tolerance(accelerator_type())
        self._forward: _Pass | None = None
        # The passes that are running. A function that differentiates its own results is recomputed
        # inside its forward; that run is not audited, and stands here as None.
        self._running: list[_Pass | None] = []
        self._has_graph: list[bool] = []  # for each tensor in a Function's result
        self._places: Places | None = None  # None if the call cannot be audited
        with self._reading():
            self._places = Places(function, args, kwargs)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with unobserved():
                yield
        except Exception as error:
            self._places = None
            ledger.note(self.site, f"was not audited, as reading its state raised {error!r}")

    @never_compiled
    def begin(self) -> None:
        if is_capturing():
            self._places = None
            ledger.note(self.site, "was not audited while a CUDA graph was being captured")
        self._running.append(None)
        if self._places is not None and len(self._running) == 1:
            with self._reading():
                self._running[0] = _Pass(self._places)

    @never_compiled
    def save(self, tensor: Tensor) -> None:
        """The running pass saves this tensor for the backward."""
        if (running := self._running[-1]) is None:
            return
        key, running.saves = running.saves, running.saves + 1
        with self._reading():
            if tensor.requires_grad:
                running.sample([(key, tensor)])
                if tensor.grad_fn is not None:
                    running.trailing = []
            elif not _is_scratch(tensor):
                running.trailing.append((key, tensor))

    @never_compiled
    def end(self, output: object = None) -> None:
        """``output`` is given where the library keeps no saved tensors to compare."""
        if (running := self._running.pop()) is None or (places := self._places) is None:
            return
        with self._reading():
            is_forward, outputs = self._forward is None, list(enumerate(tensors_in(output)))
            if len(outputs) == len(self._has_graph):
                for number in (n for n, t in outputs if t.requires_grad and not self._has_graph[n]):
                    self._note_no_graph(f"returns output {number}")
            running.sample([(-1 - n, t) for n, t in outputs if is_forward or t.requires_grad])
            running.end(places)
            if self._forward is None:
                self._forward = running
                return
            both = self._forward, running
            needed = [s for p in both for s in (p.samples, p.before.samples, p.after.samples)]
            judge = functools.partial(self._judge, places, *both, ledger.now())
            ledger.count_recompute(needed, judge)
            if current_backward_id() != -1 and not backward_retains_graph() and output is not None:
                self._places = self._forward = None  # A Function's node outlives its backward.

    def _note_no_graph(self, action: str) -> None:
        text = f"{action} without a graph. If the loss uses it, that gradient is lost"
        ledger.note(self.site, text)

    def check_result(self, result: object) -> None:
        """A Function's result has no graph if no argument needs a gradient, whatever it uses."""
        with self._reading():
            tensors = tensors_in(result)
            self._has_graph = [tensor.requires_grad for tensor in tensors]
            if self._places is None or not torch.is_grad_enabled():
                return
            if name := self._places.hooked():
                self._note_no_graph(f"gives a forward hook of {name} its tensor")
            if any(self._has_graph) or not any(t.is_floating_point() for t in tensors):
                return
            if name := self._places.surely_trained():
                ledger.add(self.site, Finding.LOST_GRADIENT, name, ledger.now())

    def _judge(self, places: Places, forward: _Pass, recompute: _Pass, moment: Moment) -> None:
        with self._reading():
            readings = (forward.before, forward.after), (recompute.before, recompute.after)
            for name in updated_twice(places, *readings):
                ledger.add(self.site, Finding.UPDATED_TWICE, name, moment)
            for name in stored_without_graph(places, *readings):
                self._note_no_graph(f"sets {name}")
            if difference := self._first_difference(forward, recompute):
                ledger.add(self.site, Finding.OTHER_VALUES, difference[0], moment, difference[1])

    def _first_difference(self, forward: _Pass, recompute: _Pass) -> tuple[str, str] | None:
        tolerance = forward.samples.tolerance(at_least=self._tolerance)
        differences = forward.samples.differences(recompute.samples, tolerance)
        for key, now in recompute.shapes.items():
            what = f"output {-1 - key}" if key < 0 else f"saved tensor {key}"
            if (then := forward.shapes.get(key, now)) != now:
                return what, f"its shape was {then} and is now {now}"
            if key in differences:
                return what, differences[key].description
        return None


def _is_scratch(tensor: Tensor) -> bool:
    """A recurrent layer's workspace and attention's seeds are left unwritten in part."""
    return tensor.dtype is torch.uint8 or (not tensor.is_floating_point() and tensor.numel() <= 2)
