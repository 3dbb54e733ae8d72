"""What a signal handler, a thread or another process writes during a recompute must stay.

All state in reach used to be restored after it, which undid those writes. Only what the forward
wrote, or the caller changed between the passes, may be put back.
"""

import collections
import contextlib
import random
import signal
import types

import numpy as np
import pytest
import torch
from helpers import assert_same, in_backward, leaf, mlp, other_thread, run_code, train
from torch import nn

from safecheckpoint import checkpoint


class Trainer:
    def forward(self, t):
        self.interrupt()
        return self.net(t) * len(self.settings)


class Model(nn.Module):
    forward = Trainer.forward


WRITES = {
    "flag": (lambda o: setattr(o, "stop", True), lambda o: o.stop),
    "new attribute": (lambda o: setattr(o, "reason", "why"), lambda o: hasattr(o, "reason")),
    "deque": (lambda o: o.batches.append(2), lambda o: list(o.batches) == [1, 2]),
    "dict that is read": (lambda o: o.settings.update(rate=2), lambda o: o.settings["rate"] == 2),
    "tensor": (lambda o: o.frames.add_(5), lambda o: o.frames == 5),
    "unversioned tensor": (lambda o: o.frames.data.add_(5), lambda o: o.frames == 5),
    "array": (lambda o: o.seen.fill(1), lambda o: o.seen.all()),
}


@contextlib.contextmanager
def signal_handler():
    def run(job):
        signal.signal(signal.SIGTERM, lambda *_: job())
        signal.raise_signal(signal.SIGTERM)

    before = signal.getsignal(signal.SIGTERM)
    try:
        yield run
    finally:
        signal.signal(signal.SIGTERM, before)


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("kind", [Trainer, Model])
@pytest.mark.parametrize("writer", [signal_handler, other_thread])
def test_a_write_during_the_recompute_survives(writer, kind, write):
    owner, (change, has_survived) = kind(), WRITES[write]
    owner.net, owner.stop, owner.batches = mlp(), False, collections.deque([1])
    owner.settings, owner.frames, owner.seen = {"rate": 1}, torch.zeros(()), np.zeros(3)
    with writer() as run:
        owner.interrupt = lambda: in_backward() and run(lambda: change(owner))
        train(checkpoint, owner if kind is Model else owner.forward, steps=1)
    assert has_survived(owner)


def test_a_loader_appends_both_between_the_passes_and_during_the_recompute():
    net = mlp()
    net.batches = collections.deque([1])
    with other_thread() as loader:
        net[0].register_forward_hook(
            lambda *_: loader(net.batches.append, 3) if in_backward() else None
        )
        out = checkpoint(net, leaf())
        loader(net.batches.append, 2)
        out.sum().backward()
    assert list(net.batches) == [1, 2, 3]


def test_a_thread_that_fills_a_cache_loses_no_key_to_an_attempt_that_fails():
    net, asked = mlp(dropout=0.5), []
    net.cache = {}

    def fill():
        net.cache[len(asked)] = "a sample"

    def ask(*_):
        if in_backward():
            loader(fill)
            asked.append(len(asked))

    with other_thread() as loader:
        net[0].register_forward_hook(ask)
        out = checkpoint(net, leaf())
        net.eval()  # The first attempt has no dropout, and so fails.
        out.sum().backward()
    assert len(asked) == 2
    assert list(net.cache) == [0, 1]


def test_a_key_that_the_recompute_adds_goes_although_a_thread_has_run():
    class Logging(nn.Linear):
        def forward(self, t):
            self.log[len(self.log)] = "called"
            self.wake_thread()
            return super().forward(t).tanh()

    def program(ckpt):
        layer = Logging(8, 8)
        with other_thread() as thread:
            layer.log, layer.wake_thread = {}, lambda: thread(int)
            return train(ckpt, layer), layer.log

    assert_same(program)


@pytest.mark.slow
def test_another_process_counts_in_shared_memory():
    code = """
        import os, torch
        from helpers import checkpoint, in_backward, mlp, train

        def play(*_):
            if in_backward():
                if not (actor := os.fork()):
                    net.frames.add_(5)
                    os._exit(0)
                os.waitpid(actor, 0)

        net = mlp()
        net.register_buffer("frames", torch.zeros((), dtype=torch.long).share_memory_())
        net[0].register_forward_hook(play)
        train(checkpoint, net, steps=2)
        print(int(net.frames))
    """
    assert run_code(code) == "10"


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_a_loader_thread_never_repeats_its_numbers(draw):
    """Its draws during the forward were taken for the region's, and rewound."""
    net, draws = mlp(), []
    with other_thread() as loader:
        net[0].register_forward_hook(lambda *_: draws.append(loader(draw)))
        train(checkpoint, net)
    assert len(set(draws)) == len(draws) == 4


@pytest.mark.parametrize("level", ["default", "exact", "metadata", "none"])
def test_a_library_that_draws_beside_an_idle_thread_is_still_rewound(level):
    library = types.ModuleType("library")
    exec("draw = lambda: __import__('random').random()", vars(library))
    with other_thread():
        assert_same(
            lambda c: train(c, lambda t: (t * library.draw()).sin(), determinism_check=level)
        )


# ---------------------------------------------------------------- writes that come in pairs

PAIRS = {
    "list": (lambda m: m.scopes.append("layer"), lambda m: m.scopes.pop()),
    "attribute": (lambda m: setattr(m, "scratch", 1), lambda m: delattr(m, "scratch")),
    "buffer": (lambda m: m.depth.add_(1), lambda m: m.depth.sub_(1)),
    "mode": (lambda m: m.eval(), lambda m: m.train()),
    "frozen weights": (lambda m: m[0].requires_grad_(False), lambda m: m.requires_grad_(True)),
    "default dtype": (
        lambda _: torch.set_default_dtype(torch.float64),
        lambda _: torch.set_default_dtype(torch.float32),
    ),
}


class Paired(nn.Sequential):
    def __init__(self, pair, fails=False):
        super().__init__(*mlp(dropout=0.5))
        self.pair, self.fails, self.scopes = pair, fails, []
        self.register_buffer("depth", torch.ones(()))

    def forward(self, t):
        enter, leave = PAIRS[self.pair]
        enter(self)
        if self.fails and in_backward():
            raise torch.OutOfMemoryError
        out = super().forward(t * self.depth.item())
        leave(self)
        return out

    def condition(self):
        flags = hasattr(self, "scratch"), self.training, self[0].weight.requires_grad
        return list(self.scopes), self.depth.item(), flags, torch.get_default_dtype()


@pytest.mark.parametrize("pair", PAIRS)
def test_early_stop_does_not_cut_a_pair_in_half(pair):
    """The entry looks untouched after the forward, and yet differs at the last save."""

    def program(ckpt):
        net = Paired(pair)
        return train(ckpt, net, calls=2), net.condition()

    assert_same(program)


@pytest.mark.parametrize("pair", PAIRS)
def test_a_failure_does_not_cut_a_pair_in_half(pair):
    net = Paired(pair, fails=True)
    before = net.condition()
    with pytest.raises(torch.OutOfMemoryError):
        train(checkpoint, net)
    assert net.condition() == before


def test_the_callers_value_survives_a_forward_that_resets_it():
    class Scratch(nn.Linear):
        def forward(self, t):
            self.scratch = t.detach()
            out = super().forward(t).tanh()
            self.scratch = None
            return out

    def program(ckpt):
        net = Scratch(8, 8)
        net.scratch = None
        loss = ckpt(net, leaf()).sum()
        net.scratch = 5
        loss.backward()
        return net.scratch, net

    assert_same(program)


# ---------------------------------------------------------------- locks and interruptions


@pytest.mark.slow
def test_replicas_meet_at_a_barrier_inside_their_regions():
    """One lock for all recomputes let only one of them in."""
    code = """
        import threading
        from concurrent.futures import ThreadPoolExecutor
        from helpers import checkpoint, nn, train

        barrier = threading.Barrier(2, timeout=20)
        replicas = [nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh()) for _ in "ab"]
        for net in replicas:
            net[1].register_forward_pre_hook(lambda *_: barrier.wait() and None or None)
        list(ThreadPoolExecutor(2).map(lambda net: train(checkpoint, net), replicas))
        print([int(net[1].num_batches_tracked) for net in replicas])
    """
    assert run_code(code, timeout=60) == "[2, 2]"


@pytest.mark.slow
def test_a_recompute_hands_its_locks_to_the_guards_thread():
    """On a deep stack grad() moves to another thread, which waited for the caller's lock."""
    code = """
        import sys, torch
        from helpers import assert_same, leaf, nn, safecheckpoint

        def program(ckpt):
            def slope(t):
                energy = ckpt(lambda u: nn.functional.dropout(u).sin().sin(), t).sum()
                return torch.autograd.grad(energy, t, create_graph=True)[0].tanh()

            def descend(frames):
                return descend(frames - 1) if frames else loss.backward()

            loss = ckpt(slope, x := leaf()).sum()
            descend(sys.getrecursionlimit() * 6 // 10)
            return x.grad

        with safecheckpoint.patch():
            assert_same(program)
    """
    run_code(code, timeout=60)


@pytest.mark.slow
def test_ctrl_c_waits_until_the_state_is_restored():
    """An interrupt in the middle of the restore left the rest of the state rewound."""
    code = """
        import signal, sys, torch
        from helpers import ambient_state, bits, checkpoint, in_backward, leaf, nn, other_thread

        class Counting(nn.Sequential):
            def forward(self, t):
                self.calls += 1
                try:
                    return super().forward(t)
                finally:
                    if in_backward():
                        sys.setprofile(interrupt)

        def interrupt(_frame, event, _argument):
            if event == "call" and not next(patience, False):
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)

        def observe():
            state = net.calls, net.training, [*net.buffers()], torch.get_rng_state()
            return bits(state), ambient_state()

        signal.signal(signal.SIGINT, signal.default_int_handler)
        net, interrupts = Counting(nn.BatchNorm1d(8), nn.Dropout(), nn.Tanh()), 0
        net.calls = 0
        for point in range(250):
            loss, patience = checkpoint(net.train(), leaf()).sum(), iter([True] * point)
            net.eval()
            before = observe()
            try:
                loss.backward()
                sys.setprofile(None)
            except KeyboardInterrupt:
                interrupts += 1
            assert observe() == before, point
        with other_thread() as run:  # No lock is still held.
            run(checkpoint(nn.Dropout(), leaf()).sum().backward)
        print(interrupts)
    """
    assert int(run_code(code)) > 20


@pytest.mark.slow
@pytest.mark.parametrize("modules", ["one each", "one for both"])
def test_two_regions_trade_tensors_through_queues(modules):
    """Each recompute waited for the other's claim, until a queue timed out."""
    code = f"""
        import queue
        from concurrent.futures import ThreadPoolExecutor
        from helpers import checkpoint, leaf, nn

        inboxes = [queue.SimpleQueue(), queue.SimpleQueue()]

        class Half(nn.Linear):
            calls = 0

            def forward(self, t, side):
                self.calls += 1
                inboxes[1 - side].put(t.detach())
                return super().forward(t + inboxes[side].get(timeout=5)).tanh()

        def train(side):
            for _ in range(2):
                checkpoint(halves[side], leaf(), side).sum().backward()

        halves = [Half(8, 8), Half(8, 8)] if {modules!r} == "one each" else [Half(8, 8)] * 2
        list(ThreadPoolExecutor(2).map(train, (0, 1)))
        print([half.calls for half in halves], [inbox.empty() for inbox in inboxes])
    """
    printed = run_code(code, timeout=60)
    assert printed.endswith("[True, True]") and (modules != "one each" or "[2, 2]" in printed)


def test_a_threads_new_attribute_does_not_hide_a_rewound_one_of_the_same_value():
    class Scaled(nn.Module):
        def forward(self, t):
            if in_backward() and not hasattr(self, "gain"):
                outsider(setattr, self, "step", 2)
            return (t * getattr(self, "gain", 1)).sin()

    model, x = Scaled(), leaf()
    with other_thread() as outsider:
        loss = checkpoint(model, x).sum()
        model.gain = 2
        loss.backward()
    assert torch.equal(x.grad, torch.autograd.grad(x.sin().sum(), x)[0])
    assert model.gain == model.step == 2
