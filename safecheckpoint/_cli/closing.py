"""What ``--fit``, ``--peak`` and ``--budget`` say about memory when the program has ended."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from .. import _memory, _report
from .._apply import fit
from .._base.sizes import format_size
from .._saved import budget
from .._saved.peak import PeakBudget
from .._tiles import LOGITS
from .._torch.compiler import never_compiled
from .run import Settings

# The CPU's allocator and some libraries raise a plain RuntimeError.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "cannot allocate memory", "bad_alloc")
_NO_MODEL = (
    "safecheckpoint: --fit found no model, as no nn.Module with layers and weights was called with "
    "gradients on, outside torch.compile. Call safecheckpoint.apply(model, head=True) or "
    "safecheckpoint.checkpoint in the program."
)


def count_weights_after_steps(report: _report.Report) -> RemovableHandle:
    """By the end the models may be gone, and without regions nothing else would count them."""
    steps = itertools.count(1)

    @never_compiled
    def after_step(*_arguments: object) -> None:
        if not torch.compiler.is_compiling() and next(steps).bit_count() == 1:
            _report.measure_memory(report)

    return register_optimizer_step_post_hook(after_step)


def ran_out_of_memory() -> bool:
    """Whether that is what ended the program. Python keeps an uncaught error in ``last_value``."""
    error: BaseException | None = getattr(sys, "last_value", None)
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        says_so = any(text in str(error).lower() for text in _OUT_OF_MEMORY)
        if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and says_so):
            return True
        error = error.__cause__ or error.__context__
    return False


def closing_lines(report: _report.Report, settings: Settings) -> Iterator[str]:
    policy, memory = budget.scope.default, _report.measure_memory(report)
    peak, is_over = memory["peak_bytes"], False
    has_regions = any(row["engine"] == _report.OURS for row in report.rows)
    if settings.fit and not fit.has_found_a_model():
        yield _NO_MODEL
    if fit.has_found_a_head():
        yield from _on_the_head(report)
    if isinstance(policy, budget.Budget):
        flag, limit = f"--budget {settings.budget}", policy.limit
        if isinstance(policy, PeakBudget):
            flag, limit = f"--peak {settings.peak}", policy.peak_on(torch.device(memory["device"]))
            is_over = peak is not None and peak > limit
        if not has_regions:
            why = _why_no_region(report, settings)
            yield f"safecheckpoint: warning: {flag} did nothing, as no region was ever made. {why}"
        sentences = [f"safecheckpoint: {flag} is {limit:,} bytes."]
        if peak is not None:
            sentences.append(f"The peak was {format_size(peak)}{', which is over that' * is_over}.")
        yield " ".join([*sentences, _saved(report)])
    if ran_out_of_memory():
        yield "safecheckpoint: the program ran out of memory."
    elif not is_over:
        return
    if not (settings.report and has_regions):  # Else the report has just shown it.
        yield from _memory.table(memory)
    yield f"What to try next: {_memory.advice(memory, bool(settings.fit))}."


def _on_the_head(report: _report.Report) -> Iterator[str]:
    """The first line has said that the logits are deferred, which may not have come true."""
    reasons = [row["reason"] for row in report.rows if row["engine"] == LOGITS.real]
    if not reasons and not any(row["engine"] == LOGITS.tiled for row in report.rows):
        reasons = ["the output layer was not called in training, or only in compiled code"]
    for reason in reasons[:1]:
        yield _report.printable(
            f"safecheckpoint: --fit could not always defer the logits: {reason}."
        )


def _why_no_region(report: _report.Report, settings: Settings) -> str:
    if any(row["engine"] != _report.LEFT_ALONE for row in report.rows) and not settings.fit:
        return "The compiler or a library ran the checkpointed calls: see --report."
    only = "It only chooses what checkpointed calls keep."
    return only if settings.fit else f"{only} Add --fit, or switch checkpointing on."


def _saved(report: _report.Report) -> str:
    spared = _report.count_spared(report)
    needed = spared + sum(row["recomputed"] for row in report.rows)
    return f"It saved {spared / max(needed, 1):.0%} of the recomputes, {spared:,} of {needed:,}."
