"""``safecheckpoint verify``: the three runs as child processes, each stopped after a few steps.

``launch`` starts a run and ends it. ``watch`` works inside the program's processes. The two talk
only through the files of a temporary ``folder``, which works across any launcher in between.
"""

from __future__ import annotations

import argparse
import json
import os
import shlex
import traceback
from pathlib import Path

from ..._verify.judge import Subject, judge
from ..._verify.verification import Verification
from .. import program

SUMMARY = "find out whether torch's checkpoint changes a program's result"
TAKE_A_VALUE = ("--steps", "--json")

_DESCRIPTION = f"""\
Run an unchanged program with checkpointing off, with safecheckpoint and with
torch's checkpoint, from the same seeds, and compare its gradients, parameters,
buffers and random streams.

The program runs several times (three or four), with all its side effects, such
as the files that it writes. Each run is stopped after a few steps.

{program.HELP}"""

_EXIT_CODES = """\
exit codes:
  0  torch's checkpoint gives the plain result here
  1  torch's checkpoint changes the result, and safecheckpoint does not
  2  no verdict; the output says why
  3  safecheckpoint differs from the plain result; please report that"""


def describe(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--steps N] [--json FILE] PROGRAM [args]"
    parser.description, parser.epilog = _DESCRIPTION, _EXIT_CODES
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
    from .launch import Launcher  # It imports fcntl, which only those systems have.

    command = program.command_for(arguments.program)
    cure = f"start it as: safecheckpoint run {shlex.join(arguments.program)}"
    try:
        verification = judge(Subject(Launcher(command, arguments.steps).run, "program", cure))
    except program.ProgramError:
        raise
    except Exception:  # Python would exit with 1, which is the verdict against torch.
        summary = "No verdict: safecheckpoint verify itself failed."
        verification = Verification(2, summary, error=traceback.format_exc())
    print(verification, flush=True)
    if arguments.json:
        Path(arguments.json).write_text(json.dumps(verification.to_dict(), indent=2) + "\n")
    return verification.exit_code


def _step_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"give a whole number of at least 1, not {text!r}")
    return int(text)
