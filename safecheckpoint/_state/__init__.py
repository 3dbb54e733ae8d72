"""The state that a forward saw: recorded, rewound for the recompute, and then restored.

``reach/`` finds what a call can reach, and ``blocks/`` reads the modules among that. Each file in
``kinds/`` looks after one kind of state, and ``snapshot.py`` drives them.
"""

from .blocks.model import TooManyModules
from .entries import is_plain
from .exempt import leave_alone
from .forward import Forward
from .kinds.ambient import Ambient
from .loads import Loads
from .locks import carry_recomputing, is_recomputing
from .names import Names
from .reach import Reach, walk, walk_arguments
from .reach.search import Searcher
from .replay import Attempt, Leaves, Replay
from .snapshot import Snapshot
from .watch import watch_for_overwrite

__all__ = [
    "Ambient", "Attempt", "Forward", "Leaves", "Loads", "Names", "Reach", "Replay", "Searcher",
    "Snapshot", "TooManyModules", "carry_recomputing", "is_plain", "is_recomputing", "leave_alone",
    "walk", "walk_arguments", "watch_for_overwrite",
]  # fmt: skip
