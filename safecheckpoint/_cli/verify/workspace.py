"""Give each run the user's files as they were, and say what could not be put back.

The journal lives in the working folder. That is where there is room for a checkpoint, where it
outlasts a container, and where the next ``verify`` finds it if this one is killed.
"""

from __future__ import annotations

import fcntl
import json
import os
import shutil
import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..program import ProgramError
from .folder import Folder
from .journal import Entry, Journal, identity_of, is_left_alone, is_within
from .restore import restore, stamp_of

_PREFIX = ".safecheckpoint-verify-"
_MOST_LISTED = 100_000  # The working folder may hold a whole data set.
_MOST_NAMED = 20
_CACHES = (
    *("~/.cache", "~/Library/Caches", "~/.triton", "$XDG_CACHE_HOME", "$PYTHONPYCACHEPREFIX"),
    *("$HF_HOME/hub", "$HF_HOME/datasets", "$HF_HOME/modules", "$HF_HOME/xet", "$HF_HUB_CACHE"),
    *("$HF_DATASETS_CACHE", "$TRANSFORMERS_CACHE", "$TORCH_HOME/hub", "$TORCH_EXTENSIONS_DIR"),
    *("$TORCHINDUCTOR_CACHE_DIR", "$TRITON_CACHE_DIR", "/proc", "/sys"),
)


class Workspace:
    """The user's files, from before the first run until after the last."""

    def __init__(self) -> None:
        self._root = os.getcwd()
        self._home = Path(self._root if os.access(self._root, os.W_OK) else tempfile.gettempdir())
        self._caches = _caches(self._root)
        self._before = self._listing()

    @contextmanager
    def protected(self, folder: Folder) -> Iterator[None]:
        """Undo what the block's processes do to files. All must have exited when the block ends."""
        # Files that a native library created in an earlier run do not count as the user's.
        originals = set(map(identity_of, self._before.values()))
        at_start = {
            identity: (path, status)
            for path, status in self._listing().items()
            if (identity := identity_of(status)) in originals
        }
        place = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=self._home)).resolve()
        left_alone = [*self._caches, str(folder.path.resolve())]
        (place / "log").touch()
        (folder.path / "journal.json").write_text(json.dumps([str(place), left_alone]))
        lock = os.open(place / "lock", os.O_CREAT | os.O_RDWR, 0o600)
        journal = Journal(str(place), left_alone)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            # Two verify commands in one folder would each take the other's changes for originals,
            # and restore them.
            if any(other.name != place.name for other in self._journals(are_in_use=True)):
                raise ProgramError("another verify is running in this folder. Wait for it to end")
            yield
        finally:
            copied = {entry.identity for entry in journal.entries().values()}
            failures = restore(journal, {k: v for k, v in at_start.items() if k not in copied})
            os.close(lock)
            if failures:
                lines = [f"{_where(place, e)} ({error.strerror})" for e, error in failures.items()]
                raise ProgramError("\n".join(["these could not be put back:", *lines]))
            shutil.rmtree(place)

    def leftovers(self) -> Iterator[str]:
        """Warnings that say where a killed ``verify`` left its copies of the user's files.

        The copies are not put back, because real training may have written those files since.
        """
        for place in self._journals(are_in_use=False):
            entries = Journal(str(place), []).entries().values()
            kept = [each for each in entries if each.copy and os.path.lexists(place / each.copy)]
            lines = [_where(place, entry) for entry in kept]
            lines += [
                f"  {entry.path!r} did not exist"
                for entry in entries
                if not entry.mode and os.path.lexists(entry.path)
            ]
            heading = (
                "an earlier verify ended before it had put its files back. Take what you need "
                f"from {str(place)!r}, and then remove that folder."
            )
            yield "\n".join([heading, *lines])

    def changes(self) -> Iterator[str]:
        """Warnings about files that still differ after every run has been undone."""
        now = self._listing()
        if max(len(self._before), len(now)) >= _MOST_LISTED:
            yield f"only {_MOST_LISTED:,} files of the working folder were checked for changes."
            now = {path: os.lstat(path) for path in self._before if os.path.lexists(path)}
        our_output = {identity_of(os.fstat(descriptor)) for descriptor in (1, 2)}
        names = [
            repr(os.path.relpath(path, self._root))
            for path, status in sorted({**self._before, **now}.items())
            if stamp_of(self._before.get(path)) != stamp_of(now.get(path))
            and identity_of(status) not in our_output
        ]
        if names:
            more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
            yield (
                "these files were changed in a way that verify cannot undo, as by a native "
                f"library or another program: {', '.join(names[:_MOST_NAMED])}{more}."
            )

    def _journals(self, are_in_use: bool) -> list[Path]:
        locks = filter(lambda lock: os.access(lock, os.W_OK), self._home.glob(f"{_PREFIX}*/lock"))
        return sorted(lock.parent for lock in locks if is_locked(lock) == are_in_use)

    def _listing(self) -> dict[str, os.stat_result]:
        """The files under the working folder, nearest first."""
        found: dict[str, os.stat_result] = {}
        folders = deque([self._root])
        while folders:
            with suppress(OSError), os.scandir(folders.popleft()) as items:
                for item in items:
                    if len(found) >= _MOST_LISTED:
                        return found
                    if not item.is_dir(follow_symlinks=False):
                        found[item.path] = item.stat(follow_symlinks=False)
                    elif not (_PREFIX in item.name or is_left_alone(item.path, self._caches)):
                        folders.append(item.path)
        return found


def is_locked(path: Path) -> bool:
    # NFS grants an exclusive lock only on a file that is open for writing.
    with open(path, "r+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _caches(root: str) -> list[str]:
    """The cache folders to leave alone, except any that contains the working folder."""
    paths = (os.path.expanduser(os.path.expandvars(each)) for each in _CACHES)
    folders = (os.path.realpath(path) for path in paths if "$" not in path)
    return [folder for folder in folders if not is_within(root, folder)]


def _where(place: Path, entry: Entry) -> str:
    return f"  {entry.path!r}" + (f" is kept as {str(place / entry.copy)!r}" if entry.copy else "")
