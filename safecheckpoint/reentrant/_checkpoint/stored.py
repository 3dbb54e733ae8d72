"""Finding the results that a function stores instead of returning, such as an auxiliary loss.

Each tensor in the function's reach is known by its *place*: the path of attributes, keys and
positions that leads to it. The recompute stores its counterpart in the same place. Positions count
from the end of a list, because a list in a closure is not rewound, and grows again.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from types import FunctionType, MethodType

from torch import Tensor, nn

from ..._base.objects import is_a
from ..._base.parts import parts
from ..._state.kinds import ATOMS, global_names, has_own_globals, is_plain
from ..._state.limits import MAX_VALUES
from ..._torch.modules import MODULE_INTERNALS, forward_hooks, forward_pre_hooks, module_tables

_NEWEST_ITEMS = 256  # of a long list
_LONGEST_PLACE = 24


def tensors_by_place(
    function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[object, Tensor]:
    # This flattens a nested partial, so that the places match those of the recompute's function.
    call = functools.partial(function, *args, **kwargs)
    found: dict[object, Tensor] = {}
    queue: collections.deque[tuple[tuple[Hashable, ...], object]] = collections.deque([((), call)])
    seen: dict[int, object] = {}
    while queue and len(seen) < MAX_VALUES:
        place, value = queue.popleft()
        if is_a(value, Tensor):
            found[place] = value
        elif id(value) not in seen and len(place) < _LONGEST_PLACE:
            seen[id(value)] = value
            queue += [((*place, key), v) for key, v in _parts(value) if type(v) not in ATOMS]
    return found


def _parts(value: object) -> Iterable[tuple[Hashable, object]]:
    if is_a(value, nn.Module):
        return _parts_of_module(value)
    if is_a(value, (tuple, list, collections.deque)):
        return zip(range(-1, -_NEWEST_ITEMS, -1), reversed(value), strict=False)
    if is_a(value, FunctionType):
        return _parts_of_function(value)
    if is_a(value, MethodType):
        return [("__self__", value.__self__), ("__func__", value.__func__)]
    if is_a(value, functools.partial):
        return [("func", value.func), *enumerate(value.args), *value.keywords.items()]
    return list(parts(value)) if is_a(value, dict) or is_plain(type(value)) else ()


def _parts_of_module(module: nn.Module) -> Iterable[tuple[Hashable, object]]:
    attributes, _, buffers, children = module_tables(module)
    found = [(key, attributes[key]) for key in sorted(attributes.keys() - MODULE_INTERNALS)]
    for table in (buffers, children, forward_pre_hooks(module), forward_hooks(module)):
        if table:
            found += table.items()
    return [*found, ("the code of forward", getattr(type(module), "forward", None))]


def _parts_of_function(function: FunctionType) -> Iterable[tuple[Hashable, object]]:
    found: list[tuple[Hashable, object]] = []
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found.append((name, cell.cell_contents))
        except ValueError:  # The closure variable is not assigned yet.
            continue
    if not has_own_globals(function):
        return found
    namespace = function.__globals__
    for name in global_names(function.__code__):
        value = namespace.get(name)
        # Following imported functions would lead through whole libraries.
        if not is_a(value, FunctionType) or value.__globals__ is namespace:
            found.append((name, value))
    return [*found, *enumerate(function.__defaults__ or ())]
