"""Under fit, a block's side effects happen once: they are undone, or the block is left alone."""

import array
import collections
import contextvars
import ctypes
import functools
import io
import itertools
import logging
import mmap
import queue
import random
import threading
import types
import weakref

import pytest
import torch
from fit import collectors
from fit.collectors import save
from fit.one_pass import Block, Model, assert_left_alone, assert_recomputed, compare, loss_of, train
from torch import nn

import safecheckpoint

LOSSES = []
VARIABLE, LOCAL = contextvars.ContextVar("losses", default=None), threading.local()


class InAGlobal(Block):
    def forward(self, x):
        LOSSES.append(self.balance(x))
        return super().forward(x)

    @staticmethod
    def take():
        taken, LOSSES[:] = LOSSES[:], []
        return taken


class InAnotherFile(Block):
    def forward(self, x):
        collectors.LOSSES.append(self.balance(x))
        return super().forward(x)

    @staticmethod
    def take():
        taken, collectors.LOSSES = collectors.LOSSES, []
        return taken


class ByAnImportedFunction(Block):
    def forward(self, x):
        save(self.balance(x))
        return super().forward(x)

    take = staticmethod(collectors.take)


class ByALocalImport(ByAnImportedFunction):
    def forward(self, x):
        from fit.collectors import save

        save(self.balance(x))
        return Block.forward(self, x)


class InASingleton(Block):
    def forward(self, x):
        collectors.Singleton.get().losses.append(self.balance(x))
        return super().forward(x)

    @staticmethod
    def take():
        taken, collectors.Singleton._instance = collectors.Singleton.get().losses, None
        return taken


class InTheClass(Block):
    losses = ()

    def forward(self, x):
        type(self).losses += (self.balance(x),)
        return super().forward(x)

    @classmethod
    def take(cls):
        taken, cls.losses = cls.losses, ()
        return taken


class Router(nn.Module):
    def route(self, loss):
        collectors.LOSSES.append(loss)


class ByAnotherMethodOfAChild(InAnotherFile):
    def __init__(self):
        super().__init__()
        self.router = Router()

    def forward(self, x):
        self.router.route(self.balance(x))
        return Block.forward(self, x)


class Noting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        LOSSES.append(x.norm())
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class ByAFunction(InAGlobal):
    def forward(self, x):
        return Block.forward(self, Noting.apply(x))


@pytest.mark.parametrize("is_taken_early", [True, False])
@pytest.mark.parametrize(
    "block",
    [
        InAGlobal,
        InAnotherFile,
        ByAnImportedFunction,
        ByALocalImport,
        InASingleton,
        InTheClass,
        ByAnotherMethodOfAChild,
        ByAFunction,
    ],
)
def test_losses_that_the_blocks_collect(block, is_taken_early):
    def program():
        model, counts = Model(block), []

        def loss(model):
            value = loss_of(model)
            if is_taken_early:
                counts.append(len(taken := block.take()))
                value = value + sum(taken)
            return value

        result = train(model, loss)
        return result, counts or len(block.take())

    assert_recomputed(program)


@pytest.mark.parametrize("is_variable", [True, False])
def test_a_collector_that_is_set_for_the_length_of_a_forward(is_variable):
    class Collecting(Block):
        def forward(self, x):
            if (losses := VARIABLE.get() or getattr(LOCAL, "losses", None)) is not None:
                losses["balance"].append(self.balance(x))
            return super().forward(x)

    def loss(model):
        losses = {"balance": []}
        put = VARIABLE.set if is_variable else functools.partial(setattr, LOCAL, "losses")
        put(losses)
        value = loss_of(model)
        put(None)
        return value + sum(losses["balance"])

    assert_recomputed(lambda: train(Model(Collecting), loss))


def test_a_counter_in_another_file_that_the_result_depends_on():
    class Counting(Block):
        def forward(self, x):
            collectors.count += 1
            return super().forward(x * collectors.count)

    def program():
        collectors.count = 0
        return train(Model(Counting)), collectors.count

    assert_recomputed(program)


@pytest.mark.parametrize("length", [100, 4094, 5000])
def test_a_long_log(length):
    def program():
        log = [0.0] * length

        class Logging(Block):
            def forward(self, x):
                log.append(x.norm().item())
                return super().forward(x)

        return train(Model(Logging)), log

    assert_recomputed(program)


UNRECORDED = {
    "list too long": lambda: [0] * 5000,
    "dict too long": lambda: dict.fromkeys(range(5000), 0),
    "deque too long": lambda: collections.deque([0] * 5000),
    "native memory (array)": lambda: array.array("i", [0] * 8),
    "native memory (bytearray)": lambda: bytearray(8),
    "native memory (c_int_Array_8)": lambda: (ctypes.c_int * 8)(),
}


@pytest.mark.parametrize("writes", [True, False])
@pytest.mark.parametrize("kind", UNRECORDED)
def test_counts_in_state_that_has_no_copy(kind, writes):
    """The recompute counted a second time, without a word."""

    def program():
        usage = UNRECORDED[kind]()

        class Counting(Block):
            def forward(self, x):
                usage[5] += writes
                return super().forward(x)

        return train(Model(Counting)), usage[5]

    if writes:
        assert_left_alone(program, kind)
    else:
        assert_recomputed(program)


def test_a_write_to_a_long_list_that_begins_in_a_later_step():
    def program():
        usage, calls = [0] * 5000, []

        class Counting(Block):
            def forward(self, x):
                calls.append(None)
                usage[5] += len(calls) > 4
                return super().forward(x)

        return train(Model(Counting)), usage[5]

    assert compare(program).recomputes == 4


def test_a_block_that_closes_a_mapped_file():
    def program():
        mapped = mmap.mmap(-1, 8)

        class Loading(Block):
            def forward(self, x):
                if not mapped.closed:
                    x = x + mapped[0] + 1
                    mapped.close()
                return super().forward(x)

        return train(Model(Loading))

    assert "native memory (mmap)" in compare(program).said


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@pytest.mark.parametrize("way", ["reference", "proxy", "weak dict", "deep", "function"])
def test_state_that_is_far_away(way):
    def program():
        def function():
            pass

        function.log = log = []
        trainer = Holder(log=log)
        deep = Holder(state=Holder(metrics=Holder(meters={"a": types.SimpleNamespace(log=log)})))
        reference, proxy = weakref.ref(trainer), weakref.proxy(trainer)
        by_block = weakref.WeakKeyDictionary({trainer: log})

        class Far(Block):
            def forward(self, x):
                self.find_log().append(1)
                return super().forward(x)

        Far.find_log = {
            "reference": lambda _: reference().log,
            "proxy": lambda _: proxy.log,
            "weak dict": lambda _: [*by_block.values()][0],  # noqa: RUF015
            "deep": lambda _: deep.state.metrics.meters["a"].log,
            "function": lambda _: function.log,
        }[way]
        return train(Model(Far)), log

    assert_recomputed(program)


def test_a_collector_that_a_cached_function_makes():
    class Collecting(Block):
        def forward(self, x):
            collectors.manager().losses.append(x.norm().item())
            return super().forward(x)

    def program():
        collectors.manager.cache_clear()
        return train(Model(Collecting)), collectors.manager().losses

    assert compare(program).recomputes == 5


def test_two_forwards_on_cached_parametrizations():
    def block():
        nn.utils.parametrizations.weight_norm((made := Block()).up)
        return made

    def loss(model):
        with nn.utils.parametrize.cached():
            return loss_of(model) + loss_of(model)

    outcome = compare(lambda: train(Model(block), loss))
    assert outcome.recomputes == 12 and "ParametrizationList" not in outcome.said


# ---------------------------------------------------------------- hooks


def test_grad_cam():
    def program():
        model, seen = Model(), {}

        def keep(_layer, _inputs, output):
            output.retain_grad()
            seen["activation"] = output

        model.blocks[1].up.register_forward_hook(keep)
        train(model)
        return seen["activation"].grad

    assert_recomputed(program)


class Meter:
    def __init__(self):
        self.calls, self.total = 0, torch.zeros(())

    def __call__(self, _layer, _inputs, output):
        self.calls += 1
        self.total += output.detach().sum()

    def on_input(self, layer, inputs):
        self(layer, inputs, inputs[0])


@pytest.mark.parametrize("kind", ["object", "method", "partial", "on all modules"])
def test_a_hook_that_keeps_statistics(kind):
    def program():
        model, meter = Model(), Meter()
        layer = model.blocks[0].up
        handle = {
            "object": lambda: layer.register_forward_hook(meter),
            "method": lambda: layer.register_forward_pre_hook(meter.on_input),
            "partial": lambda: layer.register_forward_hook(
                functools.partial(Meter.__call__, meter)
            ),
            "on all modules": lambda: nn.modules.module.register_module_forward_hook(meter),
        }[kind]()
        with handle:
            return train(model), vars(meter)

    assert_recomputed(program)


def test_a_list_for_each_of_many_layers():
    def program():
        model, norms = Model(blocks=40), collections.defaultdict(list)
        for name, layer in model.named_modules():
            layer.register_forward_hook(lambda *given, n=name: norms[n].append(len(given)))
        train(model, steps=2)
        return dict(norms)

    assert_recomputed(program, times=80)


@pytest.mark.parametrize("length", [6, 512])
@pytest.mark.parametrize("is_before", [True, False])
def test_a_hook_that_is_there_for_only_one_pass(is_before, length):
    """With 512 tokens the MLP is in tiles."""

    def program():
        model, penalties = Model(), []

        def steer(_layer, _inputs, output):
            penalties.append(output.square().mean())
            return output.sin()

        for _ in range(3):
            value = None if is_before else loss_of(model, length)
            with model.blocks[0].up.register_forward_hook(steer):
                if is_before:
                    value = loss_of(model, length) + penalties[-1]
                else:
                    value.backward()
            if is_before:
                value.backward()
        return [each.grad for each in model.parameters()], len(penalties)

    assert_recomputed(program)


# ---------------------------------------------------------------- what cannot be taken back


def test_a_block_that_prints(capsys):
    class Printing(Block):
        def forward(self, x):
            print("shape", x.shape)
            return super().forward(x)

    def program():
        return train(Model(Printing)), capsys.readouterr().out.count("shape")

    assert_left_alone(program, "did not checkpoint 2 Printing, because it prints or writes")


@pytest.mark.parametrize("way", ["open file", "path", "logging"])
def test_a_hook_that_begins_to_write_a_file(way, tmp_path):
    def program():
        model, path, logger = Model(), tmp_path / "log", logging.Logger("steps")
        train(model, steps=1)
        with path.open("w", buffering=1) as file:
            logger.addHandler(logging.StreamHandler(file))
            write = {
                "open file": lambda *_: file.write("x\n") and None,
                "path": lambda *_: path.write_text(path.read_text() + "x\n") and None,
                "logging": lambda *_: logger.info("x"),
            }[way]
            model.blocks[0].up.register_forward_hook(write)
            return train(model), len(path.read_text())

    outcome = compare(program)
    assert outcome.recomputes == 5 and "did not checkpoint 1 Block" in outcome.said


@pytest.mark.parametrize("kind", [queue.Queue, queue.SimpleQueue])
def test_a_block_that_uses_a_queue(kind):
    def program():
        statistics = kind()

        class Reporting(Block):
            def forward(self, x):
                statistics.put(x.norm().item())
                return super().forward(x)

        return train(Model(Reporting)), statistics.qsize()

    assert_left_alone(program, "it uses a queue")


def test_a_block_that_logs_every_third_step():
    def program():
        (logger := logging.Logger("steps")).addHandler(logging.StreamHandler(log := io.StringIO()))

        class Logging(Block):
            calls = 0

            def forward(self, x):
                self.calls += 1
                if self.calls % 3 == 0:
                    logger.info("step")
                return super().forward(x)

        return train(Model(Logging)), len(log.getvalue())

    outcome = compare(program)
    assert outcome.recomputes == 4 and "test_side_effects.py:" in outcome.said


def test_a_block_that_takes_from_an_iterator():
    class Scheduled(Block):
        def __init__(self):
            super().__init__()
            self.schedule = itertools.count(1)

        def forward(self, x):
            return super().forward(x / next(self.schedule))

    assert_left_alone(lambda: train(Model(Scheduled)), "an item from Scheduled.schedule")


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacrev])
@pytest.mark.parametrize("first_step", [1, 2])
def test_a_block_that_calls_torch_func(transform, first_step):
    class Forces(Block):
        calls = 0

        def forward(self, x):
            self.calls += 1
            h = nn.functional.dropout(super().forward(x), 0.1)
            if self.calls < first_step:
                return h
            return (h + transform(lambda t: self.up(t).sin().mean())(h)).tanh()

    outcome = compare(lambda: train(Model(Forces)))
    assert outcome.recomputes == 2 * (first_step - 1) and "torch.func transform" in outcome.said


@pytest.mark.parametrize("transform", ["vmap", "jvp"])
def test_the_transforms_that_can_be_recomputed(transform):
    class Transformed(Block):
        def forward(self, x):
            if transform == "vmap":
                return torch.func.vmap(super().forward)(x)
            return x + torch.func.jvp(lambda t: self.down(self.up(t).tanh()), (x,), (x,))[1]

    assert_recomputed(lambda: train(Model(Transformed)))


def mish(x):
    return x * torch.tanh(torch.log1p(torch.exp(x))) + x * x


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_activation():
    def program():
        activation = torch.jit.script(mish)

        class Scripted(Block):
            def forward(self, x):
                return x + self.down(activation(self.up(x)))

        return train(Model(Scripted))

    assert_left_alone(program, "it calls TorchScript")


def test_leave_alone_leaves_a_block_out():
    def program():
        model = Model()
        safecheckpoint.leave_alone(model.blocks[0])
        return train(model)

    outcome = compare(program)
    assert outcome.recomputes == 3 and "1 Block, because leave_alone was called" in outcome.said


def test_an_error_in_a_chosen_block_names_fit_and_the_way_out():
    class Unrepeatable(Block):
        def forward(self, x):
            return super().forward(x * random.SystemRandom().random())

    with safecheckpoint.fit(), pytest.raises(safecheckpoint.CheckpointError) as raised:
        train(Model(Unrepeatable))
    message = str(raised.value)
    assert message.startswith("Unrepeatable, which --fit checkpoints at")
    assert "leave_alone(block) on each Unrepeatable" in message
    assert "reentrant" not in message and "options(" not in message
