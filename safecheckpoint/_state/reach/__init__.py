"""Finding what a checkpointed call can read and write.

``walker.py`` does the walk, and ``found.py`` describes its result. The walk knows no kind of state:
each kind picks what it looks after from that result.
"""

from .found import Reach, Role
from .walker import walk, walk_arguments

__all__ = ["Reach", "Role", "walk", "walk_arguments"]
