"""One attempt at a recompute: how much it rewinds, and all that must be undone afterwards."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from .._base.errors import Site
from .._base.objects import is_a
from .limits import is_flag
from .loads import Loads

Action = Callable[[], object]
_Watch = tuple[Callable[[], bool] | None, Action]
# Stands for all the modules, objects and tensors of a call, among the things that it occupies.
DATA = "data"


class Leaves(enum.Enum):
    """Which of the program's data an attempt leaves as it is today."""

    # What the forward added to a list, a dict or an attribute.
    ADDITIONS = enum.auto()
    # What the forward wrote. That is for set-up, which must not run again.
    WRITES = enum.auto()
    # All of it, as torch's checkpoint does. That is for a program which is written for two passes.
    ALL = enum.auto()


class Attempt(NamedTuple):
    """How much one try at the recompute rewinds. ``_call/recovery.py`` chooses.

    Whatever data it leaves, it rewinds streams and settings, and undoes a second update.
    """

    # Also rewind what the forward probably did not use. See ``Replay.skip``.
    everything: bool = False
    leaves: Leaves | None = None

    def rewinds(self, is_written: bool, has_grown: bool = False) -> bool:
        """Whether an entry is given the value that the forward found."""
        if self.leaves is Leaves.ADDITIONS:
            return not has_grown
        return self.leaves is None or (self.leaves is Leaves.WRITES and not is_written)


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
    has_flags: bool = False  # whether one is; see ``rewound_value``
    has_switches: bool = False  # whether one of those is only on or off, unlike a counter
    warnings: Sequence[str] = ()  # see ``warn``
    # Whether rewinding was seen to be what is wrong: the recompute wrote one of those parameters,
    # or took something out of a list that the forward had added to.
    must_step_back: bool = False
    loads: Loads | None = None  # if the recompute is watched for loads
    streams_weights: bool = False  # whether it, or its site, is known to load weights
    take_backs: Sequence[Callable[[], bool]] = ()  # each says whether an entry has been taken back
    has_taken_back: bool = False  # whether one has, once the function has run
    loaded_names: Mapping[str, bool | None] | None = None  # the site's ``is_load``
    # Whether a write that only the recompute makes is to stand.
    undoes_only_seen_writes: bool = False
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

    def rewound_value(self, value: object) -> None:
        """An entry is given this value again, so code may take a branch that it took before."""
        if is_flag(value):
            self.has_flags = True
            is_mask = is_a(value, Tensor) and not value.is_floating_point()
            is_off = value is None or (type(value) is int and not value)
            self.has_switches |= is_mask or is_off or type(value) is bool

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

    def warn(self, message: str) -> None:
        """If the run goes on with this attempt's result, the user must be told this."""
        self.warnings = [*self.warnings, message]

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

    def is_loaded(self, tensor: Tensor, name: str = "") -> bool:
        """Whether the recompute has loaded a tensor, which must then stand."""
        if self.loads is None:
            return self.streams_weights and (self.loaded_names or {}).get(name, False) is not False
        return self.streams_weights and self.loads.is_loaded(tensor)

    def is_midway(self) -> bool:
        """Whether stopping here would leave an untouched entry changed."""
        if self.streams_weights or self.loads:  # What tracks its loads has changed for good.
            return False
        for differs, _ in self.watches:  # noqa: SIM110, as a generator would cost a call for each
            if differs is not None and differs():
                return True
        return False
