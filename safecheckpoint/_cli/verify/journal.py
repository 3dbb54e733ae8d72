"""Before the program changes a path, write down what was there, and copy it if it is a file.

Python announces its file calls to audit hooks before it makes them. The start-up module runs this
file in every Python process of a run, so it imports nothing of ours, and works on Python 3.8.

A process changes a path only once the log has a line for it, and appends a line only once the copy
is whole. So the first line for a path shows the original, whichever ranks, threads and signal
handlers race for it, and wherever they are killed. No lock is needed.
"""

from __future__ import annotations

import fcntl
import json
import os
import shutil
import stat
import sys
from contextlib import suppress
from typing import Any, NamedTuple

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# The calls that act on one path, and the position of the folder's descriptor among their arguments.
_ON_A_NAME = {"os.mkdir": 2, "os.remove": 1, "os.rmdir": 1}
_THROUGH_LINKS = {"os.chmod": 2, "os.utime": 3}


class Entry(NamedTuple):
    """What was at a path before the run."""

    # Absolute, and with no symbolic link among its folders.
    path: str
    # The type and the permissions. It is 0 if nothing was there.
    mode: int = 0
    # The device and the inode, which all the names of a file share.
    identity: str = ""
    # Where its copy is, within the journal's folder. A folder has none.
    copy: str = ""
    # Whether the file has other hard links. If it has none, a later file with the same identity has
    # merely reused the inode.
    is_shared: bool = False


class Journal:
    """The log and the copies of one run, in one folder."""

    def __init__(self, folder: str, left_alone: list[str]) -> None:
        self.folder, self._left_alone = folder, left_alone
        self._log, self._bytes_read = os.path.join(folder, "log"), 0
        self._started = os.stat(os.path.join(folder, "lock")).st_mtime
        self._by_path: dict[str, Entry] = {}
        self._by_identity: dict[str, Entry] = {}

    def entries(self) -> dict[str, Entry]:
        """The first entry for each path, from any process."""
        start = self._bytes_read
        with open(self._log, "rb") as log:
            log.seek(start)
            lines = log.read().rpartition(b"\n")[0]
        for line in filter(None, lines.splitlines()):
            # A full disk can cut a line short. The program's call then failed, and changed nothing.
            with suppress(ValueError):
                entry = Entry(*json.loads(line))
                self._by_path.setdefault(entry.path, entry)
                if entry.is_shared:
                    self._by_identity.setdefault(entry.identity, entry)
        self._bytes_read = start + len(lines)
        return self._by_path

    def audit(self, event: str, args: tuple[Any, ...]) -> None:
        """The audit hook. An exception from it, as on a full disk, aborts the program's call."""
        if (event == "open" and args[2] & _WRITES) or event == "os.truncate":
            if not isinstance(args[0], int):  # A descriptor was seen when it was opened.
                self._keep(os.path.realpath(os.fsdecode(args[0])))
        elif event in _THROUGH_LINKS:
            self._keep(os.path.realpath(_resolve(args[0], args[_THROUGH_LINKS[event]])))
        elif event in _ON_A_NAME:
            path = _resolve(args[0], args[_ON_A_NAME[event]])
            if event != "os.mkdir":
                self._refuse_to_remove_copies(path)
            self._keep(path)
        elif event == "os.symlink":
            self._keep(_resolve(args[1], args[2]))
        elif event == "os.link":  # The file can now be written under its new name.
            self._keep(os.path.realpath(_resolve(args[0], args[2])))
            self._keep(_resolve(args[1], args[3]))
        elif event == "os.rename":
            self._keep_renamed(_resolve(args[0], args[2]), _resolve(args[1], args[3]))

    def _refuse_to_remove_copies(self, path: str) -> None:
        if is_within(path, self.folder) or is_within(self.folder, path):
            raise PermissionError(f"safecheckpoint verify keeps your files in {self.folder!r}")

    def _keep_renamed(self, source: str, target: str) -> None:
        self._refuse_to_remove_copies(source)
        self._keep(source)
        self._keep(target)
        if os.path.isdir(source) and not os.path.islink(source):
            for name in os.listdir(source):
                self._keep_renamed(os.path.join(source, name), os.path.join(target, name))

    def _keep(self, path: str) -> None:
        if is_left_alone(path, [self.folder, *self._left_alone]):
            return
        # After the run the log is gone, so this raises and a surviving process cannot write.
        if path in self.entries():
            return
        try:
            entry = self._describe(path)
        except OSError:
            if path in self.entries():  # Another process was quicker, and has removed the file.
                return
            raise
        if entry is not None:
            # The large buffer makes the line a single write, which other processes cannot split.
            with open(self._log, "ab", buffering=2**16) as log:
                log.write(f"\n{json.dumps(entry)}\n".encode())

    def _describe(self, path: str) -> Entry | None:
        """None for a device, a pipe or a socket, which have no contents to lose."""
        try:
            status = os.lstat(path)
        except (FileNotFoundError, NotADirectoryError):
            return Entry(path)
        mode, identity = status.st_mode, identity_of(status)
        parent = self._by_path.get(os.path.dirname(path))
        if parent and not parent.mode and status.st_mtime >= self._started:
            return Entry(path)  # A native library made the file, in a folder that this run made.
        if stat.S_ISDIR(mode):
            return Entry(path, mode)
        if not (stat.S_ISREG(mode) or stat.S_ISLNK(mode)):
            return None
        # The file may have been written already, through another hard link.
        twin = self._by_identity.get(identity)
        source = os.path.join(self.folder, twin.copy) if twin else path
        copy = os.path.join(os.urandom(6).hex(), os.path.basename(path))
        target = os.path.join(self.folder, copy)
        os.mkdir(os.path.dirname(target))
        shutil.copy2(source, target, follow_symlinks=False)
        return Entry(path, mode, identity, copy, status.st_nlink > 1)


def identity_of(status: os.stat_result) -> str:
    return f"{status.st_dev}:{status.st_ino}"


def is_within(path: str, folder: str) -> bool:
    return os.path.join(path, "").startswith(os.path.join(folder, ""))


def is_left_alone(path: str, folders: list[str]) -> bool:
    return "__pycache__" in path.split(os.sep) or any(is_within(path, each) for each in folders)


def _resolve(path: Any, folder_descriptor: int) -> str:
    """The absolute path of a call's argument. If that is a link, it is the link's own path."""
    if isinstance(path, int):
        return _path_of(path)
    path = os.fsdecode(path)
    if folder_descriptor >= 0:
        path = os.path.join(_path_of(folder_descriptor), path)
    folder, name = os.path.split(path.rstrip(os.sep))
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))


def _path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return os.readlink(f"/proc/self/fd/{descriptor}")


def install(run_folder: str) -> None:
    with open(os.path.join(run_folder, "journal.json")) as file:
        sys.addaudithook(Journal(*json.load(file)).audit)
