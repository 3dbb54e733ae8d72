"""The state that a forward saw: recorded, rewound for the recompute, and then restored.

``walk/`` finds what a call can reach. Each file in ``kinds/`` looks after one kind of state among
that, through the methods in ``interface.py``. ``snapshot.py`` drives them.
"""

from .exempt import leave_alone
from .interface import Attempt, Forward, Replay
from .kinds.ambient import Ambient
from .locks import carry_recomputing, is_recomputing
from .snapshot import Snapshot

__all__ = [
    "Ambient",
    "Attempt",
    "Forward",
    "Replay",
    "Snapshot",
    "carry_recomputing",
    "is_recomputing",
    "leave_alone",
]
