"""Make runs until their differences are confirmed, and compare them process by process.

If the other runs match the reference run bit for bit, nothing is repeated. Otherwise the reference
run is repeated before a checkpoint is blamed: the program itself may not give the same result
twice. Two runs can also agree by chance, so a run that still differs is repeated as well.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from . import no_verdict
from .compare import Comparison, compare, compare_repeat
from .records import Kind, Recording, Run, Way
from .verification import Verification

# Matches the message of a failed run's error, and not its source lines or the program's output.
_REFUSED_KERNEL = re.compile(r"Error: .*[Dd]eterministic")
# A relative difference below this could be a kernel's noise, so it must show in more runs.
_SLIGHT = 0.05
_RUNS_FOR_SLIGHT = 4


@dataclass(frozen=True, slots=True)
class Subject:
    """What is being verified."""

    # Runs the program or step once from the same state. It takes the way and ``is_strict``.
    start: Callable[[Way, bool], Run]
    # How messages refer to it: "program" or "step".
    noun: str
    # How the user switches to safecheckpoint, worded to follow "What to do:".
    cure: str
    # How the user verifies more steps, also worded to follow "What to do:".
    longer: str
    # Whether an operator that has no deterministic kernel raises.
    is_strict: bool = True

    def run(self, way: Way) -> Run:
        run = self.start(way, self.is_strict)
        if self.is_strict and _REFUSED_KERNEL.search(run.error or ""):
            raise _KernelRefused
        return run


class _KernelRefused(Exception):
    """A run has failed for want of a deterministic kernel."""


def strictly_if_possible(
    decide: Callable[[Subject], Verification], subject: Subject
) -> Verification:
    """Call ``decide`` with strict determinism, and again without it if an operator refuses.

    Strict comes first, because ``warn_only`` leaves attention's backward nondeterministic on CUDA.
    """
    try:
        return decide(subject)
    except _KernelRefused:
        verification = decide(replace(subject, is_strict=False))
    note = "an operator has no deterministic kernel, so all were allowed to run without one."
    return replace(verification, notes=[*verification.notes, note])


def repeat(subject: Subject, runs: dict[Way, list[Run]]) -> Verification | None:
    """Add to ``runs`` until each difference is confirmed or gone, or there is no verdict.

    The first way in ``runs`` is the reference with which the others are compared.
    """
    truth, *ways = runs
    plains = runs[truth]
    if all(_is_identical(plains[0], runs[way][0]) for way in ways):
        return None
    for _ in range(_RUNS_FOR_SLIGHT - 1):
        plains.append(again := subject.run(truth))
        differences = _compare_repeat(plains[0], again).differences
        if (
            problem := no_verdict.not_repeatable(subject.noun, truth, again, differences)
        ) is not None:
            return problem
        is_settled = True
        for way in ways:
            if _needs_repeat(plains, runs[way]):
                runs[way].append(again := subject.run(way))
                if again.error is not None:
                    return no_verdict.not_repeatable(subject.noun, truth, again, [])
                is_settled &= not _needs_repeat(plains, runs[way])
        if is_settled:
            break
    return None


def _needs_repeat(plains: list[Run], others: list[Run]) -> bool:
    sizes = [each.relative for each in compare_runs(plains, others).differences]
    are_slight = all(size is not None and size < _SLIGHT for size in sizes)
    return bool(sizes) and (len(others) == 1 or are_slight)


def _is_identical(plain: Run, run: Run) -> bool:
    comparison = compare_runs([plain], [run])
    return run.error is None and not comparison.differences and not comparison.tolerated


def compare_runs(plains: list[Run], others: list[Run]) -> Comparison:
    """Compare process by process. A run that failed is judged by its error alone."""
    plain, run = plains[0], others[0]
    if run.error is not None:
        return Comparison()
    rounds_anew = run.has_tiles or run.is_compiled
    parts = []
    for name in sorted({*plain.recordings, *run.recordings}, key=lambda name: (len(name), name)):
        truths = [each.recordings.get(name, Recording()) for each in plains]
        seens = [each.recordings.get(name, Recording()) for each in others]
        parts.append(compare(name, truths, seens, rounds_anew))
    return _merged(parts)


def _compare_repeat(plain: Run, again: Run) -> Comparison:
    return _merged(
        [
            compare_repeat(name, recording, again.recordings.get(name, Recording()))
            for name, recording in plain.recordings.items()
        ]
    )


def _merged(parts: list[Comparison]) -> Comparison:
    order = [kind.value for kind in Kind]
    differences = [
        difference
        for part in parts
        for difference in sorted(part.differences, key=lambda each: order.index(each.kind))
    ]
    tolerated = max((part.tolerated for part in parts), default=0.0)
    return Comparison(differences, tolerated, [name for part in parts for name in part.doubtful])


def notes_on_noise(plains: list[Run], tolerated: float, why: str) -> list[str]:
    """Notes on what the comparison tolerated or left out. ``why`` says why rounding may differ."""
    notes, (plain, *repeats) = [], plains
    if noise := max((_compare_repeat(plain, again).tolerated for again in repeats), default=0.0):
        notes.append(
            f"two plain runs differ by {noise:.1e}, relative to the values, as when kernels are "
            "not deterministic. The other runs were judged against that."
        )
    elif tolerated:
        notes.append(
            f"differences of up to {tolerated:.1e}, relative to the values, were taken for "
            f"rounding, as {why}."
        )
    if unreadable := sum(recording.unreadable for recording in plain.recordings.values()):
        notes.append(f"{unreadable} tensors had no values that could be read, and were left out.")
    return notes


def agreement_in(run: Run) -> str:
    steps = max(sum(seen.is_step for seen in each.observations) for each in run.recordings.values())
    extent = f" over {steps} steps" if steps > 1 else ""
    return f"Gradients, parameters, buffers, attributes and random streams agree{extent}."


def environments_of(run: Run) -> list[str]:
    """Notes for a bug report."""
    return sorted({f"this was {each.environment}." for each in run.recordings.values()})
