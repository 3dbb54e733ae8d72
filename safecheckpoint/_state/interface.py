"""What a kind of state implements, and what it is given to work with.

An *entry* is an attribute, an item, or the values of a tensor. For one call it is *written* if the
forward changed it, *changed* if something else did so between the passes, and else *untouched*.
The first two are rewound for the recompute, and restored after it. An untouched entry is not
written to: if it changes during the recompute, a signal handler or another thread has done that.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._base.errors import Obstacle, Site
from .._base.graph import leaves_of, nodes_behind
from .._base.site_memory import SiteMemory
from .._base.tensors import tensors_in
from .limits import is_flag

if TYPE_CHECKING:
    from .walk import Reach
    from .walk.forest import Forest

Action = Callable[[], object]
_Watch = tuple[Callable[[], bool] | None, Action]
# Stands for all the modules, objects and tensors of a call, among the things that it occupies.
DATA = "data"


class State:
    """One kind of state, for one call. Usually nothing has changed, and that path must be cheap.

    After ``seal``, hold no tensor that has a graph, and no container that may come to hold one. The
    graph holds the call, and the collector cannot see a cycle that runs through the graph.
    ``walk/frozen.py`` has the forms that are safe to hold.
    """

    # Whether it is the program's data, and not a stream or a setting. A second attempt records
    # those kinds afresh.
    is_data: ClassVar[bool] = True
    # The process-wide things that it may rewind. See ``Replay.occupy``.
    resources: Sequence[Hashable] = ()
    # ``seal`` sets this to False if there is nothing to rewind. The state is then dropped.
    is_needed = True

    @classmethod
    def capture(cls, reach: Reach, forward: Forward) -> Iterable[State]:
        """Record the state just before the forward. The result is empty if there is none."""
        raise NotImplementedError

    def seal(self, forward: Forward) -> Obstacle | None:
        """Find out what the forward wrote. Return an obstacle if that cannot be rewound."""
        return None

    def rewind(self, replay: Replay) -> None:
        """Put back what the forward saw, and tell ``replay`` how to undo that.

        It can come before ``seal``, if the function differentiates its own results.
        """


@dataclass(eq=False, slots=True)
class Forward:
    """One forward: what the kinds ask of it while it runs, and what they learn from it."""

    site: Site  # where the call was made
    memory: SiteMemory  # what earlier calls there have taught
    preserve_rng_state: bool  # the call's option
    accelerator: str | None  # the type of the process's, if it has one
    is_distributed: bool  # whether the process is part of a job
    first_node: int  # the number that the forward's first graph node gets
    # Called whenever the forward saves a tensor: with the parameter that it is, if it is one.
    at_each_save: list[Callable[[Tensor | None], None]] = field(default_factory=list)
    # Function modes to run the forward under. They are slow, so they are rare.
    modes: list[TorchFunctionMode] = field(default_factory=list)
    # The tensors on an accelerator that need no gradient and have no copy, with their names.
    uncopied: list[tuple[str, Tensor]] = field(default_factory=list)

    # The rest is filled in once the forward has ended.
    end_node: int = 0  # the number after that of its last graph node
    outputs: Sequence[Tensor] = ()  # the differentiable tensors that it returned
    saved: set[int] = field(default_factory=set)  # ids of the parameters and buffers that it saved
    writes: set[str] = field(default_factory=set)  # the names of the entries that it wrote
    replaced: list[object] = field(default_factory=list)  # the values that those entries lost
    has_flags: bool = False  # whether code could branch on any of them; see ``guard.py``
    has_turned_a_flag: bool = False  # whether any went from false to true, or back
    has_lasting_writes: bool = False  # whether it may have written something that is not rewound
    is_visible: bool = True  # whether ``outputs`` and ``saved`` show what it used
    _used: set[int] | None = None  # caches ``used``
    _used_trees: dict[Forest, list[int]] = field(default_factory=dict)  # and ``used_trees``
    _lost: set[int] | None = None  # and ``has_replaced``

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

    def has_replaced(self, tensor: Tensor) -> bool:
        """Whether an entry has lost this tensor. Ask only when all entries have been sealed."""
        if self._lost is None:
            self._lost = set(map(id, tensors_in(self.replaced)))
        return id(tensor) in self._lost

    def used(self) -> set[int]:
        """The ids of the parameters and buffers that it saved, or that its graph leads to."""
        if self._used is None:
            nodes = nodes_behind(self.outputs, range(self.first_node, self.end_node))
            self._used = {*self.saved, *map(id, leaves_of(nodes.values()))}
        return self._used

    def used_trees(self, forest: Forest) -> Sequence[int]:
        """The numbers of the trees that it has visibly used. The first always counts."""
        if len(forest.trees) == 1 or not self.is_visible:
            return range(len(forest.trees))
        if forest not in self._used_trees:
            self._used_trees[forest] = sorted({0, *map(forest.tree_of.get, self.used(), repeat(0))})
        return self._used_trees[forest]

    def also_used(self, forest: Forest, numbers: Iterable[int]) -> None:
        """There is other evidence of use, such as a buffer that has changed."""
        self._used_trees[forest] = sorted({*self.used_trees(forest), *numbers})


def _is_set(value: object) -> bool:
    """``bool(value)``, as far as that runs none of the user's code."""
    return bool(value) if value is None or type(value) in (bool, int, float, str) else True


class Attempt(NamedTuple):
    """How much one try at the recompute rewinds. ``_call/recovery.py`` chooses."""

    # Also rewind what the forward probably did not use. See ``Replay.skip``.
    everything: bool = False
    # Leave the forward's own writes in place, and rewind only what was changed since.
    keeps_writes: bool = False
    # Leave what was changed since in place too.
    keeps_changes: bool = False


@dataclass(eq=False, slots=True)
class Replay:
    """One attempt at the recompute. The kinds use its methods; the fields are for its callers."""

    attempt: Attempt  # how much to rewind
    site: Site  # for errors
    can_retry: bool  # whether a failure would be noticed, and another attempt could follow
    # Whether the forward's writes have yet to be seen to rewind well, at this call site.
    is_trial: bool = False
    # The rewound values so far, by the id of their frozen form.
    thawed: dict[int, object] = field(default_factory=dict)
    # The arguments that have come back through saved-tensor hooks. The attempts share these.
    unpacked: dict[int, Tensor] = field(default_factory=dict)
    undos: list[Action] = field(default_factory=list)  # see ``undo``
    watches: list[_Watch] = field(default_factory=list)  # see ``watch``
    wrappers: list[Callable[[Action], object]] = field(default_factory=list)  # see ``run_inside``
    has_skipped: bool = False  # see ``skip``
    occupied: set[Hashable] = field(default_factory=set)  # see ``occupy``
    rewound: list[str] = field(default_factory=list)  # see ``changed``
    objections: list[Action] = field(default_factory=list)  # see ``after_run``
    # The parameters in use, with a way to name each. They are guarded if a flag is rewound.
    weights: list[tuple[Sequence[Tensor], Callable[[Tensor], str]]] = field(default_factory=list)
    has_flags: bool = False  # whether one is
    has_repeated_a_write: bool = False  # whether the guard has found one of them written
    _blamed: Sequence[tuple[str, Callable[[], bool] | None]] = ()  # see ``blame``
    _suspects: Sequence[Callable[[], list[str]]] = ()  # see ``suspect``
    # Whether the untouched entries are to be put back too, as after a failure.
    restores_all: bool = True

    def undo(self, action: Action) -> None:
        """Call this after the recompute. Add it before making the change that it undoes.

        Ctrl-C can cut an action short. It is then called again, so that must do no harm.
        """
        self.undos.append(action)

    def watch(self, differs: Callable[[], bool], put_back: Action) -> None:
        """Look after untouched entries, which a function may change for a while and change back.

        A recompute does not stop early while they differ, and they are put back if it fails.
        """
        self.watches.append((differs, put_back))

    def undo_if_failed(self, action: Action) -> None:
        self.watches.append((None, action))

    def note(self, *names: str) -> None:
        """Something that no other thread can see has been rewound. The report shows the names."""
        self.rewound += names

    def changed(self, *names: str) -> None:
        """Some of the call's data has been rewound. The report shows the names."""
        self.rewound += names
        self.occupied.add(DATA)

    def occupy(self, resource: Hashable, *names: str) -> None:
        """One of ``State.resources`` has been rewound, so other recomputes must wait for it."""
        self.rewound += names
        self.occupied.add(resource)

    def run_inside(self, wrapper: Callable[[Action], object]) -> None:
        """For state that can only be set around a call. The wrapper calls what it is given."""
        self.wrappers.append(wrapper)

    def after_run(self, check: Action) -> None:
        """Call this when the function has run. It raises if the attempt must not count."""
        self.objections.append(check)

    def blame(self, cause: str, was_read: Callable[[], bool] | None = None) -> None:
        """A change was seen that cannot be rewound. No difference is then put down to rounding.

        With ``was_read``, it counts only if that says so after the run, and then for certain.
        """
        self._blamed = [*self._blamed, (cause, was_read)]

    def causes(self) -> list[str]:
        return [cause for cause, was_read in self._blamed if was_read is None or was_read()]

    def doubts(self) -> list[str]:
        """The changes that the function is known to have read."""
        return [cause for cause, was_read in self._blamed if was_read is not None and was_read()]

    def suspect(self, find: Callable[[], list[str]]) -> None:
        """Give a way to name what has changed and is left alone by design, for a message."""
        self._suspects = [*self._suspects, find]

    def suspects(self) -> list[str]:
        return [name for find in self._suspects for name in find()]

    def skip(self, is_new: bool = False) -> None:
        """Something that may differ was left, as the forward probably did not use it.

        If the recompute disagrees, everything is rewound, and so it is from then on at this site.
        A guess that is new puts the call on trial.
        """
        self.has_skipped = True
        self.is_trial |= is_new

    def is_midway(self) -> bool:
        """Whether stopping here would leave an untouched entry changed."""
        for differs, _ in self.watches:  # noqa: SIM110, as a generator would cost a call for each
            if differs is not None and differs():
                return True
        return False
