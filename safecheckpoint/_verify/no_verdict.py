"""The reasons for which runs prove nothing, each with what the user can do about it.

Runs that agree are evidence only if a fault would have shown in them. ``noun`` is how a message
refers to what was run: "program" or "step". ``longer`` says how to verify more steps of it.
"""

from __future__ import annotations

import re

from .records import LEFT_ALONE, Kind, Run, Way
from .verification import Difference, Verification

_OUT_OF_MEMORY = re.compile(
    r"out of memory|OutOfMemory|MemoryError|can(?:no|')t allocate|bad_alloc|SIGKILL|\bKilled\b",
    re.IGNORECASE,
)


_TRUTHS = {Way.PLAIN: "with checkpointing off", Way.ALONE: "without --fit"}


def plain_failed(noun: str, truth: Way, error: str) -> Verification:
    if _OUT_OF_MEMORY.search(error) and truth is Way.ALONE:
        return Verification(
            2,
            f"No verdict: without --fit, the {noun} seems not to fit in memory.",
            advice="verify with a smaller batch, a shorter sequence or fewer layers.",
            error=error,
        )
    if _OUT_OF_MEMORY.search(error):
        return Verification(
            2,
            f"No verdict: with checkpointing off, the {noun} seems not to fit in memory.",
            cause="that run keeps every activation, which is what checkpointing saves you from.",
            advice="verify with a smaller batch or a shorter sequence. The faults do not depend on "
            "the size. Or audit the real run, with: safecheckpoint run --audit PROGRAM",
            error=error,
        )
    summary = f"No verdict: the {noun} failed, {_TRUTHS[truth]}."
    return Verification(2, summary, error=error)


def nothing_to_compare(noun: str, longer: str, ours: Run) -> Verification | None:
    if ours.rows and all(row["engine"] == LEFT_ALONE for row in ours.rows):
        return Verification(
            2,
            f"No verdict: the {noun} made no checkpointed call that safecheckpoint covers.",
            notes=[f"{row['name']} was left alone: {row['reason']}." for row in ours.rows],
        )
    if not ours.rows:
        return Verification(
            2,
            f"No verdict: the {noun} made no checkpointed call with gradients enabled.",
            advice="switch checkpointing on, as by gradient_checkpointing_enable(), and put the "
            f"model in training mode. If it starts only later in the run, {longer}.",
        )
    return no_gradients(noun, ours)


def no_gradients(noun: str, ours: Run) -> Verification | None:
    if not any(recording.ran_backward for recording in ours.recordings.values()):
        return Verification(
            2,
            f"No verdict: the {noun} ran no backward, so nothing was recomputed.",
            advice="call backward() on the loss.",
        )
    observations = [seen for each in ours.recordings.values() for seen in each.observations]
    kinds = {reading.kind for seen in observations for reading in seen.readings.values()}
    if kinds.isdisjoint({Kind.GRADIENT, Kind.RESULT}):
        return Verification(
            2,
            f"No verdict: no gradient of the {noun} could be found to compare.",
            advice="keep the model, or the tensors that are trained, in a variable until the "
            "backward has ended.",
        )
    return None


def not_repeatable(
    noun: str, truth: Way, again: Run, differences: list[Difference]
) -> Verification | None:
    side_effect = "something that an earlier run left behind, such as a file or a lazy module"
    if again.error is not None:
        summary = f"No verdict: the {noun} failed when it was run again."
        return Verification(2, summary, cause=f"{side_effect}.", error=again.error)
    if not differences:
        return None
    return Verification(
        2,
        f"No verdict: the {noun} differs from itself when run twice, {_TRUTHS[truth]}.",
        differences,
        cause=f"a seed from the clock or the system, data that moves on, or {side_effect}.",
        advice="give it fixed seeds, the same data and a fresh start each time.",
    )


def too_noisy(noun: str, doubtful: list[str]) -> Verification:
    return Verification(
        2,
        f"No verdict: the {noun} varies so much between runs that a fault could hide in it.",
        cause=f"noise in {', '.join(doubtful)}, as from kernels that are not deterministic.",
        advice="verify in float32, or with deterministic kernels, as by "
        "torch.use_deterministic_algorithms(True).",
    )


def crowded(noun: str, *runs: Run) -> Verification | None:
    if not any(each.has_twin for run in runs for each in run.recordings.values()):
        return None
    return Verification(
        2,
        f"No verdict: several processes of the {noun} train at once, and have no ranks.",
        cause="without a rank, a process cannot be matched with itself in another run.",
        advice="verify one of the trainings, such as one trial of a sweep.",
    )


def never_recomputed(noun: str, longer: str, sites: list[str]) -> Verification:
    return Verification(
        2,
        f"No verdict: no backward of the {noun} went through a checkpointed call.",
        call_sites=sites,
        advice=f"{longer}, so that one of them trains the checkpointed part.",
    )


def never_finite(noun: str, truth: Way, plain: Run) -> Verification | None:
    """Gradients that have overflowed in every run look alike, whether they are right or not."""
    moments = [
        [r.sketch for r in seen.readings.values() if r.kind is Kind.GRADIENT and r.sketch]
        for recording in plain.recordings.values()
        for seen in recording.observations
    ]
    finite = [all(sketch.is_finite for sketch in gradients) for gradients in moments if gradients]
    if any(finite) or not finite:
        return None
    return Verification(
        2,
        f"No verdict: the gradients of the {noun} are not finite, even {_TRUTHS[truth]}.",
        advice="under a GradScaler, start from a lower scale. Else cure the overflow or NaN first.",
    )
