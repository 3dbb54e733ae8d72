"""Each recipe against plain autograd, over dtypes and strides."""

import pytest
import torch
from helpers import Storages, leaf, outcome, plain, recomputes
from torch import nn
from torch.nn import functional as F

from safecheckpoint import checkpoint, report
from safecheckpoint._saved.policy import Policy
from safecheckpoint._saved.recipes import RECIPES
from safecheckpoint._torch.operators import SHOWS_PACKED


class ThinEverything(Policy):
    def at_exit(self, region):
        region.survey()
        region.hold()
        region.thin()


def batch_norm(training):
    def run(x, w, b):
        statistics = torch.zeros_like(w).detach(), torch.ones_like(w).detach()
        return F.batch_norm(x, *statistics, w, b, training, eps=1e-3)

    return run


# Each takes a saved tensor of shape (4, 8, 8), a weight and a bias. A norm gets small values, so
# that its epsilon shows in the result. Where the graph does not record that, it is ``EPS``, which
# the module that owns the weight has too.
EPS = 3e-6
CASES = {
    "MulBackward0": lambda x, w, b: x * w * 0.3,
    "MulBackward1": lambda x, w, b: torch.ops.aten.mul.Scalar(x, 0.3),
    "DivBackward0": lambda x, w, b: x / w,
    "AddBackward0": lambda x, w, b: torch.add(x, b, alpha=-2),
    "PowBackward0": lambda x, w, b: x**3,
    "SiluBackward0": lambda x, w, b: F.silu(x),
    "GeluBackward0": lambda x, w, b: F.gelu(F.gelu(x), approximate="tanh"),
    "ReluBackward0": lambda x, w, b: (x * w).relu_(),
    "TanhBackward0": lambda x, w, b: x.tanh(),
    "SigmoidBackward0": lambda x, w, b: x.sigmoid(),
    "NativeDropoutBackward0": lambda x, w, b: torch.native_dropout(x, 0.5, True)[0],
    "NativeLayerNormBackward0": lambda x, w, b: F.layer_norm(x * 0.001, (8,), w, b, EPS),
    "NativeGroupNormBackward0": lambda x, w, b: F.group_norm(x.contiguous() * 0.001, 2, w, b, EPS),
    "NativeBatchNormBackward0": batch_norm(True),
    "NativeBatchNormBackward0 in eval mode": batch_norm(False),
    "ToCopyBackward0": lambda x, w, b: x.to(torch.float16),
    "CloneBackward0": lambda x, w, b: x.clone(memory_format=torch.contiguous_format),
    "ViewBackward0": lambda x, w, b: x.view(2, 2, 8, 8) * w,
    "UnsafeViewBackward0": lambda x, w, b: x.transpose(0, 1).transpose(0, 2).reshape(-1, 8) * w,
    "ExpandBackward0": lambda x, w, b: x.expand(2, 4, 8, 8).contiguous(),
    "TransposeBackward0": lambda x, w, b: x.transpose(-3, -1).contiguous(),
    "PermuteBackward0": lambda x, w, b: x.permute(-1, 0, 1).contiguous(),
    "a dropout mask": lambda x, w, b: F.dropout(x, 0.3),
}
ON_CUDA = {
    "CudnnBatchNormBackward0": batch_norm(True),
    "FusedRmsNormBackward0": lambda x, w, b: F.rms_norm(x * 0.001, (8,), w, EPS),
}


def check(operator, dtype, is_strided, device, eps=EPS):
    storages, alive = Storages(), []

    def block(t, owner):
        result = storages.watch(operator(t.exp(), owner.weight, owner.bias))
        return result[1:].mT.sin()  # It saves a view with an offset.

    def program(ckpt):
        x = leaf(4, 8, 8, dtype=dtype, device=device)
        w, b = (nn.Parameter(torch.randn(8, dtype=dtype, device=device)) for _ in "wb")
        owner = nn.Module()
        owner.weight, owner.bias, owner.eps = w, b, eps
        storages.clear()
        with ThinEverything():
            out = ckpt(block, x.mT if is_strided else x, owner)
        alive.append(storages.alive())
        out.sum().backward()
        return out, x.grad, w.grad, b.grad

    expected = outcome(program, plain)
    with report() as seen:
        assert outcome(program, checkpoint) == expected
    assert recomputes(seen) == 0
    assert alive == [1, 0] or not SHOWS_PACKED


@pytest.mark.parametrize("is_strided", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("name", CASES)
def test_it_frees_the_tensor_and_gives_the_plain_gradients(name, dtype, is_strided):
    check(CASES[name], dtype, is_strided, "cpu")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", [*CASES, *ON_CUDA])
def test_on_cuda(name):
    check({**CASES, **ON_CUDA}[name], torch.float32, False, "cuda")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="only a GPU has the fused operator")
def test_the_default_epsilon_of_a_fused_rms_norm():
    check(lambda x, w, b: F.rms_norm(x * 0.001, (8,), w), torch.float32, False, "cuda", eps=None)


def test_the_rms_norms_recipe_leaves_the_default_epsilon_to_torch():
    norm, x = nn.RMSNorm(8), torch.randn(4, 8) * 0.001
    assert torch.equal(
        RECIPES["FusedRmsNormBackward0"].run(x, norm.weight, (8,), norm.eps), norm(x)
    )


def test_every_recipe_has_a_case():
    assert set(RECIPES) <= {*CASES, *ON_CUDA}
