"""``safecheckpoint run``: become the program, with the patch and the chosen settings on.

The settings travel in one environment variable, so that they reach child processes too.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass

from .._base import sizes
from . import program

SUMMARY = "run a program with torch's checkpoint replaced by a safe one"
TAKE_A_VALUE = ("--report-json", "--budget", "--peak", "--check", "--on-mismatch", "--cover")
# A copy of the levels in _options, which imports torch. A test checks that the two are equal.
LEVELS = ("default", "metadata", "exact", "none")

_VARIABLE = "SAFECHECKPOINT_SETTINGS"
_FOR_OUR_ENGINE = ("fit", "offload", "budget", "peak", "check", "on_mismatch", "on_keep", "rewind")


@dataclass(frozen=True, slots=True)
class Settings:
    """The options of ``run``. None leaves the library's default."""

    # Whether to print the report at exit.
    report: bool = False
    # The absolute path to write the report to.
    report_json: str | None = None
    # When that file had last been written before the run, to tell if the run has written it.
    report_json_written: int | None = None
    # The text for ``budget(size)``.
    budget: str | None = None
    # The text for ``budget(peak=...)``.
    peak: str | None = None
    # The ``determinism_check`` for ``options``.
    check: str | None = None
    # The ``on_mismatch`` for ``options``.
    on_mismatch: str | None = None
    # The ``on_keep`` for ``options``.
    on_keep: str | None = None
    # The ``rewind`` for ``options``.
    rewind: bool | None = None
    # The names of the Functions to cover.
    cover: list[str] | None = None
    # Whether to leave the program's checkpoint as it is, and only say what that does wrong.
    audit: bool = False
    # Whether to checkpoint each model that is trained, and to defer its head.
    fit: bool | None = None
    # Whether to move the inputs of the blocks that ``fit`` checkpoints to the host.
    offload: bool | None = None

    @property
    def minds_memory(self) -> bool:
        return bool(self.fit or self.budget or self.peak)

    @classmethod
    def inherited(cls) -> Settings:
        """The settings of the ``run`` that this process is a part of."""
        return cls(**json.loads(os.environ.get(_VARIABLE, "{}")))


def describe(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] PROGRAM [args]"
    parser.description = (
        "Run an unchanged program, with torch's checkpoint replaced by a safe one in\n"
        f"it and in its child processes.\n\n{program.HELP}"
    )
    parser.add_argument(
        "--audit",
        action="store_true",
        help="change nothing, and say at exit what the program's own checkpoint did wrong",
    )
    parser.add_argument(
        "--fit",
        action="store_const",
        const=True,
        help="use the least memory: checkpoint each model's blocks, and never hold all its logits",
    )
    parser.add_argument(
        "--offload",
        action="store_const",
        const=True,
        help="with --fit: keep each block's input in the host's memory until its backward",
    )
    parser.add_argument("--report", action="store_true", help="print what was done, at exit")
    parser.add_argument(
        "--report-json",
        type=program.output_file,
        metavar="FILE",
        help="write that report as JSON; rank 1 of a job writes to a name like FILE.rank1.json",
    )
    memory = parser.add_mutually_exclusive_group()
    memory.add_argument(
        "--budget",
        type=_checked_by(sizes.parse_size),
        metavar="SIZE",
        help="keep up to SIZE of activations, such as 2GiB",
    )
    memory.add_argument(
        "--peak",
        type=_checked_by(sizes.parse_peak),
        metavar="SIZE",
        help="keep as many activations as fit under this peak of memory, such as 20GiB or 90%%",
    )
    parser.add_argument(
        "--check",
        choices=LEVELS,
        metavar="LEVEL",
        help=f"how a recompute is compared with its forward: {', '.join(LEVELS)}",
    )
    parser.add_argument(
        "--on-mismatch",
        choices=("raise", "warn"),
        help="what to do when a recompute differs from its forward (default: raise)",
    )
    parser.add_argument(
        "--strict",
        action="store_const",
        const="raise",
        dest="on_keep",
        help="raise an error where a call would have to keep its activations",
    )
    parser.add_argument(
        "--no-rewind",
        action="store_const",
        const=False,
        dest="rewind",
        help="recompute as torch does, for a program that is written for two passes; still check",
    )
    parser.add_argument(
        "--cover",
        action="append",
        type=_class_name,
        metavar="NAME",
        help="also rewind and check the autograd Function of this name, such as Recompute or "
        "package.module.Recompute; can be repeated",
    )


def main(arguments: argparse.Namespace) -> int:
    command = program.command_for(arguments.program)
    settings = {
        field.name: getattr(arguments, field.name, None) for field in dataclasses.fields(Settings)
    }
    if arguments.audit and any(settings[name] is not None for name in _FOR_OUR_ENGINE):
        raise program.ProgramError(
            "--audit leaves the program's checkpoint as it is, so it goes only with --report, "
            "--report-json and --cover. Leave out the other options, or --audit."
        )
    if settings["offload"] and not settings["fit"]:
        raise program.ProgramError("--offload moves the inputs of --fit's blocks. Add --fit.")
    if arguments.report_json:
        settings["report_json_written"] = written_at(arguments.report_json)
    environment = program.patched_environment({_VARIABLE: json.dumps(settings)})
    try:
        if os.name == "posix":
            os.execve(command[0], command, environment)
        return subprocess.call(command, env=environment)
    except OSError as error:
        raise program.ProgramError(f"cannot start {command[0]!r}: {error.strerror}") from None


def written_at(path: str) -> int | None:
    return os.stat(path).st_mtime_ns if os.path.isfile(path) else None


def _class_name(text: str) -> str:
    if not all(map(str.isidentifier, text.split("."))):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not the name of a class, such as Recompute or package.module.Recompute"
        )
    return text


def _checked_by(parse: Callable[[str], object]) -> Callable[[str], str]:
    """Make an argparse ``type`` that shows the parser's own message, and keeps the text."""

    def check(text: str) -> str:
        try:
            parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        return text

    return check
