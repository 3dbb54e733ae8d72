"""The bound on nested backward calls.

The executor and the guard both take away the stack overflow that used to end an endless recursion,
which would now go on until memory ran out. So both count their depth, and check it here.
"""

from __future__ import annotations

from contextlib import AbstractContextManager

from torch.autograd.graph import Node

from .._base.errors import ReentrantDepthError

DEFAULT_MAX_DEPTH = 10_000


class _Limits:
    """The context manager that ``limits`` returns."""

    def __init__(self, max_depth: int) -> None:
        self.max_depth = max_depth

    def __enter__(self) -> None:
        _active.append(self)

    def __exit__(self, *exc_info: object) -> None:
        # Not pop(): blocks on different threads need not end in the order in which they began.
        del _active[max(i for i, entry in enumerate(_active) if entry is self)]


# Process-wide, because a backward runs on the engine's device threads too.
_active = [_Limits(DEFAULT_MAX_DEPTH)]


def limits(max_depth: int = DEFAULT_MAX_DEPTH) -> AbstractContextManager[None]:
    """Inside the ``with`` block, allow ``max_depth`` nested backward calls, on every thread.

    Args:
        max_depth: a call that is nested deeper raises ``ReentrantDepthError``.

    Example:
        >>> with reentrant.limits(max_depth=1_000_000):
        ...     loss.backward()
    """
    if isinstance(max_depth, bool) or not isinstance(max_depth, int):
        raise TypeError(f"max_depth must be an integer such as 100_000, not {max_depth!r}.")
    if max_depth < 1:
        raise ValueError(f"max_depth must be at least 1, not {max_depth}.")
    return _Limits(max_depth)


def function_name(node: Node) -> str:
    """The name of the autograd Function that a node belongs to."""
    return type(node).__name__.removesuffix("Backward")


def check_depth(depth: int, node: Node | None) -> None:
    """Refuse the nested call that ``node``'s backward makes, if it would be too deep."""
    limit = _active[-1].max_depth
    if depth > limit:
        name = "a hook" if node is None else function_name(node)
        raise ReentrantDepthError(
            f"Backward calls are nested more than {limit:,} deep, in the backward of {name}. "
            "If the recursion is meant to end, raise the limit around the outermost backward: "
            f"with safecheckpoint.reentrant.limits(max_depth={limit * 10:_}): loss.backward()"
        )
