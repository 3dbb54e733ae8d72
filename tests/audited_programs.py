"""Small trainings on torch's checkpoint, with and without faults. It prints a digest of each."""

import collections
import hashlib
import random
import time
import types
import warnings

import torch
from own_checkpoints import bare
from torch import nn
from torch.distributed._composable import checkpoint as composable
from torch.utils.checkpoint import checkpoint

WIDTH = 16


class Block(nn.Module):
    """The call site of each subclass has that subclass's name."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.linear(x).tanh()


class Router(Block):
    def __init__(self):
        super().__init__()
        self.seen, self.load, self.history = 0, torch.zeros(WIDTH), []
        self.stats = {"rows": 0}

    def forward(self, x):
        self.seen += 1
        self.load = self.load * 0.999 + x.detach().abs().sum(0) * 0.001
        self.history.append(len(x))
        self.stats["rows"] += len(x)
        return super().forward(x)


class Normed(Block):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)

    def forward(self, x):
        return self.norm(self.linear(x))


class Late(Block):
    step, count = 0, 0

    def forward(self, x):
        if self.step >= 3:
            self.count += 1
        return super().forward(x)


class Noisy(Block):
    def forward(self, x):
        return super().forward(x + random.random())


class Dropping(Block):
    def forward(self, x):
        return nn.functional.dropout(self.linear(x), 0.1)


class Cosine(Block):
    """Normalising a weight again only rounds it."""

    def forward(self, x):
        self.linear.weight.data = nn.functional.normalize(self.linear.weight.data, dim=1)
        return super().forward(x)


class SetAgain(Block):
    def forward(self, x):
        self.rows, self.last, self.when = len(x), x.detach().mean(0), time.perf_counter()
        self.has_gradients, self.seen = torch.is_grad_enabled(), [len(x)] * len(x)
        if not hasattr(self, "table"):
            self.table = torch.arange(WIDTH)
        return nn.functional.dropout(super().forward(x + self.table), 0.5)


class Stashing(Block):
    def __init__(self):
        super().__init__()
        self.stash = collections.deque()

    def forward(self, x):
        if torch.is_grad_enabled():
            self.stash.popleft()
        else:
            self.stash.append(x.abs().max())
        return super().forward(x)


class CountsAfterItsLastSave(Block):
    count = 0

    def forward(self, x):
        y = super().forward(x)
        self.count += 1
        return y


class Recurrent(Block):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(WIDTH, WIDTH)

    def forward(self, x):
        return self.lstm(x)[0]


class Differentiating(Block):
    def forward(self, x):
        return x + torch.autograd.grad(super().forward(x).sum(), x, create_graph=True)[0]


class Frozen(Block):
    pass


class Composed(Router):
    pass


class ReentrantRouter(Router):
    pass


class Balanced(Block):
    def forward(self, x):
        self.loss = self.linear(x).square().mean()
        return super().forward(x)


class Deep(Block):
    def __init__(self):
        super().__init__()
        self.stats, self.window = {"load": [0, 0]}, collections.deque([0.0] * 3, maxlen=3)
        self.layers, self.is_ready = [types.SimpleNamespace(keys=torch.zeros(0, WIDTH))], False

    def forward(self, x):
        self.stats["load"][0] += 1
        self.window.append(x.mean().item())
        self.layers[0].keys = torch.cat([self.layers[0].keys, x.detach()])
        if not self.is_ready:
            self.mean, self.is_ready = x.detach().mean(0), True
        else:
            self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
        return super().forward(x)


class Hooked(Block):
    def __init__(self):
        super().__init__()
        self.linear.register_forward_hook(lambda *_: None)

    def forward(self, x):
        return super().forward(x), {"extra": x.square().mean()}


def non_reentrant(block, x):
    return checkpoint(block, x, use_reentrant=False)


def reentrant(block, x):
    return checkpoint(block, x, use_reentrant=True)


def with_other_masks(block, x):
    return checkpoint(block, x, use_reentrant=False, preserve_rng_state=False)


def train(block, call):
    head = nn.Linear(WIDTH, 1)
    optimizer = torch.optim.SGD([*block.parameters(), *head.parameters()], lr=0.1)
    for step in range(1, 5):
        block.step = step
        inputs = [torch.randn(n, WIDTH, requires_grad=type(block) is not Frozen) for n in (8, 6)]
        sum(head(call(block, x)).square().mean() for x in inputs).backward()
        if type(block) is Late:  # The others would only make the steps' numbers hard to read.
            optimizer.step()
    state = {k: v for k, v in vars(block).items() if k[0] != "_" and k != "when"}
    tensors = [*block.state_dict().values(), *(p.grad for p in block.parameters())]
    return state, [None if t is None else t.tolist() for t in (*tensors, torch.rand(2))]


CASES = [
    (Late, non_reentrant),
    (Router, non_reentrant),
    (ReentrantRouter, reentrant),
    (Composed, lambda block, x: block(x)),
    (Normed, non_reentrant),
    (Noisy, non_reentrant),
    (Dropping, with_other_masks),
    (Dropping, bare),
    (Frozen, reentrant),
    (Balanced, reentrant),
    (Deep, non_reentrant),
    (Hooked, lambda block, x: reentrant(block, x)[0]),
    (Cosine, non_reentrant),
    (SetAgain, non_reentrant),
    (SetAgain, reentrant),
    (Stashing, reentrant),
    (CountsAfterItsLastSave, non_reentrant),
    (Recurrent, non_reentrant),
    (Differentiating, non_reentrant),
]

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_printoptions(precision=10)
    for kind, call in CASES:
        torch.manual_seed(0)
        random.seed(0)
        block = composable(kind()) if kind is Composed else kind()
        result = train(block, call)
        print(kind.__name__, hashlib.sha256(repr(result).encode()).hexdigest())
