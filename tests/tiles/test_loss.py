"""cross_entropy of deferred logits gives the plain loss and gradients, in less memory."""

import functools

import pytest
import torch
from tiles.language_model import (
    CLASSES,
    REAL,
    WIDTH,
    Model,
    assert_tiled,
    backward_of,
    batch,
    compare,
    flat_loss,
)
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.measure import tensor_memory
from safecheckpoint import apply

WEIGHT = torch.linspace(0.1, 2, CLASSES)
STEP = backward_of(flat_loss)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("label_smoothing", [0.0, 0.2])
@pytest.mark.parametrize("weight", [None, WEIGHT], ids=["even", "weighted"])
@pytest.mark.parametrize("ignored", ["some", "a class", "all"])
def test_the_arguments(ignored, weight, label_smoothing, reduction):
    options = {"weight": weight, "label_smoothing": label_smoothing, "reduction": reduction}

    def loss_of(logits, targets):
        if ignored == "a class":
            return flat_loss(logits, targets.clamp(min=5), ignore_index=5, **options)
        return flat_loss(logits, targets if ignored == "some" else targets * 0 - 100, **options)

    assert_tiled(backward_of(loss_of))


FORMS = {
    "module": lambda z, y: nn.CrossEntropyLoss(WEIGHT)(z.view(-1, CLASSES), y.view(-1)),
    "transposed": lambda z, y: functional.cross_entropy(z.transpose(1, 2), y, reduction="none"),
    "permuted": lambda z, y: functional.cross_entropy(z.permute(1, 2, 0).contiguous(), y.T),
    "shifted": lambda z, y: flat_loss(z[..., :-1, :].contiguous(), y[:, 1:]),
    "strided": lambda z, y: flat_loss(z[1:, None, ::2].reshape(-1, z.size(-1)), y[1:, ::2]),
    "last": lambda z, y: functional.cross_entropy(input=z[:, -1], target=y[:, -1]),
    "capped": lambda z, y: flat_loss(torch.tanh(z / 0.5) * 0.5, y),
    "scaled": lambda z, y: flat_loss(1 - 3 * z.double().to("cpu"), y),
    "twice": lambda z, y: flat_loss(z, y) + flat_loss(z * z.sigmoid(), y.flip(0)),
    "written to": lambda z, y: flat_loss(z, y, reduction="none").mul_(2),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_that_stay_deferred(form):
    assert_tiled(backward_of(FORMS[form]))


@pytest.mark.filterwarnings("ignore:size_average and reduce")
@pytest.mark.parametrize(
    "loss_of",
    [
        functools.partial(flat_loss, size_average=False),
        functools.partial(flat_loss, reduce=False),
        lambda z, y: functional.cross_entropy(z[1, 1], y[1, 1]),
        lambda z, _: functional.cross_entropy(z, torch.randint(7, (3, CLASSES))),
    ],
    ids=["size_average", "reduce", "one row", "other classes"],
)
def test_forms_that_need_the_real_logits(loss_of):
    assert "cross_entropy needed it" in compare(backward_of(loss_of))[REAL]


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"targets": torch.full((3, 7), CLASSES)}, IndexError),
        ({"targets": torch.zeros(3, 6, dtype=torch.int64)}, ValueError),
        ({"reduction": "most"}, ValueError),
        ({"label_smoothing": 2.0}, RuntimeError),
    ],
)
def test_bad_arguments_get_torchs_errors(change, error):
    model, (tokens, targets) = Model(), batch()
    apply(model, head=True)
    with pytest.raises(error):
        flat_loss(model(tokens), **{"targets": targets, **change})


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.drop = base.requires_grad_(False), nn.Dropout(0.3)
        self.in_features, self.out_features = WIDTH, CLASSES
        self.down, self.up = nn.Linear(WIDTH, 2), nn.Linear(2, CLASSES, bias=False)

    def forward(self, hidden):
        return self.base(hidden) + self.up(self.down(self.drop(hidden))) * 2


CHANGES = {
    "tied": lambda model: setattr(model.head, "weight", model.embed.weight),
    "no bias": lambda model: setattr(model.head, "bias", None),
    "frozen": lambda model: model.head.requires_grad_(False),
    "frozen body": lambda model: model.requires_grad_(False).head.requires_grad_(True),
    "adapter": lambda model: setattr(model, "head", Adapter(model.head)),
    "hook": lambda model: model.head.register_forward_hook(lambda _m, _x, out: out * 3),
    "pre-hook": lambda model: model.head.register_forward_pre_hook(lambda _m, x: x[0].sin()),
    "weight's hook": lambda model: model.head.weight.register_hook(torch.tanh),
    "parametrized": lambda model: nn.utils.parametrizations.spectral_norm(model.head),
}


def changed(*names):
    model = Model()
    for name in names:
        CHANGES[name](model)
    return model


@pytest.mark.parametrize("name", CHANGES)
def test_kinds_of_head(name):
    assert_tiled(STEP, lambda: changed(name))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("loss_is_inside", [False, True])
def test_autocast(dtype, loss_is_inside):
    def program(model, tokens, targets):
        with torch.autocast("cpu", dtype):
            logits = model(tokens)
            assert logits.dtype == dtype
            loss = flat_loss(logits, targets, weight=WEIGHT) if loss_is_inside else None
        loss = loss if loss_is_inside else flat_loss(logits.float(), targets)
        loss.backward()
        return loss

    assert_tiled(program, lambda: changed("tied"), tolerance=0.02)


def test_a_model_in_bfloat16():
    assert_tiled(STEP, lambda: Model().bfloat16(), tolerance=0.03)


def test_the_loss_scale_keeps_float16_from_underflowing():
    def program(model, tokens, targets):
        scaler, optimizer = (
            torch.amp.GradScaler("cpu", 2.0**30),
            torch.optim.SGD(model.parameters()),
        )
        with torch.autocast("cpu", torch.float16):
            loss = flat_loss(model(tokens).float() * 2.0**-24, targets)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        assert model.head.weight.grad.count_nonzero() == model.head.weight.numel()
        return model.head.weight.grad * 2.0**24

    assert_tiled(program, tolerance=0.01)


def test_a_retained_graph_and_grad():
    def program(model, tokens, targets):
        loss = flat_loss(model(tokens), targets)
        first = torch.autograd.grad(loss * 3, model.head.weight, retain_graph=True)
        loss.backward(retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()
        return first

    assert_tiled(program, lambda: changed("tied"))


def test_a_gradient_penalty():
    def program(model, tokens, targets):
        loss = flat_loss(model(tokens).tanh(), targets, label_smoothing=0.1) ** 2
        gradients = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        sum(each.square().sum() for each in gradients).backward()
        return gradients

    assert_tiled(program, lambda: changed("tied"), tolerance=1e-4)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.multiplications = set(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        self.names.add(name)
        if name in ("mm", "addmm", "addmm_"):
            self.multiplications += args[-2].numel() * args[-1].shape[1]
        return operator(*args, **(kwargs or {}))


def test_no_product_is_repeated_and_no_value_is_read_on_the_host():
    model, data = Model(), batch()
    with Operators() as plain:
        STEP(model, *data)
    apply(model, [], head=True)
    with Operators() as ours:
        STEP(model, *data)
    assert ours.multiplications == plain.multiplications and "addmm_" in ours.names
    assert not ours.names & {"_local_scalar_dense", "nonzero", "equal", "allclose"}


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_peak_falls(reduction):
    model, data = Model(4000), batch(4000, (4, 64))
    step = backward_of(functools.partial(flat_loss, reduction=reduction))
    plain, _ = tensor_memory(lambda: step(model, *data))
    apply(model, head=True)
    assert tensor_memory(lambda: step(model, *data))[0] < 0.2 * plain


def test_a_loss_that_is_kept_holds_nothing_after_its_backward(no_gc):
    model, (tokens, targets), kept = Model(4000), batch(4000, (4, 64)), []
    apply(model, head=True)

    def step():
        kept.append(flat_loss(model(tokens).tanh() * torch.rand(4000), targets))
        kept[-1].backward()
        model.zero_grad()

    assert tensor_memory(step)[1] < 4000


def test_a_batch_without_targets_that_is_divided_by_their_count():
    """Its gradient is zero, and used to be NaN."""

    def program(model, tokens, targets):
        (flat_loss(model(tokens), torch.full_like(targets, -100), reduction="sum") / 0).backward()
        assert not model.head.weight.grad.any()

    assert_tiled(program)


def test_batched_gradients():
    def program(model, tokens, targets):
        loss, weight = flat_loss(model(tokens), targets), model.head.weight
        return torch.autograd.grad(loss, weight, torch.rand(3), is_grads_batched=True)

    assert_tiled(program)


@pytest.mark.parametrize("tokens", [2, 4])
def test_many_small_losses_take_no_more_than_the_plain_ones(tokens):
    """Each used to hold a gradient of the whole weight until the backward."""
    model, (inputs, targets) = Model(4000), batch(4000, (30, tokens))

    def step():
        losses = map(functools.partial(flat_loss, reduction="sum"), map(model, inputs), targets)
        sum(losses).backward()
        model.zero_grad()

    plain, _ = tensor_memory(step)
    apply(model, [], head=True)
    assert tensor_memory(step)[0] <= plain
