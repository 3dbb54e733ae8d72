"""Reading a program's state, finding what has changed in it, and writing it back.

This folder decides nothing: ``_call/`` says what is rewound, and when. ``walk.py`` finds what a
call can reach. A ``Record`` is that state at one moment, and two records give a list of changes.
"""

from .ambient import Ambient
from .change import MISSING, Change, Entry, Role
from .exempt import leave_alone
from .kinds import is_plain
from .locks import carry_recomputing, is_recomputing
from .record import Record

__all__ = [
    "MISSING", "Ambient", "Change", "Entry", "Record", "Role", "carry_recomputing", "is_plain",
    "is_recomputing", "leave_alone",
]  # fmt: skip
