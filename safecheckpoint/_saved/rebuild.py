"""How one storage is made again from other saved tensors.

A ``Rebuild`` is a small tree of recipes, whose leaves are slots and parameters. It belongs to the
slots that it can fill, and it holds the slots that it reads. So its operands last as long as they
may be needed, and all of it goes away with the graph. It holds no graph node, since the nodes hold
the slots.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar, cast

import torch
from torch import Tensor

from .._base.tensors import readable
from .._torch.modes import bare_kernels, unobserved
from .._torch.tensors import version_of


class Saved:
    """A tensor that the region has saved, as an operand. ``Slot`` is the one such class."""

    __slots__ = ()


S = TypeVar("S", bound=Saved)


class CannotRebuild(Exception):
    """An operand has been changed or freed, or the result is not what the forward saved."""


@dataclass(frozen=True, slots=True, eq=False)
class Weight:
    """A parameter that an operator read and did not save, as a cast does."""

    tensor: Tensor  # itself and not an alias, as sharding swaps its data
    version: int  # when the forward ended


@dataclass(frozen=True, slots=True, eq=False)
class Step:
    """One call of a recipe."""

    run: Callable[..., Tensor]  # the recipe's function
    arguments: Sequence[object]  # each a Step, a Slot, a Weight or a constant


@dataclass(eq=False)
class Rebuild:
    key: int  # the index of the first slot that it fills
    step: Step | None  # None for a mask that has not been packed yet
    dtype: torch.dtype  # of the storage's elements
    length: int  # how many of them it has
    # For each slot that it fills, by index: the shape, the strides and the offset.
    views: Mapping[int, tuple[Sequence[int], Sequence[int], int]]
    packed: Tensor | None = None  # a mask's bits, which take memory in its place
    result: Tensor | None = field(default=None, repr=False)  # once made, until its slots are gone

    def run(self, read: Callable[[S], Tensor]) -> Tensor:
        """The whole storage as a flat tensor. ``read`` gives the tensor of an operand's slot."""
        made = _value_of(self.step, read)
        assert isinstance(made, Tensor)
        size = self.length * self.dtype.itemsize
        if made.dtype != self.dtype or made.untyped_storage().nbytes() != size:
            raise CannotRebuild
        return whole_storage(made)


def _value_of(argument: object, read: Callable[[S], Tensor]) -> object:
    if isinstance(argument, Step):
        values = [_value_of(each, read) for each in argument.arguments]
        try:
            return argument.run(*values)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, IndexError) as error:  # The recipe does not fit this call.
            raise CannotRebuild from error
    if isinstance(argument, Saved):
        return read(cast(S, argument))
    if isinstance(argument, Weight):
        return unchanged(argument.tensor, argument.version)
    return argument


def unchanged(tensor: Tensor | None, version: int) -> Tensor:
    """The tensor, if it still has the memory and the values that it had at that version."""
    if tensor is None or version_of(tensor) != version or readable(tensor) is not tensor:
        raise CannotRebuild
    return tensor


def whole_storage(tensor: Tensor) -> Tensor:
    length = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.as_strided((length,), (1,), 0)


def as_words(flat: Tensor) -> Tensor:
    """The same memory as the widest integers that fit it. They compare bit for bit, NaN too."""
    words = (torch.int64, torch.int32, torch.int16, torch.uint8)
    return flat.view(next(word for word in words if flat.nbytes % word.itemsize == 0))


@contextmanager
def rebuilding() -> Iterator[None]:
    """Recipes run as bare kernels: with no autocast, no graph, and none of the user's modes."""
    with torch.inference_mode(False), unobserved(), torch.no_grad(), bare_kernels():
        yield
