"""The copies that the calls of a one-pass program keep of their tensor arguments.

A copy takes the original's place once the caller has dropped that, and so costs no lasting memory.
The calls that get the same tensor, such as an encoder's states, share one copy.
"""

from __future__ import annotations

import weakref
from collections.abc import Container, Iterable

from torch import Tensor
from torch.autograd.graph import save_on_cpu

from .._base.cache import Latest
from .._base.raw import span_length
from .._base.tensors import is_dense, readable
from .._torch.tensors import is_parameter, version_of

FEWEST_OFFLOADED_BYTES = 2**20  # Below that, the transfers cost more than the memory is worth.
_CAN_PIN = ("cuda", "xpu")  # Another backend may have no allocator for pinned memory.

_inputs: Latest[Input] = Latest()  # by the id of the original
_waiting: list[weakref.ref[Input]] = []  # the last call's inputs that may be offloaded


class Input:
    def __init__(self, tensor: Tensor, needs_copy: bool) -> None:
        self.original, self.version = weakref.ref(tensor), version_of(tensor)
        self.is_shared = self._is_copy = False
        self._layout = None if tensor.is_contiguous() else (tensor.shape, tensor.stride())
        self._memory: Tensor | None = _memory_of(tensor)  # None once it is on the host
        if needs_copy:
            self.make_copy()

    def make_copy(self) -> None:
        if self._memory is not None and not self._is_copy:
            self._memory, self._is_copy = self._memory.clone(), True

    def fetch(self) -> Tensor:
        """The tensor, with the original's strides, as other strides may select other kernels."""
        memory = self._unpack(self._packed) if self._memory is None else self._memory
        return memory if self._layout is None else memory.as_strided(*self._layout)

    def offload(self) -> int:
        """Move the tensor to the host. Returns the bytes moved."""
        if (memory := self._memory) is None:
            return 0
        kind = memory.device.type
        hooks = save_on_cpu(pin_memory=kind in _CAN_PIN, device_type=kind)
        self._unpack, self._packed = hooks.unpack_hook, hooks.pack_hook(memory)
        self._memory = None
        return memory.nbytes


def can_offload(tensor: Tensor) -> bool:
    """Only tensors that require grad qualify: all layers share the masks and position tables."""
    is_large = _can_copy(tensor) and tensor.nbytes >= FEWEST_OFFLOADED_BYTES
    return is_large and tensor.requires_grad and not tensor.is_cpu


def inputs_for(
    tensors: Iterable[Tensor], saved: Container[int], output_bytes: int, offloads: bool
) -> list[tuple[Tensor, Input]]:
    """The tensors to copy or offload. Autograd forbids writes to ``saved`` ones: no copy needed."""
    chosen = []
    for tensor in filter(_can_copy, tensors):
        # A tensor that needs no gradient and is larger than the outputs is taken for a mask, not
        # for a running sum as in ``x += block(x)``.
        may_be_written = tensor.requires_grad or tensor.nbytes <= output_bytes
        needs_copy = may_be_written and id(tensor) not in saved
        if needs_copy or (offloads and can_offload(tensor)):
            chosen.append((tensor, _input_for(tensor, needs_copy)))
    return chosen


def offload_previous(chosen: Iterable[tuple[Tensor, Input]]) -> int:
    """Offload the previous call's unshared inputs, and return the bytes moved.

    This lags by one call, because only the next call shows whether an input is shared.
    """
    previous = [reference() for reference in _waiting]
    _waiting[:] = [weakref.ref(held) for tensor, held in chosen if can_offload(tensor)]
    return sum(each.offload() for each in previous if each is not None and not each.is_shared)


def stop_sharing() -> None:
    """Call this after a backward. NumPy may then refill a batch, which no version shows."""
    _inputs.clear()
    _waiting.clear()


def _input_for(tensor: Tensor, needs_copy: bool) -> Input:
    known = _inputs.find(id(tensor))
    if known is None or known.original() is not tensor or known.version != version_of(tensor):
        return _inputs.share(id(tensor), Input(tensor, needs_copy))
    known.is_shared = True
    if needs_copy:
        known.make_copy()
    return known


def _can_copy(tensor: Tensor) -> bool:
    """False for a thin slice such as ``x[:, t]``, whose copy would span nearly all of ``x``."""
    is_ordinary = readable(tensor) is tensor and not is_parameter(tensor)
    if not is_ordinary or tensor.is_inference() or tensor.is_conj() or tensor.is_neg():
        return False
    return tensor.is_contiguous() or (
        is_dense(tensor) and span_length(tensor) <= 2 * tensor.numel()
    )


def _memory_of(tensor: Tensor) -> Tensor:
    data = tensor.detach()
    return data if data.is_contiguous() else data.as_strided((span_length(data),), (1,))
