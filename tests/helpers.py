"""The truth in every test is the same program with a plain call in place of checkpoint."""

import contextlib
import gc
import os
import random
import re
import socket
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

import safecheckpoint
from safecheckpoint import CheckpointWarning, checkpoint
from safecheckpoint._base.cache import Cache
from safecheckpoint._options import OPTION_NAMES
from safecheckpoint._torch import engine, modes
from safecheckpoint._torch.hooks import hooks_are_active

ROOT = Path(__file__).parent.parent
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="no TorchScript")


def plain(function, *args, **kwargs):
    options = (*OPTION_NAMES, "use_reentrant")
    return function(*args, **{k: v for k, v in kwargs.items() if k not in options})


def stock(function, *args, **kwargs):
    """torch's own checkpoint."""
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False, **kwargs)


def in_backward():
    """Tells a recompute from a forward on any checkpoint, by nothing that could be rewound."""
    return engine.current_backward_id() != -1


@contextlib.contextmanager
def other_thread():
    """Gives a function that runs a job on a second thread and waits for it, so nothing races."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield lambda job, *args: pool.submit(job, *args).result(timeout=30)


def python_calls(action):
    """How many Python functions ``action()`` calls: a measure of work that load cannot blur."""
    count, collects = 0, gc.isenabled()

    def profile(_frame, event, _argument):
        nonlocal count
        count += event == "call"

    gc.disable()
    sys.setprofile(profile)
    try:
        action()
    finally:
        sys.setprofile(None)
        if collects:
            gc.enable()
    return count


def seed(value=0):
    torch.manual_seed(value)
    random.seed(value)
    np.random.seed(value)


def forget_sites():
    """Make every call site new again."""
    for cache in Cache.instances:
        cache.clear()


def leaf(*shape, **kwargs):
    return torch.randn(*(shape or (6, 8)), requires_grad=True, **kwargs)


def mlp(width=8, dropout=0.0):
    return nn.Sequential(
        nn.Linear(width, width), nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, width), nn.Tanh()
    )


def loss_of(output):
    """Its gradient does not vanish behind a normalisation, as that of a plain sum does."""
    return (output.float().square() * torch.arange(output.shape[-1], device=output.device)).sum()


def train(ckpt, function, steps=2, calls=1, **options):
    """The input's gradient in each step. A step chains ``calls`` regions."""
    gradients = []
    for _ in range(steps):
        h = x = leaf()
        for _ in range(calls):
            h = ckpt(function, h, **options)
        loss_of(h).backward()
        gradients.append(x.grad)
    return gradients


def ambient_state():
    return (
        torch.is_grad_enabled(),
        torch.get_default_dtype(),
        torch.is_autocast_enabled("cpu"),
        torch.backends.cuda.flash_sdp_enabled(),
        engine.is_multithreading_enabled(),
        modes.function_modes(),
        modes.dispatch_modes(),
        hooks_are_active(),
        safecheckpoint.is_patched(),
        safecheckpoint.is_recomputing(),
    )


def bits(value):
    """Turn results into something whose == is bit for bit. A module stands for all its state."""
    if isinstance(value, torch.Tensor):
        if value.is_sparse:
            value = value.to_dense()
        data = value.detach().cpu().resolve_conj().flatten().clone().view(torch.uint8)
        return str(value.dtype), tuple(value.shape), data.numpy().tobytes()
    if isinstance(value, nn.Module):
        gradients = {name: p.grad for name, p in value.named_parameters()}
        return bits([gradients, dict(value.named_parameters()), dict(value.named_buffers())])
    if isinstance(value, dict):
        return {key: bits(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [bits(item) for item in value]
    return value


def outcome(program, ckpt):
    seed()
    result = program(ckpt)
    return bits([result, torch.rand(2), random.random(), float(np.random.rand())])


def rows(report):
    """A report's table as a list of dicts."""
    table = str(report).partition("\nWhat the peak")[0]
    head, *lines = [re.split(r"\s{2,}", line.strip()) for line in table.splitlines()]
    return [dict(zip(head, line, strict=True)) for line in lines]


def recomputes(report):
    return sum(row["recomputed"] for row in report.rows)


def assert_same(program, ckpt=checkpoint):
    """The program gives the plain result and random streams, and it was really recomputed."""
    expected = outcome(program, plain)
    with safecheckpoint.report() as report:
        assert outcome(program, ckpt) == expected
    assert recomputes(report) > 0
    return report


def assert_kept(program, cause):
    """The program gives the plain result, with one warning that names the cause."""
    expected = outcome(program, plain)
    with pytest.warns(CheckpointWarning, match=cause) as caught:
        assert outcome(program, checkpoint) == expected
    assert len(caught) == 1


def assert_right_or_refused(program, ckpt=checkpoint, errors=safecheckpoint.CheckpointError):
    """The program gives the plain result or raises. It is never wrong in silence."""
    expected = outcome(program, plain)
    with contextlib.suppress(errors):
        assert outcome(program, ckpt) == expected


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t):
        ctx.save_for_backward(t)
        return t * t

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


class Offset(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result + 1 if func is torch.cos else result


class Storages(list):
    """Watches whether the memory of tensors is still allocated."""

    def watch(self, tensor):
        self.append(StorageWeakRef(tensor.untyped_storage()))
        return tensor

    def alive(self):
        return sum(not reference.expired() for reference in self)


def python(*args, timeout=120, cwd=None, env=None, check=True):
    """Run a fresh interpreter that can import the package and the tests' helpers."""
    paths = os.pathsep.join([str(ROOT), str(ROOT / "tests"), str(ROOT / "repro")])
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        capture_output=True,
        text=True,
        timeout=timeout,
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": paths, "OMP_NUM_THREADS": "1", **(env or {})},
        check=False,
    )
    if check:
        assert done.returncode == 0, f"{done.stdout}\n{done.stderr[-6000:]}"
    return done


def run_code(code, **options):
    return python("-c", textwrap.dedent(code), **options).stdout.strip()


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]
