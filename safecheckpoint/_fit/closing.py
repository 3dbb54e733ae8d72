"""What ``--fit``, ``--peak`` and ``--budget`` say about memory when the program has ended."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from .. import _memory, _report
from .._base.sizes import format_size
from .._memory import MemoryData, Part
from .._saved import budget
from .._saved.peak import PeakBudget
from .._tiles import LOGITS
from .._torch.compiler import never_compiled
from . import notice
from .forwards import FittedBlock

# The CPU's allocator and some libraries raise a plain RuntimeError.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "cannot allocate memory", "bad_alloc")
_NO_MODEL = (
    "safecheckpoint: --fit found no model, as no nn.Module with layers and weights was called with "
    "gradients on, outside torch.compile. Call safecheckpoint.apply(model, head=True) or "
    "safecheckpoint.checkpoint in the program."
)
_ADD_FIT = "add --fit, which checkpoints the model's blocks and never holds all of its logits"


class Asked(NamedTuple):
    """The options, as the user gave them."""

    fit: bool
    offload: bool = False
    peak: str | float | None = None
    budget: str | None = None
    report: bool = False


def count_weights_after_steps(report: _report.Report) -> RemovableHandle:
    """Measure memory after optimizer steps 1, 2, 4 and so on: at exit the models may be gone."""
    steps = itertools.count(1)

    @never_compiled
    def after_step(*_arguments: object) -> None:
        if not torch.compiler.is_compiling() and next(steps).bit_count() == 1:
            _report.measure_memory(report)

    return register_optimizer_step_post_hook(after_step)


def uncaught_error() -> BaseException | None:
    return getattr(sys, "last_value", None)


def is_out_of_memory(error: BaseException | None) -> bool:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        says_so = any(text in str(error).lower() for text in _OUT_OF_MEMORY)
        if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and says_so):
            return True
        error = error.__cause__ or error.__context__
    return False


@never_compiled
def meet_error(error: Exception) -> None:
    """A notebook goes on after an error, so what would be said at its end is said at once."""
    report = _report.scope.default
    if hasattr(sys, "ps1") and report is not None and is_out_of_memory(error):
        notice.say_news(is_complete=False)
        notice.say(list(_on_the_peak(report, Asked(True, FittedBlock.offloads), has_run_out=True)))


def lines(report: _report.Report, asked: Asked, error: BaseException | None) -> Iterator[str]:
    """``error`` is the one that has ended the program."""
    policy, is_over = budget.scope.default, False
    if asked.fit and not notice.has_found_a_model:
        yield _NO_MODEL
    if isinstance(policy, budget.Budget) and (asked.budget or asked.peak):
        memory = _report.measure_memory(report)
        peak, flag, limit = memory["peak_bytes"], f"--budget {asked.budget}", policy.limit
        if isinstance(policy, PeakBudget):
            flag, limit = f"--peak {asked.peak}", policy.peak_on(torch.device(memory["device"]))
            is_over = peak is not None and peak > limit
        if not _has_regions(report):
            why = _why_no_region(report, asked)
            yield f"safecheckpoint: warning: {flag} did nothing, as no region was ever made. {why}"
        sentences = [f"safecheckpoint: {flag} is {limit:,} bytes."]
        if peak is not None:
            sentences.append(f"The peak was {format_size(peak)}{', which is over that' * is_over}.")
        yield " ".join([*sentences, _saved(report)])
    if (has_run_out := is_out_of_memory(error)) or is_over:
        yield from _on_the_peak(report, asked, has_run_out)


def _on_the_peak(report: _report.Report, asked: Asked, has_run_out: bool) -> Iterator[str]:
    memory = _report.measure_memory(report)
    phase = _report.current_phase(report) if has_run_out else _memory.phase_of(memory)
    if has_run_out:
        when = "" if phase is None else f" {phase.value}"
        yield f"safecheckpoint: the program ran out of memory{when}."
    # With --report and regions, the report has just shown this table.
    if not (asked.report and _has_regions(report)):
        yield from _memory.table(memory)
    advice = _memory.advice(memory, _cures_at_hand(report, asked, memory), phase)
    yield _report.printable(f"What to try next: {advice}.")


def _cures_at_hand(report: _report.Report, asked: Asked, memory: MemoryData) -> dict[Part, str]:
    cures = {}
    if not asked.fit:
        cures[Part.LOGITS] = _ADD_FIT
        if not _has_regions(report):  # The activations are then among the rest.
            cures[Part.REST] = _ADD_FIT
    elif memory["device"] != "cpu" and not asked.offload:
        cures[Part.REGION_INPUTS] = "add --offload, which moves the regions' inputs to the host"
    for row in reversed(report.rows):
        if row["engine"] == LOGITS.real and " needed it" in (reason := row["reason"] or ""):
            cures[Part.LOGITS] = f"write the loss so that it can run in tiles: {reason}"
        for cause in row["kept_because"]:
            if cause != _report.WITHIN_BUDGET and not (asked.budget or asked.peak):
                cures[Part.KEPT_ACTIVATIONS] = f"change {row['name']}, which is kept as {cause}"
    return cures


def _has_regions(report: _report.Report) -> bool:
    return any(row["engine"] == _report.OURS for row in report.rows)


def _why_no_region(report: _report.Report, asked: Asked) -> str:
    if any(row["engine"] != _report.LEFT_ALONE for row in report.rows) and not asked.fit:
        return "The compiler or a library ran the checkpointed calls: see --report."
    only = "It only chooses what checkpointed calls keep."
    return only if asked.fit else f"{only} Add --fit, or switch checkpointing on."


def _saved(report: _report.Report) -> str:
    spared = _report.count_spared(report)
    needed = spared + sum(row["recomputed"] for row in report.rows)
    return f"It saved {spared / max(needed, 1):.0%} of the recomputes, {spared:,} of {needed:,}."
