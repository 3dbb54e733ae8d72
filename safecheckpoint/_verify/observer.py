"""Find everything that is compared in an unmodified program, and name it.

Modules and optimizers are noted as they are made. A tensor is shown by its name in the largest
module that holds it, but that name cannot match it with another run: a container that is made on
the fly, such as a slice of a ``Sequential``, may be alive in one run and not in the other. So the
*key* of a tensor comes from the module that owns it directly, as in "the third Linear's weight".
"""

from __future__ import annotations

import collections
import gc
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._state.streams import stream_of
from .._torch.modes import unobserved
from . import variables
from .attributes import attribute_sketches
from .records import Kind, Reading
from .sketch import sketch_of
from .streams import global_streams, sketch_of_stream


@dataclass(slots=True)
class _Known:
    """A module or an optimizer of the program."""

    # The reference is weak, because the program may drop the object to free memory.
    reference: weakref.ref[nn.Module | Optimizer]
    # The class and a number within that class, as in "Linear 3". It is assigned when the object is
    # first seen with state.
    key: str | None = None


class Observer:
    """Knows the modules and optimizers of one run, and reads their tensors."""

    def __init__(self, existing: Iterable[nn.Module | Optimizer] = ()) -> None:
        self._known = [_Known(weakref.ref(thing)) for thing in existing]
        self._counts: collections.Counter[str] = collections.Counter()
        self._has_new = False  # whether anything has been noted since the last ``read``
        self.unreadable = 0  # the most tensors that one call of ``read`` had to leave out

    def note(self, thing: nn.Module | Optimizer) -> None:
        self._known.append(_Known(weakref.ref(thing)))
        self._has_new = True

    def has_optimizer(self) -> bool:
        return any(isinstance(known.reference(), Optimizer) for known in self._known)

    def read(self, results: dict[str, Tensor]) -> dict[str, Reading]:
        """Sketch the program's state as it is now, and also these ``results``, by name."""
        # Keys are numbered in order, so a dead module that only one run has collected would shift
        # them.
        if self._has_new:
            self._has_new = False
            gc.collect()
        self._known = [known for known in self._known if known.reference() is not None]
        found = _Found()
        with unobserved(), torch.no_grad():
            self._read_modules(found)
            for name, value in variables.on_stack():
                found.add_variable(f"variable {name}", name, None, value)
            self._read_optimizers(found)
            for name, tensor in results.items():
                found.add(Kind.RESULT, name, name, None, tensor)
            for name, stream in global_streams().items():
                found.readings[name] = Reading(Kind.STREAM, name, None, sketch_of_stream(stream))
        self.unreadable = max(self.unreadable, found.unreadable)
        return found.readings

    def _read_modules(self, found: _Found) -> None:
        # A module whose __init__ raised, or that is being unpickled, is not usable yet.
        modules = [
            (known, module)
            for known in self._known
            if isinstance(module := known.reference(), nn.Module) and hasattr(module, "training")
        ]
        places = _places([module for _, module in modules])
        for known, module in modules:
            model, prefix = places[id(module)]
            for kind, name, value in _owned_by(module):
                key = f"{self._key(known)}.{name}"
                if isinstance(value, Tensor):
                    found.add_with_gradient(kind, key, prefix + name, model, value)
                else:
                    found.add_variable(key, prefix + name, model, value)
            for name, sketch in attribute_sketches(module):
                reading = Reading(Kind.ATTRIBUTE, prefix + name, model, sketch)
                found.readings[f"attribute {self._key(known)}.{name}"] = reading

    def _read_optimizers(self, found: _Found) -> None:
        for known in self._known:
            if isinstance(optimizer := known.reference(), Optimizer):
                groups = vars(optimizer).get("param_groups", ())
                for index, tensor in enumerate(p for group in groups for p in group["params"]):
                    name = f"parameter {index} of {type(optimizer).__name__}"
                    found.add_variable(f"{self._key(known)}[{index}]", name, None, tensor)

    def _key(self, known: _Known) -> str:
        if known.key is None:
            name = type(known.reference()).__name__
            self._counts[name] += 1
            known.key = f"{name} {self._counts[name]}"
        return known.key


def _owned_by(module: nn.Module) -> Iterator[tuple[Kind, str, object]]:
    for name, parameter in module.named_parameters(recurse=False):
        yield Kind.PARAMETER, name, parameter
    for name, buffer in module.named_buffers(recurse=False):
        yield Kind.BUFFER, name, buffer
    for name, value in list(vars(module).items()):
        if stream_of(value) is not None:
            yield Kind.STREAM, name, value


def _places(modules: list[nn.Module]) -> dict[int, tuple[str, str]]:
    """By each module's id: the class of the largest module that holds it, and its prefix there."""
    places: dict[int, tuple[str, str]] = {}
    for outer in sorted(modules, key=lambda module: -sum(1 for _ in module.modules())):
        if id(outer) not in places:
            for path, inner in outer.named_modules():
                places.setdefault(id(inner), (type(outer).__name__, path and path + "."))
    return places


@dataclass(slots=True)
class _Found:
    """The readings of one observation, while they are being taken."""

    # By key.
    readings: dict[str, Reading] = field(default_factory=dict)
    # What has been read already, by id, so that a shared tensor appears once, under its best name.
    seen: dict[int, object] = field(default_factory=dict)
    # How many tensors had to be left out.
    unreadable: int = 0

    def add(
        self, kind: Kind, key: str, name: str, model: str | None, tensor: Tensor | None
    ) -> None:
        sketch = None
        if tensor is not None and (sketch := sketch_of(tensor)) is None:
            self.unreadable += tensor.numel() > 0
        else:
            self.readings.setdefault(f"{kind.value} {key}", Reading(kind, name, model, sketch))

    def add_with_gradient(
        self, kind: Kind, key: str, name: str, model: str | None, tensor: Tensor
    ) -> None:
        if id(tensor) not in self.seen and not nn.parameter.is_lazy(tensor):
            self.seen[id(tensor)] = tensor
            self.add(kind, key, name, model, tensor)
            if variables.is_trainable(tensor):
                self.add(Kind.GRADIENT, key, name, model, tensor.grad)

    def add_variable(self, key: str, name: str, model: str | None, value: object) -> None:
        """Add a tensor that is trained, or a generator."""
        if isinstance(value, Tensor):
            self.add_with_gradient(Kind.PARAMETER, key, name, model, value)
        elif id(value) not in self.seen and (stream := stream_of(value)) is not None:
            self.seen[id(value)] = value
            self.readings.setdefault(
                key, Reading(Kind.STREAM, name, model, sketch_of_stream(stream))
            )
