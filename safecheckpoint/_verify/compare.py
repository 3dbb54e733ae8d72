"""Find what differs between the plain run and another, beyond rounding and noise.

Two harmless things make runs differ. *Rounding* differs because a reentrant or compiled checkpoint
adds gradients up in another order. Its tolerance comes from the precision of the dtype. *Noise*
comes from kernels that are not deterministic. It is measured for each tensor, as the difference
between runs made in the same way.

An optimizer step magnifies both rounding and noise. Adam turns a gradient that is nothing but
rounding error into a full-sized move of its parameter. So after the runs have drifted apart,
parameters are no longer compared, and the rest only coarsely. Faults nearly always show before
that.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from .records import Kind, Observation, Reading, Recording, Sketch
from .verification import Difference

STEPS = "steps"  # the name of a difference in the number of steps

_FLOAT32_EPS = 2.0**-23
# Rounding may cost three tenths of a dtype's digits: 1e-5 in float32, and 3% in bfloat16.
_DIGITS_KEPT = 0.7
# A gradient that should be zero holds only rounding error, which scales with the other gradients.
# So a gradient's error is taken relative to at least this share of the largest gradient.
_SHARE_OF_LARGEST_GRADIENT = 0.05
# A few runs give only a few samples of the noise, so the margin is wide.
_NOISE_MARGIN = 10
# Kernels explain a relative difference up to this between two plain runs.
_LARGEST_NOISE = 0.01
_ALLOWED_AFTER_DRIFT = 0.1
# Noise may hide a fault if it widens the tolerance beyond this relative size, or if a difference of
# more than half this size has been put down to it.
_LARGEST_ALLOWANCE = 0.1
# A gradient may be one ulp off in one element, and a sketch may overstate that.
_ULPS = 1.5


@dataclass(slots=True)
class Comparison:
    """How a run differs from the plain one."""

    # What differs at the first moment at which anything does. Later ones are its consequences.
    differences: list[Difference] = field(default_factory=list)
    # The largest relative difference that was put down to rounding or noise, when it first arose.
    tolerated: float = 0.0
    # What varies too much between runs to be called right or wrong.
    doubtful: list[str] = field(default_factory=list)


def compare(
    process: str, plains: list[Recording], others: list[Recording], rounds_anew: bool
) -> Comparison:
    """Compare one process's recordings. A difference counts only if all the others show it.

    Args:
        plains: the plain run and its repeats.
        others: a run in another way, and its repeats.
        rounds_anew: whether even its forward may round otherwise, as in tiles or compiled code.
    """
    result, has_drifted = Comparison(), False
    plain, limit = plains[0], _noise_limit(plains[0])
    reordered_eps = plain.coarsest_eps if rounds_anew or others[0].nested_backward else 0.0
    for moment in zip(*(run.observations for run in plains + others), strict=False):
        truths, seens = moment[: len(plains)], moment[len(plains) :]
        truth, seen = truths[0], seens[0]
        all_gaps = [_gaps(truth, each) for each in seens]
        # Variation among the checkpointed runs counts as noise only below the limit. More than that
        # may be the fault itself.
        noise, own_noise = _spread(truths), _spread(seens)
        noise |= {key: gap for key, gap in own_noise.items() if noise.get(key, limit) < gap < limit}
        loudest = {kind: _largest(truth, noise, kind) for kind in Kind}
        gradients_differ = any(_largest(truth, gaps, Kind.GRADIENT) for gaps in all_gaps)
        for key in all_gaps[0]:
            reading, gaps = truth.readings[key], [each.get(key, 0.0) for each in all_gaps]
            if not max(gaps) or _is_arbitrary(reading, noise[key], limit):
                continue
            if reading.kind is Kind.PARAMETER and (has_drifted or gradients_differ):
                continue
            allowed = _NOISE_MARGIN * noise[key]
            # Even an integer attribute may drift, as a count of values over a threshold does.
            if has_drifted and reading.kind is Kind.ATTRIBUTE:
                allowed = max(allowed, _ALLOWED_AFTER_DRIFT)
            if reading.sketch is not None and (eps := reading.sketch.eps):  # a floating-point value
                if has_drifted:
                    coarse = _NOISE_MARGIN * loudest[reading.kind], _ALLOWED_AFTER_DRIFT
                    allowed = max(allowed, *coarse)
                if rounds_anew or _follows_backward(reading.kind, gradients_differ):
                    reordering = max(min(eps, _FLOAT32_EPS), reordered_eps) ** _DIGITS_KEPT
                    allowed = max(allowed, reordering)
                if reading.kind in (Kind.GRADIENT, Kind.RESULT) and (size := _size(reading.sketch)):
                    ulp = max(eps, plain.coarsest_eps) * min(reading.sketch.largest / size, 1.0)
                    allowed = max(allowed, _ULPS * ulp)
            if min(gaps) > allowed:
                result.differences.append(_describe(process, truth, reading, seen.readings[key]))
            elif not has_drifted:
                result.tolerated = max(result.tolerated, min(max(gaps), allowed))
                is_wide = max(allowed, 2 * max(gaps)) > _LARGEST_ALLOWANCE
                if max(gaps) > allowed or (noise[key] and is_wide):
                    result.doubtful.append(_subject(reading))
        if result.differences:
            return result
        has_drifted = has_drifted or (truth.is_step and result.tolerated > 0)
    for other in others:
        if differences := list(_other_length(process, plain, other)):
            result.differences = differences
    return result


def _noise_limit(plain: Recording) -> float:
    return max(_LARGEST_NOISE, plain.coarsest_eps**_DIGITS_KEPT)


def _spread(alike: Sequence[Observation]) -> dict[str, float]:
    """For each reading, the largest distance between the first run and any of its repeats."""
    repeats = [_gaps(alike[0], repeat) for repeat in alike[1:]]
    return {
        key: max((gaps.get(key, 0.0) for gaps in repeats), default=0.0) for key in alike[0].readings
    }


def _is_arbitrary(reading: Reading, noise: float, limit: float) -> bool:
    """Whether a reading varies regardless of checkpointing, as a timestamp in an attribute does."""
    if reading.kind is Kind.ATTRIBUTE and reading.sketch is not None:
        return noise > (limit if len(reading.sketch.values) > 1 else 0.0)
    return noise == math.inf


def _follows_backward(kind: Kind, gradients_differ: bool) -> bool:
    """Whether this kind of value can be affected by rounding in the backward.

    Buffers are written in the forward. So are most attributes, but one may store a gradient.
    """
    return gradients_differ if kind is Kind.ATTRIBUTE else kind is not Kind.BUFFER


def compare_repeat(process: str, plain: Recording, again: Recording) -> Comparison:
    """Compare two plain runs. Their differences are what kernels cannot account for."""
    limit = _noise_limit(plain)
    for truth, repeat in zip(plain.observations, again.observations, strict=False):
        gaps = _gaps(truth, repeat)
        if truth is plain.observations[0] and not truth.is_step:
            # No update has been made yet, so the kernels cannot explain other weights.
            rounding = max(_FLOAT32_EPS, plain.coarsest_eps) ** _DIGITS_KEPT
            if weights := [
                _describe(process, truth, reading, repeat.readings[key])
                for key, reading in truth.readings.items()
                if reading.kind is Kind.PARAMETER and reading.model and gaps.get(key, 0) > rounding
            ]:
                return Comparison(weights)
        # If only a random stream differs, then whatever draws from it does not affect the training.
        # An attribute may hold a timestamp.
        ignored = {Kind.STREAM, Kind.ATTRIBUTE}
        if _largest(truth, gaps, Kind.GRADIENT):
            ignored.add(Kind.PARAMETER)
        gaps = {key: gap for key, gap in gaps.items() if truth.readings[key].kind not in ignored}
        if any(gaps.values()):
            differences = [
                _describe(process, truth, truth.readings[key], repeat.readings[key])
                for key, gap in gaps.items()
                if gap > limit
            ]
            return Comparison(differences, max(gaps.values()))
    return Comparison(list(_other_length(process, plain, again)))


def _gaps(truth: Observation, seen: Observation) -> dict[str, float]:
    """The relative distance of each reading in both observations, or infinity if forms differ."""
    gradients = [r.sketch for r in truth.readings.values() if r.kind is Kind.GRADIENT and r.sketch]
    floor = _SHARE_OF_LARGEST_GRADIENT * max(map(_size, gradients), default=0.0)
    return {
        key: _gap(reading.sketch, other.sketch, floor if reading.kind is Kind.GRADIENT else 0.0)
        for key, reading in truth.readings.items()
        if (other := seen.readings.get(key)) is not None
    }


def _gap(truth: Sketch | None, seen: Sketch | None, least_size: float = 0.0) -> float:
    if truth == seen:
        return 0.0
    if truth is None or seen is None or truth.form != seen.form:
        return math.inf
    distance = math.dist(truth.values, seen.values)
    return distance and distance / (max(_size(truth), least_size) or _size(seen))


def _size(sketch: Sketch) -> float:
    return math.hypot(*sketch.values)


def _largest(truth: Observation, gaps: dict[str, float], kind: Kind) -> float:
    finite = (gap for key, gap in gaps.items() if truth.readings[key].kind is kind)
    return max(filter(math.isfinite, finite), default=0.0)


def _subject(reading: Reading) -> str:
    return f"the gradient of {reading.name}" if reading.kind is Kind.GRADIENT else reading.name


def _describe(process: str, when: Observation, truth: Reading, seen: Reading) -> Difference:
    old, new, relative = truth.sketch, seen.sketch, None
    subject = _subject(truth)
    if new is None:
        text = f"{truth.name} has no gradient"
    elif old is None:
        text = f"{truth.name} has a gradient, and should have none"
    elif truth.kind is Kind.STREAM:
        text = f"the random stream of {truth.name} is at another position"
    elif old.form != new.form:
        text = f"{subject} is {new.form}, and should be {old.form}"
    else:
        relative = _gap(old, new)
        if len(old.values) == 1:
            text = f"{subject} is {new.values[0]:.8g}, and should be {old.values[0]:.8g}"
        elif _size(old):
            text = f"{subject} differs by {float(f'{100 * relative:.2g}'):g}%"
        else:
            text = f"{subject} should be zero, and has a norm of {_size(new):.2g}"
    return Difference(
        truth.name, truth.kind.value, truth.model, process, when.moment, new is None, relative, text
    )


def _other_length(process: str, plain: Recording, other: Recording) -> Iterator[Difference]:
    expected, got = (sum(seen.is_step for seen in run.observations) for run in (plain, other))
    if got != expected:
        text = f"the program made {got} steps, and should have made {expected}"
        yield Difference(STEPS, Kind.RESULT.value, None, process, "the end", False, None, text)
