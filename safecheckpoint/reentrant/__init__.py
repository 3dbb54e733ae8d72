"""A backward inside a backward, without the stack.

The ``backward`` of a ``reentrant.Function`` yields its nested calls, and one loop runs them.
"""

from ._checkpoint import checkpoint
from ._function import Function
from ._limits import limits
from ._requests import backward, grad

__all__ = ["Function", "backward", "checkpoint", "grad", "limits"]
