"""No false alarm and no difference on any module in torch's own catalogue."""

import copy
import warnings

import pytest
import torch
from helpers import bits, plain, recomputes, seed

import safecheckpoint
from safecheckpoint._base.tensors import tensors_in

with warnings.catch_warnings(), torch.backends.__allow_nonbracketed_mutation():
    warnings.simplefilter("ignore")
    from torch.testing._internal.common_modules import module_db


def step(ckpt, info, sample, training):
    seed()
    make, call = sample.constructor_input, sample.forward_input
    module = info.module_cls(*copy.deepcopy(make.args), **copy.deepcopy(make.kwargs))
    module.train(training)
    args, kwargs = torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda t: t.detach().clone().requires_grad_(t.requires_grad),
        (call.args, call.kwargs),
    )  # fmt: skip
    outputs = [out for out in tensors_in(ckpt(module, *args, **kwargs)) if out.requires_grad]
    saves = any(True for out in outputs for _ in saved_behind(out.grad_fn))
    if outputs:
        sum((out * torch.randn_like(out)).sum() for out in outputs).backward()
    gradients = [t.grad for t in tensors_in((args, kwargs)) if t.is_leaf]
    return bits([outputs, gradients, module, torch.rand(1)]), saves


def saved_behind(node):
    """The names of the tensors that a node itself has saved."""
    return (name for name in dir(node) if name.startswith("_raw_saved"))


@pytest.mark.slow
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("info", module_db, ids=lambda info: info.name)
def test_module(info, training):
    with warnings.catch_warnings(record=True) as caught, safecheckpoint.report() as report:
        warnings.simplefilter("always")
        # The catalogue gives the fractional pools float64 constants.
        dtype = torch.float64 if "Fractional" in info.name else torch.float32
        samples = info.module_inputs_func(
            info, device="cpu", dtype=dtype, requires_grad=True, training=training
        )
        for sample in samples:
            expected, saves = step(plain, info, sample, training)
            assert step(safecheckpoint.checkpoint, info, sample, training)[0] == expected
    kept = [w for w in caught if w.category is safecheckpoint.CheckpointWarning]
    assert len(kept) == info.is_lazy
    assert info.is_lazy or not saves or recomputes(report) > 0
