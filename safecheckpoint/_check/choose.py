"""Do the forward and the recompute agree? This is the net under every cause that nobody listed.

Differentiable tensors are compared by a sample of their values. The others cannot be: an LSTM's
workspace and other scratch differ by right. But a mask or noise that differs also changes what is
computed from it, so each needs a *witness*: a compared tensor further on. Where none follows, the
recompute runs to the end and the outputs are the witness.

That choice is read off the graph, never off values. So it needs no synchronisation, and every
rank of a distributed job stops at the same operator.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._base.elements import Found, sample_of
from .._base.errors import USE_EXECUTOR, CheckpointError, Site
from .._base.tensors import is_capturing, tensors_in
from .._saved.slot import Slot, describe
from .._torch.devices import autocast_devices
from .._torch.engine import sequence_number
from .._torch.modes import bare_kernels
from .samples import TF32_TOLERANCE, TOLERANCE, Samples, digest

if TYPE_CHECKING:
    from .trace import Trace

_UNSEEN_STATE = (
    "it reads something that changed after the forward and that is not rewound, such as a global, "
    "a thread-local, a tensor written through .data, a hook that was added or removed, or a random "
    "generator out of its reach"
)
_PASS_IT = "pass that value as an argument, or leave it unchanged until the backward has run"


def differentiable_outputs(output: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(output) if tensor.requires_grad]


class Check:
    """What one region's forward left for the comparison."""

    __slots__ = (
        "compared", "compares_values", "early", "level", "needs_outputs", "outputs", "piece_of",
        "saved", "site", "tolerance", "trace",
    )  # fmt: skip

    def __init__(self, site: Site, level: str, trace: Trace | None) -> None:
        self.site, self.level, self.trace = site, level, trace
        self.piece_of = digest if level == "exact" else sample_of
        self.compares_values = level in ("default", "exact") and not is_capturing()
        self.compared: tuple[int, ...] = ()
        # The samples of tensors that were released as soon as they were saved.
        self.early: dict[int, Found] = {}
        self.saved: Samples | None = None
        self.outputs: Samples | None = None
        self.needs_outputs = True
        self.tolerance = _autocast_tolerance()

    def plan(self, slots: list[Slot], outputs: list[Tensor], first_node: int) -> None:
        """At the forward's exit, while its graph is in hand: choose what to compare."""
        compared: list[Slot] = []
        opaque: list[Slot] = []
        for slot in slots:
            if slot.anchor is None:
                (opaque if slot.producer is None else compared).append(slot)
        # RReLU fills its noise after saving it, so stopping at that operator leaves garbage.
        last_node = slots[-1].saver
        self.needs_outputs = any(slot.saver == last_node for slot in opaque)
        if not self.compares_values:
            return
        if opaque:
            # Compiled code saves nothing differentiable, but its dtypes still tell its precision.
            dtypes = {slot.metadata[0] for slot in opaque}
            self.tolerance = max(self.tolerance, *(TOLERANCE.get(dtype, 0.0) for dtype in dtypes))
            producers = {slot.producer for slot in compared}
            exposed = _nodes_after(producers, outputs, first_node)
            self.needs_outputs |= any(slot.saver in exposed for slot in opaque)
            # Results that leave by a side door have no witness at all.
            newest = max((p for p in producers if p is not None), default=-1)
            compared += [s for s in opaque if s.saver > newest and s.saver not in exposed]
        self.needs_outputs |= self.level == "exact"
        self.compared = tuple([slot.index for slot in compared])
        self.sample_outputs(outputs)

    def sample_outputs(self, outputs: list[Tensor]) -> None:
        if self.compares_values:
            self.outputs = self._of_outputs(outputs)

    def _of_outputs(self, outputs: list[Tensor]) -> Samples:
        return Samples(dict(enumerate(map(self.piece_of, outputs))))

    def sample_early(self, slot: Slot) -> None:
        """For a tensor that is released as soon as it is saved."""
        if self.compares_values and slot.anchor is None and slot.producer is not None:
            piece = None if slot.tensor is None else self.piece_of(slot.tensor)
            if isinstance(piece, Tensor):  # a view would keep the whole tensor alive
                with bare_kernels():
                    piece = piece.clone()
            self.early[slot.index] = piece

    def sample(self, slots: list[Slot]) -> None:
        """Just before the tensors are released."""
        if not self.compares_values:
            return
        pieces, compared, early = {}, set(self.compared), self.early
        for slot in slots:
            # One that was changed in place is an error only if the backward asks for it.
            if slot.index in compared and slot.current_version() == slot.version:
                if slot.tensor is not None:
                    pieces[slot.index] = self.piece_of(slot.tensor)
                elif slot.index in early:
                    pieces[slot.index] = early[slot.index]
        early.clear()
        self.compared, self.saved = tuple(pieces), Samples(pieces)

    def verdict(self, tensors: dict[int, Tensor], outputs: Any, causes: list[str]) -> Verdict:
        """Sample the recompute. ``outputs`` is None if it stopped early."""
        verdict = Verdict(self, causes)
        if self.compares_values and not is_capturing():
            if self.saved is not None:
                again = {i: self.piece_of(tensors[i]) for i in self.compared if i in tensors}
                verdict.add("saved tensor", self.saved, Samples(again))
            if self.outputs is not None and outputs is not None:
                verdict.add("output", self.outputs, self._of_outputs(outputs))
        return verdict

    def count_error(self, then: int, now: int, causes: list[str]) -> CheckpointError:
        problem = (
            f"the forward saved {then} tensors for the backward, and the recompute saved {now}"
        )
        return self.error(problem, causes, other_path=True)

    def metadata_error(self, slot: Slot, now: Any, causes: list[str]) -> CheckpointError:
        then, again = describe(slot.metadata), describe(now)
        problem = (
            f"saved tensor {slot.index} had {then} in the forward, but {again} when recomputed"
        )
        return self.error(problem, causes, other_path=True)

    def error(self, problem: str, causes: list[str], other_path: bool = False) -> CheckpointError:
        fix = "make that change after the backward" if causes else _PASS_IT
        if other_path and not causes:
            fix += f". If the passes differ by design (TorchScript, varying shapes), {USE_EXECUTOR}"
        if self.trace is None:
            details = "checkpoint(..., debug=True) shows the first operator at which they part."
        else:
            details = self.trace.explain(self.tolerance)
        return self.site.error(problem, "; ".join(causes) or _UNSEEN_STATE, fix, details)


class Verdict:
    """The samples of both passes. On an accelerator they wait for the end of the backward."""

    __slots__ = ("causes", "check", "is_on_cpu", "pairs", "samples")

    def __init__(self, check: Check, causes: list[str]) -> None:
        self.check, self.causes, self.is_on_cpu = check, causes, True
        self.pairs: list[tuple[str, Samples, Samples]] = []
        self.samples: list[Samples] = []

    def add(self, what: str, then: Samples, now: Samples) -> None:
        self.pairs.append((what, then, now))
        self.samples += then, now
        self.is_on_cpu &= not (then.batches or now.batches)

    def enforce(self) -> None:
        for what, then, now in self.pairs:
            if then.pieces == now.pieces:
                continue
            # With a known cause in hand, no difference is put down to rounding.
            tolerance = 0.0
            if not self.causes:
                tolerance = max(self.check.tolerance, *(s.tolerance() for s in self.samples))
                if not self.is_on_cpu and tolerance == TOLERANCE[torch.float32]:
                    tolerance = TF32_TOLERANCE
            if difference := then.first_difference(now, tolerance):
                raise self.check.error(
                    f"the recompute gave other values than the forward for {what} "
                    f"{difference.key} ({difference.description})",
                    self.causes,
                )


def _autocast_tolerance() -> float:
    tolerance = 0.0
    for device in autocast_devices():
        if torch.is_autocast_enabled(device):
            tolerance = max(tolerance, TOLERANCE[torch.get_autocast_dtype(device)])
    return tolerance


def _nodes_after(witnesses: set[int | None], outputs: list[Tensor], first_node: int) -> set[int]:
    """The region's nodes that lead to an output without passing through a witness."""
    exposed: set[int] = set()
    stack: list[Any] = [tensor.grad_fn for tensor in outputs]
    while stack:
        node = stack.pop()
        if node is None:
            continue
        number = sequence_number(node)
        if number >= first_node and number not in exposed and number not in witnesses:
            exposed.add(number)
            stack += [edge[0] for edge in node.next_functions]
    return exposed
