"""The state that a forward saw: recorded, rewound for the recompute, and then restored.

``reach/`` finds what a call can reach, and ``blocks/`` reads the modules among that. Each file in
``kinds/`` looks after one kind of state, and ``snapshot.py`` drives them.
"""

from .blocks.model import TooManyModules
from .exempt import leave_alone
from .forward import Forward
from .kinds.ambient import Ambient
from .locks import carry_recomputing, is_recomputing
from .reach import Reach, walk
from .replay import Attempt, Replay
from .snapshot import Snapshot

__all__ = [
    "Ambient", "Attempt", "Forward", "Reach", "Replay", "Snapshot", "TooManyModules",
    "carry_recomputing", "is_recomputing", "leave_alone", "walk",
]  # fmt: skip
