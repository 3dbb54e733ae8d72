"""The accelerator paths: on CUDA where there is a GPU, and always on the second device."""

import contextlib
import warnings

import device_programs
import pytest
import torch
from helpers import assert_kept, assert_same, bits, leaf, mlp, plain, python, run_code
from torch import nn

import safecheckpoint
from safecheckpoint import CheckpointError, CheckpointWarning, checkpoint, is_recomputing

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])


@pytest.mark.skipif(torch.cuda.is_available(), reason="a process has only one accelerator")
@pytest.mark.parametrize(
    "group",
    [
        "basics",
        "second pass",
        pytest.param("llama", marks=pytest.mark.slow),
    ],
)
def test_on_the_second_device(group):
    if group == "llama":
        pytest.importorskip("transformers")
    done = python("-W", "error::UserWarning", "-m", "on_second_device", group, check=False)
    if done.returncode == 77:
        pytest.skip(done.stdout)
    assert done.returncode == 0, done.stderr[-6000:]
    assert done.stdout.split()[-1] == "passed"


@pytest.mark.slow
@on_each_device
def test_attention_as_the_first_call_of_a_process(device):
    """On recent GPUs that call reorders the backends, and the old order broke its backward."""
    run_code(f"import device_programs; device_programs.attention_first({device!r})")


@pytest.mark.slow
@on_each_device
@pytest.mark.parametrize("autocast", [False, True])
def test_a_llama_layer_in_bfloat16(device, autocast):
    pytest.importorskip("transformers")
    device_programs.llama(device, autocast)


@on_each_device
def test_an_lstm_with_dropout(device):
    """cuDNN draws those masks from a state of its own, so a recompute drew other ones."""

    def program(ckpt):
        net, x = nn.LSTM(8, 8, num_layers=2, dropout=0.5).to(device), leaf(5, 3, 8, device=device)
        ckpt(net, x)[0].square().sum().backward()
        return x.grad, net

    if device == "cuda":
        assert_kept(program, "cuDNN draws the dropout of its LSTM")
    else:
        assert_same(program)


@on_each_device
def test_offloading_hooks_around_a_region(device):
    device_programs.offloading(device)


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
        # Each stream has its own parameters: torch warns if gradients reach one from both.
        first, second = cuda_model(), cuda_model()
        x, side = leaf(device="cuda"), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(50_000_000)
            h = ckpt(first, x)
        torch.cuda.current_stream().wait_stream(side)
        ckpt(second, h).square().sum().backward()
        return x.grad, first, second

    assert_same(program)


def can_read_the_random_state_in_a_capture():
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.ones(1, device="cuda")  # An empty graph is a warning.
        try:
            torch.cuda.get_rng_state()
        except RuntimeError:
            return False
    return True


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
    warns = pytest.warns(CheckpointWarning, match="cannot have its random stream rewound")
    with (
        contextlib.nullcontext() if can_read_the_random_state_in_a_capture() else warns,
        torch.cuda.graph(graph),
        safecheckpoint.report() as report,
    ):
        captured = slope(checkpoint)
    x.detach().normal_()
    graph.replay()
    assert bits(captured) == bits(slope(plain)) and "Sequential" in str(report)


@cuda
def test_cuda_synchronises_once_a_backward():
    net, x = cuda_model(), leaf(device="cuda")

    def step():
        h = x
        for _ in range(5):
            h = checkpoint(net, h)
        h.sum().backward()

    step()  # A site that writes state, as BatchNorm does, is judged at once on its first step.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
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


@on_each_device
@pytest.mark.parametrize("autocast", [False, True])
def test_tiles(device, autocast):
    device_programs.tiles(device, autocast)


@cuda
def test_fit_with_offload():
    device_programs.fit_with_offload("cuda")


@on_each_device
@pytest.mark.parametrize("autocast", [False, True])
def test_a_deferred_head_and_the_table_of_memory(device, autocast):
    def step(has_head):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(4000, 8), mlp(), mlp(), nn.Linear(8, 4000)).to(device)
        tokens = torch.randint(4000, (256,), device=device)
        if has_head:
            safecheckpoint.apply(model, head=True)
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = nn.functional.cross_entropy(model(tokens), tokens)
        loss.backward()
        return torch.cat([each.grad.flatten() for each in model.parameters()])

    with safecheckpoint.report() as seen:
        ours, expected = step(True), step(False)
    assert (ours - expected).norm() <= (2e-2 if autocast else 1e-5) * expected.norm()
    memory = seen.to_dict()["memory"]
    assert memory["device"].startswith(device) and memory["parts"]["logits"] == 32 * 4000 * 12
