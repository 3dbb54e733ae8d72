"""Run a loop three ways, and say whether ours kept its promise."""

import dataclasses
import enum
import warnings

from helpers import forget_sites, plain, stock

import safecheckpoint
from safecheckpoint import CheckpointError, CheckpointWarning
from safecheckpoint._base import errors

from .device import original_errors
from .programs import train
from .specs import Spec, spec_for


class Verdict(enum.Enum):
    BOTH_RIGHT = "right on torch and on ours"
    WARNED = "right on torch and on ours, with a warning"
    HARM = "right on torch, but wrong or an error on ours"
    ONLY_OURS = "wrong on torch, and right on ours"
    LOUD = "wrong on torch, and refused or wrong with a warning on ours"
    AT_A_LIMIT = "wrong in silence on both, in a way that the docs list as a limit"
    SILENT = "wrong on torch, and wrong in silence on ours"
    CRASH = "wrong on torch, and some other error on ours"
    INVALID = "the plain run raises"


FAILURES = (Verdict.HARM, Verdict.SILENT, Verdict.CRASH)


@dataclasses.dataclass
class Run:
    observed: dict | None = None
    error: str | None = None  # This is text, as the exception would keep the run's tensors alive.
    was_refused: bool = False
    warning: str | None = None

    def differences(self, truth):
        if self.error:
            return [self.error]
        return [name for name, value in truth.observed.items() if self.observed[name] != value]


@dataclasses.dataclass(frozen=True)
class Result:
    seed: int
    spec: Spec
    verdict: Verdict
    details: str
    recomputes: int = 0

    def __str__(self):
        return f"seed {self.seed}: {self.verdict.name}\n  {self.spec}\n  {self.details}"


def run(spec, ckpt, device):
    result = Run()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            with original_errors():
                result.observed = train(spec, ckpt, device)
        except Exception as error:
            result.error = f"{type(error).__name__}: {' '.join(str(error).split())}"
            result.was_refused = isinstance(error, CheckpointError)
    ours = [str(each.message) for each in caught if issubclass(each.category, CheckpointWarning)]
    result.warning = ours[0] if ours else None
    return result


def judge(seed, device="cpu"):
    spec = spec_for(seed)
    truth = run(spec, plain, device)
    if truth.error:
        return Result(seed, spec, Verdict.INVALID, truth.error)
    is_right_on_torch = not run(spec, stock, device).differences(truth)

    # All the programs share one call site, which must be new to each of them.
    forget_sites()
    errors._warned.clear()
    with safecheckpoint.report() as report:
        ours = run(spec, safecheckpoint.checkpoint, device)
    differences = ours.differences(truth)
    if spec.is_left_alone and not is_right_on_torch and "state" in differences:
        differences.remove("state")

    if is_right_on_torch and differences:
        verdict = Verdict.HARM
    elif is_right_on_torch:
        verdict = Verdict.WARNED if ours.warning else Verdict.BOTH_RIGHT
    elif not differences:
        verdict = Verdict.ONLY_OURS
    elif ours.error:
        verdict = Verdict.LOUD if ours.was_refused else Verdict.CRASH
    elif ours.warning:
        verdict = Verdict.LOUD
    else:
        verdict = Verdict.AT_A_LIMIT if spec.is_past_a_limit(device) else Verdict.SILENT

    details = ours.error or f"differs in: {', '.join(differences) or 'nothing'}"
    if ours.warning:
        details += f"\n  warning: {ours.warning}"
    return Result(seed, spec, verdict, details, sum(row["recomputed"] for row in report.rows))
