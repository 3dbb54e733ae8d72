"""Train without ever holding a wide tensor: the logits, or a long sequence's MLP activations.

Both are the result of a ``linear`` that has many more outputs than inputs, and later operators
narrow them again. Here that ``linear`` returns a tensor that only knows how to compute its rows,
and the narrowing operators work on a few rows at a time: a tile.

NOTE [Tiles]. The code cites these rules by number.

1. A wide result is deferred, and owns copies of its operands. ::

       logits = head(h)
       head.weight.data.zero_()    # changes nothing about the logits

2. An operator that treats each row alone leaves it deferred. ::

       scores = (logits[:, :-1] / temperature).log_softmax(-1)

3. An operator that narrows it runs at once, in tiles. Its backward computes the tiles again. ::

       chosen = scores.gather(-1, labels)

4. Anything else gets the real tensor, made by running the deferred calls as they were written. A
   hook that comes after a narrowing makes that narrowing's backward form the whole gradient. ::

       logits.sort()
       Loss.apply(logits, labels)

5. A result is deferred only where that lowers the peak, counted with the copies. ::

       head(h[:, -1])    # as in generation: so few rows are smaller than the weight
       logits[:, -1] / 0.8    # is computed at once, for the same reason

``find`` picks the layers and ``layer`` runs them. ``tensor`` has the subclass that they return, and
``deferred`` what such a tensor knows. ``rowwise`` has the operators of rule 2, and ``narrowing``
those of rule 3. ``nodes`` computes any rows, and ``backward`` the gradients. ``functions`` deals
with custom autograd Functions, which ``__torch_function__`` does not see.
"""

from .find import find_head, find_mlp_layers, vocabularies_of
from .layer import run_deferring
from .origin import LOGITS, MLP, Listener, Purpose

__all__ = [
    "LOGITS",
    "MLP",
    "Listener",
    "Purpose",
    "find_head",
    "find_mlp_layers",
    "run_deferring",
    "vocabularies_of",
]
