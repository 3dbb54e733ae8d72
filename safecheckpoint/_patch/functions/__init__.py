"""Libraries' own checkpoints: autograd Functions that run a callable in both passes.

Many rewind neither the random stream nor autocast. Their code is left as it is, and is given a
``stand_in`` for the callable. ``classes`` decides which Functions get one, and ``passes`` rewinds
and checks the second call through it. ``frozen`` is for inputs that need no gradient, ``plain`` for
runs with checkpointing off, and ``audited`` for calls that are only watched.
"""

from .audited import run_audited
from .classes import choices, cover, install
from .frozen import alias_of
from .passes import run_covered, site_via

__all__ = ["alias_of", "choices", "cover", "install", "run_audited", "run_covered", "site_via"]
