"""The generated loops without any checkpoint, under ``fit``. The plain program is the truth.

Beside a spec's state, each has a collector of auxiliary losses, a hook, a way to add a block's
result to its input, and a kind of loss on the logits of a head.
"""

import contextlib
import dataclasses
import enum
import io
import warnings

import numpy as np
import torch
import torch.nn.functional as F
from helpers import forget_sites, seed
from torch import nn

import safecheckpoint

from .programs import LEARNING_RATE, Block, Holder, Model, Trainer, run_steps
from .specs import MIB, MODULE_HOMES, WIDTH, Dice, spec_for
from .states import STATES

CLASSES = 24
COLLECTED = []
LOSSES = {
    "cross-entropy": F.cross_entropy,
    "label smoothing": lambda z, y: F.cross_entropy(z, y, label_smoothing=0.1),
    "log-probabilities": lambda z, y: -F.logsigmoid(z.log_softmax(-1).gather(1, y[:, None])).mean(),
    "z-loss": lambda z, y: F.cross_entropy(z, y) + 0.1 * z.logsumexp(-1).square().mean(),
    "distillation": lambda z, y: F.kl_div(
        F.log_softmax(z / 2, -1), F.one_hot(y, CLASSES) * 0.9, reduction="batchmean"
    ),
    "squares": lambda z, y: z.square().mean(),
    "cumulative": lambda z, y: z.cumsum(0).tanh().mean(),
}
COLLECTORS = (None, "global list", "class's list", "attribute")
HOOKS = (None, "features", "statistics", "temporary", "retained gradient", "gradient hook")


@dataclasses.dataclass(frozen=True)
class Extras:
    collector: str | None
    hook: str | None
    loss: str
    adds_in_place: bool


class Verdict(enum.Enum):
    RIGHT = "right, and recomputed"
    NO_SAVING = "right, with nothing recomputed"
    AT_A_LIMIT = "wrong or refused, in a way that the docs list as a limit"
    REFUSED = "a CheckpointError"
    WRONG = "wrong, or another error"
    INVALID = "the plain run raises"


FAILURES = (Verdict.REFUSED, Verdict.WRONG)


class Collecting(Block):
    losses = ()

    def __init__(self, spec, extras, uses_state):
        super().__init__(spec, "cpu", uses_state)
        self.extras = extras

    def forward(self, x, outside=None, trainer=None):
        h = super().forward(x * 1, outside, trainer)  # It saves no argument, so ``+=`` is allowed.
        match self.extras.collector:
            case "global list":
                COLLECTED.append(h.square().mean())
            case "class's list":
                Collecting.losses += (h.square().mean(),)
            case "attribute":
                self.aux = h.square().mean()
        return h


class Net(Model):
    def __init__(self, spec, extras):
        nn.Module.__init__(self)
        count = max(spec.blocks, 2)  # One block is not repeated.
        self.blocks = nn.ModuleList(
            Collecting(spec, extras, spec.is_in_every_block or index == count // 2)
            for index in range(count)
        )
        self.head, self.extras, self.extra = nn.Linear(WIDTH, CLASSES), extras, None

    def forward(self, h, outside, trainer):
        for block in self.blocks:
            if self.extras.adds_in_place:
                h += block(h, outside, trainer)
            else:
                h = block(h, outside, trainer)
        return self.head(h)

    def take_losses(self):
        stored = [block.aux for block in self.blocks if self.extras.collector == "attribute"]
        taken = [*COLLECTED, *Collecting.losses, *stored]
        COLLECTED[:], Collecting.losses = [], ()
        return taken


def hook_of(kind, seen):
    def hook(_layer, _inputs, output):
        match kind:
            case "features":
                seen.append(output)
            case "statistics":
                seen.append(output.detach().mean())
            case "temporary":
                return output.sin()
            case "retained gradient":
                output.retain_grad()
                seen[:] = [output]
            case "gradient hook":
                output.register_hook(seen.append)

    return hook


def train(spec, extras):
    seed()
    kind, model = STATES[spec.kind], Net(spec, extras)
    COLLECTED[:], Collecting.losses = [], ()
    users = [block for block in model.blocks if block.uses_state]
    state = None if spec.home in MODULE_HOMES else kind.make(spec, "cpu")
    trainer = Trainer(model, state if spec.home == "trainer" else None)
    holder = trainer if spec.home == "trainer" else Holder(state)
    outside = state if spec.home == "argument" else holder
    layer, seen, observed = model.blocks[0].linear, [], []
    hook = hook_of(extras.hook, seen)
    if extras.hook not in (None, "temporary"):
        layer.register_forward_hook(hook)

    def forward():
        x, labels = torch.randn(spec.batch_rows, WIDTH), torch.randint(CLASSES, (spec.batch_rows,))
        is_temporary = extras.hook == "temporary"
        with layer.register_forward_hook(hook) if is_temporary else contextlib.nullcontext():
            logits = model(x, outside, trainer if spec.flag == "on the trainer" else None)
        features = seen[-1].square().mean() if extras.hook == "features" else 0
        return LOSSES[extras.loss](logits, labels) + 0.01 * (sum(model.take_losses()) + features)

    for loss in run_steps(spec, model, users, trainer, forward):
        is_retained = extras.hook == "retained gradient"
        observed += [loss.detach(), *(t.grad if is_retained else t.detach() for t in seen)]
        seen.clear()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # Else rounding grows from step to step.
        with torch.no_grad():
            for weight in model.parameters():
                if weight.grad is not None:
                    observed.append(weight.grad.norm())
                    weight -= LEARNING_RATE * weight.grad
                    weight.grad = None
    states = [block.state for block in users] if state is None else [holder.state]
    values = [kind.observe(value) for value in states]
    values = [np.frombuffer(v, "float32").copy() if type(v) is bytes else v for v in values]
    values = [torch.tensor(v, dtype=torch.float64) if type(v) is tuple else v for v in values]
    draws = [torch.rand(2), np.random.rand()]
    return observed, model.state_dict(), [v for v in values if v is not None], draws


def judge(number):
    """Returns the verdict and a description."""
    dice, spec = Dice(-1 - number), spec_for(number)
    extras = Extras(*map(dice.choice, (COLLECTORS, HOOKS, list(LOSSES), (False, False, True))))
    what = f"seed {number}\n  {spec}\n  {extras}"
    try:
        expected = train(spec, extras)
    except Exception as error:
        return Verdict.INVALID, f"{what}\n  {error}"
    forget_sites()
    try:
        with contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore", safecheckpoint.CheckpointWarning)
            with safecheckpoint.fit(), safecheckpoint.report() as report:
                result = train(spec, extras)
        torch.testing.assert_close(result, expected, rtol=1e-3, atol=1e-4)
    except Exception as error:
        is_refused = isinstance(error, safecheckpoint.CheckpointError)
        verdict = Verdict.REFUSED if is_refused else Verdict.WRONG
        return Verdict.AT_A_LIMIT if is_past_a_limit(spec) else verdict, f"{what}\n  {error}"
    is_recomputed = any(row["recomputed"] for row in report.rows)
    return Verdict.RIGHT if is_recomputed else Verdict.NO_SAVING, what


def is_past_a_limit(spec):
    """Those of docs/fitting.md. Under fit, a weight's ``.data`` is watched."""
    is_summed = spec.kind not in ("list", "dict") and spec.size <= 16 * MIB
    return "parameter" not in spec.home and not is_summed and spec.is_past_a_limit("cpu")
