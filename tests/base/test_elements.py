"""Reading a tensor from its storage must give what torch's operators give, or nothing."""

import random

import pytest
import torch
from helpers import run_code

from safecheckpoint._base.elements import SAMPLE_SIZE, bytes_of, pick, read_sample, same_values

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool]


def by_operators(tensor):
    dense = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.reshape(-1))
    return bytes(dense.view(torch.uint8).tolist()) if tensor.numel() else b""


def random_view(chance, dtype):
    shape = [chance.randint(1, 12) for _ in range(chance.randint(0, 4))]
    tensor = (torch.rand(shape) * 100 if dtype != torch.bool else torch.rand(shape) > 0.5).to(dtype)
    tensor = tensor[tuple(slice(chance.randrange(n), None, chance.randint(1, 2)) for n in shape)]
    tensor = tensor.permute(chance.sample(range(len(shape)), len(shape)))
    return tensor.expand(3, *tensor.shape) if chance.random() < 0.3 else tensor


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_view_is_read_as_the_operators_read_it(dtype):
    chance = random.Random(0)
    torch.manual_seed(0)
    for _ in range(200):
        tensor = random_view(chance, dtype)
        sample = pick(tensor)
        assert 1 <= sample.numel() <= SAMPLE_SIZE
        assert (
            read_sample(tensor) == (dtype, by_operators(sample)) == read_sample(tensor.contiguous())
        )
        assert bytes_of(tensor) == by_operators(tensor)


def test_lazy_signs_are_resolved():
    values = torch.randn(1, dtype=torch.complex64).conj()
    for tensor in (values, values.imag):
        assert read_sample(tensor) is None
        assert bytes_of(tensor) == by_operators(tensor)


def test_equality_is_bit_for_bit():
    values = torch.tensor([float("nan"), 0.0])
    assert same_values(values, values.clone())
    assert not same_values(values, torch.tensor([float("nan"), -0.0]))
    assert not same_values(values, values.view(torch.int32))


def test_tensors_without_plain_memory_are_not_read():
    printed = run_code("""
        import torch
        from safecheckpoint._base.elements import read_sample

        freed = torch.ones(1000, 1000)
        views = [freed, freed[500:], freed.t()]
        freed.untyped_storage().resize_(0)
        others = [
            torch.ones(4, 4).to_sparse(),
            torch.ones(4, 4).to_sparse_csr(),
            torch.ones(4, device="meta"),
            torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
            torch._efficientzerotensor(1000),
            torch._to_functional_tensor(torch.ones(1000)),
        ]
        print([read_sample(tensor) for tensor in views + others])
    """)
    assert printed == str([None] * 9)


def test_nothing_is_read_past_the_end_of_a_storage():
    printed = run_code("""
        import torch
        from safecheckpoint._base.elements import read_sample, sample_of

        shrunk = torch.ones(1000, 1000)
        transposed = shrunk.t()
        shrunk.untyped_storage().resize_(40)
        print(read_sample(shrunk), sample_of(shrunk), sample_of(transposed))
    """)
    assert printed.split() == ["None"] * 3
