"""Make compiled code inside a region run the same graph in both passes.

A compiled function can have several graphs that fit one call, such as a first for one shape and a
later one for any shape. Dynamo takes the most recently used, so a recompute may get another graph
than its forward had, and that graph saves other tensors. If dynamo takes the oldest instead, the
choice never changes. But that switch holds for the whole process and must stay on, so it is thrown
only once a region has been seen to run compiled code.
"""

from __future__ import annotations

from .._torch import graph_cache

DYNAMO = graph_cache.CONVERTER  # Until this module is imported, nothing has been compiled.
may_change = graph_cache.CAN_FIX_ORDER  # False once the order is fixed, or if it cannot be


class Watch:
    """Around a region's forward: fixes the order of the graphs if compiled code runs inside."""

    def __enter__(self) -> None:
        self._is_on = may_change
        if self._is_on:
            self._compiled = graph_cache.count_compiled_functions()
            self._outer_hook = graph_cache.swap_search_hook(_on_search)
            if self._outer_hook not in (None, _on_search):
                # The hook is taken by torch's guard collectives, which must go on working.
                graph_cache.swap_search_hook(self._outer_hook)
                _fix_order()

    def __exit__(self, *exc_info: object) -> None:
        if self._is_on:
            if self._outer_hook is None:
                graph_cache.swap_search_hook(None)
            # A function that is compiled for the first time has no graphs to search.
            if graph_cache.count_compiled_functions() != self._compiled:
                _fix_order()


def _on_search(has_found: bool) -> bool:
    _fix_order()
    return has_found


def _fix_order() -> None:
    global may_change
    may_change = False
    graph_cache.fix_order()
