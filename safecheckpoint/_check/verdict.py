"""The comparison of one recompute with its forward, and what the user is told about it.

A difference need not be a fault. Kernels leave rows unwritten, and atomic operations add numbers
and place rows in any order. So where saved tensors differ, the outputs decide.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from .._base.deferred import check_at_end
from .._base.errors import CheckpointError, warn_once
from .._base.samples import CHECKSUM, NUMBERS_END, TOLERANCE, Difference, Samples, move_to_cpu
from .check import Check, is_argument, is_output, is_saved
from .messages import Clues, mismatch_error


class Finding(enum.IntEnum):
    """How two passes compare, from the best to the worst."""

    SAME = enum.auto()
    SCRATCH = enum.auto()  # Only what may be a workspace differs, which is no fault.
    SLIGHT = enum.auto()  # The passes differ within rounding, or only in unsampled elements.
    LOSSY_HOOKS = enum.auto()  # The hooks around the call gave back other arguments than they got.
    SAME_OUTPUTS = enum.auto()  # Saved tensors differ, and the outputs that they lead to do not.
    UNDECIDED = enum.auto()  # Saved tensors differ in part, and no output can speak for them.
    DIFFERENT = enum.auto()


@dataclass(eq=False)
class Evidence:
    """What one recompute has shown. The engine fills it in."""

    samples: Samples | None  # None if no values are compared
    has_outputs: bool = False  # whether it ran to the end
    needs_outputs: bool = False  # whether it used something that only the outputs can show
    other_metadata: str | None = None  # describes a tensor that came out in another shape or dtype
    other_operators: bool = False  # whether a saved tensor came from another kind of graph node


@dataclass(eq=False)
class Verdict:
    check: Check
    evidence: Evidence
    clues: Clues
    # ``judge`` fills in the rest.
    finding: Finding = Finding.DIFFERENT
    # The differences that led to the finding.
    differences: dict[int, Difference] = field(default_factory=dict)

    @property
    def samples(self) -> Sequence[Samples]:
        then, now = self.check.samples, self.evidence.samples
        return () if then is None or now is None else (then, now)

    @property
    def would_wait(self) -> bool:
        """Whether judging it now would make the CPU wait for an accelerator."""
        return not self.evidence.other_metadata and any(each.batches for each in self.samples)

    @property
    def outputs_could_decide(self) -> bool:
        is_open = not (self.evidence.has_outputs or self._is_damning())
        return is_open and self.check.values_count and self.finding >= Finding.UNDECIDED

    def _is_damning(self) -> bool:
        """Whether a difference is a fault whatever the outputs are.

        TorchScript saves other tensors when it runs again, and still returns the same.
        """
        evidence = self.evidence
        return bool(self.clues.causes or evidence.other_metadata or evidence.other_operators)

    def judge(self) -> None:
        if self.evidence.other_metadata:
            self.finding = Finding.DIFFERENT
            return
        if self.would_wait:
            move_to_cpu(self.samples)
        self.differences = self._differences(0.0) if self.samples else {}
        marks = self.samples[0].unequal(self.samples[1]) if self.samples else set()
        if not self.differences and max(marks, default=0) < CHECKSUM - NUMBERS_END:
            self.finding = Finding.SCRATCH if max(marks, default=0) > NUMBERS_END else Finding.SAME
        elif self.clues.causes and self._repeats_exactly():
            self.finding = Finding.DIFFERENT  # A known change is no rounding, however small.
        elif any(map(is_argument, self.differences)):
            self.finding = Finding.LOSSY_HOOKS
        elif beyond_rounding := self._differences(self._tolerance()):
            self.differences = beyond_rounding
            self.finding = self._weigh()
        else:
            self.finding = Finding.SLIGHT

    def _repeats_exactly(self) -> bool:
        """Whether the kernels are to give the same bits each time."""
        return not self.samples[0].is_from_accelerator or _asks_for_determinism()

    def _differences(self, tolerance: float) -> dict[int, Difference]:
        then, now = self.samples
        found = then.differences(now, tolerance)
        # The backward reads only saved tensors. If all of those were compared and agree, it does
        # not matter what the function did after its last save.
        outputs_count = self.check.needs_outputs or self.evidence.needs_outputs
        return found if outputs_count or not all(map(is_output, found)) else {}

    def _tolerance(self) -> float:
        return self.samples[0].tolerance(at_least=self.check.tolerance)

    def _weigh(self) -> Finding:
        """The finding, given that some samples differ beyond rounding."""
        if self._is_damning() or any(map(is_output, self.differences)):
            return Finding.DIFFERENT
        unspoken = set(filter(is_saved, self.samples[1].on_cpu))
        if self.evidence.has_outputs:
            unspoken &= self.check.choice.aside
        if unspoken.isdisjoint(self.differences):
            return Finding.SAME_OUTPUTS
        # A real difference has spread to most elements by the last save; unwritten rows have not.
        last = self.differences.get(max(unspoken))
        return Finding.DIFFERENT if last and last.is_widespread else Finding.UNDECIDED

    def enforce(self) -> None:
        """Raise or warn as the finding requires, and note what later calls must do about it."""
        check, finding = self.check, self.finding
        if finding is Finding.SAME:
            return
        if finding is Finding.DIFFERENT and (check.values_count or self.evidence.other_metadata):
            if check.options.on_mismatch == "raise":
                raise self._error()
            warn_once(check.site, "mismatch", f"{self._error()}\nIts gradients may be wrong.")
            return
        if not check.values_count or finding is Finding.SCRATCH:
            return
        if finding in (Finding.SAME_OUTPUTS, Finding.UNDECIDED):
            check.memory.runs_to_end = True
            warn_once(check.site, "saved tensors", self._on_saved_tensors())
        elif finding is Finding.LOSSY_HOOKS:
            message = (
                f"{check.site}, is recomputed from other values than its forward had, because the "
                "saved-tensor hooks around it lose precision, or its library does. Its recompute "
                "cannot be checked."
            )
            warn_once(check.site, "lossy hooks", message)
        elif check.expects_rounding and self._tolerance() <= TOLERANCE[torch.float32]:
            return
        elif self._repeats_exactly() or self.clues.causes or self.clues.not_rewound:
            size = "That is as small as rounding" if self.differences else "No sample shows it"
            message = (
                f"{check.site}: {self._problem()}. {size}, but most kernels repeat their results "
                "exactly. If something that it reads has changed, its gradients may be wrong."
                f"{self.clues.aside()}"
            )
            warn_once(check.site, "rounding", message)

    def enforce_after_backward(self) -> None:
        def judge_and_enforce() -> None:
            self.judge()
            self.enforce()

        check_at_end(self.samples, judge_and_enforce)

    def _on_saved_tensors(self) -> str:
        if self.finding is Finding.SAME_OUTPUTS:
            outputs = "but its outputs are the same, as far as samples show"
        else:
            outputs = "and no output was at hand to show whether that matters"
        return (
            f"{self.check.site}: {self._problem()}, {outputs}. That does no harm if a kernel "
            "leaves rows unwritten or places them in any order. Otherwise its gradients may be "
            f"wrong.{self.clues.aside()} Unless it communicates, its recomputes will run to the "
            "end so that the outputs can decide, and forward hooks will then run twice."
        )

    def _error(self) -> CheckpointError:
        evidence = self.evidence
        same_path = not (evidence.other_metadata or evidence.other_operators)
        can_go_on = self.check.options.on_mismatch == "raise" and not evidence.other_metadata
        return mismatch_error(self.check, self._problem(), self.clues, same_path, can_go_on)

    def _problem(self) -> str:
        if self.evidence.other_metadata:
            return self.evidence.other_metadata
        if not self.differences:
            return "the recompute gave other values than the forward in a few elements"
        key = min(self.differences, key=lambda key: (key < 0, abs(key)))
        what = f"output {-1 - key}" if is_output(key) else f"saved tensor {key}"
        return (
            f"the recompute gave other values than the forward for {what} "
            f"({self.differences[key].description})"
        )


def _asks_for_determinism() -> bool:
    is_enabled = torch.are_deterministic_algorithms_enabled()
    return is_enabled and not torch.is_deterministic_algorithms_warn_only_enabled()
