"""Generated training loops: no harm where torch's checkpoint is right, and no silence elsewhere."""

import collections
import dataclasses

import pytest
import torch
from generated_loops import fitted
from generated_loops.specs import Spec, spec_for
from generated_loops.verdicts import FAILURES, Verdict, judge
from helpers import python

import safecheckpoint

QUICK = range(40)
LARGER = [range(start, start + 200) for start in (40, 240, 440)]


def assert_meaningful(counts, recomputes):
    """A sample proves nothing if its programs are invalid, all alike, or never recomputed."""
    total = sum(counts.values())
    right_on_torch = counts[Verdict.BOTH_RIGHT] + counts[Verdict.WARNED] + counts[Verdict.HARM]
    assert counts[Verdict.INVALID] <= total / 50
    assert total / 4 < right_on_torch < total * 3 / 4
    assert counts[Verdict.ONLY_OURS] > max(total / 8, counts[Verdict.LOUD])
    assert recomputes > 5 * total


@pytest.mark.parametrize(
    "seeds", [QUICK, *(pytest.param(seeds, marks=pytest.mark.slow) for seeds in LARGER)], ids=str
)
def test_no_harm_and_no_silence(seeds):
    results = [judge(seed) for seed in seeds]
    counts = collections.Counter(result.verdict for result in results)
    assert_meaningful(counts, sum(result.recomputes for result in results))
    failures = [str(result) for result in results if result.verdict in FAILURES]
    assert not failures, "\n".join(failures)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's kernels need not be deterministic")
def test_no_harm_and_no_silence_on_the_second_device():
    done = python("-m", "generated_loops", 0, 60, "--device", timeout=600, check=False)
    if done.returncode == 77:
        pytest.skip(done.stdout)
    assert done.returncode == 0, f"{done.stdout}\n{done.stderr[-6000:]}"
    table = [line.split() for line in done.stdout.splitlines()]
    numbers = {name: int(number) for name, number, *_ in table}
    assert_meaningful(
        {verdict: numbers[verdict.name] for verdict in Verdict}, numbers["recomputes"]
    )


def test_fit_changes_no_result():
    results = [fitted.judge(seed) for seed in QUICK]
    assert not [what for verdict, what in results if verdict in fitted.FAILURES]
    assert sum(verdict is fitted.Verdict.RIGHT for verdict, _ in results) > len(results) * 2 / 3


def test_a_side_effect_that_fit_repeats_is_caught(monkeypatch):
    monkeypatch.setattr("safecheckpoint._state.wide_walk.WideWalk._add_hooks", lambda *_: None)
    assert fitted.Verdict.WRONG in {fitted.judge(seed)[0] for seed in range(12)}


def test_the_seeds_vary_every_choice():
    specs = [spec_for(seed) for seed in range(200)]
    for field in dataclasses.fields(Spec):
        assert len({getattr(spec, field.name) for spec in specs}) > 1, field.name


def test_a_checkpoint_that_is_slightly_wrong_is_caught(monkeypatch):
    """The verdicts must be able to fail, both where torch's checkpoint is right and elsewhere."""

    def slightly_wrong(function, *args, **options):
        return function(*args) * 1.0001

    monkeypatch.setattr(safecheckpoint, "checkpoint", slightly_wrong)
    assert {judge(seed).verdict for seed in range(8)} == {Verdict.HARM, Verdict.SILENT}
