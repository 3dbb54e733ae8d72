"""The training loop that a spec describes.

What a run has observed stays in local variables of ``train``, out of every region's reach, so that
it is neither rewound nor taken for the model's state.
"""

import contextlib
import functools
import hashlib
import random
import threading

import numpy as np
import torch
import torch.nn.functional as F
from helpers import seed
from torch import nn

import safecheckpoint

from .specs import MODULE_HOMES, WIDTH
from .states import STATES

LEARNING_RATE = 0.05
WRITE_RATE = 0.25


class Holder:
    """A plain object that holds the state when no module does."""

    def __init__(self, state):
        self.state = state


class Block(nn.Module):
    """A linear layer and an ending. It may use some state, before or after its last save."""

    def __init__(self, spec, device, uses_state):
        super().__init__()
        self.spec, self.kind, self.uses_state = spec, STATES[spec.kind], uses_state
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.norm = (nn.BatchNorm1d if spec.ending == "batch norm" else nn.LayerNorm)(WIDTH)
        for number in range(spec.modules_in_a_block - 3):
            self.add_module(f"spare{number}", nn.Identity())
        if spec.ending == "added parameter":
            self.position = nn.Parameter(torch.zeros(WIDTH))
        self.to(device)

        self.is_reading, self.is_writing, self.rate = True, True, WRITE_RATE
        if uses_state and spec.home == "buffer":
            self.register_buffer("state", self.kind.make(spec, device))
        elif uses_state and spec.home in MODULE_HOMES:
            self.state = self.kind.make(spec, device)
        if spec.flag == "in a buffer":
            self.register_buffer("is_due", torch.zeros(1, dtype=torch.bool, device=device))
        else:
            self.is_due = iter(()) if spec.flag == "out of reach" else False

    def forward(self, x, outside=None, trainer=None):
        """``outside`` is the state or its holder, if that is not this block."""
        h = self.linear(x)
        if self.uses_state and not self.spec.is_after_last_save:
            h = self.use_state(h, outside, trainer)
        h = self.end(h.tanh(), x)
        if self.uses_state and self.spec.is_after_last_save:
            h = self.use_state(h, outside, trainer)
        return h

    def end(self, h, x):
        match self.spec.ending:
            case "activation":
                return F.gelu(h)
            case "layer norm" | "batch norm":
                return self.norm(h)
            case "pool":
                return F.max_pool1d(h, 3, stride=1, padding=1)
            case "cross-entropy":
                # Each element gets a loss of its own, so that the next block can follow.
                logits = torch.stack([h, -h], -1).view(-1, 2)
                labels = (x > 0.5).long().flatten()
                return F.cross_entropy(logits, labels, reduction="none").view_as(h)
            case "added input":
                return h + x
            case "added parameter":
                return h + self.position

    def use_state(self, h, outside, trainer):
        spec, kind = self.spec, self.kind
        read = spec.read if self.is_reading else "never"
        if spec.home in MODULE_HOMES:
            holder = self
        else:
            holder = outside if isinstance(outside, Holder) else Holder(outside)
        writes = self.is_writing and spec.write != "never" and self.take_flag(trainer)

        if spec.is_random:
            noisy = kind.draw(holder.state, h, spec) if writes else h
            return h if read == "never" else noisy
        if read == "for a log":
            (h.detach() + kind.read(holder.state)).sum().item()
        if read == "before the write":
            h = h + kind.read(holder.state)
        if writes and (new := kind.write(holder.state, h, spec, self.rate)) is not holder.state:
            holder.state = new
        if read == "after the write":
            h = h + kind.read(holder.state)
        if read == "as a weight":
            h = F.linear(h, holder.state[:WIDTH])
        return h

    def set_flag(self, trainer):
        match self.spec.flag:
            case "on the module":
                self.is_due = True
            case "on the trainer":
                trainer.is_due = True
            case "in a buffer":
                self.is_due.fill_(True)
            case "out of reach":
                self.is_due = iter([True])  # Nothing can see into an iterator, or rewind it.

    def take_flag(self, trainer):
        """Whether a write is due. Without a flag it always is."""
        is_due = True
        match self.spec.flag:
            case "on the module":
                is_due, self.is_due = self.is_due, False
            case "on the trainer":
                is_due, trainer.is_due = trainer.is_due, False
            case "in a buffer":
                if is_due := bool(self.is_due):
                    self.is_due.fill_(False)
            case "out of reach":
                is_due = next(self.is_due, False)
        return is_due


class Model(nn.Module):
    """A stack of blocks. An extra one may join the middle region after the warm-up."""

    def __init__(self, spec, device):
        super().__init__()
        has_extra = spec.warm_up_lacks == "the extra block"
        self.middle, self.uses_extra = spec.blocks // 2, False
        self.blocks = nn.ModuleList(
            Block(spec, device, spec.is_in_every_block or (index == self.middle and not has_extra))
            for index in range(spec.blocks)
        )
        self.extra = Block(spec, device, uses_state=True) if has_extra else None

    def run_block(self, index, h, outside=None, trainer=None):
        if self.uses_extra and index == self.middle:
            h = h + self.extra(h, outside, trainer)
        return self.blocks[index](h, outside, trainer)


class Trainer(Holder):
    def __init__(self, model, state):
        super().__init__(state)
        self.model, self.is_due = model, False

    def run_block(self, index, h, outside=None):
        return self.model.run_block(index, h, outside)

    def run_block_with_self(self, index, h, outside=None):
        """This is a method of its own because passing ``self`` on widens a region's reach."""
        return self.model.run_block(index, h, self if outside is None else outside, self)


def regions_for(spec, model, trainer, holder):
    """For each block, the function to checkpoint and the arguments before and after its input.

    The second result is a function that gives the state, if that lives outside the blocks.
    """
    outside = holder.state if spec.home in ("argument", "closure variable") else holder
    argument = outside if spec.home in ("argument", "object in argument") else None
    enclosed = outside if spec.home in ("closure variable", "object in closure") else None
    flag_owner = trainer if spec.flag == "on the trainer" else None

    def closure(index, h, argument):
        return model.run_block(index, h, enclosed if argument is None else argument, flag_owner)

    def assigning_closure(index, h, _argument):
        nonlocal enclosed
        local = Holder(enclosed)
        h = model.run_block(index, h, local, flag_owner)
        enclosed = local.state
        return h

    def outside_state():
        return enclosed if spec.home == "closure variable" else holder.state

    if spec.called_as == "module":
        return [(block, (), (argument, flag_owner)) for block in model.blocks], outside_state
    after = (argument,)
    if spec.called_as == "model's method":
        function, after = model.run_block, (argument, flag_owner)
    elif spec.called_as == "trainer's method":
        needs_self = spec.home == "trainer" or flag_owner
        function = trainer.run_block_with_self if needs_self else trainer.run_block
    else:
        assigns = spec.home == "closure variable" and spec.write == "by rebinding"
        function = assigning_closure if assigns else closure
    return [(function, (index,), after) for index in range(spec.blocks)], outside_state


def begin_step(spec, step, model, users, trainer):
    """Tell the blocks that use the state what this step wants of them."""
    lacking = spec.warm_up_lacks if step < spec.warm_up_steps else None
    model.uses_extra = model.extra is not None and lacking is None
    # The flag is first set after the warm-up, unless the warm-up is meant to write as well.
    first_write = 0 if spec.warm_up_lacks == "the read" else spec.warm_up_steps
    for block in users:
        block.is_reading = lacking != "the read"
        block.is_writing = lacking != "the write"
        block.rate = 0.0 if lacking == "a rate above zero" else WRITE_RATE
        if spec.is_flag_set_each_step or step == first_write:
            block.set_flag(trainer)


def budget_for(spec):
    if spec.budget is None:
        return contextlib.nullcontext()
    # A region saves three or four tensors of the batch's size, so about half of them fit in this.
    half = 2 * spec.blocks * spec.forwards * spec.batch_rows * WIDTH * 4
    return safecheckpoint.budget({"zero": 0, "partial": half, "ample": "1GiB"}[spec.budget])


@contextlib.contextmanager
def idle_thread():
    """A thread that only waits, as a progress bar's monitor does."""
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def run_steps(spec, model, users, trainer, forward):
    """Yield each step's loss after its backward."""
    with idle_thread() if spec.has_idle_thread else contextlib.nullcontext():
        for step in range(spec.steps):
            begin_step(spec, step, model, users, trainer)
            with budget_for(spec):
                loss = sum(forward() for _ in range(spec.forwards))
            loss.backward()
            yield loss


def fingerprint(value):
    """A value whose == is bit for bit. Tensors become digests, since some are very large."""
    if not isinstance(value, torch.Tensor):
        return value
    array = value.detach().cpu().contiguous().numpy()
    return array.dtype, array.shape, hashlib.sha1(array).digest()


def train(spec, ckpt, device="cpu"):
    """Run the loop with ``ckpt`` around each block. Return all that it can observe, by name."""
    seed()
    kind, model = STATES[spec.kind], Model(spec, device)
    users = [block for block in model.modules() if isinstance(block, Block) and block.uses_state]
    state = None if spec.home in MODULE_HOMES else kind.make(spec, device)
    trainer = Trainer(model, state if spec.home == "trainer" else None)
    holder = trainer if spec.home == "trainer" else Holder(state)
    regions, outside_state = regions_for(spec, model, trainer, holder)
    losses, gradients, features = [], {}, []

    def states():
        return [block.state for block in users] if state is None else [outside_state()]

    def update(name, parameter):
        gradients.setdefault(name, []).append(fingerprint(parameter.grad))
        with torch.no_grad():
            parameter.sub_(parameter.grad, alpha=LEARNING_RATE)
        parameter.grad = None

    def forward():
        if spec.loop_writes_too:
            for tensor in states():
                tensor.add_(0.125)
        h = torch.randn(spec.batch_rows, WIDTH).to(device)
        for function, before, after in regions:
            h = ckpt(function, *before, h, *after, preserve_rng_state=spec.preserve_rng_state)
        target = torch.stack(features).mean(0) if features else 0
        features.clear()
        return (h - target - 0.5).square().mean()

    if spec.has_feature_hooks:
        for block in model.blocks:
            block.register_forward_hook(lambda _block, _inputs, h: features.append(h.detach()))
    if spec.has_optimizer_in_backward:
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(functools.partial(update, name))

    for loss in run_steps(spec, model, users, trainer, forward):
        losses.append(fingerprint(loss))
        for name, parameter in model.named_parameters():
            if parameter.grad is not None:
                update(name, parameter)

    flags = [owner.is_due for owner in (trainer, *users)]
    draws = [torch.rand(2), torch.rand(2, device=device), random.random(), np.random.rand()]
    return {
        "losses": losses,
        "gradients": gradients,
        "weights": [fingerprint(parameter) for parameter in model.parameters()],
        "buffers": [fingerprint(buffer) for buffer in model.buffers()],
        "state": [fingerprint(kind.observe(value)) for value in states()],
        "flags": [list(f) if hasattr(f, "__next__") else bool(f) for f in flags],
        "random streams": [fingerprint(draw) for draw in draws],
    }
