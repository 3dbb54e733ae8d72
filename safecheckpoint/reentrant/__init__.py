"""A backward inside a backward, without the stack.

torch's engine recurses when a backward calls ``backward()`` or ``grad()``, so deep nesting runs out
of stack or threads. The ``backward`` of a ``reentrant.Function`` yields such calls instead, and one
loop, in ``_executor/``, runs them. Code that cannot yield is bounded by ``_guard/``.
"""

from ._checkpoint import checkpoint
from ._function import Function
from ._limits import limits
from ._requests import backward, grad

__all__ = ["Function", "backward", "checkpoint", "grad", "limits"]
