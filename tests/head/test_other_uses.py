"""Whatever else is done with deferred logits gives the plain result, or a clear error."""

import copy
import pickle

import pytest
import torch
import torch.utils.checkpoint
from head.language_model import (
    CLASSES,
    REAL,
    TILED,
    Model,
    assert_tiled,
    backward_of,
    batch,
    compare,
    flat_loss,
)
from helpers import Square, stock

from safecheckpoint import CheckpointError, apply, checkpoint, reentrant


def write_through_a_view(logits, targets):
    view, doubled = logits[1:], logits * 2
    logits[..., 3] = -5.0
    view.mul_(2)
    return flat_loss(logits, targets) + view.sin().sum() + doubled.cos().sum()


def accuracy_first(logits, targets):
    with torch.no_grad():
        hits = (logits.argmax(-1) == targets).sum()
    return flat_loss(logits, targets) + hits


def hooked(logits, targets):
    logits.register_hook(torch.sin)
    return flat_loss(logits.float() * 2, targets)


USES = {
    "a mask": lambda z, y: flat_loss(z[y > 9], y[y > 9]),
    "a list": lambda z, y: flat_loss(z[[0, 0]], y[:2]),
    "some classes": lambda z, y: flat_loss(z[..., :-1], y.clamp(max=9)),
    "classes merged": lambda z, _: z.view(3, -1).softmax(-1),
    "a tensor": lambda z, y: flat_loss(torch.rand(CLASSES) * z + torch.rand(CLASSES), y),
    "other rows": lambda z, y: flat_loss(z[1:] - z[:-1], y[1:]),
    "cat": lambda z, _: torch.cat(tensors=[z, z * 2]).logsumexp(-1),
    "z-loss": lambda z, y: flat_loss(z, y) + z.logsumexp(-1).square().mean(),
    "integers": lambda z, y: flat_loss(z, y) + z.to(torch.int64).sum(),
    "distribution": lambda z, _: torch.distributions.Categorical(logits=z).entropy(),
    "pickle": lambda z, _: pickle.loads(pickle.dumps(z)).detach() * z,
    "data": lambda z, y: flat_loss(z, y) + torch.tensor(z.tolist()).sum() + z.data.max(),
    "writes": write_through_a_view,
    "no_grad": accuracy_first,
    "hook": hooked,
    "Function": lambda z, y: flat_loss(Square.apply(z[:, 1:].tanh()), y[:, 1:]) + z.mean(),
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
    assert reason.startswith("argmax needed them") and "test_other_uses.py" in reason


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
        return best, logits.detach(), torch.tensor(list(f"{logits}".encode()))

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


def backward_to(loss, logits):
    loss.backward(inputs=[logits])
    # Older releases hide that call from a subclass, so the error comes with the next use.
    return logits.grad if torch.__version__ < "2.13" else None


@pytest.mark.parametrize(
    "ask",
    [
        lambda _, logits: logits.retain_grad(),
        lambda _, logits: logits.register_hook(print),
        torch.autograd.grad,
        backward_to,
    ],
)
def test_their_gradient_after_the_loss_is_refused(model, ask):
    tokens, targets = batch()
    logits = model(tokens)
    with pytest.raises(CheckpointError, match=r"retain_grad\(\) before the loss"):
        ask(flat_loss(logits, targets), logits)


@pytest.mark.parametrize(
    "update",
    [
        lambda head: head.weight.detach().mul_(2),
        lambda head: head.weight.data[:, 3].zero_(),
        lambda head: head.bias.data.add_(1),
        lambda head: head.weight.untyped_storage().resize_(0),
    ],
    ids=["in place", "pruned", "bias", "freed"],
)
def test_a_first_use_after_an_update_with_no_backward_is_refused(model, update):
    tokens, _ = batch()
    used, unused = model(tokens), model(tokens)
    best = used.argmax(-1)
    update(model.head)
    assert torch.equal(used.argmax(-1), best)
    with pytest.raises(CheckpointError, match=r"(?s)argmax needs.*were changed or freed"):
        unused.argmax(-1)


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

    assert set(compare(program, lambda: Model(is_tied=True))) == {TILED, REAL}


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        ctx.mark_dirty(tensor)
        return tensor.mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def written_and_squared(logits):
    logits.mul_(2)
    return Square.apply(logits)


@pytest.mark.parametrize("use", [written_and_squared, DoubleInPlace.apply])
def test_a_function_beside_a_write_is_refused_with_a_fix_that_works(model, use):
    with pytest.raises((CheckpointError, RuntimeError), match=r"Function|dirty"):
        use(model(batch()[0])).sum().backward()
    compare(backward_of(lambda logits, _: use(logits.add_(0))))


def test_a_backward_hook_on_the_head():
    def program(model, tokens, targets):
        seen = []
        model.head.register_full_backward_hook(lambda _m, *gradients: seen.append(gradients))
        flat_loss(model(tokens), targets).backward()
        return seen

    compare(program)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_changes_with_gradients_off(model, mode):
    with mode():
        assert type(model(batch()[0])) is torch.Tensor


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
