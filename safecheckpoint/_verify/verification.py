"""The answer of ``verify``, as data and as text. This module imports no torch."""

from __future__ import annotations

import dataclasses
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field

_DATA_VERSION = 1
_VERDICTS = ("same", "torch_differs", "no_verdict", "ours_differs")
_SHOWN_OF_A_KIND = 6


@dataclass(frozen=True, slots=True)
class Difference:
    """One thing that is not as it is with checkpointing off."""

    # As in ``named_parameters()``, or the name of the variable or the stream.
    name: str
    # "buffer", "attribute", "random stream", "gradient", "result" or "parameter".
    kind: str
    # The class of the outermost module that holds it, if one does.
    model: str | None
    # Such as "rank 1". It is empty if the program has one process.
    process: str
    # When it was seen: "the first backward", "step 2" or "the end".
    moment: str
    # Whether it is a gradient that is None.
    missing: bool
    # The norm of the difference over the norm of the right value, where both are numbers.
    relative: float | None
    # The difference, described in a sentence.
    text: str


@dataclass(frozen=True, slots=True, repr=False)
class Verification:
    """What ``verify`` found. It prints as the verdict, and is true only if ``exit_code`` is 0.

    Example:
        >>> result = safecheckpoint.verify(step)
        >>> result.verdict, [difference.name for difference in result.differences]
        ('torch_differs', ['1.running_mean', '1.running_var', '1.num_batches_tracked'])
    """

    # 0: torch's checkpoint gives the plain result. 1: it changes the result, and ours does not.
    # 2: there is no verdict. 3: ours differs from the plain result.
    exit_code: int
    # The verdict in a sentence.
    summary: str
    # What differs: under torch's checkpoint for 1, under ours for 3, between two plain runs for 2.
    differences: list[Difference] = field(default_factory=list)
    # The checkpointed calls that the evidence points to, each as "function at file:line".
    call_sites: list[str] = field(default_factory=list)
    # Why it differs, as far as the evidence shows.
    cause: str | None = None
    # What to do about it.
    advice: str | None = None
    # The error that ended a run.
    error: str | None = None
    # What qualifies the verdict, such as kernels that are not deterministic.
    notes: list[str] = field(default_factory=list)

    @property
    def verdict(self) -> str:
        """The exit code by name: same, torch_differs, no_verdict or ours_differs."""
        return _VERDICTS[self.exit_code]

    def to_dict(self) -> dict[str, object]:
        """Every field as plain data, with a version, as in ``json.dumps(result.to_dict())``."""
        return {"version": _DATA_VERSION, "verdict": self.verdict, **dataclasses.asdict(self)}

    def __bool__(self) -> bool:
        return self.exit_code == 0

    def __str__(self) -> str:
        closing = [f"Call site: {site}" for site in self.call_sites]
        closing += [f"Likely cause: {self.cause}"] if self.cause else []
        closing += [f"What to do: {self.advice}"] if self.advice else []
        closing += [f"Note: {note}" for note in self.notes]
        error = textwrap.indent(self.error or "", "    ").splitlines()
        parts = [[self.summary], list(_listed(self.differences)), error, closing]
        return "\n\n".join("\n".join(map(_printable, lines)) for lines in parts if lines)

    __repr__ = __str__


def _listed(differences: list[Difference]) -> Iterator[str]:
    """The first few differences of each kind, under a heading for each process."""
    has_several_models = len({each.model for each in differences} - {None}) > 1
    groups: dict[tuple[str, str], dict[tuple[str, bool], list[Difference]]] = {}
    for each in differences:
        kinds = groups.setdefault((each.process, each.moment), {})
        kinds.setdefault((each.kind, each.missing), []).append(each)
    for (process, moment), kinds in groups.items():
        when = "At the end" if moment == "the end" else f"After {moment}"
        yield f"{when}, in {process}:" if process else f"{when}:"
        for (kind, _), alike in kinds.items():
            for each in alike[:_SHOWN_OF_A_KIND]:
                yield f"  {each.text}" + (
                    f" (in {each.model})" * has_several_models if each.model else ""
                )
            if (left := len(alike) - _SHOWN_OF_A_KIND) > 0:
                yield f"  and {left} more {kind}{'s' if left > 1 else ''}"


def _printable(line: str) -> str:
    """Escape control characters, so that the program's text cannot move the terminal's cursor."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)
