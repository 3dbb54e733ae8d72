"""Every other tensor in reach: arguments, large buffers, and those in closures and containers.

One that the forward writes is rewound from a copy. Copying a large one costs too much to do it in
every call, so a call site learns which of those it writes. The others are watched through their
version counters and a sample. If one is written after all, the region keeps its activations once.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import Tensor, nn

from ..._base.errors import CheckpointError, Obstacle, Site
from ..._base.site_memory import SiteMemory
from ..._base.sizes import format_size
from ..._base.tensors import has_graph, is_dense, is_freed, memory_key, readable, version_counter_of
from ..._torch.tensors import is_parameter, set_version, version_of
from .. import limits
from ..copies import Copy, Values, restore_after_load, rewind_values
from ..forward import Forward
from ..loads import Loads
from ..reach import Reach, Role
from ..reach.found import NAMED, OWNED, PASSED, POSITIONAL, FoundTensor
from ..reach.frozen import FrozenTensor, thaw
from ..replay import Action, Leaves, Replay
from ..spy import Spy
from ..watch import watch_values
from .kind import State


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
    # Whether its copy is held even if the forward did not visibly write it. On an accelerator a
    # write may not be visible, and a later forward of its module may write it.
    is_always_copied: bool
    address: int = 0  # of its memory, if it went through a pack hook
    values: Values | None = None  # if it has a copy
    has_changed: Callable[[], bool] | None = None  # or else a test, until the forward ends
    is_repeated: bool = False  # whether it was written with no copy, under a budget of zero
    is_load: bool = False  # whether it was loaded, and has no copy
    is_stored: bool = False  # whether it was also never read

    @classmethod
    def capture(cls, reach: Reach, forward: Forward) -> Iterable[State]:
        states = []
        for found in reach.tensors.values():
            tensor = found.tensor
            state = cls(
                found.name, found.role, weakref.ref(tensor), tensor.requires_grad,
                version_of(tensor), tensor, found.frozen if found.is_replaced else None,
                _is_always_copied(found, forward.memory),
            )  # fmt: skip
            if state.packed is not None and (data := readable(tensor)) is not None:
                state.address = data.data_ptr()
            if not (state.requires_grad or nn.parameter.is_lazy(tensor)):
                if _is_offloaded(tensor):
                    continue
                if _wants_copy(found, forward.memory) and (copy := Copy.of(tensor)) is not None:
                    state.values = Values(found.name, copy)
                else:
                    state.has_changed = watch_values(tensor)
                is_rewound = state.values is not None and state.is_always_copied
                if not (tensor.is_cpu or found.is_argument or is_rewound):
                    forward.uncopied.append((found.name, tensor))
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
                self.values.note_write(forward)
            elif not self.is_always_copied or _is_large_and_replaced(tensor, forward):
                self.values = None
                forward.memory.is_written.setdefault(self.name, False)
            elif not tensor.is_cpu:
                forward.may_have_written()
        elif has_changed is not None and not is_written:
            is_written = has_changed()
        if is_written:
            forward.memory.is_written[self.name] = True
            if self.values is None:
                self.version = version_of(tensor)
                self.is_load = forward.is_load(self.name, tensor)
                self.is_stored = forward.loads is not None and forward.loads.is_stored(tensor)
                self.is_repeated = not self.is_load
                if self.is_repeated:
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
            rewind_values([self.values], replay)
        elif self.is_load:
            # Storing results again would overwrite later ones. Nothing in the function reads them.
            if self.is_stored and tensor is not None and replay.attempt.leaves is not Leaves.ALL:
                replay.run_inside(Loads((), {memory_key(tensor)}).run)
            elif tensor is not None:
                restore_after_load(tensor, replay)
            return
        elif counter is not None and version_of(counter) != self.version:
            self._meet_change(tensor, replay)
        if self.is_repeated and tensor is not None:
            # Repeating the write must not look like a change after the forward.
            replay.undo(functools.partial(set_version, tensor, version_of(tensor)))
        is_unguarded = (
            self.values is None and self.role in (OWNED, NAMED) and not self.requires_grad
        )
        if tensor is not None and (is_unguarded or is_parameter(tensor)):
            replay.weights.append(([tensor], lambda _: self.name))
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
        if self.packed is not None and self.role not in (OWNED, NAMED):
            # A pack hook that offloads has made a copy, which is still as it was.
            data = readable(thaw(self.packed, None, replay, self.name))  # type: ignore[arg-type]
            if data is None or data.data_ptr() == self.address:
                raise _argument_error(replay.site, self.name)
            return
        if self.role is POSITIONAL:
            raise _argument_error(replay.site, self.name)
        if replay.streams_weights:  # Other calls have loaded their own weights into it.
            return
        # The function may never read it, as with a batch's labels, or only after its last save.
        spy, name = (
            Spy({id(tensor)}),
            f"a tensor in {self.name}" if self.role is PASSED else self.name,
        )
        was_read = functools.partial(spy.may_have_read, id(tensor))
        replay.run_inside(functools.partial(_run_under, spy))
        replay.blame(f"{name} was changed in place after the forward", was_read)
        replay.after_run(functools.partial(self._if_read, was_read, name, replay))

    def _if_read(self, was_read: Callable[[], bool], name: str, replay: Replay) -> None:
        if replay.streams_weights:
            return
        if was_read() and self.role is PASSED:
            raise _argument_error(replay.site, name)
        if was_read():
            replay.warn(
                f"{name} was changed in place after the forward, and the recompute has read it. "
                "The samples of the two passes agree, but they can miss a few elements, so its "
                "gradients may be wrong. Make that change after the backward"
            )


def _run_under(spy: Spy, run: Action) -> None:
    with spy:
        run()


def _is_offloaded(tensor: Tensor) -> bool:
    """Whether something has freed its storage, and so will fill it again when it is needed."""
    return type(tensor) is Tensor and is_dense(tensor) and is_freed(tensor)


def _is_always_copied(found: FoundTensor, memory: SiteMemory) -> bool:
    if found.is_owned and limits.is_small(found.tensor):
        return True
    if found.is_in_module and limits.size_of(found.tensor) <= limits.COPIED_BYTES:
        return True
    # Another stream may be reading an argument, so that is put back only if it was written.
    is_written = memory.is_written.get(found.name, False)
    return is_written and not (found.tensor.is_cpu or found.is_argument)


def _wants_copy(found: FoundTensor, memory: SiteMemory) -> bool:
    tensor, size = found.tensor, limits.size_of(found.tensor)
    if isinstance(tensor, nn.Parameter):
        return False
    if memory.is_load.get(found.name) and (memory.has_loads or memory.streams_weights):
        return False
    if is_written := memory.is_written.get(found.name):
        return size <= limits.MAX_COPY_BYTES
    # On an accelerator a copy costs a kernel launch, and the site's first call shows what it needs.
    is_worth_it = tensor.is_cpu or is_written is None or _is_always_copied(found, memory)
    return is_worth_it and size <= limits.COPIED_BYTES


def _is_large_and_replaced(tensor: Tensor, forward: Forward) -> bool:
    return not limits.is_small(tensor) and forward.has_replaced(tensor)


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
    return Obstacle(f"it changed {name} in place, a tensor {why}", fix, can_repeat=True)


def _argument_error(site: Site, name: str) -> CheckpointError:
    return site.error(
        f"{name} was modified by an inplace operation after the forward, so the forward cannot be "
        "repeated",
        "something like h += checkpoint(f, h), or a batch buffer that is reused",
        "write h = h + ..., or pass a clone()",
    )
