"""What a forward leaves for the comparison, what a recompute brings to it, and the result.

A sample's key is its slot's index for a saved tensor, and ``-1 - n`` for the n-th output. The
arguments that went through the user's saved-tensor hooks have keys below those.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._base.errors import USE_EXECUTOR, CheckpointError, Site, warn_once
from .._base.lessons import Lessons
from .._base.tensors import is_capturing
from .._options import Options
from .._saved.slot import Slot
from .._torch.devices import autocast_devices
from .._torch.tensors import version_of
from .choose import Choice, extent_of
from .samples import TF32_TOLERANCE, TOLERANCE, Difference, Samples, move_to_cpu
from .trace import Trace

_UNSEEN_STATE = (
    "this is a guess, as no change was seen: it may read something that changed after the forward "
    "and is out of reach, such as a thread-local, a tensor written through .data, a hook that was "
    "added or removed, or a random generator inside a library; "
    "or TorchScript has re-optimised it"
)
_PASS_IT = "pass that value as an argument, or leave it unchanged until the backward has run"
_FIND_IT = (
    "To see the first operator at which the passes part, run the forward inside "
    "`with safecheckpoint.set_checkpoint_debug_enabled(True):`."
)
_GO_ON = (
    'If the difference does no harm, `with safecheckpoint.options(on_mismatch="warn"):` or '
    "`safecheckpoint run --on-mismatch warn` lets the run go on."
)

_FIRST_ARGUMENT = -(2**32)
# The sites whose verdicts do not wait for the end of the backward, as they need a closer look.
judged_at_once = Lessons[None]()


def of_outputs(outputs: Iterable[Tensor]) -> Iterable[tuple[int, Tensor]]:
    return zip(itertools.count(-1, -1), outputs)


def of_arguments(arguments: Iterable[Tensor | None]) -> Iterable[tuple[int, Tensor]]:
    keys = itertools.count(_FIRST_ARGUMENT, -1)
    return [
        (key, tensor) for key, tensor in zip(keys, arguments, strict=False) if tensor is not None
    ]


class Check:
    """The forward's side of the comparison."""

    # The slots that were sampled as they were saved. The recompute's are then sampled so too.
    sampled_at_save: frozenset[int] = frozenset()

    def __init__(self, site: Site, options: Options, accelerator: str | None) -> None:
        self.site, self.options, level = site, options, options.determinism_check
        self.trace = Trace(level == "exact") if options.debug else None
        self.compares_metadata = level != "none"
        # Whether the user asked for values to be compared. They may be compared in any case, to
        # see that rewinding did no harm, but then a difference is no error.
        self.values_count = level in ("default", "exact") and not (accelerator and is_capturing())
        self._may_capture = accelerator is not None
        self.samples = Samples(level == "exact") if self.values_count else None
        self.choice = _NOT_CHOSEN
        self.tolerance = _autocast_tolerance(accelerator)

    @property
    def needs_outputs(self) -> bool:
        return self.choice.needs_outputs or (self.samples is not None and self.samples.is_exact)

    def sample_arguments(self, packed: Mapping[int, Tensor]) -> Sequence[int]:
        """A hook that compresses them changes every later value, by the user's own choice."""
        if self.samples is None:
            return ()
        self.samples.take(of_arguments(packed.values()))
        return list(packed)

    def sample_at_save(self, slot: Slot) -> None:
        """For a tensor that is about to be released, before it is known whether it is compared."""
        if self.samples is not None and slot.anchor is None and slot.tensor is not None:
            self.sampled_at_save |= {slot.index}
            self.samples.take([(slot.index, slot.tensor)])
            self.samples.join()

    def follow(self, choice: Choice, slots: Sequence[Slot], outputs: Sequence[Tensor]) -> None:
        """At the forward's exit. ``sample`` must be called before the outputs can change."""
        self.choice = choice
        if self.samples is not None:
            self.samples.take(of_outputs(outputs))
            # Compiled code saves nothing differentiable, but its dtypes still tell its precision.
            for index in choice.opaque:
                self.tolerance = max(self.tolerance, TOLERANCE.get(slots[index].metadata[0], 0.0))

    def sample(self, slots: Iterable[Slot]) -> None:
        """Just before these tensors are released."""
        if self.samples is not None:
            # One that was changed in place is an error only if the backward asks for it.
            compared = self.choice.compared
            self.samples.take(
                [
                    (slot.index, slot.tensor)
                    for slot in slots
                    if slot.index in compared
                    and slot.tensor is not None
                    and version_of(slot.tensor) == slot.version
                ]
            )
            self.samples.join()

    def takes_samples(self) -> bool:
        """Whether a recompute that ran now would have its values compared."""
        is_ready = self.samples is not None and self.choice is not _NOT_CHOSEN
        return is_ready and not (self._may_capture and is_capturing())

    def blank(self) -> Samples | None:
        """Where a recompute collects its samples, if it is to take any."""
        return Samples(self.samples.is_exact) if self.samples and self.takes_samples() else None

    def is_same(self, now: Samples | None) -> bool:
        """Whether a recompute's samples are all at hand, and are the forward's bit for bit."""
        if now is None or self.samples is None:
            return True
        return not now.batches and now.on_cpu.items() <= self.samples.on_cpu.items()

    def sampled_late(self, saved: Mapping[int, Tensor]) -> Iterable[tuple[int, Tensor]]:
        """Those of a recompute's tensors that it must sample when it ends."""
        found = [(i, saved[i]) for i in self.choice.compared - self.sampled_at_save if i in saved]
        then = {} if self.samples is None else self.samples.on_cpu
        for index, first in self.choice.aliases.items():
            if index not in saved or first not in then or first in self.sampled_at_save:
                continue
            if first in self.choice.compared and (
                first not in saved or extent_of(saved[index]) != extent_of(saved[first])
            ):
                then[index] = then[first]
                found.append((index, saved[index]))
        return found


_NOT_CHOSEN = Choice()


@dataclass(eq=False)
class Verdict:
    """The comparison of one recompute with its forward."""

    check: Check
    now: Samples | None  # the recompute's, if values are compared
    causes: Sequence[str]  # the changes that were seen and could not be rewound
    has_outputs: bool  # whether the recompute ran to the end
    other_metadata: str | None  # describes a tensor that came out in another shape or dtype
    differences: dict[int, Difference] = field(default_factory=dict)  # filled in by ``judge``
    was_strict: bool = False  # how ``judge`` found them
    is_real: bool = False  # whether a probe has shown that they are not padding

    @property
    def samples(self) -> list[Samples]:
        return (
            [] if self.now is None or self.check.samples is None else [self.check.samples, self.now]
        )

    @property
    def would_wait(self) -> bool:
        return any(samples.batches for samples in self.samples)

    @property
    def agrees(self) -> bool:
        return not (self.differences or self.other_metadata)

    @property
    def may_be_padding(self) -> bool:
        """Whether only parts of saved tensors differ, as memory does that nobody has written."""
        is_partial = all(key >= 0 and found.is_partial for key, found in self.differences.items())
        return is_partial and not (self.causes or self.other_metadata or self.is_real)

    @property
    def has_lossy_hooks(self) -> bool:
        """Whether the hooks around the call gave back other arguments than they were given."""
        if len(self.samples) < 2:
            return False
        then, now = self.samples
        keys = [key for key in now.on_cpu if key <= _FIRST_ARGUMENT]
        return any(
            then.on_cpu.get(key, now.on_cpu[key]) != now.on_cpu[key]
            and then.orders.get(key) == now.orders.get(key)
            for key in keys
        )

    def judge(self, is_strict: bool = False) -> None:
        """If it is strict, even a difference that rounding could explain counts."""
        self.was_strict = is_strict
        if not self.samples or self.other_metadata:
            return
        then, now = self.samples
        if self.would_wait:
            move_to_cpu((then, now))
        if self.check.is_same(now):
            return
        tolerance = 0.0
        if not (is_strict or self.causes):
            tolerance = max(self.check.tolerance, then.tolerance())
            if then.orders and tolerance == TOLERANCE[torch.float32]:
                tolerance = TF32_TOLERANCE
        self.differences = then.differences(now, tolerance)

    def enforce(self, note: str = "") -> None:
        """Raise or warn, if the passes were judged to differ."""
        check, site = self.check, self.check.site
        if self.agrees or not (self.other_metadata or check.values_count):
            return
        if self.has_lossy_hooks and not (self.other_metadata or self.causes):
            message = (
                f"{site}, is recomputed from other values than its forward had, because the "
                "saved-tensor hooks around it lose precision. Its recompute cannot be checked."
            )
            warn_once(site, "lossy hooks", message)
        elif self.has_outputs and self.may_be_padding and check.choice.has_outputs:
            judged_at_once.learn(site)
            self.warn_of_padding()
        elif check.options.on_mismatch == "warn":
            warn_once(site, "mismatch", f"{self.error()}\nIts gradients may be wrong.")
        else:
            raise CheckpointError(f"{self.error()}{note}")

    def warn_of_padding(self) -> None:
        message = (
            f"{self.check.site}: {self._problem()}, but its outputs are the same. That is likely "
            "to be padding which an operator leaves uninitialised, and which does no harm."
        )
        warn_once(self.check.site, "padding", message)

    def error(self) -> CheckpointError:
        can_go_on = self.check.options.on_mismatch == "raise" and not self.other_metadata
        return mismatch_error(
            self.check, self._problem(), self.causes, not self.other_metadata, can_go_on
        )

    def _problem(self) -> str:
        if self.other_metadata:
            return self.other_metadata
        key = min(self.differences, key=lambda key: (key < 0, abs(key)))
        what = f"saved tensor {key}" if key >= 0 else f"output {-1 - key}"
        return (
            f"the recompute gave other values than the forward for {what} "
            f"({self.differences[key].description})"
        )


def mismatch_error(
    check: Check, problem: str, causes: Sequence[str], same_path: bool, can_go_on: bool = False
) -> CheckpointError:
    """``same_path`` says that both passes saved tensors of the same number and shapes."""
    fix = "make that change after the backward" if causes else _PASS_IT
    if not (same_path or causes):
        fix += (
            f". If the passes differ by design (TorchScript, varying shapes), {USE_EXECUTOR}. "
            'For another library\'s reentrant checkpoint, safecheckpoint.patch(reentrant="torch") '
            "leaves the calls to it"
        )
    details = _FIND_IT if check.trace is None else check.trace.explain(check.tolerance)
    if can_go_on and check.trace is None:
        details += f" {_GO_ON}"
    return check.site.error(problem, "; ".join(causes) or _UNSEEN_STATE, fix, details)


def _autocast_tolerance(accelerator: str | None) -> float:
    tolerance = 0.0
    for device in autocast_devices(accelerator):
        if torch.is_autocast_enabled(device):
            tolerance = max(tolerance, TOLERANCE[torch.get_autocast_dtype(device)])
    return tolerance
