"""Which blocks of a large forest a call is expected to use.

Even a quick look at every module, for every block, costs the square of the model's depth. But a
call uses the same blocks as it did in the last step. It is known by its code, and by the numbers,
names and modules that it is given or closes over, such as the index of its block.

Its first time, a call looks at the whole forest and notes what it used. Later it looks at those
trees alone. Once a call site has used a tree that was not expected, its calls always look at all.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ..._base.lessons import Lessons

_used = Lessons[Sequence[int]]()  # by call
_unpredictable = Lessons[None]()  # call sites


class Focus(NamedTuple):
    trees: Sequence[int] | None  # the numbers of those that are expected, or None for all
    site: Hashable = None  # where the call was made; None if the forest is a single tree
    call: Hashable = None  # tells it from the site's other calls

    @classmethod
    def of(cls, site: Hashable, call: Hashable) -> Focus:
        return cls(None if site in _unpredictable else _used.get((site, call)), site, call)

    def learn(self, used: Sequence[int]) -> None:
        if self.trees is None:
            _used.learn((self.site, self.call), used)
        elif not set(used).issubset(self.trees):
            self.give_up()

    def give_up(self) -> None:
        _unpredictable.learn(self.site)


WHOLE = Focus(None)
