"""Checkpointed calls that must give what the plain calls give. Stock torch gets many wrong.

Each case is a small training step that takes the checkpoint function to use. It is run with
torch's checkpoint and then with a plain call, from the same seeds, and the gradients, the buffers
and the random streams are compared. The checkpointed run is first, because a few faults show only
in the first call that a process makes.

Give a device, such as "cuda", to run there. Each line of the output is a case, a tab, and what went
wrong, if anything did.
"""

import functools
import random
import sys
import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

DEVICE = torch.device(sys.argv[1] if len(sys.argv) > 1 else "cpu")
CASES = []


def case(function):
    CASES.append(function)
    return function


def data(*shape):
    return torch.randn(shape or (6, 8), device=DEVICE, requires_grad=True)


def layers(*middle):
    return nn.Sequential(nn.Linear(8, 8), *middle, nn.Tanh()).to(DEVICE)


def state_after(output, module):
    """Run the backward, and return all that is compared of the module."""
    output.float().square().sum().backward()
    gradients = {f"the gradient of {name}": p.grad for name, p in module.named_parameters()}
    return {**dict(module.named_buffers()), **gradients}


@case
def attention(call):
    project = nn.Linear(64, 192).to(DEVICE)

    def attend(x):
        query, key, value = project(x).view(2, 16, 3, 2, 32).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(query, key, value, dropout_p=0.1, is_causal=True)

    with torch.autocast(DEVICE.type, dtype=torch.bfloat16):
        output = call(attend, data(2, 16, 64))
    return state_after(output, project)


@case
def dropout(call):
    net = layers(nn.Dropout())
    return state_after(call(net, call(net, data())), net)


@case
def lstm_with_dropout(call):
    lstm = nn.LSTM(8, 8, num_layers=2, dropout=0.5).to(DEVICE)
    return state_after(call(lambda x: lstm(x)[0], data(5, 3, 8)), lstm)


@case
def offloading_hooks(call):
    net = layers(nn.Dropout())
    with torch.autograd.graph.save_on_cpu():
        output = call(net, data())
    return state_after(output, net)


@case
def nested_checkpoints(call):
    net = layers(nn.Dropout())
    return state_after(call(lambda x: call(net, net(x)).sin(), data()), net)


@case
def batch_norm(call):
    net = layers(nn.BatchNorm1d(8))
    return state_after(call(net, data()), net)


@case
def spectral_norm(call):
    net = layers(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)))
    return state_after(call(net, data()), net)


@case
def loop_variable(call):
    net, h = nn.ModuleList(layers() for _ in range(3)), data()
    for layer in net:
        h = call(lambda x: layer(x), h)  # noqa: B023
    return state_after(h, net)


@case
def python_random(call):
    net = layers()
    return state_after(call(lambda x: net(x * random.random()), data()), net)


@case
def own_generator(call):
    net, generator = layers(), torch.Generator(DEVICE).manual_seed(1)

    def noisy(x):
        return net(x + torch.rand(x.shape, device=DEVICE, generator=generator))

    return state_after(call(noisy, data()), net)


@case
def attribute_changed_before_backward(call):
    net = layers(nn.LeakyReLU(0.1))
    output = call(net, data())
    net[1].negative_slope = 0.5
    return state_after(output, net)


@case
def growing_cache(call):
    net, cache = layers(), []

    def with_history(x, cache):
        cache.append(x.detach())
        return net(x + sum(cache))

    return state_after(call(with_history, call(with_history, data(), cache), cache), net)


@case
def reentrant_with_constant_input(call):
    net = layers()
    return state_after(call(net, data().detach(), use_reentrant=True) + data(), net)


def side_stream(call):
    net, x, side = layers(nn.Dropout()), data(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        state = state_after(call(net, x), net)
    torch.cuda.current_stream().wait_stream(side)
    return state


if DEVICE.type == "cuda":
    case(side_stream)


def plain_call(function, *args, use_reentrant=None):
    return function(*args)


def outcome(program, call):
    torch.manual_seed(0)
    random.seed(0)
    state = program(call)
    state["torch's random stream"] = torch.rand(2, device=DEVICE)
    state["Python's random stream"] = torch.tensor(random.random())
    return state


def agree(got, expected):
    if got is None or expected is None:
        return got is expected
    if DEVICE.type == "cpu" or not got.is_floating_point():
        return torch.equal(got, expected)
    # An accelerator's kernels may add in another order each time, and one case is in bfloat16.
    return bool((got - expected).norm() <= 0.01 * expected.norm())


def problem_with(program):
    try:
        got = outcome(program, functools.partial(checkpoint, use_reentrant=False))
        expected = outcome(program, plain_call)
    except Exception as error:
        return " ".join(f"{type(error).__name__}: {error}".split())[:200]
    for name in expected:
        if not agree(got[name], expected[name]):
            return f"{name} is missing" if got[name] is None else f"{name} differs"
    return ""


warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
problems = []
for program in CASES:
    problems.append(problem_with(program))
    print(program.__name__, problems[-1], sep="\t", flush=True)
sys.exit(any(problems))
