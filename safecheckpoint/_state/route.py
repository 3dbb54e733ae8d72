"""Finding the objects of an earlier walk again, without having held any of them.

A Llama layer with LoRA has over 400 tables, and walking it in each step would add a third to its
time. But a cache that held them would keep a dropped model, or a replaced tensor, alive. Most of
those objects can have no weak reference. So a route starts from those that can, and goes on by each
object's position among what the collector lists for its holder. That takes a few calls of C.

Tensors are always found by position. ``torch.utils.swap_tensors`` refuses one that has a weak
reference, and a module that stores its loss has a new tensor in the same place after each call.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Container, Sequence
from itertools import accumulate, chain, pairwise
from operator import itemgetter

from torch import Tensor

from .._base.objects import dereference, is_a
from .._base.raw import addresses_in

_Picker = Callable[[list], Sequence[object]]  # gives a list's items at some positions


class Route:
    def __init__(self, objects: Sequence[list], others: Sequence[object], holders: Container[int]):
        """The way to ``objects`` may lead through ``others``, and only through ``holders``' ids."""
        wanted = list(chain(*objects))
        missing = {id(each): each for each in chain(wanted, others)}
        found = [missing.pop(key) for key, each in list(missing.items()) if can_start_route(each)]
        self._starts = list(map(weakref.ref, found))
        # Each step picks the holders among all that is found, and then some of what they hold.
        self._steps: list[tuple[_Picker, _Picker, _Picker]] = []
        first = 0
        while missing and first < len(found):
            opened = [n for n in range(first, len(found)) if id(found[n]) in holders]
            # In older releases the collector lists nothing for a tensor that a graph holds.
            tensors = _picker([n for n in opened if is_a(found[n], Tensor)])
            rest = _picker([n for n in opened if not is_a(found[n], Tensor)])
            first, held = len(found), [*gc.get_referents(*rest(found)), *map(vars, tensors(found))]
            taken = [n for n, key in enumerate(map(id, held)) if missing.pop(key, self) is not self]
            found += map(held.__getitem__, taken)
            self._steps.append((rest, tensors, _picker(taken)))
        positions = {id(each): n for n, each in enumerate(found)}
        self._wanted = _picker([positions.get(id(each), len(found)) for each in wanted])
        self._spans = [slice(*ends) for ends in pairwise(accumulate(map(len, objects), initial=0))]
        self._fixed = _picker([n for n, each in enumerate(wanted) if not is_a(each, Tensor)])
        self._identities = self._identify(wanted)

    def follow(self) -> list[list] | None:
        """The same lists of the same objects, or None if any but a tensor has been replaced."""
        found = list(map(dereference, self._starts))
        try:
            for rest, tensors, held in self._steps:
                found += held([*gc.get_referents(*rest(found)), *map(vars, tensors(found))])
            wanted = list(self._wanted(found))
        except (IndexError, TypeError):
            return None
        is_same = self._identify(wanted) == self._identities
        return list(map(wanted.__getitem__, self._spans)) if is_same else None

    def _identify(self, wanted: list[object]) -> bytes:
        """The objects' addresses and types: a new object may have taken a dead one's address."""
        return addresses_in([*self._fixed(wanted), *map(type, wanted)])


def can_start_route(value: object) -> bool:
    return bool(type(value).__weakrefoffset__) and not issubclass(type(value), Tensor)


def _picker(positions: list[int]) -> _Picker:
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))
