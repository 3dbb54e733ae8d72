"""One run of a region's function for the backward: collect what it saves, and stop when done."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from .._base.tensors import owner_of
from .._check.choose import Check, differentiable_outputs
from .._saved.slot import Metadata, Slot, metadata_of
from .._state import Replay
from .._torch.compiler import never_compiled
from .._torch.hooks import pop_hooks, push_hooks
from .._torch.modes import set_grad_enabled, unobserved
from .._torch.stock import mark_as_checkpoint_hook


class _Stop(BaseException):
    """Ends a recompute early. Not an Exception, so that it passes a user's ``except Exception``."""


class _StopAndClean(Exception):
    """The same, where ``always_call`` hooks must see it: torch runs them only for an Exception."""


class _Collector:
    """The pack hook. The recompute's graph keeps it alive, so it must let go of everything."""

    __slots__ = ("count", "last", "mismatch", "signal", "slots", "tensors", "verify")

    def __init__(self, slots: list[Slot], verify: bool) -> None:
        self.slots, self.verify = {slot.index: slot for slot in slots}, verify
        self.tensors: dict[int, Tensor] = {}
        self.count, self.last = 0, slots[-1].index
        self.signal: type[BaseException] | None = None
        self.mismatch: tuple[Slot, Metadata] | None = None

    @never_compiled
    def pack(self, tensor: Tensor) -> Tensor:
        index = self.count
        self.count += 1
        held = tensor.detach() if tensor.requires_grad else tensor
        if (slot := self.slots.get(index)) is not None:
            self.tensors[index] = held
            if self.verify:
                if self.mismatch is None and (metadata := metadata_of(held)) != slot.metadata:
                    self.mismatch = slot, metadata
                if slot.anchor is not None and slot.anchor() is not owner_of(tensor):
                    self.signal = None  # perhaps another weight: let the outputs decide
        if index >= self.last and self.signal is not None:
            raise self.signal
        return held


@never_compiled
def _unpack(tensor: Tensor) -> Tensor:
    return tensor


class Recompute:
    __slots__ = ("causes", "check", "collector", "contexts", "outputs", "rewound")

    def __init__(self, slots: list[Slot], check: Check, context: Any) -> None:
        self.check = check
        self.collector = _Collector(slots, verify=check.level != "none")
        self.contexts = [] if context is None else [context]
        if check.trace is not None:
            self.contexts.append(check.trace.record_recompute())
        self.outputs: list[Tensor] | None = None

    def stop_early(self, has_cleanup_hooks: bool) -> None:
        self.collector.signal = _StopAndClean if has_cleanup_hooks else _Stop

    def run(self, replay: Replay) -> None:
        collector = self.collector
        self.causes, self.rewound = replay.causes, replay.rewound
        if replay.causes:
            collector.signal = None
        was_enabled = torch.is_grad_enabled()
        push_hooks(mark_as_checkpoint_hook(collector.pack), _unpack)
        try:
            set_grad_enabled(True)
            output = self._call(replay)
        except (_Stop, Exception):
            # TorchScript or a handler of the user's may have turned the signal into another error.
            if not self._has_stopped():
                raise
        else:
            if not self._has_stopped():
                with unobserved():
                    self.outputs = [tensor.detach() for tensor in differentiable_outputs(output)]
        finally:
            set_grad_enabled(was_enabled)
            pop_hooks()

    def _call(self, replay: Replay) -> Any:
        if not self.contexts:
            return replay.function(*replay.args, **replay.kwargs)
        with ExitStack() as stack:
            for context in self.contexts:
                stack.enter_context(context)
            return replay.function(*replay.args, **replay.kwargs)

    def _has_stopped(self) -> bool:
        return self.collector.signal is not None and self.collector.count > self.collector.last

    def take_tensors(self, saved: int, count_must_match: bool) -> dict[int, Tensor]:
        """The recomputed tensors by slot, once their number and their metadata are found right."""
        collector = self.collector
        if collector.count <= collector.last or (count_must_match and collector.count != saved):
            raise self.check.count_error(saved, collector.count, self.causes)
        if collector.mismatch is not None:
            raise self.check.metadata_error(*collector.mismatch, self.causes)
        return collector.tensors

    def let_go(self) -> None:
        collector = self.collector
        collector.slots, collector.tensors, collector.mismatch = {}, {}, None
