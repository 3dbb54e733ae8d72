"""Which blocks of a large forest a call is expected to use.

Even a quick look at every module, for every block, costs the square of the model's depth. But a
call uses the same blocks as it did in the last step. It is known by its code, and by the numbers,
names and modules that it is given or closes over, such as the index of its block.

A call looks at the whole forest until it has used the same trees in two steps. After that it looks
at those trees alone. Once a call site has done anything unexpected, its calls always look at all.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ..._base.lessons import Lessons

# The trees that a call has used, by (site, call): in one step, and again in a second.
_used_once, _used_again = Lessons[Sequence[int]](), Lessons[Sequence[int]]()
_unpredictable = Lessons[None]()  # call sites


class Focus(NamedTuple):
    trees: Sequence[int] | None  # the numbers of those that are expected, or None for all
    key: tuple[Hashable, Hashable] | None = None  # the site and the call, unless nothing is learned
    earlier: Sequence[int] | None = None  # the trees that the call has used before, if any

    @classmethod
    def of(cls, site: Hashable, call: Hashable) -> Focus:
        if site in _unpredictable:
            return WHOLE_FOREST
        return cls(_used_again.get(key := (site, call)), key, _used_once.get(key))

    @property
    def is_new(self) -> bool:
        return self.key is not None and self.earlier is None

    def compare(self, used: Sequence[int]) -> None:
        """Call this after the forward."""
        if self.earlier is not None and list(used) != list(self.earlier):
            self.give_up()

    def learn(self, used: Sequence[int]) -> None:
        """Call this in the backward, so that all the forwards before that still look at all."""
        if self.key is not None and self.trees is None:
            (_used_once if self.earlier is None else _used_again).learn(self.key, used)

    def give_up(self) -> None:
        if self.key is not None:
            _unpredictable.learn(self.key[0])


WHOLE_FOREST = Focus(None)
