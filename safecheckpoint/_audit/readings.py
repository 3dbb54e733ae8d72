"""The numbers, lengths and tensors of a call's state at one moment, and which were updated twice.

State is read before and after each pass. An entry was updated a second time if both passes changed
it, and the recompute left a new value. One that is only set again gets the forward's value back.
"""

from __future__ import annotations

import dis
import functools
from collections import deque
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._base.objects import is_a
from .._base.parts import CONTAINERS, MAPPINGS, attributes_of, length_of, parts
from .._base.samples import TOLERANCE, Samples, as_tensor
from .._base.tensors import safely_readable
from .._state import is_plain
from .._torch.modules import MODULE_INTERNALS, buffers_of, parameters_of
from .places import Places

_DEPTH = 3  # below an attribute, as in cache.layers[0].keys
_MOST_ITEMS = 512  # in one attribute. Of a container with more, only the length is read.
_MOST_PARAMETERS = 128  # With more, the call names a whole model, and none is read.
_MOST_ELEMENTS = 2**14  # A larger tensor is sampled.
_ULPS, _MOST_ROUNDING = 4, 0.004  # 0.004 is half an ulp of bfloat16.
_NUMBERS = (int, float, complex)
# Flags are not read. If toggling one twice matters, the recompute's values differ anyway.
_NO_STATE = frozenset({type(None), bool, str})


class _Step(NamedTuple):
    """From a container to an item, or from an object to an attribute."""

    key: Hashable
    # The container's size. Where that changes, as with a list that is popped or a weight that is
    # gathered, the same position is another entry.
    extent: Hashable
    is_in_mapping: bool

    def __str__(self) -> str:
        if self.extent is None:
            return f".{self.key}"
        return f"[{self.key!r}]" if self.is_in_mapping else ""


class Entry(NamedTuple):
    owner: int  # the key in ``Places.owners``, or the id of a tensor
    attribute: Hashable
    path: tuple[_Step, ...] = ()  # to what lies inside that attribute


class _Length(int):
    pass


class _Sampled(NamedTuple):
    key: int  # in the reading's samples
    has_graph: bool


class Reading:
    def __init__(self, places: Places) -> None:
        """Call this inside ``unobserved()``."""
        self.values: dict[Entry, object] = {}
        self.samples = Samples(is_exact=False)
        self.tensors: set[int] = set()  # the ids of the tensors that were read
        weights: list[tuple[Entry, Tensor]] = []
        for key, (_, owner) in places.owners.items():
            if is_a(owner, CONTAINERS):
                self._read(key, None, owner)
                continue
            state = attributes_of(owner)
            if is_a(owner, nn.Module):
                state = {**state, **buffers_of(owner)}
                for name, weight in parameters_of(owner).items():
                    if weight is not None and not nn.parameter.is_lazy(weight):
                        weights.append(
                            (Entry(key, name, (_Step(None, weight.shape, False),)), weight)
                        )
            for attribute in state.keys() - MODULE_INTERNALS:
                self._read(key, attribute, state[attribute])
        for entry, weight in weights if len(weights) <= _MOST_PARAMETERS else ():
            self._read_tensor(entry, weight, is_whole=False)
        for name, reference in places.tensors:
            if (tensor := reference()) is not None and id(tensor) not in self.tensors:
                self._read_tensor(Entry(id(tensor), name), tensor, is_whole=True)
        self.samples.join()

    def _read(self, owner: int, attribute: Hashable, value: object) -> None:
        queue = [(Entry(owner, attribute), value)]
        for entry, item in queue:
            if type(item) in _NO_STATE or self._read_leaf(entry, item) or len(entry.path) == _DEPTH:
                continue
            is_container = is_a(item, (tuple, *CONTAINERS))
            if not (is_container or (is_plain(type(item)) and not is_a(item, nn.Module))):
                continue
            length = length_of(item) if is_container else None
            if len(queue) + (length or 0) > _MOST_ITEMS:
                continue
            steps = [(_Step(key, length, is_a(item, MAPPINGS)), part) for key, part in parts(item)]
            if is_a(item, (list, deque)) and all(type(part) in _NUMBERS for _, part in steps):
                # Record a list of numbers as one value. Item by item, a sliding window that has
                # moved twice might show no item that changed twice.
                whole = entry._replace(path=(*entry.path, _Step(None, length, False)))
                self.values[whole] = [part for _, part in steps if part == part]
            else:
                queue += [(entry._replace(path=(*entry.path, step)), part) for step, part in steps]

    def _read_leaf(self, entry: Entry, value: object) -> bool:
        """Record a number, tensor, array or length. Returns False if the value may have parts."""
        if type(value) in _NUMBERS:
            self.values[entry] = value if value == value else "nan"
        elif is_a(value, Tensor):
            self._read_tensor(entry, value, is_whole=True)
        elif is_a(value, (tuple, *CONTAINERS)):
            self.values[entry] = _Length(length_of(value))
            return False
        elif hasattr(type(value), "__array_interface__") and hasattr(type(value), "tobytes"):
            array = memoryview(value)  # type: ignore[arg-type]
            if array.nbytes <= _MOST_ELEMENTS * array.itemsize:
                self.values[entry] = array.tobytes()
        else:
            return False
        return True

    def _read_tensor(self, entry: Entry, tensor: Tensor, is_whole: bool) -> None:
        if nn.parameter.is_lazy(tensor) or (data := safely_readable(tensor)) is None:
            return
        key, data = len(self.values), data.detach()
        self.values[entry] = _Sampled(key, tensor.requires_grad)
        self.tensors.add(id(tensor))
        if is_whole and data.numel() <= _MOST_ELEMENTS:
            self.samples.take_whole(key, data, to_cpu=data.is_cpu)
        else:
            self.samples.take([(key, data)])

    def value_of(self, entry: Entry) -> object:
        """The entry's value. For a tensor that is its sample, which must be on the CPU by now."""
        value = self.values.get(entry)
        return self.samples.on_cpu.get(value.key) if type(value) is _Sampled else value


Pass = tuple[Reading, Reading]  # the readings from before and after one pass


def updated_twice(places: Places, forward: Pass, recompute: Pass) -> Iterator[str]:
    for entry in recompute[1].values:
        start, first, today, second = (each.value_of(entry) for each in (*forward, *recompute))
        # A recompute that leaves what the forward found has taken its write back, as with a stash.
        if first is None or today is None or first == start or second in (today, first, start):
            continue
        if type(second) is _Length:
            is_update = _has_grown(start, first) == _has_grown(today, second)
        else:
            is_update = not _is_rounding(start, first, second)
        if is_update and not _is_only_set(places, entry):
            yield _name_of(places, entry)


def stored_without_graph(places: Places, forward: Pass, recompute: Pass) -> Iterator[str]:
    """The tensors, such as a router's loss, that have a graph only when they are recomputed."""
    for entry, now in recompute[1].values.items():
        then = forward[1].values.get(entry)
        has_graph = type(now) is _Sampled and now.has_graph
        if has_graph and type(then) is _Sampled and not then.has_graph:
            yield _name_of(places, entry)


def _has_grown(before: object, after: object) -> bool:
    return type(after) is _Length and after > (before if type(before) is _Length else 0)


def _is_rounding(start: object, first: object, second: object) -> bool:
    """Whether both passes set a tensor to nearly the same values."""
    if type(first) is not tuple or type(second) is not tuple or first[0] not in TOLERANCE:
        return False
    then, now = as_tensor(first), as_tensor(second)
    before = as_tensor(start) if type(start) is tuple else then[:0]
    step = then - before if before.shape == then.shape else then
    if now.shape != then.shape:
        return False
    # A weight that is normalised in each call moves by a few ulps, however often that is done.
    ulps = min(_ULPS * torch.finfo(then.dtype).eps, _MOST_ROUNDING) * torch.norm(then)
    return bool(torch.norm(now - then) <= max(TOLERANCE[then.dtype] * torch.norm(step), ulps))


def _is_only_set(places: Places, entry: Entry) -> bool:
    """Whether ``forward`` sets the attribute without reading it, as in ``self.t = time()``.

    Such a value differs in each pass, but is not an update.
    """
    owner = places.owners.get(entry.owner, ("", None))[1]
    forward = getattr(type(owner), "forward", None)
    return entry.attribute in _assigned_before_use(getattr(forward, "__code__", None))


@functools.lru_cache(maxsize=256)
def _assigned_before_use(code: object) -> set[object]:
    """The attributes that are never assigned after a use, in the order of the source."""
    used: set[object] = set()
    is_only_set: dict[object, bool] = {}
    for step in () if code is None else dis.get_instructions(code):  # type: ignore[arg-type]
        if step.opname == "STORE_ATTR":
            is_only_set[step.argval] = step.argval not in used
        elif "ATTR" in step.opname or step.opname in ("LOAD_METHOD", "LOAD_CONST"):
            used.add(step.argval)
    return {name for name, is_so in is_only_set.items() if is_so}


def _name_of(places: Places, entry: Entry) -> str:
    if entry.owner not in places.owners:
        return str(entry.attribute)
    name = places.owners[entry.owner][0]
    attribute = "" if entry.attribute is None else f".{entry.attribute}"
    return "".join([name, attribute, *map(str, entry.path)])
