"""One forward: what the kinds of state ask of it while it runs, and what they learn from it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._base.errors import Site
from .._base.graph import leaves_of, nodes_behind
from .._base.site_memory import SiteMemory
from .._base.tensors import memory_key, tensors_in
from .._torch.nodes import is_users_function
from .limits import is_flag
from .loads import Loads


@dataclass(eq=False, slots=True)
class Forward:
    site: Site  # where the call was made
    memory: SiteMemory  # what earlier calls there have taught
    preserve_rng_state: bool  # the call's option
    rewinds: bool  # another; see ``options``
    accelerator: str | None  # the type of the process's, if it has one
    is_distributed: bool  # whether the process is part of a job
    first_node: int  # the number that the forward's first graph node gets
    # The modules that it is expected to run. Those that it did run are added when it ends.
    modules: list[nn.Module] = field(default_factory=list)
    # Called whenever the forward saves a tensor: with the parameter that it is, if it is one.
    at_each_save: list[Callable[[Tensor | None], None]] = field(default_factory=list)
    # Function modes to run the forward under. They are slow, so they are rare.
    modes: list[TorchFunctionMode] = field(default_factory=list)
    # The tensors on an accelerator that need no gradient and have no copy, with their names.
    uncopied: list[tuple[str, Tensor]] = field(default_factory=list)
    loads: Loads | None = None  # one of the modes, if the call is watched for loads

    # The rest is filled in once the forward has ended.
    end_node: int = 0  # the number after that of its last graph node
    outputs: Sequence[Tensor] = ()  # the differentiable tensors that it returned
    # The ids of the parameters and buffers that it saved, if it has a graph.
    saved: set[int] | None = None
    held: Callable[[], Iterable[Tensor]] = tuple  # gives all the tensors that it saved
    # The writes that may have been loads of weights, by name.
    doubts: Sequence[tuple[str, Tensor]] = ()
    writes: set[str] = field(default_factory=set)  # the names of the entries that it wrote
    replaced: list[object] = field(default_factory=list)  # the values that those entries lost
    has_flags: bool = False  # whether code could branch on any of them; see ``guard.py``
    has_turned_a_flag: bool = False  # whether any went from false to true, or back
    has_lasting_writes: bool = False  # whether it may have written something that is not rewound
    _lost: set[int] | None = None  # caches ``has_replaced``

    def wrote(self, name: str, is_flag: bool = False) -> None:
        self.writes.add(name)
        self.has_flags |= is_flag

    def may_have_written(self) -> None:
        """Rewinding may undo a write that cannot be seen. It has no name to show in a message."""
        self.writes.add("")

    def rebound(self, name: str, old: object, new: object) -> None:
        """An attribute or an item has another value. None also stands for a missing one."""
        self.wrote(name, is_flag(old))
        self.has_turned_a_flag |= _is_set(old) != _is_set(new)
        self.replaced.append(old)

    def is_load(
        self, name: str, tensor: Tensor, has_copy: bool = False, looks_same: bool = False
    ) -> bool:
        """Say that it has written a tensor. Returns whether that is known to be a load.

        A version may move while the values stay, as under a parametrization. That counts as one.
        """
        memory, was_load = self.memory, self.memory.is_load.get(name)
        if self.loads is not None:
            is_unwritten = looks_same and not self.loads.may_have_written(tensor)
            memory.is_load[name] = is_load = is_unwritten or self.loads.is_loaded(tensor)
            memory.has_loads |= is_load and not (has_copy or is_unwritten)
        elif was_load is False:
            return False
        else:
            is_load = memory.streams_weights or bool(was_load and (has_copy or looks_same))
            if not (is_load and was_load):
                memory.is_load[name], memory.is_in_doubt = None, True
        if memory.is_load[name] is not False and not memory.streams_weights:
            self.doubts = [*self.doubts, (name, tensor)]
        return is_load

    def held_memory(self) -> set[int]:
        """The ``memory_key`` of each storage that its backward will read."""
        nodes = nodes_behind(self.outputs, range(self.first_node, self.end_node)).values()
        contexts = [list(vars(node).values()) for node in nodes if is_users_function(node)]
        return set(map(memory_key, (*self.held(), *tensors_in(contexts))))

    def has_replaced(self, tensor: Tensor) -> bool:
        """Whether an entry has lost this tensor. Ask only when all entries have been sealed."""
        if self._lost is None:
            self._lost = set(map(id, tensors_in(self.replaced)))
        return id(tensor) in self._lost

    def weights_used(self) -> set[int] | None:
        """The ids of the parameters and buffers that it saved, or that its graph leads to."""
        if self.saved is None:
            return None
        nodes = nodes_behind(self.outputs, range(self.first_node, self.end_node))
        return {*self.saved, *map(id, leaves_of(nodes.values()))}


def _is_set(value: object) -> bool:
    """``bool(value)``, as far as that runs none of the user's code."""
    return bool(value) if value is None or type(value) in (bool, int, float, str) else True
