"""What the earlier calls of a call site have shown.

None of it is certain to hold for the next call. So it only says what to copy, or what to try first,
and the check must then bear that out. The rules are those in ``_call/__init__.py``.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

from .cache import Cache
from .errors import Site

_MOST_KEYS = 4096


@dataclass(eq=False, slots=True)
class SiteMemory:
    has_had_backward: bool = False
    # Whether long lists of modules are recorded whole: the site calls most of their members, or has
    # compiled code, in which no hook sees a call.
    records_all_members: bool = False

    # Rule 2: the ``Way`` that was exact the last time that there was a choice.
    way: int | None = None
    # For each group of statistics, by their shapes: whether rewinding them at once was exact.
    statistics: dict[Hashable, bool] = field(default_factory=dict)
    # The counters that a recompute has incremented a second time.
    counters: set[Hashable] = field(default_factory=set)

    # Rule 3: the worst ``Finding`` that no ``Way`` improved on, and whether recomputes must run to
    # the end so that the outputs can be compared.
    usual_finding: int = 0
    runs_to_end: bool = False

    # Rule 4: whether its recompute takes back a write of its forward. None until one seems to.
    takes_back: bool | None = None

    # Rule 5: whether the function loads weights.
    loads_weights: bool = False

    # Rule 6: for each kind of written tensor, whether a recompute is exact without a copy.
    needs_no_copy: dict[Hashable, bool] = field(default_factory=dict)
    copied: frozenset[Hashable] = frozenset()  # the kinds that its calls copy beforehand
    hides_writes: bool = False  # whether only an accelerator's values have shown a write
    replaces_tensors: bool = False  # whether the forward has replaced a large tensor
    others_replace_tensors: bool = False  # whether other code replaces one before the backward

    # Rule 7: whether its function can tell the passes apart, and what only its recomputes write.
    knows_its_pass: bool = False
    second_pass_entries: set[Hashable] = field(default_factory=set)

    # Rule 9: whether a forward has written to a very long container, or to native memory.
    writes_unrecorded: bool = False

    @property
    def needs_reads(self) -> bool:
        """Whether its forwards must find out which large tensors they read, to let the rest go."""
        return self.replaces_tensors or self.others_replace_tensors

    def trim(self) -> None:
        """Bound the tables whose keys hold an address or a size, which pile up in a long run."""
        for table in (self.statistics, self.second_pass_entries):
            if len(table) > _MOST_KEYS:
                table.clear()


_memories = Cache[SiteMemory]()


def memory_of_site(site: Site) -> SiteMemory:
    if (memory := _memories.get(site)) is None:
        _memories.put(site, memory := SiteMemory())
    return memory
