"""Libraries' own checkpoints: autograd Functions that run a callable in both passes.

Many of these Functions rewind neither the random stream nor autocast. Their code is left as it is,
and is given a ``stand_in`` for the callable. ``classes`` decides which Functions get one, and
``passes`` rewinds and checks the second call through it. ``arguments`` prepares what the library is
given. ``outside`` and ``sources`` are for the tensors that the callable reads without the library's
knowledge, as from a closure. ``plain`` is for runs with checkpointing off, and ``audited`` for
calls that are only watched.
"""

from .arguments import alias_of, own_tensor, with_a_gradient
from .audited import run_audited
from .classes import choices, cover, install
from .passes import run_covered, site_via

__all__ = [
    "alias_of",
    "choices",
    "cover",
    "install",
    "own_tensor",
    "run_audited",
    "run_covered",
    "site_via",
    "with_a_gradient",
]
