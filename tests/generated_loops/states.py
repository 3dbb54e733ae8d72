"""Each kind of state, as a class of static methods.

``make`` gives the first value, and ``read`` gives something to add to the activations. ``write``
returns the same object if it wrote in place, and otherwise the new one for the caller to bind.
Random kinds have ``draw`` instead of those two. ``observe`` gives what the runs are compared by.
"""

import copy
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from .specs import CHUNK_BYTES, CHUNK_ROWS, WIDTH

# A sparse write changes these rows, and every read looks at the first of them.
FEW_ROWS = slice(1, 3)
READ_ROW = 1


def shape_for(spec):
    return spec.size // CHUNK_BYTES * CHUNK_ROWS, WIDTH


def target_of(value, spec):
    """The object to write to: the old one, or a copy that will take its place."""
    return copy.copy(value) if spec.write == "by rebinding" else value


def next_number(old, h, spec):
    return float(h.detach().mean()) if spec.overwrites else old + 1


class Counter:
    @staticmethod
    def make(spec, device):
        return 0

    @staticmethod
    def read(count):
        return count / 16

    @staticmethod
    def write(count, h, spec, rate):
        return next_number(count, h, spec)

    @staticmethod
    def observe(count):
        return count


class List:
    @staticmethod
    def make(spec, device):
        return [0] * spec.size

    @staticmethod
    def read(items):
        return items[-1] / 16

    @staticmethod
    def write(items, h, spec, rate):
        items, number = target_of(items, spec), next_number(items[-1], h, spec)
        if spec.is_sparse:
            items[-1] = number
        else:
            items.append(number)
        return items

    observe = tuple


class Dict:
    @staticmethod
    def make(spec, device):
        return dict.fromkeys(range(spec.size), 0)

    @staticmethod
    def read(items):
        return items[len(items) - 1] / 16

    @staticmethod
    def write(items, h, spec, rate):
        items, last = target_of(items, spec), len(items) - 1
        items[last if spec.is_sparse else last + 1] = next_number(items[last], h, spec)
        return items

    @staticmethod
    def observe(items):
        return tuple(items.items())


class Meter:
    def __init__(self):
        self.total = 0


class Object:
    @staticmethod
    def make(spec, device):
        return Meter()

    @staticmethod
    def read(meter):
        return meter.total / 16

    @staticmethod
    def write(meter, h, spec, rate):
        meter = target_of(meter, spec)
        meter.total = next_number(meter.total, h, spec)
        return meter

    observe = vars


class Array:
    @staticmethod
    def make(spec, device):
        return np.full(shape_for(spec), 0.25, np.float32)

    @staticmethod
    def read(array):
        return float(array[READ_ROW].mean())

    @staticmethod
    def write(array, h, spec, rate):
        array, mean = target_of(array, spec), h.detach().mean(0).cpu().numpy()
        rows = array[FEW_ROWS] if spec.is_sparse else array
        rows[:] = mean if spec.overwrites else rows + rate * (mean - rows)
        return array

    @staticmethod
    def observe(array):
        return array.tobytes()


def move_towards_mean(tensor, h, spec, rate):
    rows, mean = tensor[FEW_ROWS] if spec.is_sparse else tensor, h.detach().mean(0)
    if spec.overwrites:
        rows.copy_(mean)
    else:
        rows.lerp_(mean, rate)
    return tensor


class Tensor:
    @staticmethod
    def make(spec, device):
        rows, _ = shape_for(spec)
        tensor = (torch.randn(CHUNK_ROWS, WIDTH) / 4).repeat(rows // CHUNK_ROWS, 1).to(device)
        if spec.home in ("parameter", "frozen parameter"):
            return nn.Parameter(tensor, requires_grad=spec.home == "parameter")
        return tensor

    @staticmethod
    def read(tensor):
        return tensor[READ_ROW]

    @staticmethod
    def write(tensor, h, spec, rate):
        if spec.write == "through .data":
            move_towards_mean(tensor.data, h, spec, rate)
        elif spec.write == "by setting .data":
            tensor.data = move_towards_mean(tensor.detach().clone(), h, spec, rate)
        elif spec.write == "by rebinding":
            new = move_towards_mean(tensor.detach().clone(), h, spec, rate)
            is_parameter = isinstance(tensor, nn.Parameter)
            return nn.Parameter(new, tensor.requires_grad) if is_parameter else new
        else:
            with torch.no_grad():
                move_towards_mean(tensor, h, spec, rate)
        return tensor

    @staticmethod
    def observe(tensor):
        return tensor


class Tensors:
    """A list of small tensors, of which the last one is used."""

    @staticmethod
    def make(spec, device):
        return [torch.zeros(CHUNK_ROWS, WIDTH, device=device) for _ in range(spec.size)]

    @staticmethod
    def read(tensors):
        return Tensor.read(tensors[-1])

    @staticmethod
    def write(tensors, h, spec, rate):
        tensors[-1] = Tensor.write(tensors[-1], h, spec, rate)
        return tensors

    observe = torch.stack


# ---------------------------------------------------------------- results that a block stores


class FeatureMapWithGraph(Tensor):
    @staticmethod
    def read(features):
        # The graph of an earlier step has been freed, so no gradient may flow into it.
        return features.detach()[READ_ROW]

    @staticmethod
    def write(features, h, spec, rate):
        return h[:CHUNK_ROWS].repeat(spec.size // CHUNK_BYTES, 1)


class FeatureMap(FeatureMapWithGraph):
    @staticmethod
    def write(features, h, spec, rate):
        return FeatureMapWithGraph.write(features, h.detach(), spec, rate)


def normal_around(mean):
    return torch.distributions.Normal(mean, torch.ones_like(mean), validate_args=False)


class Distribution:
    @staticmethod
    def make(spec, device):
        return normal_around(Tensor.make(spec, device))

    @staticmethod
    def read(normal):
        return FeatureMapWithGraph.read(normal.mean)

    @staticmethod
    def write(normal, h, spec, rate):
        return normal_around(FeatureMapWithGraph.write(None, h, spec, rate))

    @staticmethod
    def observe(normal):
        return normal.mean


# ---------------------------------------------------------------- random numbers


def perturbed(h, number, spec):
    """Use a number from [0, 1) to shift every row, or to pick the one row that is shifted."""
    shift = torch.zeros(len(h), 1)
    if spec.is_sparse:
        shift[int(number * len(h))] = 1
    else:
        shift += number
    return h + shift.to(h.device)


class TorchNoise(nn.Module):
    def forward(self, h, spec):
        if spec.is_sparse or spec.is_after_last_save:  # Dropout would save its mask.
            return perturbed(h, float(torch.rand((), device=h.device)), spec)
        return F.dropout(h, 0.25)


class PythonNoise(nn.Module):
    def forward(self, h, spec):
        return perturbed(h, random.random(), spec)


class NumpyNoise(nn.Module):
    def forward(self, h, spec):
        return perturbed(h, np.random.rand(), spec)


class Stream:
    """A layer that draws from a global stream. A hidden layer is only made when it is needed."""

    @staticmethod
    def make(spec, device):
        layers = {
            "torch stream": TorchNoise,
            "python stream": PythonNoise,
            "numpy stream": NumpyNoise,
        }
        return layers[spec.kind] if spec.is_stream_hidden else layers[spec.kind]()

    @staticmethod
    def draw(layer, h, spec):
        return (layer() if spec.is_stream_hidden else layer)(h, spec)

    @staticmethod
    def observe(layer):
        """The global streams are compared in every program anyway."""


class Generator:
    @staticmethod
    def make(spec, device):
        if spec.kind == "torch generator":
            return torch.Generator().manual_seed(1)
        return random.Random(1) if spec.kind == "python generator" else np.random.default_rng(1)

    @staticmethod
    def draw(generator, h, spec):
        return perturbed(h, Generator.observe(generator), spec)

    @staticmethod
    def observe(generator):
        """The next number shows where a generator stands."""
        if isinstance(generator, torch.Generator):
            return float(torch.rand((), generator=generator))
        return generator.random()


STATES = {
    "counter": Counter,
    "list": List,
    "dict": Dict,
    "object": Object,
    "array": Array,
    "tensor": Tensor,
    "tensors": Tensors,
    "feature map": FeatureMap,
    "feature map with graph": FeatureMapWithGraph,
    "distribution": Distribution,
    "torch stream": Stream,
    "python stream": Stream,
    "numpy stream": Stream,
    "torch generator": Generator,
    "python generator": Generator,
    "numpy generator": Generator,
}
