"""The files through which ``verify`` and the program's processes talk during one run.

task.json         the way to run in, the number of steps, and whether determinism is strict
journal.json      where the originals of files are kept, and which folders are left alone
output            all that the program prints
ID.group          locked while any Python process of that process group lives
NAME.recording    what one process has observed so far, as one pickle after another
N.step            some process has finished step N
NAME.held         locked while the first process that wanted that name lives
NAME.stopped      that process has made all its steps, and will make no more
NAME.ended        it has also cleaned up, and may be killed
"""

from __future__ import annotations

import dataclasses
import itertools
import json
import pickle
from contextlib import suppress
from pathlib import Path

from ..._verify.records import Recording, Way

VARIABLE = "SAFECHECKPOINT_VERIFY"  # holds the folder's path; the start-up module reads it too


class Folder:
    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self.output = self.path / "output"

    def write_task(self, way: Way, steps: int, is_strict: bool) -> None:
        (self.path / "task.json").write_text(json.dumps([way.name, steps, is_strict]))

    def read_task(self) -> tuple[Way, int, bool]:
        way, steps, is_strict = json.loads((self.path / "task.json").read_text())
        return Way[way], steps, is_strict

    def mark(self, name: str, event: str) -> None:
        (self.path / f"{name}.{event}").touch()

    def marked(self, event: str) -> list[Path]:
        return sorted(self.path.glob(f"*.{event}"))

    def claim(self, wanted: str) -> str:
        """Reserve a name for this process. Processes that want the same one are numbered."""
        for number in itertools.count(1):
            name = wanted if number == 1 else f"{wanted} {number}"
            with suppress(FileExistsError):
                (self.path / f"{name}.recording").touch(exist_ok=False)
                break
        return name

    def hand_over(self, name: str, recording: Recording) -> None:
        """Append the recording to the process's file, and take its observations out of memory."""
        with open(self.path / f"{name}.recording", "ab") as file:
            pickle.dump(recording, file)
        recording.observations.clear()

    def recordings(self) -> dict[str, Recording]:
        found = {path.stem: _read(path) for path in self.marked("recording")}
        return {"": found["process"]} if list(found) == ["process"] else found


def _read(path: Path) -> Recording:
    whole = Recording()
    # The last pickle is cut short if the process died while writing it.
    with open(path, "rb") as file, suppress(EOFError, pickle.UnpicklingError):
        while True:
            part = pickle.load(file)
            whole = dataclasses.replace(part, observations=whole.observations + part.observations)
    return whole
