"""Read the command line, and call a subcommand.

Everything from the program's name onwards belongs to the program, even if it looks like one of our
options. argparse cannot be told that, so the line is cut in two, and argparse gets the first part.
"""

from __future__ import annotations

import argparse
import sys

from .. import __version__
from . import run, selftest, verify
from .program import ProgramError

_COMMANDS = {"run": run, "verify": verify, "selftest": selftest}
_USAGE_ERROR = 2
_INTERRUPTED = 130


def main() -> int:
    """The ``safecheckpoint`` command. Returns its exit code."""
    parser = argparse.ArgumentParser(
        prog="safecheckpoint",
        description="Activation checkpointing that gives the plain result, or says why it cannot.",
        allow_abbrev=False,
    )
    version = f"safecheckpoint {__version__}"
    parser.add_argument("--version", action="version", version=version)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.SUMMARY,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        subparser.add_argument(
            "--version", action="version", version=version, help=argparse.SUPPRESS
        )
        command.describe(subparser)

    words = sys.argv[1:]
    command = _COMMANDS.get(words[0], selftest) if words else selftest
    cut = len(words) if command is selftest else _start_of_program(words, command.TAKE_A_VALUE)
    arguments = parser.parse_args(words[:cut])
    arguments.program = words[cut:]
    try:
        return command.main(arguments)
    except ProgramError as error:
        print(f"safecheckpoint {arguments.command}: {error}", file=sys.stderr)
        return _USAGE_ERROR
    except KeyboardInterrupt:
        print(f"safecheckpoint {arguments.command}: interrupted", file=sys.stderr)
        return _INTERRUPTED


def _start_of_program(words: list[str], take_a_value: tuple[str, ...]) -> int:
    for index in range(1, len(words)):
        word = words[index]
        is_pythons = word.startswith(("-m", "-c")) or word in ("-", "--")
        if (is_pythons or not word.startswith("-")) and words[index - 1] not in take_a_value:
            return index
    return len(words)
