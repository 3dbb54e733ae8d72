"""A recompute that succeeds runs no code that torch's would not."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, in_backward, leaf, loss_of, mlp, stock
from torch import nn

from safecheckpoint import CheckpointError, checkpoint

LABELS = torch.arange(6)
ENDINGS = {
    "layer norm": lambda h: F.layer_norm(h, (8,)),
    "group norm": lambda h: F.group_norm(h, 2),
    "batch norm": lambda h: F.batch_norm(h, None, None, training=True),
    "max-pool": lambda h: F.max_pool1d(h, 2),
    "cross-entropy": lambda h: F.cross_entropy(h, LABELS % 8, reduction="none"),
    "attention": lambda h: F.scaled_dot_product_attention(*[h[None, None]] * 3),
    "dropout": F.dropout,
    "top-k": lambda h: h.topk(3).values,
    "log-sigmoid": F.logsigmoid,
    "bag": lambda h: F.embedding_bag(LABELS[None], h),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_code_after_the_last_save_runs_once(ending):
    """Such regions ran to their end, so a hook collected their features twice."""

    def program(ckpt):
        net, features = mlp(), []

        def block(t):
            features.append(out := ENDINGS[ending](net(t)))
            return out

        loss_of(ckpt(block, leaf())).backward()
        return net, len(features)

    assert program(stock)[1] == 1
    assert_same(program)


def test_a_second_attempt_stops_there_too():
    def program(ckpt):
        net, is_first, features = nn.Sequential(mlp(), nn.LayerNorm(8)), iter([True]), []
        net.register_forward_hook(lambda _net, _inputs, out: features.append(out.detach()))
        net.gain = 1.0

        def block(t):
            if next(is_first, False):
                net.gain = 2.0
            return net(t * net.gain)

        loss_of(ckpt(block, leaf())).backward()
        return net, features

    assert_same(program)


@pytest.mark.parametrize(
    "block",
    [
        lambda t: F.cross_entropy(t * 2, (LABELS + in_backward()) % 8),
        lambda t: F.layer_norm(t * 2, (8,), eps=0.1 + in_backward()),
        lambda t: (t * (1 - 2 * in_backward())).max(1).values,
    ],
    ids=["labels", "epsilon", "indices"],
)
def test_what_the_last_operator_saves_is_still_checked(block):
    with pytest.raises(CheckpointError, match="other values"):
        checkpoint(block, leaf()).sum().backward()


@pytest.mark.parametrize("early_stop", [True, False])
def test_a_bias_after_the_last_save_is_updated_inside_the_backward(early_stop):
    """Only the outputs differed, which the backward does not read, and that was an error."""

    class Shifted(nn.Linear):
        def forward(self, t):
            return F.linear(t, self.weight).tanh() + self.bias

    def update(parameter):
        parameter.detach().sub_(parameter.grad)

    def program(ckpt):
        net = Shifted(8, 8)
        net.bias.register_post_accumulate_grad_hook(update)
        loss_of(ckpt(net, leaf(), early_stop=early_stop)).backward()
        return net

    assert_same(program)


def test_large_noise_that_is_added_last_may_be_drawn_again():
    def program(ckpt):
        net, noise = mlp(), torch.empty(4096, 8)
        views = []
        for _ in range(2):
            noise.normal_()
            views.append(ckpt(lambda t: net(t) + noise, leaf(4096, 8)))
        F.mse_loss(*views).backward()
        return net

    assert_same(program)
