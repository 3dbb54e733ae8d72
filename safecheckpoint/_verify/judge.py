"""Make the runs that a verdict needs, and give it.

The plain run comes first, since nothing can be judged without it. If the other two then match it
bit for bit, that settles it. Otherwise the plain run is repeated before anyone is blamed: the
program itself may not give the same result twice. Two runs can also agree by chance, so a run that
still differs is repeated as well.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from . import no_verdict
from .blame import SHOWN_SITES, cause_of, owners_in, site_of, suspects_of
from .compare import Comparison, compare, compare_repeat
from .records import LEFT_ALONE, Kind, Recording, Run, Way
from .verification import Difference, Verification

# A relative difference below this could be a kernel's, so it must show in more runs.
_SLIGHT = 0.05
_RUNS_FOR_SLIGHT = 4


@dataclass(frozen=True, slots=True)
class Subject:
    """What is being verified."""

    # Runs it once, in the given way and from the same state each time.
    run: Callable[[Way], Run]
    # How messages refer to it: "program" or "step".
    noun: str
    # How its user switches to safecheckpoint, to follow "What to do:".
    cure: str
    # How its user verifies more steps, in the same form.
    longer: str


def judge(subject: Subject) -> Verification:
    noun, plain = subject.noun, subject.run(Way.PLAIN)
    if plain.error is not None:
        return no_verdict.plain_failed(noun, plain.error)
    ours = subject.run(Way.OURS)
    # Our run decides this, because the plain run does not see the calls in compiled code.
    problem = no_verdict.nothing_to_compare(noun, subject.longer, ours)
    if ours.error is None and problem is not None:
        return problem
    stock = subject.run(Way.TORCH)
    if (problem := no_verdict.crowded(noun, plain, ours, stock)) is not None:
        return problem

    runs = {Way.PLAIN: [plain], Way.OURS: [ours], Way.TORCH: [stock]}
    if (problem := _repeat(subject, runs)) is not None:
        return problem
    by_ours, by_stock = (_compare(runs[Way.PLAIN], runs[way]) for way in (Way.OURS, Way.TORCH))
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
        if (problem := no_verdict.never_finite(noun, plain)) is not None:
            return problem
        notes += [
            f"no backward went through {site}, so the verdict does not cover it. If it is trained "
            f"later, {subject.longer}."
            for site in untested
        ]
    return replace(verification, notes=[*verification.notes, *notes])


def _repeat(subject: Subject, runs: dict[Way, list[Run]]) -> Verification | None:
    """Add to ``runs`` until each difference is confirmed or gone, or there is no verdict."""
    plains, ways = runs[Way.PLAIN], (Way.OURS, Way.TORCH)
    if all(_is_identical(plains[0], runs[way][0]) for way in ways):
        return None
    for _ in range(_RUNS_FOR_SLIGHT - 1):
        plains.append(again := subject.run(Way.PLAIN))
        differences = _compare_repeat(plains[0], again).differences
        if (problem := no_verdict.not_repeatable(subject.noun, again, differences)) is not None:
            return problem
        is_settled = True
        for way in ways:
            if _needs_repeat(plains, runs[way]):
                runs[way].append(again := subject.run(way))
                if again.error is not None:
                    return no_verdict.not_repeatable(subject.noun, again, [])
                is_settled &= not _needs_repeat(plains, runs[way])
        if is_settled:
            break
    return None


def _needs_repeat(plains: list[Run], others: list[Run]) -> bool:
    sizes = [each.relative for each in _compare(plains, others).differences]
    are_slight = all(size is not None and size < _SLIGHT for size in sizes)
    return bool(sizes) and (len(others) == 1 or are_slight)


def _verdict(
    subject: Subject, ours: Run, stock: Run, by_ours: list[Difference], by_stock: list[Difference]
) -> Verification:
    if ours.error is not None and stock.error is not None:
        summary = f"No verdict: the {subject.noun} fails with either checkpoint, and not without."
        return Verification(2, summary, error=ours.error)
    # A CheckpointError where torch is silently wrong keeps the promise, and is no fault of ours.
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
        steps = max(sum(o.is_step for o in r.observations) for r in ours.recordings.values())
        extent = f" over {steps} steps" if steps > 1 else ""
        return Verification(
            0,
            f"{owner} gives the plain result here. Gradients, parameters, buffers, "
            f"attributes and random streams agree{extent}.",
            call_sites=suspects_of(ours),
        )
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
    environments = {recording.environment for recording in ours.recordings.values()}
    return Verification(
        3,
        f"safecheckpoint {problem}. torch's checkpoint {stock}.",
        differences,
        suspects_of(ours),
        advice="please send a bug report to safecheckpoint's maintainers, with all of this output "
        f"and, if you can share it, the {subject.noun} or its checkpointed function.",
        error=ours.error,
        notes=[f"this was {environment}." for environment in sorted(environments)],
    )


# ---------------------------------------------------------------- comparing whole runs


def _is_identical(plain: Run, run: Run) -> bool:
    comparison = _compare([plain], [run])
    return run.error is None and not comparison.differences and not comparison.tolerated


def _compare(plains: list[Run], others: list[Run]) -> Comparison:
    """Compare process by process. A run that failed is judged by its error alone."""
    plain, run = plains[0], others[0]
    if run.error is not None:
        return Comparison()
    is_compiled = any("compil" in row["engine"] for row in run.rows)
    parts = []
    for name in sorted({*plain.recordings, *run.recordings}, key=lambda name: (len(name), name)):
        truths = [each.recordings.get(name, Recording()) for each in plains]
        seens = [each.recordings.get(name, Recording()) for each in others]
        parts.append(compare(name, truths, seens, is_compiled))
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


# ---------------------------------------------------------------- explaining


def _never_recomputed(run: Run) -> list[str]:
    """The call sites whose activations were released, and that no process asked for again."""
    released = dict.fromkeys(site_of(row) for row in run.rows if row["released_bytes"])
    recomputed = {site_of(row) for row in run.rows if row["recomputed"]}
    return [site for site in released if site not in recomputed]


def _notes(plains: list[Run], ours: Run, tolerated: float) -> list[str]:
    notes, (plain, *repeats) = [], plains
    if noise := max((_compare_repeat(plain, again).tolerated for again in repeats), default=0.0):
        notes.append(
            f"two plain runs differ by {noise:.1e}, relative to the values, as when kernels are "
            "not deterministic. The other runs were judged against that."
        )
    elif tolerated:
        notes.append(
            f"differences of up to {tolerated:.1e}, relative to the values, were taken for "
            "rounding, as when gradients are added in another order."
        )
    if unreadable := sum(recording.unreadable for recording in plain.recordings.values()):
        notes.append(f"{unreadable} tensors had no values that could be read, and were left out.")
    for row in (row for row in ours.rows if row["reason"]):
        if row["engine"] == LEFT_ALONE:
            notes.append(f"{site_of(row)} could not be checked: {row['reason']}.")
        else:
            notes.append(f"safecheckpoint left some calls to {row['engine']}: {row['reason']}.")
    return list(dict.fromkeys(notes))
