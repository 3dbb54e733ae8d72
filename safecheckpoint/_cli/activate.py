"""What ``python -m safecheckpoint run`` switches on in each process, once torch is imported."""

from __future__ import annotations

import atexit
import os
import sys

from .. import _report
from .._patch.switch import is_patched, patch
from .._saved import budget as _budget


def activate(is_main: bool) -> None:
    if is_patched():
        return
    patch()
    if size := os.environ.get("SAFECHECKPOINT_BUDGET"):
        _budget.scope.default = _budget.budget(size)
    if os.environ.get("SAFECHECKPOINT_REPORT"):
        report = _report.scope.default = _report.report()
        atexit.register(_print_report, report, is_main)


def _print_report(report: _report.Report, is_main: bool) -> None:
    if is_main:
        print(report, file=sys.stderr)
    elif not _report.is_empty(report):
        rank = os.environ.get("RANK")
        who = f"rank {rank}" if rank and rank.isdigit() else f"process {os.getpid()}"
        sys.stderr.write(f"safecheckpoint, {who}:\n{report}\n")
