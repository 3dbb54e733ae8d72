"""The accelerator paths: on CUDA where there is a GPU, and always on the second device."""

import warnings

import pytest
import torch
from helpers import assert_same, bits, leaf, mlp, plain, python
from torch import nn

import safecheckpoint
from safecheckpoint import CheckpointError, checkpoint, is_recomputing

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.skipif(torch.cuda.is_available(), reason="a process has only one accelerator")
def test_on_the_second_device():
    done = python("-m", "on_second_device", check=False)
    if done.returncode == 77:
        pytest.skip(done.stdout)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == ["random", "buffers", "autocast", "one_wait", "late_error"]


def cuda_model():
    return nn.Sequential(mlp(dropout=0.5), nn.BatchNorm1d(8)).cuda()


@cuda
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("input_device", ["cpu", "cuda"])
def test_cuda_random_state_and_autocast(input_device, autocast):
    def program(ckpt):
        net, x = cuda_model(), leaf(device=input_device)
        with torch.autocast("cuda", enabled=autocast):
            out = ckpt(lambda t: net(t.cuda()), x, preserve_rng_state=False)
        out.float().square().sum().backward()
        return x.grad, net, torch.rand(2, device="cuda")

    assert_same(program)


@cuda
def test_cuda_side_stream():
    def program(ckpt):
        net, x, side = cuda_model(), leaf(device="cuda"), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(50_000_000)
            h = ckpt(net, x)
        torch.cuda.current_stream().wait_stream(side)
        ckpt(net, h).square().sum().backward()
        return x.grad, net

    assert_same(program)


@cuda
def test_cuda_graph_capture():
    net, x, side = mlp().cuda(), leaf(device="cuda"), torch.cuda.Stream()

    def slope(ckpt):
        return torch.autograd.grad(ckpt(net, x, preserve_rng_state=False).sum(), x)

    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        slope(checkpoint)
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), safecheckpoint.report() as report:
        captured = slope(checkpoint)
    x.detach().normal_()
    graph.replay()
    assert bits(captured) == bits(slope(plain)) and "Sequential" in str(report)


@cuda
def test_cuda_synchronises_once_a_backward():
    net, h = cuda_model(), leaf(device="cuda")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            for _ in range(5):
                h = checkpoint(net, h)
            h.sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(w.message) for w in caught) == 1


@cuda
def test_cuda_error_surfaces_before_backward_returns():
    out = checkpoint(lambda t: (t + is_recomputing()).sin(), leaf(device="cuda"))
    with pytest.raises(CheckpointError):
        out.sum().backward()


@cuda
def test_cuda_stream_crosses_to_the_guards_threads(patched):
    side, seen = torch.cuda.Stream(), []

    def again(gradient, left=150):
        seen.append(torch.cuda.current_stream() == side)
        if left:
            with torch.enable_grad():
                y = leaf(1, device="cuda") * 2
            y.register_hook(lambda g: again(g, left - 1))
            y.backward()

    with torch.cuda.stream(side):
        again(None)
    assert len(seen) == 151 and all(seen)
