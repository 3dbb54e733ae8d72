"""budget(peak=...): on a model of an allocator, and on the process's real memory."""

import json

import pytest
import torch
from helpers import Storages, forget_sites, leaf, run_code

from safecheckpoint import CheckpointWarning, budget, checkpoint, leave_alone, report
from safecheckpoint._base import memory

ROW = 64 * 4
LAYERS = 12


class Device:
    """Counts the layers' activations, and a head that takes as much as four layers do."""

    def __init__(self, monkeypatch):
        forget_sites()
        leave_alone(self)
        self.sizes, self.storages = [], Storages()
        self.base = self.mark = self.highest = 0
        monkeypatch.setattr(memory, "in_use", lambda device: self.in_use())
        monkeypatch.setattr(memory, "high_water_mark", lambda device: self.mark)
        monkeypatch.setattr(memory, "capacity", lambda device: 2000 * ROW)

    def in_use(self):
        pairs = zip(self.sizes, self.storages, strict=True)
        return self.base + sum(size for size, storage in pairs if not storage.expired())

    def touch(self, extra=0):
        self.mark = max(self.mark, self.in_use() + extra)
        self.highest = max(self.highest, self.mark)

    def forward(self, rows):
        h = leaf(rows, 64)
        for _ in range(LAYERS):
            h = checkpoint(self.layer, h)
        self.touch(4 * rows * ROW)
        return h.sum()

    def layer(self, t):
        self.sizes.append(t.nbytes)
        activation = self.storages.watch(t + 2)
        self.touch()
        return activation.sin()

    def step(self, peak, rows=100):
        """Returns how many layers were recomputed."""
        with report() as seen:
            with budget(peak=peak):
                loss = self.forward(rows)
            loss.backward()
        assert seen.to_dict()["peak_bytes"] == self.mark
        return seen.rows[0]["recomputed"]


@pytest.fixture
def device(monkeypatch):
    return Device(monkeypatch)


@pytest.mark.parametrize("peak", [1000 * ROW, "50%"])
def test_it_keeps_nothing_at_first_and_then_what_fits(device, peak):
    counts = [device.step(peak) for _ in range(6)]
    assert counts[0] == LAYERS and counts == sorted(counts, reverse=True)
    assert counts[4] <= LAYERS * 2 / 3 and device.highest <= 1000 * ROW


def test_the_workspace_of_cudnns_search_does_not_use_up_the_budget(device, monkeypatch):
    monkeypatch.setattr(memory, "may_search_kernels", lambda _: True)
    monkeypatch.setattr(memory, "reset_high_water_mark", lambda _: setattr(device, "mark", 0))
    peak = budget(peak=1000 * ROW)

    def step(has_new_shape=False):
        with report() as seen:
            with peak:
                loss = device.forward(100)
                device.touch(1500 * ROW * has_new_shape)
            loss.backward()
        return seen.rows[0]["recomputed"]

    for _ in range(2):  # The second time is as for the short batch at the end of an epoch.
        step(has_new_shape=True)
        assert [step() for _ in range(6)][-1] <= LAYERS * 2 / 3 and device.mark <= 1000 * ROW


def test_with_room_for_everything_nothing_is_recomputed(device):
    assert [device.step("100%", rows=50) for _ in range(2)] == [LAYERS, 0]


def test_batches_that_grow_stay_under_it(device):
    counts = [device.step(1000 * ROW, rows) for rows in (50, 50, 50, 50, 100, 60, 60, 170, 240)]
    assert min(counts) < LAYERS / 2 and device.highest <= 1000 * ROW


def test_state_that_the_first_step_leaves_is_allowed_for(device):
    device.step(1000 * ROW)
    device.base = 350 * ROW
    assert min(device.step(1000 * ROW) for _ in range(4)) < LAYERS
    assert device.highest <= 1000 * ROW


def test_the_user_may_reset_the_mark(device):
    for _ in range(8):
        device.mark = 0
        count = device.step(1000 * ROW)
    assert count < LAYERS and device.highest <= 1000 * ROW


def test_forwards_without_a_backward_teach_it_nothing(device):
    settled = [device.step(1000 * ROW) for _ in range(5)][-1]
    with budget(peak=1000 * ROW):
        for _ in range(5):
            device.forward(100)
    assert device.step(1000 * ROW) == settled < LAYERS


def test_a_limit_that_is_too_low_gets_one_warning(device):
    with pytest.warns(CheckpointWarning, match=r"is 100.0 KiB .* limit of 50.0 KiB") as caught:
        assert [device.step(200 * ROW) for _ in range(3)] == [LAYERS] * 3
    assert len(caught) == 1


def test_a_device_without_a_mark_is_refused():
    with budget(peak="1g"), pytest.raises(RuntimeError, match="cannot be used on meta"):
        checkpoint(torch.exp, leaf(device="meta"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"size": 1, "peak": 1}, "got both"), ({}, "got neither"), ({"peak": "120%"}, "up to 100"),
     ({"peak": "lots"}, "not a memory size"), ({"peak": 90}, "Write .90%")],
)  # fmt: skip
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        budget(**arguments)


TRAIN = """
import contextlib, json, torch, safecheckpoint
from benchmarks import stacks
from safecheckpoint._base import memory
peak, steps, counts = {peak}, {steps}, []
module, forward = stacks.stack(stacks.Llama, layers=12, width=64, batch=16, length=128)
ckpt = safecheckpoint.checkpoint if {checkpoints} else lambda layer, h: layer(h)
with safecheckpoint.budget(peak=peak) if peak else contextlib.nullcontext():
    for _ in range(steps):
        with safecheckpoint.report() as seen:
            forward(ckpt).backward()
        counts.append(sum(row["recomputed"] for row in seen.rows))
print(json.dumps([memory.high_water_mark(torch.device("cpu")), counts]))
"""


@pytest.mark.slow
def test_the_process_stays_under_a_limit_halfway_to_the_plain_peak():
    def train(peak=None, steps=2, checkpoints=True):
        # By default glibc holds on to freed tensors, by an amount that differs from run to run.
        code = TRAIN.format(peak=peak, steps=steps, checkpoints=checkpoints)
        return json.loads(run_code(code, env={"MALLOC_MMAP_THRESHOLD_": "65536"}))

    limit = (train()[0] + train(checkpoints=False)[0]) // 2
    peak, counts = train(limit, steps=7)
    print(limit, peak, counts)
    assert peak <= limit and counts[0] == 12 and counts[4] <= 8
