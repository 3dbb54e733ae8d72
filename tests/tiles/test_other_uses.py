"""Whatever else is done with deferred logits gives the plain result, or a clear error."""

import copy
import functools
import pickle
import re

import numpy as np
import pytest
import torch
import torch.utils.checkpoint
from helpers import Square, run_code, stock
from tiles.language_model import (
    REAL,
    TILED,
    Model,
    assert_tiled,
    backward_of,
    batch,
    compare,
    flat_loss,
)
from torch.nn import functional

from safecheckpoint import CheckpointError, apply, checkpoint, reentrant
from safecheckpoint._torch.wrappers import BOUND_APPLY_ESCAPES

square = Square.apply


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        ctx.mark_dirty(tensor)
        return tensor.mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


class FusedLoss(torch.autograd.Function):
    """Like a fused kernel, it takes the address of the logits and writes their gradient there."""

    @staticmethod
    def forward(ctx, logits, targets):
        with torch._C.DisableTorchFunction():
            assert logits.data_ptr()
        loss = functional.cross_entropy(logits, targets, reduction="sum")
        logits.data -= logits.logsumexp(-1, keepdim=True)
        logits.data.exp_()[torch.arange(len(targets)), targets] -= 1
        ctx.save_for_backward(logits.detach())
        return loss

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0].mul_(gradient), None


def write_through_a_view(logits, targets):
    view, doubled = logits[1:], logits * 2
    logits[..., 3] = -5.0
    view.mul_(2)
    return flat_loss(logits, targets) + view.sin().sum() + doubled.cos().sum()


def write_beside_a_view(logits, targets):
    view = logits[1:]
    view /= 0.5
    return flat_loss(logits, targets)


def write_through_detach(logits, targets):
    first, second = logits[1:].detach(), logits.data
    first[..., 3] = -5.0
    return flat_loss(logits, targets) + second.sum()


def write_after_the_loss(logits, targets):
    view = logits[1:]
    first = view.sum(-1).sin().sum()
    logits[..., 3] = -5.0
    return first + flat_loss(view, targets[1:])


def accuracy_first(logits, targets):
    with torch.no_grad():
        hits = (logits.argsort(-1)[..., -1] == targets).sum()
    return flat_loss(logits, targets) + hits


def hooked(logits, targets):
    logits.register_hook(torch.sin)
    return flat_loss(logits.float() * 2, targets)


USES = {
    "classes merged": lambda z, _: z.view(3, -1).softmax(-1),
    "one class": lambda z, y: flat_loss(z, y) + z[..., 3].mean(),
    "the best of one row": lambda z, _: z[1, 1].max(),
    "logsumexp of all": lambda z, y: (z + (y[..., None] > 9).log()).logsumexp((1, 2)),
    "a write through detach": write_through_detach,
    "over the rows": lambda z, y: flat_loss(z - z.mean(1, keepdim=True), y),
    "dropout": lambda z, y: flat_loss(functional.dropout(z, 0.2), y),
    "a long chain": lambda z, y: flat_loss(functools.reduce(torch.add, [0.1] * 2000, z), y),
    "a write beside a view": write_beside_a_view,
    "a write after the loss": write_after_the_loss,
    "cat": lambda z, _: torch.cat(tensors=[z, z * 2]).logsumexp(-1),
    "pickle": lambda z, _: pickle.loads(pickle.dumps(z)).detach() * z,
    "data": lambda z, y: flat_loss(z, y) + torch.tensor(z.tolist()).sum() + z.data.max(),
    "writes": write_through_a_view,
    "no_grad": accuracy_first,
    "hook": hooked,
    "Function": lambda z, y: flat_loss(Square.apply(z[:, 1:].tanh()), y[:, 1:]) + z.mean(),
    "a bound Function": lambda z, y: flat_loss(square(z), y),
    "a bound Function after a write": lambda z, _: square(z.mul_(2)),
    "a bound Function after a mask": lambda z, _: (z.__setitem__((..., 3), 0.0), square(z))[1],
    "a Function after a write": lambda z, _: Square.apply(z.mul_(2)),
    "a Function in place": lambda z, y: flat_loss(DoubleInPlace.apply(z), y) + z.mean(),
    "a fused loss": lambda z, y: FusedLoss.apply(z.flatten(0, 1), y.flatten().clamp(min=0)),
    "torch's checkpoint": lambda z, y: stock(flat_loss, z, y) + z.mean(),
    "reentrant": lambda z, y: torch.utils.checkpoint.checkpoint(
        flat_loss, z, y, use_reentrant=True
    ),
    "our checkpoint": lambda z, y: checkpoint(flat_loss, z, y),
    "our checkpoint's closure": lambda z, y: checkpoint(lambda: flat_loss(z, y)),
    "our reentrant": lambda z, y: reentrant.checkpoint(flat_loss, z, y),
    "vmap": lambda z, _: torch.vmap(torch.sin)(z),
}


@pytest.mark.parametrize("use", USES)
def test_a_use_that_needs_the_real_logits(use):
    assert REAL in compare(backward_of(USES[use]), lambda: Model(is_tied=True))


def test_the_report_names_the_operator_and_its_line():
    reason = compare(backward_of(accuracy_first))[REAL]
    assert reason.startswith("argsort needed it") and "test_other_uses.py" in reason


def test_metadata_needs_no_logits():
    def program(model, tokens, targets):
        z = model(tokens)[:, 1:]
        facts = *z.shape, z.size(-1), z.ndim, z.dim(), z.numel(), len(z), *z.stride()
        assert (z.dtype, z.device.type) == (torch.float32, "cpu") and z in {z} and z.float() is z
        flat_loss(z, targets[:, 1:]).backward()
        return *facts, z.requires_grad, z.is_contiguous(), z.is_leaf, torch.is_floating_point(z)

    assert_tiled(program)


def test_values_after_the_backward_and_outside_autocast():
    def program(model, tokens, targets):
        with torch.autocast("cpu"):
            logits = model(tokens)
        flat_loss(logits.float(), targets).backward()
        with torch.inference_mode():
            best = logits.argmax(-1)
        return best, logits.detach(), torch.tensor(list(f"{logits.detach()}".encode()))

    assert set(compare(program, tolerance=0.02)) == {TILED, REAL}


def test_their_gradient_if_it_is_asked_for_in_time():
    def program(model, tokens, targets):
        logits = model(tokens)
        logits.retain_grad()
        loss = flat_loss(logits, targets)
        return torch.autograd.grad(loss, logits, retain_graph=True), loss.backward(), logits.grad

    assert list(compare(program)) == [REAL]


@pytest.fixture
def model():
    model = Model()
    apply(model, head=True)
    return model


def retained(loss, logits):
    logits.retain_grad()
    loss.backward()
    return logits.grad


def by_a_hook(loss, logits):
    seen = []
    logits.register_hook(lambda gradient: seen.append(gradient.clone()) or gradient.sin())
    loss.backward()
    return seen


def by_a_hook_on_the_node(loss, logits):
    seen = []
    logits.grad_fn.register_prehook(lambda gradients: seen.append(gradients[0].clone()))
    loss.backward()
    return seen


def as_an_input(loss, logits):
    loss.backward(inputs=[logits])
    return logits.grad


HIDES_INPUTS = pytest.mark.skipif(torch.__version__ < "2.13", reason="a subclass is not told")


@pytest.mark.parametrize("is_real_too", [False, True])
@pytest.mark.parametrize(
    "ask",
    [
        retained,
        by_a_hook,
        by_a_hook_on_the_node,
        torch.autograd.grad,
        pytest.param(as_an_input, marks=HIDES_INPUTS),
    ],
)
def test_their_gradient_after_the_loss(ask, is_real_too):
    def program(model, tokens, targets):
        logits = model(tokens)
        loss = flat_loss(logits[:, 1:] / 2, targets[:, 1:]) + logits.logsumexp(-1).mean()
        return ask(loss + logits.cumsum(-1).sin().mean() if is_real_too else loss, logits)

    assert set(compare(program, lambda: Model(is_tied=True))) == {TILED, REAL}


@pytest.mark.skipif(torch.__version__ >= "2.13", reason="it gets the gradient")
def test_as_an_input_of_backward_on_an_older_torch_it_is_refused(model):
    tokens, targets = batch()
    logits = model(tokens)
    with pytest.raises(CheckpointError, match=r"call torch\.autograd\.grad"):
        as_an_input(flat_loss(logits, targets), logits)


def test_the_gradient_of_a_view_that_is_both_tiled_and_real_is_refused(model):
    tokens, targets = batch()
    view = model(tokens)[:, 1:]
    flat_loss(view, targets[:, 1:]) + view.cumsum(-1).mean()
    with pytest.raises(CheckpointError, match="ask for the gradient before the loss"):
        view.retain_grad()


@pytest.mark.parametrize("use", [flat_loss, lambda z, _: z.cumsum(-1).sin().mean()])
@pytest.mark.parametrize(
    "update",
    [
        lambda head: head.requires_grad_(False),
        lambda head: setattr(head.weight, "data", head.weight.sign()),
        lambda head: head.bias.data.add_(1),
    ],
    ids=["frozen", "swapped", "bias"],
)
def test_what_happens_to_the_layer_after_its_forward_does_not_reach_them(update, use):
    def program(model, tokens, targets):
        logits, weight = model(tokens), model.head.weight.data
        update(model.head)
        loss = use(logits, targets)
        model.head.requires_grad_(True).weight.data = weight
        loss.backward()
        return loss

    assert compare(program)


def test_an_input_that_numpy_fills_again():
    def program(model, _tokens, _targets):
        features, kept = np.zeros((30, 8), "float32"), []
        for _ in range(3):
            features[:] = np.random.randn(30, 8)
            kept.append(model.head(torch.from_numpy(features)))
        return torch.cat(kept)

    assert "cat needed it" in compare(program)[REAL]


def test_a_first_use_after_the_weight_was_freed(model):
    logits = model(batch()[0])
    with torch.no_grad():
        before = logits.sum(-1)
    model.head.weight.untyped_storage().resize_(0)
    torch.testing.assert_close(logits.cumsum(-1)[..., -1], before)


def test_an_optimizer_inside_the_backward_and_then_an_accuracy():
    def program(model, tokens, targets):
        for each in model.parameters():
            each.register_post_accumulate_grad_hook(lambda p: torch.optim.SGD([p], 1.0).step())
        logits = model(tokens)
        flat_loss(logits, targets).backward()
        return logits.max(-1)

    assert_tiled(program)


def by_hand(model):
    for each in model.parameters():
        each.data -= each.grad


@pytest.mark.parametrize(
    "update",
    [lambda model: torch.optim.SGD(model.parameters(), lr=1.0, fused=True).step(), by_hand],
)
@pytest.mark.parametrize("use", [lambda t, _: t.softmax(-1), flat_loss, lambda t, _: (t / 2).sum()])
def test_a_first_use_after_the_step_has_the_old_weights(update, use):
    def program(model, tokens, targets):
        logits = model(tokens)
        flat_loss(logits, targets).backward()
        update(model)
        return use(logits, targets).detach()

    assert TILED in compare(program, lambda: Model(is_tied=True))


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize("register", ["register_full_backward_hook", "register_backward_hook"])
def test_a_backward_hook_on_the_head(register):
    def program(model, tokens, targets):
        seen = []
        getattr(model.head, register)(lambda _m, *gradients: seen.append(gradients))
        flat_loss(model(tokens), targets).backward()
        assert len(seen) == 1
        return seen

    assert list(compare(program)) == [REAL]


def test_functions_are_torchs_own_again_when_the_logits_are_gone(model, no_gc):
    def applies():
        return [vars(base).get("apply") for base in torch.autograd.Function.__mro__]

    before, logits = applies(), model(batch()[0])
    assert applies() != before
    (loss := logits.logsumexp(-1).sum()).backward()
    del logits
    assert applies() == before and loss.grad_fn is not None


@pytest.mark.slow
def test_they_can_be_assigned_to_another_tensors_data():
    """That took their null pointer, and the next read crashed."""
    code = """
        import torch, safecheckpoint
        from tiles.language_model import Model, batch

        model, tokens, bank = Model().eval(), batch()[0], torch.zeros(1)
        expected = model(tokens)
        safecheckpoint.apply(model, head=True)
        for part in (lambda logits: logits, lambda logits: logits[:, 1:].detach()):
            assert type(logits := part(model(tokens))) is not torch.Tensor
            bank.data = logits
            print(torch.allclose(bank + 0, part(expected)))
    """
    assert run_code(code).split() == ["True", "True"]


def test_native_code_gets_the_values_or_an_error_and_never_a_null_pointer(model):
    logits = model(batch()[0]).detach()
    try:
        exported = torch.from_dlpack(torch.utils.dlpack.to_dlpack(logits))
    except RuntimeError as error:
        assert re.search(r"data pointer|deferred", str(error))
    else:  # torch 2.6 exports a view, which an operator makes.
        assert exported.data_ptr() and torch.allclose(exported, logits)


def test_code_that_bypasses_the_subclass_gets_values_and_gives_gradients(model):
    def bypassing(logits, _targets):
        with torch._C.DisableTorchFunctionSubclass():
            return torch.sin(logits)

    assert "sin" in compare(backward_of(bypassing))[REAL]
    assert REAL in compare(backward_of(lambda logits, _: bypassing(logits.mul_(2), None)))
    (logits := model(batch()[0]))[0].mul_(2)
    with pytest.raises(CheckpointError, match="cannot be followed"):
        bypassing(logits, None)


def test_a_bound_function_after_a_write_through_a_view_is_right_or_refused():
    def loss(logits, _targets):
        logits[0].mul_(2)
        return square(logits)

    if BOUND_APPLY_ESCAPES:
        with pytest.raises(CheckpointError, match="bound earlier"):
            compare(backward_of(loss))
    else:
        assert REAL in compare(backward_of(loss))


def test_a_users_function_mode_still_sees_the_product():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            return result * 2 if function is functional.linear else result

    def program(model, tokens, targets):
        with Doubling():
            flat_loss(model(tokens), targets).backward()

    assert "TorchFunctionMode" in compare(program)[REAL]


def test_offloading_hooks_leave_it_deferred_where_torch_can_tell():
    def program(model, tokens, targets):
        with torch.autograd.graph.save_on_cpu():
            flat_loss(model(tokens), targets).backward()

    assert list(compare(program)) == [TILED if torch.__version__ >= (2, 8) else REAL]


@pytest.mark.parametrize("ckpt", [stock, checkpoint])
def test_inside_a_checkpoint_it_runs_as_it_is(ckpt):
    def program(model, tokens, targets):
        ckpt(lambda: flat_loss(model(tokens), targets)).backward()

    assert compare(program) == {REAL: "it ran inside a checkpoint"}


def test_both_passes_of_a_reentrant_checkpoint_agree():
    def program(model, tokens, targets):
        def loss_of(hidden):
            return flat_loss(model.head(hidden), targets.repeat(9, 1))

        reentrant.checkpoint(loss_of, model.embed(tokens.repeat(9, 1))).backward()

    assert TILED not in compare(program)


def test_a_transform_around_the_model():
    def program(model, tokens, targets):
        hidden = model.embed(tokens).detach()
        return torch.func.grad(lambda h: flat_loss(model.head(h), targets))(hidden)

    assert compare(program) == {}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo reads that of each input.
@pytest.mark.parametrize("part", ["model", "loss"])
def test_compiled(part):
    def program(model, tokens, targets):
        torch.compiler.reset()
        if part == "model":
            logits = torch.compile(model.eval(), backend="aot_eager", fullgraph=True)(tokens)
            return flat_loss(logits, targets).backward()
        return torch.compile(flat_loss, backend="aot_eager")(model(tokens), targets).backward()

    compare(program)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_defers_its_own_head_until_that_is_removed(clone):
    model, (tokens, targets) = Model(), batch()
    keys, attributes = list(model.state_dict()), set(vars(model.head))
    handle = apply(model, head=True)
    twin = clone(model)
    handle.remove()
    assert type(model(tokens)) is torch.Tensor and set(vars(model.head)) == attributes
    assert type(twin(tokens)) is not torch.Tensor and list(twin.state_dict()) == keys
    flat_loss(twin(tokens), targets).backward()
    assert model.head.weight.grad is None and twin.head.weight.grad is not None
    apply(twin, head=True).remove()
    assert type(twin(tokens)) is torch.Tensor
