"""The verdict on a program's checkpoints: torch's and ours, each against none.

The plain run comes first, since nothing can be judged without it.
"""

from __future__ import annotations

from dataclasses import replace

from . import no_verdict
from .blame import SHOWN_SITES, cause_of, owners_in, site_of, suspects_of
from .records import LEFT_ALONE, Run, Way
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


def judge(subject: Subject) -> Verification:
    return strictly_if_possible(_judge, subject)


def _judge(subject: Subject) -> Verification:
    noun, plain = subject.noun, subject.run(Way.PLAIN)
    if plain.error is not None:
        return no_verdict.plain_failed(noun, Way.PLAIN, plain.error)
    ours = subject.run(Way.OURS)
    # Look for checkpointed calls in our run, because the plain run misses those in compiled code.
    problem = no_verdict.nothing_to_compare(noun, subject.longer, ours)
    if ours.error is None and problem is not None:
        return problem
    stock = subject.run(Way.TORCH)
    if (problem := no_verdict.crowded(noun, plain, ours, stock)) is not None:
        return problem

    runs = {Way.PLAIN: [plain], Way.OURS: [ours], Way.TORCH: [stock]}
    if (problem := repeat(subject, runs)) is not None:
        return problem
    by_ours, by_stock = (compare_runs(runs[Way.PLAIN], runs[way]) for way in (Way.OURS, Way.TORCH))
    verification = _verdict(subject, ours, stock, by_ours.differences, by_stock.differences)
    notes = _notes(runs[Way.PLAIN], ours, max(by_ours.tolerated, by_stock.tolerated))
    if doubtful := list(dict.fromkeys(by_ours.doubtful + by_stock.doubtful))[:SHOWN_SITES]:
        if verification.exit_code == 0:
            return no_verdict.too_noisy(noun, doubtful)
        notes.append(f"there is too much noise to judge {', '.join(doubtful)}.")
    if verification.exit_code == 0:
        untested = _never_recomputed(ours)
        if len(untested) == len({site_of(row) for row in ours.rows if row["engine"] != LEFT_ALONE}):
            return no_verdict.never_recomputed(noun, subject.longer, untested[:SHOWN_SITES])
        if (problem := no_verdict.never_finite(noun, Way.PLAIN, plain)) is not None:
            return problem
        notes += [
            f"no backward went through {site}, so the verdict does not cover it. If it is trained "
            f"later, {subject.longer}."
            for site in untested
        ]
    return replace(verification, notes=[*verification.notes, *notes])


def _verdict(
    subject: Subject, ours: Run, stock: Run, by_ours: list[Difference], by_stock: list[Difference]
) -> Verification:
    if ours.error is not None and stock.error is not None:
        summary = f"No verdict: the {subject.noun} fails with either checkpoint, and not without."
        return Verification(2, summary, error=ours.error)
    # Raising a CheckpointError where torch is silently wrong is intended, so it is not our fault.
    refused = ours.error is not None and "CheckpointError" in ours.error and bool(by_stock)
    if by_ours or (ours.error is not None and not refused):
        return _our_fault(subject, ours, by_ours, stock.error is not None or bool(by_stock))
    owner = owners_in(stock, are_blamed=stock.error is not None or bool(by_stock))
    owner = owner[0].upper() + owner[1:] if owner.startswith(("the ", "each ")) else owner
    if stock.error is not None:
        summary = f"{owner} fails here. safecheckpoint gives the plain result."
        cause = cause_of(ours, [], stock)
        return Verification(1, summary, [], suspects_of(ours), cause, subject.cure, stock.error)
    if not by_stock:
        summary = f"{owner} gives the plain result here. {agreement_in(ours)}"
        return Verification(0, summary, call_sites=suspects_of(ours))
    summary, advice = f"{owner} changes the result. ", subject.cure
    if refused:
        summary += "safecheckpoint stops with the error below."
        advice = "follow the advice in that error."
    else:
        summary += "safecheckpoint gives the plain result."
    sites = suspects_of(ours if ours.rows and not stock.at_fault else stock)
    return Verification(
        1, summary, by_stock, sites, cause_of(ours, by_stock, stock), advice, ours.error
    )


def _our_fault(
    subject: Subject, ours: Run, differences: list[Difference], stock_too: bool
) -> Verification:
    problem = "differs from the plain result" if differences else f"makes the {subject.noun} fail"
    stock = "is not right either" if stock_too else "gives the plain result"
    return Verification(
        3,
        f"safecheckpoint {problem}. torch's checkpoint {stock}.",
        differences,
        suspects_of(ours),
        advice="please send a bug report to safecheckpoint's maintainers, with all of this output "
        f"and, if you can share it, the {subject.noun} or its checkpointed function.",
        error=ours.error,
        notes=environments_of(ours),
    )


# ---------------------------------------------------------------- explaining


def _never_recomputed(run: Run) -> list[str]:
    """The call sites whose activations were released, and that no process asked for again."""
    released = dict.fromkeys(site_of(row) for row in run.rows if row["released_bytes"])
    recomputed = {site_of(row) for row in run.rows if row["recomputed"]}
    return [site for site in released if site not in recomputed]


def _notes(plains: list[Run], ours: Run, tolerated: float) -> list[str]:
    notes = notes_on_noise(plains, tolerated, "when gradients are added in another order")
    for row in (row for row in ours.rows if row["reason"]):
        if row["engine"] == LEFT_ALONE:
            notes.append(f"{site_of(row)} could not be checked: {row['reason']}.")
        else:
            notes.append(f"safecheckpoint left some calls to {row['engine']}: {row['reason']}.")
    return list(dict.fromkeys(notes))
