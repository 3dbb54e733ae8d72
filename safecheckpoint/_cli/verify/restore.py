"""Restore the paths that a journal lists. A path that it does not list is never removed."""

from __future__ import annotations

import errno
import filecmp
import os
import shutil
import stat
import tempfile
from collections.abc import Mapping
from contextlib import suppress

from .journal import Entry, Journal, identity_of

# Some of the user's files by identity, each with its path and its status before the run.
Originals = Mapping[str, tuple[str, os.stat_result]]


def restore(journal: Journal, uncopied: Originals) -> dict[Entry, OSError]:
    """Restore each path in the journal, and return the entries that could not be put back.

    Args:
        uncopied: the user's files that have no copy. A tool such as ``mv`` may have moved one to a
            path that the program had written, and it must not be removed from there.
    """
    entries = sorted(journal.entries().values())  # A folder comes before what is in it.
    for entry in reversed(entries):
        with suppress(OSError):  # A leftover that blocks an original is reported by the loop below.
            _clear(entry, uncopied)
    failures = {}
    for entry in entries:
        try:
            if entry.mode:
                _put_back(entry, os.path.join(journal.folder, entry.copy))
        except OSError as error:
            failures[entry] = error
    return failures


def _clear(entry: Entry, uncopied: Originals) -> None:
    """Remove what is at the path, unless it is the folder or the file that was there before."""
    _require_same_place(entry.path)
    status = os.lstat(entry.path)
    if stat.S_ISDIR(status.st_mode):
        if not stat.S_ISDIR(entry.mode):
            os.rmdir(entry.path)
    elif _is_same_file(entry):
        return
    elif not _may_be_the_users(status, uncopied):
        os.unlink(entry.path)
    elif entry.mode:
        # Move the file aside to make room for the original. ``Workspace.changes`` reports it later.
        folder, name = os.path.split(entry.path)
        os.rename(entry.path, os.path.join(tempfile.mkdtemp(prefix="set-aside-", dir=folder), name))


def _may_be_the_users(status: os.stat_result, uncopied: Originals) -> bool:
    """Whether the file may be one of the user's, moved here by a tool such as ``mv``.

    A matching inode is not enough. When native code replaces a file, such as a profiler's trace, a
    new file can reuse the old inode.
    """
    if (original := uncopied.get(identity_of(status))) is None:
        return False
    path, before = original
    return stamp_of(status) == stamp_of(before) or not os.path.lexists(path)


def stamp_of(status: os.stat_result | None) -> tuple[int, int] | None:
    """The size and the modification time, which a move keeps and a write changes."""
    return None if status is None else (status.st_size, status.st_mtime_ns)


def _put_back(entry: Entry, copy: str) -> None:
    path = entry.path
    _require_same_place(path)
    if not os.path.lexists(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if entry.copy:
            shutil.move(copy, path)
        else:
            os.mkdir(path)
    elif _is_same_file(entry):
        _rewrite(path, copy)
    elif entry.copy or not stat.S_ISDIR(os.lstat(path).st_mode):
        raise FileExistsError(errno.EEXIST, "Something else is in its place")
    if os.lstat(path).st_mode != entry.mode and not os.path.islink(path):
        os.chmod(path, stat.S_IMODE(entry.mode))


def _rewrite(path: str, copy: str) -> None:
    """Restore the contents in place, which keeps the file's owner and restores its hard links."""
    filecmp.clear_cache()
    if not filecmp.cmp(copy, path, shallow=False):
        if not os.access(path, os.W_OK):
            os.chmod(path, stat.S_IRUSR | stat.S_IWUSR)
        shutil.copyfile(copy, path)
    before = os.stat(copy)
    if os.stat(path).st_mtime_ns != before.st_mtime_ns:
        with suppress(PermissionError):  # Only its owner may set a file's time.
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def _is_same_file(entry: Entry) -> bool:
    status = os.lstat(entry.path)
    are_files = stat.S_ISREG(status.st_mode) and stat.S_ISREG(entry.mode)
    return are_files and identity_of(status) == entry.identity


def _require_same_place(path: str) -> None:
    """Raise if a symlink has replaced a parent folder, as the path then leads to another file."""
    folder = os.path.dirname(path)
    if os.path.realpath(folder) != folder:
        raise NotADirectoryError(errno.ENOTDIR, "A link has replaced its folder")
