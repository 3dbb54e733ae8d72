"""The guard, for code that calls ``backward()`` or ``grad()`` inside a backward.

Such a call blocks until it has its result, so the executor cannot take it off the stack. The guard
bounds the stack instead. ``nesting`` keeps each nested call on the calling thread until that
thread's stack is half full, and ``handover`` then carries the work on to a fresh thread.
"""

from .nesting import guarded

__all__ = ["guarded"]
