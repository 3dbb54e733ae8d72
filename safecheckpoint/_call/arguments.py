"""A call's function and arguments, as one flat sequence of values with the function first."""

from __future__ import annotations

import functools
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from operator import ne
from typing import Any

from torch import Tensor

from .._base.errors import Obstacle, Site
from .._base.objects import is_a
from .._base.tensors import readable, version_counter_of
from .._state import Entry, Record, Role
from .._state.change import ARGUMENT, OWNED, VALUES
from .._state.frozen import FrozenTensor
from .._torch.hooks import save_through_hooks
from .._torch.tensors import is_parameter, version_of
from .obstacles import changed_in_place

_NONE: Mapping = {}


@dataclass(eq=False, slots=True)
class Arguments:
    ids: tuple[int, ...]  # of the values
    keywords: tuple[str, ...]  # the names of the trailing values, which are passed by keyword
    # The tensors that are passed by position. torch refuses one that has since changed in place.
    inputs: list[Tensor]
    input_ids: list[int]  # the inputs' ids, even after ``let_go`` has left only version counters
    versions: list[int]
    # The tensors for which the recompute gets a new one, by id.
    substituted: Mapping[int, FrozenTensor]
    packed: Mapping[int, int]  # by id, the addresses of tensors that went through a pack hook

    @classmethod
    def of(
        cls, function: object, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[Arguments, Sequence[object]]:
        inputs: list[Tensor] = list(filter(_is_input, args))  # type: ignore[arg-type]
        while type(function) is functools.partial:
            args, kwargs = (*function.args, *args), {**function.keywords, **kwargs}
            function = function.func
        values = (function, *args, *kwargs.values())
        marks = list(map(id, inputs)), list(map(version_of, inputs))
        return cls(tuple(map(id, values)), tuple(kwargs), inputs, *marks, _NONE, _NONE), values

    def to_record(self, values: Sequence[object]) -> list[tuple[object, Role]]:
        """The values to record. Of an input that requires grad, only the version matters."""
        found: list[tuple[object, Role]] = []
        for value in values[1:]:
            if not (id(value) in self.input_ids and value.requires_grad):  # type: ignore[attr-defined]
                found.append((value, ARGUMENT))
        return [*found, (values[0], OWNED)]

    def tensors(self, record: Record) -> dict[int, Tensor]:
        """The tensors among the arguments, including those inside containers, by id."""
        found = {id(tensor): tensor for tensor in self.inputs}
        for part in record.parts[:1]:
            pairs = zip(part.tensors.tensors, part.tensors.roles, strict=True)
            found |= {id(t): t for t, role in pairs if role is ARGUMENT and part.notes.is_own}
        return found

    def names(self) -> dict[int, str]:
        labels = (*range(1, len(self.ids) - len(self.keywords)), *self.keywords)
        return {key: f"argument {label!r}" for key, label in zip(self.ids[1:], labels, strict=True)}

    def bind(self, values: Sequence[Any]) -> functools.partial[object]:
        end = len(self.ids) - len(self.keywords)
        kwargs = dict(zip(self.keywords, values[end : len(self.ids)], strict=True))
        return functools.partial(values[0], *values[1:end], **kwargs)

    def substitute(self, record: Record, packs: bool, detaches: bool) -> list[Tensor]:
        """Choose the tensors that the recompute gets stand-ins for. Returns the packed ones.

        ``packs``: saved-tensor hooks around the call may offload a tensor, so nothing else may hold
        it. ``detaches``: the executor's recompute must start a graph of its own.
        """
        self.substituted, self.packed = substituted, packed = {}, {}
        tensors = self.tensors(record)
        for key, tensor in tensors.items():
            # A mask that every layer gets by keyword would be offloaded once for each of them.
            if is_parameter(tensor) or not (
                tensor.requires_grad or (packs and key in self.input_ids)
            ):
                continue
            fetch = save_through_hooks(tensor) if packs else tensor.detach().detach
            substituted[key] = FrozenTensor.of(tensor, fetch)
            substituted[key].is_leaf |= detaches
            if packs:
                packed[key] = _address_of(tensor)
        return [tensors[key] for key in packed]

    def use_copies(self, copies: Mapping[int, FrozenTensor]) -> None:
        self.substituted = {**self.substituted, **copies}

    def seal(self) -> Obstacle | None:
        before, self.versions = self.versions, list(map(version_of, self.inputs))
        if before != self.versions:
            for tensor in compress(self.inputs, map(ne, before, self.versions)):
                if tensor.requires_grad:
                    return changed_in_place(self.names()[id(tensor)])
        return None

    def let_go(self, written: Container[Entry]) -> dict[int, FrozenTensor]:
        """The tensors to freeze. One that the forward wrote is rewound in place instead."""
        frozen = {k: v for k, v in self.substituted.items() if (k, VALUES) not in written}
        self.inputs = [version_counter_of(t) if id(t) in frozen else t for t in self.inputs]
        return frozen

    def refuse_changes(self, site: Site, written: Container[Entry], unpacked: Mapping) -> None:
        if (versions := list(map(version_of, self.inputs))) == self.versions:
            return
        for key in compress(self.input_ids, map(ne, versions, self.versions)):
            # A pack hook that offloads has made a copy, which is still as it was.
            is_copied = key in self.packed and _address_of(unpacked[key]) != self.packed[key]
            if not is_copied and (key, VALUES) not in written:
                raise site.error(
                    f"{self.names()[key]} was modified by an inplace operation after the forward, "
                    "so the forward cannot be repeated",
                    "something like h += checkpoint(f, h), or a batch buffer that is reused",
                    "write h = h + ..., or pass a clone()",
                )


def _is_input(value: object) -> bool:
    if type(value) is not Tensor and (not is_a(value, Tensor) or is_parameter(value)):
        return False
    return not value.is_inference()


def _address_of(tensor: Tensor) -> int:
    return 0 if (data := readable(tensor)) is None else data.data_ptr()
