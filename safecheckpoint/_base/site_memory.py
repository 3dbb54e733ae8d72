"""What the earlier calls of a call site have taught.

None of it is certain to hold for the next call. So it only says where to look more closely, or
which of two ways to try first, and the call itself must then bear that out.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from .errors import Site
from .lessons import Lessons


@dataclass(eq=False, slots=True)
class SiteMemory:
    # The writes, by name, that were rewound with a good result. On an accelerator, a call with any
    # other write is judged at once, so that it can still have a second attempt.
    trusted: set[str] = field(default_factory=set)
    # Whether a recompute has needed state that was skipped as unused. See ``Replay.skip``.
    rewinds_everything: bool = False
    # Whether its passes have differed in a way that was no error. Other attempts would not help.
    is_inexact: bool = False
    # Whether its saved tensors have differed, so that its outputs must decide.
    runs_to_end: bool = False
    # Whether each tensor that is not always copied was written, by name, once that is known.
    is_written: dict[str, bool] = field(default_factory=dict)
    # The large tensors that it replaces, by name, and whether a read of one could be seen.
    replaces: dict[str, bool] = field(default_factory=dict)
    # The tensors that it writes, by name: whether that is a load, or None until a call is watched.
    is_load: dict[str, bool | None] = field(default_factory=dict)
    # Whether a write has yet to be watched, and whether it loads with no copy.
    is_in_doubt: bool = False
    has_loads: bool = False
    # How often each storage has been loaded, by its key. On an accelerator only this shows it.
    load_counts: Counter[int] = field(default_factory=Counter)
    # Whether it is written for two passes: it loads its weights in each, or its recompute takes
    # back what its forward has put aside. Its first attempt is then the one that rewinds no data.
    streams_weights: bool = False
    takes_back: bool = False

    @property
    def needs_watching(self) -> bool:
        """A load with no copy may turn into an update, unless it is how the weights arrive."""
        return self.is_in_doubt or (self.has_loads and not self.streams_weights)


_memories = Lessons[SiteMemory]()


def memory_of_site(site: Site) -> SiteMemory:
    if (memory := _memories.get(site)) is None:
        _memories.learn(site, memory := SiteMemory())
    return memory
