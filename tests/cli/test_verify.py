"""safecheckpoint verify on whole programs: it judges them, stops them, and cleans up."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from helpers import ROOT, free_port, python

VERIFY = ("-m", "safecheckpoint", "verify")
MODEL = """
    import os, random, sys, numpy, torch
    from torch import nn
    from torch.utils.checkpoint import checkpoint

    class Net(nn.Module):
        def __init__(self, norm):
            super().__init__()
            self.block = nn.Sequential(nn.Linear(8, 8), norm(8), nn.Dropout())
            self.head = nn.Linear(8, 1)

        def forward(self, x):
            return self.head(checkpoint(self.block, x, use_reentrant=False)).square().mean()

    def batch():
        return torch.randn(6, 8) * random.random() + numpy.random.default_rng().random()

    def log(text):  # verify leaves a cache alone, so this outlasts the runs.
        os.makedirs("__pycache__", exist_ok=True)
        with open("__pycache__/log", "a") as file:
            print(text, file=file)
"""


@pytest.fixture
def temporary():
    """The folder for the command's temporary files. Its path is short, as a socket's must be."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)
        assert not os.listdir(folder)


@pytest.fixture
def verify(tmp_path, temporary):
    def verify(*arguments):
        options = {"cwd": tmp_path, "env": {"TMPDIR": str(temporary)}, "timeout": 600}
        done = python(*VERIFY, "--json", "verdict.json", *arguments, check=False, **options)
        data = json.loads((tmp_path / "verdict.json").read_text())
        assert data["exit_code"] == done.returncode and data["summary"] in done.stdout
        assert "run 1, checkpointing off" in done.stderr
        return data, done.stdout

    return verify


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.slow
def test_an_endless_unseeded_program_with_no_optimizer(write, verify, tmp_path):
    script = write(
        "train.py",
        MODEL,
        """
        import tempfile
        net, scratch = Net(nn.LayerNorm), tempfile.TemporaryDirectory()
        while True:
            try:
                log("step")
                net(batch()).backward()
            except BaseException:
                log("caught")
        """,
    )
    data, _ = verify("--steps", "2", script)
    assert data["verdict"] == "same" and data["version"] == 1
    assert (tmp_path / "__pycache__/log").read_text().split() == ["step"] * 6


@pytest.mark.slow
def test_the_example(verify):
    data, text = verify(ROOT / "examples" / "convnet.py")
    assert data["exit_code"] == 1 and "block.1.running_mean differs by 90%" in text
    assert "convnet.py:20" in text and "safecheckpoint run" in data["advice"]


@pytest.mark.slow
def test_accumulation_with_workers_and_a_fault_that_starts_late(write, verify, tmp_path):
    script = write(
        "train.py",
        MODEL,
        """
        import safecheckpoint
        safecheckpoint.patch()
        net = Net(nn.BatchNorm1d)
        optimizer = torch.optim.Adam(net.parameters())
        data = torch.utils.data.DataLoader(torch.randn(999, 8), 6, shuffle=True, num_workers=1)
        for index, x in enumerate(data, 1):
            log(index)
            net.train(index > 4)(x).backward()
            if index % 4 == 0:
                optimizer.step()
                optimizer.zero_grad()
        """,
    )
    data, _ = verify("--steps=2", script)
    assert data["exit_code"] == 1 and data["differences"][0]["moment"] == "step 2"
    assert (tmp_path / "__pycache__/log").read_text().split() == list("12345678") * 5


@pytest.mark.slow
def test_ranks_are_compared_one_by_one(write, verify, tmp_path):
    script = write(
        "train.py",
        MODEL,
        """
        torch.distributed.init_process_group("gloo")
        log(os.getpid())
        net = Net(nn.BatchNorm1d).train(torch.distributed.get_rank() == 1)
        net = nn.parallel.DistributedDataParallel(net, broadcast_buffers=False)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        while True:
            net(batch()).backward()
            optimizer.step()
        """,
    )
    launcher = ("torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1")
    data, _ = verify(*launcher, f"--master-port={free_port()}", script)
    assert data["exit_code"] == 1
    assert {each["process"] for each in data["differences"]} == {"rank 1"}
    assert not any(map(is_running, (tmp_path / "__pycache__/log").read_text().split()))


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("raise KeyError('mine')", "KeyError: 'mine'"),
        ("import os; os.kill(os.getpid(), 9)", "smaller batch"),
        ("print('no torch here')", "no checkpointed call"),
        ("pass", "--steps 30"),
    ],
)
def test_no_verdict_has_a_reason(code, reason, verify):
    data, text = verify("-c", code)
    assert data["exit_code"] == 2 and reason in text


@pytest.mark.slow
def test_a_program_that_seeds_itself_from_the_system(write, verify):
    steps = "torch.seed()\nnet = Net(nn.LayerNorm)\nnet(batch()).backward()"
    data, _ = verify(write("train.py", MODEL, steps))
    assert data["exit_code"] == 2 and "differs from itself" in data["summary"]


@pytest.mark.skipif(sys.platform != "linux", reason="it looks for processes in /proc")
@pytest.mark.parametrize("interrupt", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_ends_a_worker_in_a_session_of_its_own(interrupt, write, tmp_path, temporary):
    worker = write(
        "worker.py",
        """
        import os, time
        with open("pid.new", "w") as file:
            print(os.getpid(), file=file)
        os.rename("pid.new", "pid")
        time.sleep(120)
        """,
    )
    launcher = "import subprocess, sys; subprocess.run(sys.argv[1:], start_new_session=True)"
    command = [sys.executable, *VERIFY, "-c", launcher, sys.executable, worker]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "TMPDIR": str(temporary)}
    with subprocess.Popen(
        command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE
    ) as running:
        while not (tmp_path / "pid").exists() and running.poll() is None:
            time.sleep(0.02)
        pid = int((tmp_path / "pid").read_text())
        running.send_signal(interrupt)
        _, said = running.communicate(timeout=60)
    assert running.returncode == 130 and b"Traceback" not in said
    assert not is_running(pid) and not (tmp_path / "pid").exists()


@pytest.mark.slow
def test_no_verdict_if_the_model_is_gone_before_the_backward(write, verify):
    """With nothing to compare, nothing differed, and that passed for agreement."""
    data, _ = verify(write("train.py", MODEL, "Net(nn.LayerNorm)(batch()).backward()"))
    assert data["exit_code"] == 2 and "no gradient" in data["summary"]


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "exit_code"), [(1, 1), (2, 2)])
def test_processes_that_train_at_once_need_ranks(workers, exit_code, write, verify):
    """They were matched by their order of arrival, so the verdict was a matter of chance."""
    sweep = f"""
        import multiprocessing, time

        def train(seed):
            torch.manual_seed(seed)
            net = Net(nn.BatchNorm1d)
            time.sleep(seed)
            while True:
                net(batch()).backward()

        multiprocessing.get_context("fork").Pool({workers}).map(train, range({workers}), 1)
    """
    data, _ = verify(write("train.py", MODEL, sweep))
    assert data["exit_code"] == exit_code and ("no ranks" in data["summary"]) == (workers > 1)
