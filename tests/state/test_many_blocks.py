"""A closure that reaches many blocks and uses a few: it is right, and pays only for those."""

import random

import pytest
import torch
from helpers import assert_same, leaf, loss_of, python_calls
from torch import nn

from safecheckpoint import CheckpointError, budget, checkpoint


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh())
        self.calls, self.gain = 0, 1.0

    def forward(self, t):
        self.calls += 1
        return super().forward(t * self.gain)


def program_of(use, between=None, steps=3, block=Block, **options):
    def program(ckpt):
        blocks, gradients = nn.ModuleList(block() for _ in range(16)), []
        for step in range(steps):
            # In a list, the step's number does not tell this call from the last step's.
            h, now = (x := leaf()), [step]
            for index in range(3):
                h = ckpt(lambda t, i=index: use(ckpt, blocks, i, now[0], t), h, **options)
            if between:
                between(blocks, step)
            loss_of(h).backward()
            gradients.append(x.grad)
        return gradients, blocks, [vars(each).get("calls") for each in blocks]

    return program


def with_teacher(_ckpt, blocks, i, _step, t):
    with torch.no_grad():
        blocks[i + 8](t)
    return blocks[i](t)


def with_counter(_ckpt, blocks, i, step, t):
    if step:
        blocks[-1].calls += 1
    return blocks[i](t)


USES = {
    "a neighbour's counter": with_counter,
    "called": lambda c, blocks, i, step, t: blocks[i](t),
    "through forward": lambda c, blocks, i, step, t: blocks[i].forward(t),
    "through children": lambda c, blocks, i, step, t: blocks[i][1](blocks[i][0](t)).tanh(),
    "the same one each time": lambda c, blocks, i, step, t: blocks[0](t),
    "a neighbour's attribute": lambda c, blocks, i, step, t: blocks[i](t * blocks[-1].gain),
    "a neighbour under no_grad": with_teacher,
    "nested": lambda c, blocks, i, step, t: c(lambda u: blocks[i + 8](u), blocks[i](t)).sin(),
}


def raise_gains(blocks, _step):
    for block in blocks:
        block.gain += 1


def from_the_third_step(blocks, step):
    if step == 2:
        raise_gains(blocks, step)
        blocks.eval()


@pytest.mark.parametrize("between", [None, raise_gains, from_the_third_step])
@pytest.mark.parametrize("use", USES)
def test_ways_to_use_a_block(use, between):
    assert_same(program_of(USES[use], between))


def test_a_buffer_below_a_neighbour_that_is_not_called_is_checked():
    program = program_of(lambda c, b, i, step, t: b[i](t * b[i + 1][1].running_var))
    with pytest.raises(CheckpointError, match="other values"):
        program(checkpoint)


@pytest.mark.filterwarnings("ignore:.*it used another block than in earlier steps")
@pytest.mark.parametrize(
    "use",
    [
        lambda c, blocks, i, step, t: blocks[i + step](t),
        lambda c, blocks, i, step, t: random.choice(blocks)(t),
        lambda c, blocks, i, step, t: blocks[i](t) if random.random() < 0.5 else t.sin(),
        lambda c, blocks, i, step, t: with_teacher(c, blocks, i, 0, t) if step else blocks[i](t),
    ],
    ids=["another each step", "at random", "layer drop", "a neighbour joins later"],
)
def test_a_wrong_guess_of_the_block_costs_no_correctness(use):
    assert_same(program_of(use, steps=4))


def test_a_neighbour_that_joins_later_and_writes_through_data():
    """It bumps no version and has no graph, so its write was not seen, and was made twice."""

    class Averaging(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(8, 8), nn.Tanh())
            self.register_buffer("mean", torch.zeros(8))

        def forward(self, t):
            self.mean.data.lerp_(t.detach().mean(0), 0.1)
            return super().forward(t)

    def use(ckpt, blocks, i, step, t):
        return with_teacher(ckpt, blocks, i, step, t) if step >= 3 else blocks[i](t)

    assert_same(program_of(use, steps=5, block=Averaging))


@pytest.mark.parametrize("level", ["metadata", "none"])
def test_nothing_is_guessed_where_no_value_would_show_a_wrong_guess(level):
    """A neighbour's attribute was not rewound, and the gradients were wrong in silence."""
    use = USES["a neighbour's attribute"]
    assert_same(program_of(use, from_the_third_step, determinism_check=level))


def test_nothing_is_guessed_under_budget_zero():
    """A wrong guess keeps the activations, which was an error there."""
    with budget(0):
        assert_same(program_of(lambda c, blocks, i, step, t: blocks[i + step](t)))


@pytest.mark.slow
@pytest.mark.parametrize("container", [tuple, nn.ModuleList])
def test_the_work_does_not_grow_with_the_blocks_in_reach(container):
    """Each region used to copy the buffers of every block."""

    def work(count):
        blocks = container(Block() for _ in range(count))

        def step():
            h = leaf()
            for index in range(12):
                h = checkpoint(lambda t, i=index: blocks[i](t), h)
            h.sum().backward()

        step()
        step()
        return python_calls(step)

    # A step records the model once. Twelve regions that each did would cost twelve times that.
    assert work(64) < 1.5 * work(16)
