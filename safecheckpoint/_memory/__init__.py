"""What the peak of memory is made of.

Nothing here watches the allocator. ``usage`` adds up what the regions say that they hold, and
``census`` looks for the weights and the optimizers' state. ``phases`` reads the high-water mark
along a step. ``parts`` has the resulting table, and the advice that follows from it.
"""

from .parts import MemoryData, Part, Phase, advice, phase_of, table
from .usage import Usage

__all__ = ["MemoryData", "Part", "Phase", "Usage", "advice", "phase_of", "table"]
