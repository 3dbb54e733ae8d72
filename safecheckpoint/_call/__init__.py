"""One checkpointed call, as both engines see it: its function, its arguments and their replay.

``call.py`` has the usual path, and ``recovery.py`` what happens when a recompute fails.
"""

from .call import TOO_MANY_MODULES, Call, Rerun
from .recovery import recompute_checked

__all__ = ["TOO_MANY_MODULES", "Call", "Rerun", "recompute_checked"]
