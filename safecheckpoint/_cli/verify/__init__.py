"""``safecheckpoint verify``: the three runs as child processes, each stopped after a few steps.

``launch`` starts a run and ends it. ``watch`` works inside the program's processes. The two talk
only through the files of a temporary ``folder``, which works across any launcher in between.

Each process notes in a ``journal`` what it is about to do to files. After a run, ``workspace`` has
``restore`` undo that, and in the end it looks for changes that the journal has missed.
"""

from __future__ import annotations

import argparse
import json
import os
import shlex
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path

from ..._verify.judge import judge
from ..._verify.judge_fit import judge_fit
from ..._verify.runs import Subject
from ..._verify.verification import Verification
from .. import program

SUMMARY = "find out whether torch's checkpoint, or --fit, changes a program's result"
TAKE_A_VALUE = ("--steps", "--json")

_DESCRIPTION = f"""\
Run an unchanged program with checkpointing off, with safecheckpoint and with
torch's checkpoint, from the same seeds, and compare its gradients, parameters,
buffers, modules' attributes and random streams. With --fit, compare the program
under run --fit with the program alone.

The program runs several times, and each run is stopped after a few steps.
Files that it changes through Python or torch.save are put back after each run.
Its other side effects, such as uploads, happen each time.

{program.HELP}"""

_EXIT_CODES = """\
exit codes:
  0  torch's checkpoint, or with --fit that flag, gives the plain result here
  1  torch's checkpoint changes the result, and safecheckpoint does not
  2  no verdict; the output says why
  3  safecheckpoint or --fit differs from the plain result"""


def describe(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--fit] [--steps N] [--json FILE] PROGRAM [args]"
    parser.description, parser.epilog = _DESCRIPTION, _EXIT_CODES
    parser.add_argument(
        "--fit", action="store_true", help="compare the program under --fit with the program alone"
    )
    parser.add_argument(
        "--steps",
        type=_step_count,
        default=3,
        metavar="N",
        help="stop after N optimizer steps, or N backward calls if there is no optimizer "
        "(default: %(default)s)",
    )
    parser.add_argument(
        "--json", type=program.output_file, metavar="FILE", help="also write the verdict as JSON"
    )


def main(arguments: argparse.Namespace) -> int:
    if os.name != "posix":
        raise program.ProgramError("this needs Linux or macOS. Call safecheckpoint.verify(step)")
    warnings: list[str] = []
    try:
        verification = _judge(arguments.program, arguments.steps, arguments.fit, warnings)
    except program.ProgramError:
        raise
    except Exception:  # Python would exit with 1, which is the verdict against torch.
        summary = "No verdict: safecheckpoint verify itself failed."
        verification = Verification(2, summary, error=traceback.format_exc())
    print(verification, flush=True)
    if arguments.json:
        data = {**verification.to_dict(), "warnings": warnings}
        Path(arguments.json).write_text(json.dumps(data, indent=2) + "\n")
    return verification.exit_code


def _judge(words: list[str], steps: int, fits: bool, warnings: list[str]) -> Verification:
    """The warnings about files are also printed at once, since there may be no verdict."""
    # These modules are imported late because they need fcntl, which Windows does not have.
    from .launch import Launcher
    from .workspace import Workspace

    command = program.command_for(words)
    cure = f"start it as: safecheckpoint run {'--fit ' * fits}{shlex.join(words)}"
    print(
        f"verify runs the program {'twice' if fits else 'three times'} or more, up to step "
        f"{steps}, and after each run puts back the files that Python or torch.save changed.",
        file=sys.stderr,
    )
    workspace = Workspace()
    warnings += _warn(workspace.leftovers())
    longer = f"verify more steps, as with --steps {10 * steps}"
    try:
        subject = Subject(Launcher(command, steps, workspace).run, "program", cure, longer)
        return judge_fit(subject) if fits else judge(subject)
    finally:
        warnings += _warn(workspace.changes())


def _warn(found: Iterable[str]) -> list[str]:
    warnings = list(found)
    for warning in warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    return warnings


def _step_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"give a whole number of at least 1, not {text!r}")
    return int(text)
