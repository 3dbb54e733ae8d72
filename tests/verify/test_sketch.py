"""A sketch is small, and its distance from another follows that of the tensors."""

import math

import pytest
import torch

from safecheckpoint._verify.sketch import sketch_of


@pytest.mark.parametrize("size", [5, 33, 5000, 600_000])
@pytest.mark.parametrize("changed", [1, None], ids=["one element", "all elements"])
def test_the_distance_is_estimated(size, changed):
    first = torch.randn(size)
    second = first.clone()
    second[-(changed or size) :] += 1e-3 * torch.randn(changed or size)
    sketches = sketch_of(first), sketch_of(second)
    distance = math.dist(*(sketch.values for sketch in sketches))
    assert distance == pytest.approx((first - second).norm().item(), rel=0.4)
    assert len(sketches[0].values) <= 32


def test_the_smallest_change_and_a_change_of_order_show():
    tensor = torch.randn(2, 2**18)
    nudged = tensor.clone()
    nudged[1, 7] = torch.nextafter(nudged[1, 7], torch.tensor(9.0))
    variants = [tensor, nudged, tensor.flip(0), tensor.roll(32, 1)]
    assert len({bytes(sketch_of(each).values) for each in variants}) == 4


def test_the_layout_does_not_matter():
    tensor = torch.randn(30, 40).relu()
    assert sketch_of(tensor) == sketch_of(tensor.T.contiguous().T) == sketch_of(tensor.to_sparse())


def test_a_nan_does_not_hide_the_other_elements():
    tensor = torch.randn(100)
    tensor[0] = math.nan
    assert sketch_of(tensor) == sketch_of(tensor.clone()) != sketch_of(tensor * 2)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.bfloat16, torch.complex64])
def test_other_dtypes(dtype):
    assert sketch_of(torch.ones(50, dtype=dtype)) != sketch_of(torch.zeros(50, dtype=dtype))


def test_a_freed_storage_is_not_read():
    tensor = torch.ones(100)
    tensor.untyped_storage().resize_(0)
    assert sketch_of(tensor) is None
