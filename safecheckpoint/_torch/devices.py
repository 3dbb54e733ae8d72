"""The accelerator, whichever kind it is."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

_C: Any = torch._C


def accelerator_type() -> str | None:
    """``torch.accelerator.current_accelerator()``, which raises without one before 2.7."""
    return _type_of(_C._get_accelerator())


@functools.cache
def _type_of(accelerator: torch.device) -> str | None:
    return None if accelerator.type == "cpu" else accelerator.type


@functools.cache
def autocast_devices(accelerator: str | None) -> tuple[str, ...]:
    usable = accelerator is not None and torch.amp.is_autocast_available(accelerator)
    return ("cpu", accelerator) if accelerator and usable else ("cpu",)


def accelerator_module() -> Any:
    """``torch.cuda``, ``torch.mps`` or the like; None without an accelerator."""
    kind = accelerator_type()
    return None if kind is None else getattr(torch, kind, None)


def current_stream_key(device: torch.device) -> object:
    """The device's current stream, or None where there are no streams."""
    module = getattr(torch, device.type, None)
    if module is None or not hasattr(module, "set_stream") or device.type == "cpu":
        return None
    return module.current_stream(device)


def keep_for_current_stream(device: torch.device, tensors: Iterable[Tensor]) -> None:
    """Stop the allocator from reusing a tensor's memory before the current stream has read it.

    The allocator only orders that reuse against the stream on which the tensor was made. For a
    tensor of the current stream this does nothing.
    """
    if (stream := current_stream_key(device)) is not None:
        for tensor in tensors:
            if type(tensor) is Tensor:
                tensor.record_stream(stream)  # type: ignore[arg-type]


class StreamLog:
    """The streams on which a function has saved tensors, so that we can read those safely.

    A function may work on a side stream and wait for it only at its end, which early stop skips. It
    may also leave the wait to its caller.
    """

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._streams: dict[Any, torch.device] = {}

    @classmethod
    def on(cls, accelerator: str | None) -> StreamLog | None:
        """None where there are no streams."""
        has_streams = accelerator and hasattr(getattr(torch, accelerator, None), "set_stream")
        return cls(accelerator) if accelerator and has_streams else None

    def note(self, tensor: Tensor) -> None:
        if (device := tensor.device).type == self._kind:
            self._streams[current_stream_key(device)] = device

    def wait(self) -> None:
        """Make each device's current stream wait for the noted streams. The CPU does not wait."""
        for stream, device in self._streams.items():
            current: Any = current_stream_key(device)
            if stream != current:
                current.wait_stream(stream)


def rnn_dropout_is_hidden(module: torch.nn.RNNBase) -> bool:
    """Whether a recurrent layer would draw its dropout from cuDNN's own random state."""
    weight = next(module.parameters(), None)
    has_dropout = module.training and module.dropout > 0 and module.num_layers > 1
    return has_dropout and weight is not None and weight.is_cuda and _C._get_cudnn_enabled()
