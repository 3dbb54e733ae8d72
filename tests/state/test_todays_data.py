"""Rule 2: a recompute first sees today's data, so what is right on torch stays right."""

import random
import types

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    assert_same,
    in_backward,
    leaf,
    loss_of,
    needs_torchscript,
    other_thread,
    outcome,
    plain,
    recomputes,
    stock,
    train,
)
from torch import nn

import safecheckpoint
from safecheckpoint import checkpoint


class Layer(nn.Linear):
    def __init__(self, width=8):
        super().__init__(width, width)

    def forward(self, t):
        return super().forward(t).tanh()


def assert_as_on_torch(program):
    expected = outcome(program, stock)
    with safecheckpoint.report() as report:
        assert outcome(program, checkpoint) == expected
    assert recomputes(report) > 0


# ---------------------------------------------------------------- flags that must not be rewound


def test_a_guard_that_the_loop_switches_off_for_the_backward():
    """It was rewound, so each norm was collected twice, and the next step's loss was wrong."""

    def program(ckpt):
        norms, losses = [], []

        class Watched(Layer):
            def forward(self, t):
                if self.collects:
                    norms.append(float(t.detach().norm()))
                return super().forward(t)

        layer = Watched()
        for _ in range(3):
            layer.collects = True
            loss = loss_of(ckpt(layer, leaf())) * sum(norms)
            layer.collects = False
            norms.clear()
            loss.backward()
            losses.append(loss)
        return losses, layer

    assert_same(program)


def test_an_action_outside_the_program_happens_once(tmp_path):
    def program(ckpt):
        class Journal(Layer):
            is_open = False

            def forward(self, t):
                if not self.is_open:
                    self.is_open = True
                    path.write_text("header\n")
                return super().forward(t)

        layer, path = Journal(), tmp_path / "journal"
        loss = loss_of(ckpt(layer, leaf()))
        path.write_text(path.read_text() + "first row\n")
        loss.backward()
        return path.read_text()

    assert_same(program)


def test_a_loader_thread_repeats_no_number_beside_code_that_only_names_random():
    drawn = []
    with other_thread() as elsewhere:

        def block(t, rate=0.0):
            if rate and random.random() < rate:
                return t
            drawn.append(elsewhere(random.random))
            return t.sin()

        train(checkpoint, block, steps=3, calls=2)
    assert len(drawn) == len(set(drawn)) == 12


# ---------------------------------------------------------------- programs written for two passes


def test_a_cursor_that_only_the_recompute_advances():
    class Taped(Layer):
        def __init__(self):
            super().__init__()
            self.tape, self.cursor = [], 0

        def forward(self, t):
            if in_backward():
                gain, self.cursor = self.tape[self.cursor], self.cursor + 1
            else:
                self.tape.append(gain := 1.5 + len(self.tape))
            return super().forward(t * gain)

    def program(ckpt):
        layer = Taped()
        return train(ckpt, layer, steps=4), layer.cursor, layer.tape

    assert_as_on_torch(program)


@pytest.mark.parametrize("home", ["attribute", "dict"])
def test_a_stash_that_is_taken_only_if_it_is_there(home):
    class Stashing(Layer):
        def __init__(self):
            super().__init__()
            self.stash, self.table = None, {}

        def forward(self, t):
            if self.stash is not None:
                noise, self.stash = self.stash, None
            elif "noise" in self.table:
                noise = self.table.pop("noise")
            elif home == "attribute":
                noise = self.stash = torch.rand(8)
            else:
                noise = self.table["noise"] = torch.rand(8)
            return super().forward(t * noise)

    def program(ckpt):
        layer = Stashing()
        return train(ckpt, layer, steps=4), layer.stash, layer.table

    assert_as_on_torch(program)


@pytest.mark.parametrize("width", [8, 600])
def test_weights_that_stream_through_shared_slots_under_a_flag(width):
    class Streamed(nn.Module):
        def __init__(self, slot):
            super().__init__()
            self.slot, self.parked, self.is_loaded = slot, torch.randn(width, width) / width, False

        def forward(self, t):
            if not self.is_loaded:
                if self.slot.user is not None:
                    self.slot.user.is_loaded = False
                self.slot.memory.data.copy_(self.parked)
                self.slot.user, self.is_loaded = self, True
            return (t @ self.slot.memory).tanh()

    def program(ckpt):
        memories = torch.zeros(width, width), torch.zeros(width, width)
        slots = [types.SimpleNamespace(memory=memory, user=None) for memory in memories]
        layers, gradients = [Streamed(slots[number % 2]) for number in range(6)], []
        for _ in range(3):
            h = x = leaf(4, width)
            for layer in layers:
                h = ckpt(layer, h)
            loss_of(h).backward()
            gradients.append(x.grad)
        return gradients

    assert_as_on_torch(program)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_a_nested_tensor_as_an_attribute(layout):
    def program(ckpt):
        layer = Layer()
        layer.examples = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=layout)
        return train(ckpt, layer)

    assert_same(program)


# ---------------------------------------------------------------- updates that look like loads


def test_a_queue_that_is_filled_from_a_closure():
    class Queued(Layer):
        def __init__(self):
            super().__init__()
            self.queue, self.head = nn.Buffer(torch.zeros(4, 20_000)), 0

        def forward(self, t, keys):
            self.queue[self.head] = keys
            self.head = (self.head + 1) % 4
            return super().forward(t)

    def program(ckpt):
        layer = Queued()
        for keys in torch.randn(6, 20_000):
            loss_of(ckpt(lambda t, keys=keys: layer(t, keys), leaf())).backward()
        return layer, layer.head

    assert_same(program)


def test_an_average_that_starts_as_a_copy():
    class Averaged(Layer):
        def forward(self, t):
            self.calls += 1
            if self.calls > 2:
                self.average.lerp_(self.weight.detach(), 0.25)
            else:
                self.average.copy_(self.weight.detach())
            return super().forward(t)

    def program(ckpt):
        layer = Averaged(150)
        layer.average, layer.calls = nn.Buffer(torch.zeros(150, 150)), 0
        for _ in range(5):
            loss_of(ckpt(layer, leaf(2, 150))).backward()
            layer.weight.data -= 0.01 * layer.weight.grad
        return layer

    assert_same(program)


def test_a_memory_that_grows_from_empty():
    class Recalling(Layer):
        def forward(self, t):
            self.seen.data = torch.cat([self.seen, t.detach()[:2]])
            return super().forward(t - self.seen.sum(0))

    def program(ckpt):
        layer = Recalling()
        layer.seen = nn.Buffer(torch.zeros(0, 8))
        return train(ckpt, layer, steps=3, calls=2), layer

    assert_same(program)


@needs_torchscript
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_an_update_whose_read_is_hidden_in_torchscript():
    source = "def blend(old, t):\n    return 0.5 * old + t.mean(0)\n"
    blend = torch.jit.CompilationUnit(source).blend

    class Centred(Layer):
        def forward(self, t):
            self.centres.copy_(blend(self.centres, t.detach()))
            return super().forward(t)

    def program(ckpt):
        layer = Centred()
        layer.centres = nn.Parameter(torch.ones(2**16, 8), requires_grad=False)
        return train(ckpt, layer, steps=3), layer

    assert_same(program)


# ---------------------------------------------------------------- the check decides


def test_a_temperature_that_the_outputs_do_not_show():
    """The outputs agreed, so a straight-through estimator got a wrong gradient and a warning."""

    def program(ckpt):
        layer, schedule = Layer(), types.SimpleNamespace(temperature=1.0)

        def pick(t):
            soft = (t / schedule.temperature).softmax(1)
            return layer(F.one_hot(soft.argmax(1), 8) + (soft - soft.detach()))

        loss = loss_of(ckpt(pick, x := leaf()))
        schedule.temperature = 0.3
        loss.backward()
        return x.grad

    assert_same(program)


@pytest.mark.parametrize("rows", [64, 4096])
def test_a_change_in_one_row_is_rewound_although_no_sample_has_it(rows):
    def program(ckpt):
        layer, x = Layer(64), leaf(rows, 64)
        layer.mask = torch.ones(rows, 1)
        loss = loss_of(ckpt(lambda t: layer(t * layer.mask), x))
        layer.mask = layer.mask.index_fill(0, torch.tensor(rows - 1), 0)
        loss.backward()
        return x.grad, layer

    assert_same(program)


def test_an_attempt_that_fails_leaves_no_features_behind():
    """With today's flag it saves too few tensors, and so runs on into the forward hook."""

    class Noisy(Layer):
        def forward(self, t):
            h = super().forward(t)
            return F.dropout(h) if self.is_noisy else h

    def program(ckpt):
        layer, features = Noisy(), []
        layer.register_forward_hook(lambda _layer, _inputs, h: features.append(h.detach()))
        layer.is_noisy = True
        loss = loss_of(ckpt(layer, leaf()))
        layer.is_noisy = False
        loss.backward()
        return features, layer

    assert_same(program)


def test_a_neighbours_statistics_that_are_rewound_are_not_the_recomputes_writes():
    """They looked like a push before its pop, so the recompute ran on into the forward hooks."""

    def program(ckpt):
        blocks, calls = nn.ModuleList(nn.BatchNorm1d(8) for _ in range(3)), []
        for block in blocks:
            block.register_forward_hook(lambda *_: calls.append(1))
        h = x = leaf()
        for index in range(3):
            h = ckpt(lambda t, index=index: blocks[index](t), h)
        loss_of(h).backward()
        return x.grad, blocks, calls

    assert outcome(program, checkpoint) == outcome(program, plain)


def test_a_rewound_flag_does_not_undo_what_the_backward_reads_from_a_closure():
    """Undoing such a write would stop a guarded log from growing twice, and lose this gradient."""

    def program(ckpt):
        layers, workspace = nn.ModuleList(Layer() for _ in range(2)), {}

        def region(h, layer):
            return layer(h).sin()

        def last_region(h, layer):
            workspace["h"] = h = region(h, layer)
            if h.requires_grad:
                h.retain_grad()
            return h * 2

        loss = loss_of(ckpt(last_region, ckpt(region, leaf(), layers[0]), layers[1]))
        layers.eval()
        loss.backward()
        return layers, workspace["h"].grad

    assert_same(program, safecheckpoint.reentrant.checkpoint)
