"""One checkpointed call: what its recompute sees, and which of that recompute's writes stand.

A function that runs twice can go wrong in two ways. Its second run can *see* other state than the
first did, and it can *write* state a second time. Guessing what a program means by a write always
goes wrong for some program. So the engine changes as little as it can, and asks the check.

NOTE [The rules]. The code cites them by number.

1. One walk makes one flat record of all that the call can reach, and only entries that differ are
   ever written. ::

       checkpoint(block, x)    # records block's attributes, buffers and children, the
                               # random streams and the settings. Weights are not copied.

2. The recompute first sees today's data, as on torch. If it is not exact, what other code has
   changed is rewound; then the forward's own updates; then its flags. The first exact attempt wins,
   and the call site starts there next time. Streams and settings are rewound in all of them. ::

       y = checkpoint(block, x)
       block.is_recording = False    # stays False for the recompute: the result is the same
       block.eval()                  # is rewound: without its dropout the result would differ

3. The check misses no element, which is what makes rule 2 safe. Beside samples of every saved
   tensor, it compares a checksum of the last ones, into which any difference flows. ::

       y = checkpoint(lambda t: (t * self.mask).sin(), x)
       self.mask = self.mask.index_fill(0, row, 0)    # No sample has that row.

4. A write to anything that the forward also wrote is undone, unless it takes the forward's write
   back. What the function writes in its closure or its globals is its output, and stands. ::

       self.calls += 1                                 # undone
       self.stash.pop() if again else self.stash.append(scale)    # stands
       losses.append(h.norm())                         # in a closure: happens twice

5. A load stands. It is known by its values: a write that ends with the forward's values in memory
   that the graph holds, or a weight that was away. At such a call site, only the second steps of
   counters, logs and statistics are undone. ::

       block.weight.data = slot.copy_(parked[block])    # in each pass

6. If the forward writes a tensor that has no copy, the region holds its activations and tries one
   recompute. If that is exact, the call site stops holding. Otherwise the region is kept, and later
   calls copy the tensor. ::

       bank[rows] = h.detach()         # The result does not depend on it: exact.
       self.codebook.lerp_(h, 0.1)     # It is read too: kept once, and then copied.

7. If the recompute has written something that the forward did not, it runs on past its last save,
   in case that is a push whose pop is still to come. If an update remains, it is tried again with
   more rewound. If it still remains, the function knows which pass it is in, and it stands. The
   same test is made of a number that it has counted back. ::

       if self.calls % 10 == 0: self.average += h    # undone, by rewinding self.calls
       self.turn = 1 - self.turn                     # undone, by rewinding self.turn
       if is_recomputing(): self.cursor += 1         # stands

8. A random stream that moved while another thread ran may be that thread's. It is then data, under
   rule 2. So may a new key, item or flag where the forward wrote none, which then stays. ::

       random.shuffle(batch)    # in a loader thread, which must not repeat its numbers

9. A program that is written for one pass, as under ``--fit``, counts on no recompute. All that is
   in reach is rewound at once, and no write stands but a load. Hooks, closures and the variables of
   other files are in reach too. A call that could not be repeated without a trace is kept. ::

       moe_utils.LOSSES.append(loss)    # undone, although rule 4 would let it stand
       print(loss)                      # cannot be undone, so this call is kept

``call.py`` records the forward. ``writes.py``, ``obstacles.py`` and ``unrecorded.py`` find out what
it did. ``recompute.py`` makes the attempts. For each, ``plan.py`` says what to rewind, ``undo.py``
what to undo, and ``replay.py`` does both. ``surroundings.py`` has the streams and the settings.
``one_pass.py`` and ``inputs.py`` have what only rule 9 needs.
"""

from .attempt import Attempt
from .call import Call, Recomputer
from .one_pass import OnePass
from .recompute import recompute_checked, recompute_if_exact

__all__ = ["Attempt", "Call", "OnePass", "Recomputer", "recompute_checked", "recompute_if_exact"]
