"""The command line: ``python -m safecheckpoint run``.

It becomes ``python script.py`` itself, so argv, ``sys.path``, the exit code and tracebacks are
Python's own. The environment carries a start-up module that patches torch once it is imported, in
that process and in its children.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys

from . import __version__
from ._base.sizes import parse_size

_USAGE = "python -m safecheckpoint run [--report] [--budget SIZE] (script.py | -m module) [args]"
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_cli", "startup")


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m safecheckpoint",
        usage=_USAGE,
        description="Run a program as python does, with torch's checkpoint replaced by a safe one.",
        allow_abbrev=False,
    )
    parser.add_argument("command", choices=["run"], help="run a script or a module")
    parser.add_argument("--report", action="store_true", help="print what was done, at exit")
    parser.add_argument(
        "--budget", type=_size, metavar="SIZE", help="keep up to SIZE of activations, such as 2GiB"
    )
    parser.add_argument("--version", action="version", version=f"safecheckpoint {__version__}")
    return parser


def _split(argv: list[str]) -> tuple[list[str], list[str]]:
    """Our arguments, and the program's. The program's are passed on untouched."""
    for index, word in enumerate(argv[1:], 1):
        is_ours = word.startswith("-") and not word.startswith("-m") and word not in ("-", "--")
        if not is_ours and argv[index - 1] != "--budget":
            return argv[:index], argv[index:]
    return argv, []


def _environment(options: argparse.Namespace) -> dict[str, str]:
    inherited = os.environ.get("PYTHONPATH")
    return {
        **os.environ,
        "PYTHONPATH": _STARTUP + (os.pathsep + inherited if inherited else ""),
        "SAFECHECKPOINT_MAIN": "1",
        "SAFECHECKPOINT_REPORT": "1" if options.report else "",
        "SAFECHECKPOINT_BUDGET": "" if options.budget is None else str(options.budget),
    }


def _main(argv: list[str]) -> int:
    parser = _parser()
    ours, program = _split(argv)
    options = parser.parse_args(ours)
    if program in ([], ["-m"], ["--"]):
        parser.error("name a script, or a module after -m")
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error(
            "python's -I, -E and -S would switch the patch off. Leave them out, or call "
            "safecheckpoint.patch() in the program"
        )
    # Flags such as -u and -W that were given to python itself.
    flags = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    if flags and flags[-1].endswith("m") and sys.orig_argv[-len(sys.argv)] == __package__:
        flags[-1:] = [] if flags[-1] == "-m" else [flags[-1][:-1]]
    command = [sys.executable, *flags, *program]
    if os.name == "posix":
        os.execve(sys.executable, command, _environment(options))
    return subprocess.call(command, env=_environment(options))


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1:]))
