"""The two passes of torch's non-reentrant checkpoint, seen from outside.

Each pass runs under a pair of saved-tensor hooks of a private class. Subclasses of the two hook
classes can tell a listener when a pass begins, saves and ends, while torch's own code does all the
work.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from .compiler import never_compiled
from .stock import stock_module


class Listener(Protocol):
    def begin(self) -> None: ...

    def save(self, tensor: Tensor) -> None: ...

    def end(self) -> None: ...


def listening_hooks(next_listener: Callable[[], Listener | None]) -> dict[str, type]:
    """Subclasses of torch's two hook classes, by the names that those have in torch's module.

    Each forward calls ``next_listener`` for its listener, and its recompute uses the same one.
    """

    def of_forward(frame: Any) -> Listener | None:
        frame.listener = next_listener()
        return frame.listener

    def of_recompute(weak_frame: Callable[[], object]) -> Listener | None:
        return getattr(weak_frame(), "listener", None)

    finders = {"_checkpoint_hook": of_forward, "_recomputation_hook": of_recompute}
    return {name: _listening(getattr(stock_module, name), find) for name, find in finders.items()}


def _listening(base: Any, find_listener: Callable[[Any], Listener | None]) -> type:
    class Listening(base):
        def __init__(self, frame: object, *args: object, **kwargs: object) -> None:
            super().__init__(frame, *args, **kwargs)
            self.listener = listener = find_listener(frame)
            if listener is not None:
                pack: Callable[[Tensor], object] = self.pack_hook  # type: ignore[has-type]
                self.pack_hook = functools.wraps(pack)(functools.partial(_save, listener, pack))

        def __enter__(self) -> None:
            if self.listener is not None:
                self.listener.begin()
            super().__enter__()

        def __exit__(self, *exc_info: object) -> None:
            super().__exit__(*exc_info)
            if self.listener is not None:
                self.listener.end()

    return Listening


@never_compiled
def _save(listener: Listener, pack: Callable[[Tensor], object], tensor: Tensor) -> object:
    listener.save(tensor)
    return pack(tensor)
