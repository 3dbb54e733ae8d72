"""What the peak of memory is made of.

Nothing here watches the allocator. ``usage`` adds up what the regions say that they hold, and
``census`` looks for the weights and the optimizers' state. ``parts`` has the resulting table, and
the advice that follows from it.
"""

from .parts import MemoryData, Part, advice, table
from .usage import Usage

__all__ = ["MemoryData", "Part", "Usage", "advice", "table"]
