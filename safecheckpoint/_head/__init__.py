"""Train a language model without ever holding its logits.

The logits, their log-softmax and its gradient each take tokens times vocabulary numbers, and so set
the peak whatever is checkpointed. Here the output layer returns a tensor that only knows how to
compute them, and ``cross_entropy`` does so for a few rows at a time.

``layer`` finds and runs the output layer. ``logits`` has the tensor that it returns, ``formula``
what that tensor knows, and ``steps`` the operators that leave it deferred. ``loss`` has the tiles,
and ``family`` makes the real logits when something else needs them.
"""

from .family import REAL, TILED
from .layer import find_head, run_head

__all__ = ["REAL", "TILED", "find_head", "run_head"]
