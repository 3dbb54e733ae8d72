"""Every other tensor in reach: arguments, large buffers, and those in closures and containers.

One that the forward writes is rewound from a copy. Copying costs time and memory, and on an
accelerator a kernel launch, so a call site learns on its first call which tensors it writes. The
others are watched through their version counters. If one of those is written after all, the region
keeps its activations that once.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..._base.errors import CheckpointError, Obstacle, Site
from ..._base.lessons import Lessons
from ..._base.sizes import format_size
from ..._base.tensors import has_graph, is_freed, readable, version_counter_of
from ..._torch.tensors import version_of
from .. import limits
from ..copies import Copy, Values, watch_values
from ..interface import Action, Forward, Replay, State
from ..spy import Spy
from ..walk import Reach, Role
from ..walk.frozen import FrozenTensor, thaw
from ..walk.reach import NAMED, OWNED, POSITIONAL, FoundTensor

# The tensors that a site writes, as (site, name), and those that it was seen to leave as they were.
_written, _only_read = Lessons[None](), Lessons[None]()


@dataclass(eq=False)
class Tensors(State):
    """One tensor."""

    name: str  # for messages
    role: Role
    tensor: weakref.ref[Tensor]
    requires_grad: bool  # its flag before the forward
    version: int  # its version before the forward
    # Counts its changes. It is the tensor while the forward runs, and later only for an argument.
    counter: Tensor | None
    packed: FrozenTensor | None  # its frozen form, if the recompute gets a new tensor in its place
    is_owned: bool  # whether a later forward of its module may write it
    address: int = 0  # of its memory, if it went through a pack hook
    values: Values | None = None  # if it has a copy
    has_changed: Callable[[], bool] | None = None  # or else a test, until the forward ends

    @classmethod
    def capture(cls, reach: Reach, forward: Forward) -> Iterable[State]:
        states = []
        for found in reach.tensors.values():
            tensor = found.tensor
            state = cls(
                found.name, found.role, weakref.ref(tensor), tensor.requires_grad,
                version_of(tensor), tensor, found.frozen if found.is_replaced else None,
                found.is_owned,
            )  # fmt: skip
            if state.packed is not None and (data := readable(tensor)) is not None:
                state.address = data.data_ptr()
            if not (state.requires_grad or nn.parameter.is_lazy(tensor)):
                if _is_offloaded(tensor):
                    continue
                if _wants_copy(found, forward.site) and (copy := Copy.of(tensor)) is not None:
                    state.values = Values(found.name, copy)
                else:
                    state.has_changed = watch_values(tensor)
            states.append(state)
        return states

    def seal(self, forward: Forward) -> Obstacle | None:
        tensor, has_changed, self.has_changed = self.counter, self.has_changed, None
        assert tensor is not None
        is_written = version_of(tensor) != self.version
        if is_written and tensor.requires_grad:
            return changed_in_place(self.name)
        if self.values is not None:
            is_written = self.values.seal(forward)
            if is_written:
                forward.wrote(self.name)
            elif self.is_owned or not tensor.is_cpu or not limits.is_small(tensor):
                _only_read.learn(_key(forward.site, self.name, tensor, self.is_owned))
            if not (is_written or (self.is_owned and limits.is_small(tensor))):
                self.values = None
        elif has_changed is not None and not is_written:
            is_written = has_changed()
        if is_written:
            _written.learn((forward.site, self.name))
            if self.values is None:
                return _without_a_copy(self.name, tensor)
        if self.values is not None:
            # The tensor itself will be rewound, so the recompute must get it and not a stand-in.
            self.counter = None
            if self.packed is not None:
                self.packed.original = self.tensor
        elif self.role in (OWNED, NAMED):
            self.counter = None
        elif self.packed is not None:
            self.counter = version_counter_of(tensor)
        return None

    def rewind(self, replay: Replay) -> None:
        tensor = self.tensor()
        counter = tensor if self.counter is None else self.counter
        if self.values is not None:
            self.values.rewind(replay)
        elif counter is not None and version_of(counter) != self.version:
            self._meet_change(tensor, replay)
        if (
            tensor is not None
            and tensor.requires_grad != self.requires_grad
            and not has_graph(tensor)
        ):
            replay.undo(functools.partial(tensor.requires_grad_, tensor.requires_grad))
            replay.changed("requires_grad")
            tensor.requires_grad_(self.requires_grad)

    def _meet_change(self, tensor: Tensor | None, replay: Replay) -> None:
        """The tensor was changed in place after the forward, and there is no copy."""
        if self.role in (OWNED, NAMED):
            replay.blame(f"{self.name} was changed in place after the forward")
        elif self.packed is not None:
            # A pack hook that offloads has made a copy, which is still as it was.
            data = readable(thaw(self.packed, None, replay, self.name))  # type: ignore[arg-type]
            if data is None or data.data_ptr() == self.address:
                raise _argument_error(replay.site, self.name)
        elif self.role is POSITIONAL:
            raise _argument_error(replay.site, self.name)
        else:
            # A batch often carries tensors that the function never reads, such as the labels.
            replay.blame(f"a tensor in {self.name} was changed in place after the forward")
            replay.run_inside(functools.partial(self._unless_read, id(tensor), replay.site))

    def _unless_read(self, key: int, site: Site, run: Action) -> None:
        with Spy({key}) as spy:
            run()
        if spy.may_have_read(key):
            raise _argument_error(site, f"a tensor in {self.name}")


def _is_offloaded(tensor: Tensor) -> bool:
    """Whether something has freed its storage, and so will fill it again when it is needed."""
    is_dense = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and is_freed(tensor)


def _key(site: Site, name: str, tensor: Tensor, is_owned: bool) -> Hashable:
    # Each layer has its own buffers, but the arguments are new in every step.
    return site, name, id(tensor) if is_owned else 0


def _wants_copy(found: FoundTensor, site: Site) -> bool:
    tensor, size = found.tensor, limits.size_of(found.tensor)
    if isinstance(tensor, nn.Parameter):
        return False
    if size <= limits.SMALL_BYTES and (tensor.is_cpu or found.is_owned):
        return True
    if (site, found.name) in _written:
        return size <= limits.MAX_COPY_BYTES
    is_new = _key(site, found.name, tensor, found.is_owned) not in _only_read
    return is_new and size <= limits.FIRST_COPY_BYTES


def changed_in_place(name: str) -> Obstacle:
    return Obstacle(
        f"it changed an input in place ({name})",
        "use the out-of-place operator, such as inplace=False, or clone() the tensor first",
    )


def _without_a_copy(name: str, tensor: Tensor) -> Obstacle:
    fix = "assign a new tensor instead, or update it outside the region"
    if limits.size_of(tensor) > limits.MAX_COPY_BYTES:
        why = f"too large to copy (over {format_size(limits.MAX_COPY_BYTES)})"
    elif isinstance(tensor, nn.Parameter) or readable(tensor) is None:
        why = "of a kind that is not copied"
    else:
        why, fix = "too large to copy in advance", "do nothing: later calls will copy it"
    return Obstacle(f"it changed {name} in place, a tensor {why}", fix)


def _argument_error(site: Site, name: str) -> CheckpointError:
    return site.error(
        f"{name} was modified by an inplace operation after the forward, so the forward cannot be "
        "repeated",
        "something like h += checkpoint(f, h), or a batch buffer that is reused",
        "write h = h + ..., or pass a clone()",
    )
