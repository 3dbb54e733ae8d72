"""``fit`` and ``run --fit``: the least memory for a program that has no checkpoints of its own.

Such a program is written for one pass. So where a saving is not safe, it goes without, and says so.

``switch`` turns all this on and off. ``calls`` sees every module's call, and ``models`` picks the
blocks and the wide layers of each new model. ``forwards`` runs those. ``interception`` and
``output`` see what a block does that no record shows. ``notice`` says what was done, at the end of
a step, and ``closing`` where the memory went, at the end of the program.
"""

from .switch import fit

__all__ = ["fit"]
