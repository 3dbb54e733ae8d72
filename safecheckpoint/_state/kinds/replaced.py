"""Large tensors that the forward replaces, such as the last attention map kept on a layer.

To rewind the attribute we must hold the old tensor, which the plain call would have freed. That is
needed if the forward read it, as with a KV cache, and is waste if it did not. So one call of the
site is watched. If it did not read the old tensor, later calls let it go.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..._base.errors import Site
from ..._base.lessons import Lessons
from ..._base.tensors import tensors_in
from ..interface import Forward, State
from ..limits import is_small
from ..spy import Spy
from ..walk import Reach, Role
from ..walk.reach import FoundTensor

# Each holds (site, name): of the attributes that are replaced, and what the watched call showed.
_replaced, _read, _unread = Lessons[None](), Lessons[None](), Lessons[None]()


@dataclass(eq=False)
class Replaced(State):
    is_needed = False

    found: Sequence[FoundTensor]  # the large tensors that modules and objects own
    spy: Spy | None  # if this is the call that is watched

    @classmethod
    def capture(cls, reach: Reach, forward: Forward) -> Iterable[State]:
        found = [
            each
            for each in reach.tensors.values()
            if each.frozen is not None and each.role is Role.OWNED and not is_small(each.tensor)
        ]
        if not found:
            return ()
        state = cls(found, None)
        keys = {id(each.tensor): (forward.site, each.name) for each in found}
        if any(
            key in _replaced and key not in _read and key not in _unread for key in keys.values()
        ):
            state.spy = Spy(keys)
            forward.modes.append(state.spy)
        return (state,)

    def seal(self, forward: Forward) -> None:
        found, spy = self.found, self.spy
        lost = {id(tensor) for tensor in tensors_in(forward.replaced)}
        found = [each for each in found if id(each.tensor) in lost]
        for each in found:
            key = forward.site, each.name
            _replaced.learn(key)
            if spy is not None:
                (_read if spy.may_have_read(id(each.tensor)) else _unread).learn(key)
        for each in found:
            key = forward.site, each.name
            if each.frozen is not None and key in _unread and key not in _read:
                each.frozen.let_go(functools.partial(_Gone.of, *key))


class _Gone(Tensor):
    """Stands in for a tensor that was let go, in case a later call does read it."""

    key: tuple[Site, str]

    @classmethod
    def of(cls, site: Site, name: str) -> Tensor:
        gone = torch.empty(0, device="cpu").as_subclass(cls)
        gone.key = site, name
        return gone

    @classmethod
    def __torch_function__(
        cls, func: object, types: object, args: object = (), kwargs: object = None
    ) -> object:
        site, name = next(t for t in tensors_in((args, kwargs)) if isinstance(t, _Gone)).key
        _read.learn((site, name))
        raise site.error(
            f"the recompute needs the tensor that {name} held before the forward, which is gone",
            "earlier calls replaced that tensor without reading it, so it was not kept",
            "repeat the step, as it will be kept from now on; or pass it as an argument",
        )
