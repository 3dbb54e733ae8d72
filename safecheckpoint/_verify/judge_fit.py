"""The verdict on ``--fit``: the program under it, against the program alone.

Tiles round differently, and an optimizer magnifies that, so later steps can be compared only
coarsely. A further run without tiles lets the checkpointed blocks be compared strictly in every
step.
"""

from __future__ import annotations

from dataclasses import replace

from . import no_verdict
from .blame import SHOWN_SITES, site_of
from .records import LEFT_ALONE, TILED, Run, Way
from .runs import (
    Subject,
    agreement_in,
    compare_runs,
    environments_of,
    notes_on_noise,
    repeat,
    strictly_if_possible,
)
from .verification import Difference, Verification

_REPORT_IT = "send a bug report to safecheckpoint's maintainers, with all of this output"


def judge_fit(subject: Subject) -> Verification:
    return strictly_if_possible(_judge, subject)


def _judge(subject: Subject) -> Verification:
    noun, alone = subject.noun, subject.run(Way.ALONE)
    if alone.error is not None:
        return no_verdict.plain_failed(noun, Way.ALONE, alone.error)
    fitted = subject.run(Way.FIT)
    if fitted.error is not None:
        summary = f"--fit makes the {noun} fail."
        is_explained = "CheckpointError" in fitted.error
        advice = "follow the advice in that error." if is_explained else f"{_REPORT_IT}."
        notes = environments_of(fitted)
        return Verification(3, summary, advice=advice, error=fitted.error, notes=notes)
    for problem in (no_verdict.no_gradients(noun, fitted), no_verdict.crowded(noun, alone, fitted)):
        if problem is not None:
            return problem
    runs = {Way.ALONE: [alone], Way.FIT: [fitted]}
    if fitted.has_tiles and _recomputed(fitted):
        untiled = subject.run(Way.FIT_WITHOUT_TILES)
        if (problem := no_verdict.not_repeatable(noun, Way.ALONE, untiled, [])) is not None:
            return problem
        runs[Way.FIT_WITHOUT_TILES] = [untiled]
    problem = repeat(subject, runs)
    return _verdict(subject, runs) if problem is None else problem


def _verdict(subject: Subject, runs: dict[Way, list[Run]]) -> Verification:
    noun, alones, fitted = subject.noun, runs[Way.ALONE], runs[Way.FIT][0]
    whole, untiled = compare_runs(alones, runs[Way.FIT]), runs.get(Way.FIT_WITHOUT_TILES)
    blocks = whole if untiled is None else compare_runs(alones, untiled)
    notes = notes_on_noise(alones, whole.tolerated, "tiles add in another order")
    notes += _what_was_left(fitted)
    if differences := blocks.differences or whole.differences:
        verification = _own_checkpoint_is_wrong(subject, runs, differences)
        if verification is None:
            is_in_blocks = bool(blocks.differences and _recomputed(fitted))
            verification = _fit_is_wrong(fitted, differences, is_in_blocks)
        return replace(verification, notes=[*notes, *verification.notes])
    if doubtful := list(dict.fromkeys(blocks.doubtful + whole.doubtful))[:SHOWN_SITES]:
        return no_verdict.too_noisy(noun, doubtful)
    if (problem := no_verdict.never_finite(noun, Way.ALONE, alones[0])) is not None:
        return problem
    sites = [*_tiled(fitted), *_recomputed(fitted)]
    if not (sites or fitted.is_compiled):
        summary = f"No verdict: --fit recomputed nothing in the {noun}, and ran nothing in tiles."
        advice = f"to see why, {subject.cure}"
        return Verification(2, summary, advice=advice, notes=notes)
    summary = f"--fit gives the {noun}'s own result here. {agreement_in(fitted)}"
    if not fitted.has_tiles:
        notes.append("nothing ran in tiles at this size, so the verdict does not cover them.")
    return Verification(0, summary, call_sites=sites[:SHOWN_SITES], notes=notes)


def _own_checkpoint_is_wrong(
    subject: Subject, runs: dict[Way, list[Run]], differences: list[Difference]
) -> Verification | None:
    """The verdict if the runs differ only because the program's own checkpoint is wrong.

    ``--fit`` turns the patch on, which corrects that checkpoint and so changes the result.
    """
    if all(row["engine"] == LEFT_ALONE for row in runs[Way.ALONE][0].rows):
        return None
    plain, (_, *ways) = subject.run(Way.PLAIN), runs
    if plain.error is not None or any(compare_runs([plain], runs[w]).differences for w in ways):
        return None
    return Verification(
        1,
        f"The {subject.noun}'s own checkpoint changes its result. --fit gives the result of "
        "checkpointing off.",
        compare_runs([plain], runs[Way.ALONE]).differences or differences,
        _recomputed(runs[Way.FIT][0])[:SHOWN_SITES],
        advice=subject.cure,
    )


def _fit_is_wrong(fitted: Run, differences: list[Difference], is_in_blocks: bool) -> Verification:
    sites, notes = _tiled(fitted), environments_of(fitted)
    cause = "the tiles, as nothing differs without them."
    advice = f"call safecheckpoint.apply(model) in place of --fit, and {_REPORT_IT}."
    if is_in_blocks:
        sites = _recomputed(fitted)
        cause = (
            "a block has a side effect that its recompute repeats and that cannot be put back, "
            "such as a write to a native object or a file."
        )
        advice = (
            "move that side effect out of the block, or call safecheckpoint.leave_alone(block). "
            f"If it has none, {_REPORT_IT}."
        )
    summary = "--fit changes the result."
    return Verification(3, summary, differences, sites[:SHOWN_SITES], cause, advice, notes=notes)


def _recomputed(run: Run) -> list[str]:
    return list(dict.fromkeys(site_of(row) for row in run.rows if row["recomputed"]))


def _tiled(run: Run) -> list[str]:
    return list(
        dict.fromkeys(f"{site_of(r)}, for {r['engine']}" for r in run.rows if r["engine"] in TILED)
    )


def _what_was_left(fitted: Run) -> list[str]:
    kept = ((site_of(row), why) for row in fitted.rows for why in row["kept_because"])
    notes = (f"--fit kept calls of {site}, because {why}." for site, why in kept)
    return [note for note in dict.fromkeys(notes) if "checkpoints itself" not in note]
