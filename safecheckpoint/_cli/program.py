"""Turn PROGRAM into a command, and make the environment that patches it.

The program is started as the user would start it, so its argv, ``sys.path``, exit code and
tracebacks are Python's own. All that is added is a folder on ``PYTHONPATH``, whose start-up module
runs in the program and in every Python process below it.
"""

from __future__ import annotations

import argparse
import os
import shutil
import sys
from pathlib import Path

HELP = """\
PROGRAM is a script, -m module, -c code, or a command on the path, such as
"torchrun --nproc-per-node=2 train.py". All that follows it is passed on to it."""

_STARTUP = str(Path(__file__).absolute().parent / "startup")
_PYTHON_SUFFIXES = (".py", ".pyc", ".pyz", ".zip")


class ProgramError(Exception):
    """The program cannot be started. The message is one line."""


def command_for(words: list[str]) -> list[str]:
    """The command that runs PROGRAM and its arguments."""
    if words[:1] == ["--"] and len(words) > 1:
        return _file_or_command(words[1], words[2:])
    if words in ([], ["-m"], ["-c"], ["--"]):
        raise ProgramError("name a script, a module after -m, code after -c, or a command")
    if words[0].startswith("-"):
        return [*_python(), *words]
    return _file_or_command(words[0], words[1:])


def patched_environment(variables: dict[str, str]) -> dict[str, str]:
    """This process's environment, with the start-up module and with these variables."""
    paths = filter(None, [_STARTUP, os.environ.get("PYTHONPATH")])
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(paths),
        "SAFECHECKPOINT_MAIN": "1",
        **variables,
    }


def output_file(text: str) -> str:
    """Check, before a long run, that its result can be written. For argparse's ``type``."""
    path = Path(text).absolute()  # The program may change its working directory.
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a file in an existing folder")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"{text!r} cannot be written")
    return str(path)


def _file_or_command(name: str, arguments: list[str]) -> list[str]:
    # A folder is a program only if it has a __main__, and may well share its name with a command.
    if os.path.exists(name) and (not os.path.isdir(name) or Path(name, "__main__.py").exists()):
        if _is_foreign_executable(name):
            return [os.path.abspath(name), *arguments]
        return [*_python(), *(["--"] if name.startswith("-") else []), name, *arguments]
    # Also look beside the interpreter, for a virtual environment that has not been activated.
    found = shutil.which(name) or shutil.which(name, path=os.path.dirname(sys.executable))
    if found is None:
        raise ProgramError(f"{name!r} is neither a script nor a command on the path")
    return [found, *arguments]


def _is_foreign_executable(name: str) -> bool:
    """Whether the file is a binary or, say, a shell script."""
    if name.endswith(_PYTHON_SUFFIXES) or not (os.path.isfile(name) and os.access(name, os.X_OK)):
        return False
    with open(name, "rb") as file:
        first_line = file.readline(256)
    return b"python" not in first_line if first_line.startswith(b"#!") else b"\0" in first_line


def _python() -> list[str]:
    """This interpreter, with the flags, such as -u, that came before ``-m safecheckpoint``."""
    flags = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    module = sys.orig_argv[-len(sys.argv)]
    if module == "safecheckpoint" and flags and flags[-1].endswith("m"):
        # The -m may be joined to other flags, as in -um.
        flags[-1:] = [] if flags[-1] == "-m" else [flags[-1][:-1]]
    elif module != "-msafecheckpoint":
        # Started as the console script, whose interpreter flags come from pip and not the user.
        return [sys.executable]
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise ProgramError(
            "python's -I, -E and -S would switch the patch off. Leave them out, or call "
            "safecheckpoint.patch() in the program"
        )
    return [sys.executable, *flags]
