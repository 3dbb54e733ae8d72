"""What the start-up module switches on in each of the program's processes, once torch is imported.

Under ``run`` that is the patch or the audit, the process-wide defaults, and a report at exit. A
launcher such as torchrun makes no checkpointed call itself. A child with something to report
therefore creates a marker file, so that the launcher does not end the output by saying that no call
was made.
"""

from __future__ import annotations

import atexit
import functools
import json
import multiprocessing.util
import os
import secrets
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from .. import _options, _report
from .._audit import describe, ledger
from .._fit import closing, fit, notice
from .._patch import auditing, patch
from .._saved import budget as _budget
from .cover import cover_by_name
from .run import Settings, written_at
from .verify import folder as _verify_folder

_MARK = "SAFECHECKPOINT_CHILD_REPORTED"  # the variable that holds the marker file's path
_is_active = False


def activate(is_main: bool) -> None:
    """``is_main`` is true in the process that the command line started."""
    global _is_active
    if _is_active:
        return
    _is_active = True
    settings = Settings.inherited()
    if settings.cover:
        cover_by_name(settings.cover, is_main)
    until_exit = ExitStack()
    # atexit runs handlers in reverse order, so this one runs after the report is printed.
    atexit.register(until_exit.close)
    if settings.audit:
        until_exit.enter_context(auditing())
    else:
        patch()
    if settings.budget is not None or settings.peak is not None:
        _budget.scope.default = _budget.budget(settings.budget, peak=settings.peak)
    _options.scope.default = _options.options(
        determinism_check=settings.check,
        on_mismatch=settings.on_mismatch,
        on_keep=settings.on_keep,
        rewind=settings.rewind,
    )
    if settings.report or settings.report_json or settings.audit or settings.minds_memory:
        if is_main:
            name = f"safecheckpoint-{secrets.token_hex(8)}"
            os.environ[_MARK] = os.path.join(tempfile.gettempdir(), name)
        report = _report.report_until_exit()
        if settings.minds_memory:
            until_exit.enter_context(closing.count_weights_after_steps(report))
        hand_in = functools.partial(_hand_in, report, settings, os.environ.get(_MARK))
        atexit.register(hand_in, is_main)
        after_fork = functools.partial(_after_fork, hand_in, os.getpid())
        multiprocessing.util.register_after_fork(report, after_fork)
    if settings.fit:
        fit(offload=bool(settings.offload))
    if _verify_folder.VARIABLE in os.environ:
        from .verify.watch import watch

        watch()


def _after_fork(hand_in: Callable[[bool], None], owner: int, report: _report.Report) -> None:
    """Have a forked worker report at its end, since it runs no atexit handlers.

    Most workers only load data, so a worker reports only if its rows have changed since the fork.
    """
    inherited = report.rows

    def at_its_end() -> None:
        if report.rows != inherited:
            hand_in(False)

    if os.getpid() != owner:
        multiprocessing.util.Finalize(None, at_its_end, exitpriority=0)


def _hand_in(report: _report.Report, settings: Settings, mark: str | None, is_main: bool) -> None:
    child_reported = False
    error = closing.uncaught_error()
    has_news = bool(report.rows) or notice.has_found_a_model or closing.is_out_of_memory(error)
    if mark is not None:
        with suppress(OSError):
            if is_main:
                os.unlink(mark)
                child_reported = True
            elif has_news:
                Path(mark).touch(exist_ok=False)
    has_file = is_main and not _is_file_taken(settings)
    if not has_news and (child_reported or not has_file):
        return
    rank = os.environ.get("RANK", "")
    who = f"rank {rank}" if rank.isdigit() else "" if has_file else f"process {os.getpid()}"
    texts, data = [str(report)] if settings.report else [], dict(report.to_dict())
    if settings.audit:
        data["audit"] = audit = ledger.to_dict(report.rows)
        texts.append(describe(audit))
    if settings.minds_memory:
        notice.say_news(is_complete=False)
        flags = bool(settings.fit), bool(settings.offload), settings.peak, settings.budget
        texts += closing.lines(report, closing.Asked(*flags, settings.report), error)
    if texts:
        notice.write_to_stderr("\n".join([f"safecheckpoint, {who}:", *texts] if who else texts))
    if settings.report_json:
        path = Path(settings.report_json)
        if who:
            path = path.with_name(f"{path.stem}.{who.replace(' ', '')}{path.suffix}")
        path.write_text(json.dumps(data, indent=2) + "\n")


def _is_file_taken(settings: Settings) -> bool:
    """Whether another program of this run has already written a JSON report with calls in it.

    Each program that a shell script starts counts as main. The first with calls gets the file.
    """
    path = settings.report_json
    if path is None or written_at(path) in (None, settings.report_json_written):
        return False
    return '"rows": []' not in Path(path).read_text()
