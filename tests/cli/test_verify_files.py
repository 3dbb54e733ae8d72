"""safecheckpoint verify leaves the user's files as they were. Most programs here need no torch."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
import torch
from helpers import ROOT, python

VERIFY = ("-m", "safecheckpoint", "verify")
PRELUDE = """
import multiprocessing, os, shutil, subprocess, sys, tempfile, time
from pathlib import Path
assert Path("best.pt").read_text() == "best.pt"
"""
CHANGES = {
    "writes": """
        open("best.pt", "w").write("new")
        print("more", file=open("log", "a"))
        open(b"last.pt", "r+").write("x")
        os.truncate("runs/1/a b", 1)
        os.write(os.open("../outside", os.O_WRONLY), b"x")
        os.makedirs("new/deep")
        Path("new/deep/\\n\\udcff").write_text("x")
        tempfile.mkstemp(dir="runs")
        open(os.devnull, "w").write("x")
    """,
    "times and permissions": """
        Path("log").touch()
        Path("best.pt").write_text("new")
        os.chmod("best.pt", 0o400)
        os.chmod("runs", 0o700)
    """,
    "renames": """
        os.rename("best.pt", "swap")
        os.rename("last.pt", "best.pt")
        os.rename("swap", "last.pt")
        print("more", file=open("last.pt", "a"))
        Path("tmp").write_text("new")
        os.replace("tmp", "log")
        shutil.move("runs/", "old")
        Path("old/1/a b").write_text("new")
        Path("runs").write_text("now a file")
    """,
    "removals": """
        shutil.rmtree("runs")
        os.remove("best.pt")
        os.mkdir("best.pt")
        os.chdir("..")
        os.remove("outside")
        shutil.rmtree("work", ignore_errors=True)
    """,
    "links": """
        Path("latest").write_text("through the link")
        os.remove("latest")
        os.symlink("best.pt", "latest")
        Path("twin").write_text("one name")
        Path("log").write_text("the other name")
        os.link("best.pt", "third")
        Path("third").write_text("new")
    """,
    "a link in place of a folder": """
        os.mkdir("new")
        Path("new/a b").touch()
        shutil.rmtree("new")
        os.symlink("runs/1", "new")
    """,
    "a native file in a new folder": """
        os.mkdir("tmp")
        os.system("echo weights > tmp/model")
        os.rename("tmp", "saved")
    """,
    "processes that race": """
        def write(index):
            for name in ("best.pt", "last.pt", "log", "new"):
                Path(name).write_text(str(index))
        multiprocessing.get_context("fork").Pool(4).map(write, range(8))
        child = [sys.executable, "-c", "open('a b', 'w')"]
        subprocess.run(child, cwd="runs/1", start_new_session=True, check=True)
    """,
}


@pytest.fixture
def work(tmp_path):
    """The folder of a program that has run before."""
    work = tmp_path / "work"
    (work / "runs/1/empty").mkdir(parents=True)
    for name in ("best.pt", "last.pt", "log", "runs/1/a b", "../outside"):
        (work / name).write_text(name)
    (work / "latest").symlink_to("last.pt")
    (work / "twin").hardlink_to(work / "log")
    return work


def state(folder):
    def describe(path):
        if path.is_symlink():
            return os.readlink(path)
        status = path.stat()
        return status.st_mode, path.is_file() and (path.read_bytes(), status.st_mtime_ns)

    return {path: describe(path) for path in folder.rglob("*")}


def verify(work, code, *options, env=None):
    program = PRELUDE + textwrap.dedent(code)
    return python(*VERIFY, *options, "-c", program, cwd=work, env=env, check=False)


@contextlib.contextmanager
def running(work, temporary):
    """A verify whose program has changed files, and would save again after a Ctrl-C."""
    program = """
Path("best.pt").write_text("new")
Path("pid.new").write_text(str(os.getpid()))
try:
    os.rename("pid.new", "pid")
    time.sleep(60)
finally:
    Path("last.pt").write_text("new")
"""
    command = [sys.executable, *VERIFY, "-c", PRELUDE + program]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "TMPDIR": str(temporary)}
    with subprocess.Popen(command, cwd=work, env=environment) as process:
        try:
            while not (work / "pid").exists() and process.poll() is None:
                time.sleep(0.02)
            yield process
        finally:
            process.terminate()
            process.wait(60)


@pytest.mark.parametrize("name", CHANGES)
def test_every_change_is_undone(name, work):
    before = state(work.parent)
    done = verify(work, CHANGES[name])
    # Both runs came to their end, so the second found the files that the first did.
    assert "no checkpointed call" in done.stdout, done.stdout + done.stderr
    assert state(work.parent) == before and "Warning" not in done.stderr
    assert "puts back the files" in done.stderr.splitlines()[0]


@pytest.mark.parametrize("ending", ["raise KeyError", "os.kill(os.getpid(), 9)"])
def test_after_a_failure(ending, work):
    before = state(work)
    assert verify(work, f"open('best.pt', 'w'); {ending}").returncode == 2
    assert state(work) == before


def test_after_ctrl_c_and_beside_a_second_verify(work, tmp_path):
    before = state(work)
    with running(work, tmp_path) as process:
        assert "another verify is running" in verify(work, "").stderr
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert state(work) == before


def test_after_a_kill_the_originals_are_named_and_newer_results_stay(work, tmp_path):
    with running(work, tmp_path) as process:
        process.kill()
        os.kill(int((work / "pid").read_text()), signal.SIGKILL)
    (work / "best.pt").write_text("a week of training")
    (copy,) = re.findall(r"best.pt' is kept as '(.*)'", verify(work, "").stderr)
    assert Path(copy).read_text() == "best.pt"
    assert (work / "best.pt").read_text() == "a week of training"


def test_an_original_that_cannot_be_put_back_is_kept(work):
    done = verify(work, "os.remove('best.pt'); os.system('mkdir best.pt; touch best.pt/x')")
    (copy,) = re.findall(r"best.pt' is kept as '(.*)'", done.stderr)
    assert done.returncode == 2 and Path(copy).read_text() == "best.pt"


def test_a_file_that_cannot_be_copied_is_not_written(work):
    program = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        open("last.pt", "w")
    """
    (work / "last.pt").write_text("x" * 5000)
    before = state(work)
    assert "File too large" in verify(work, program).stdout
    assert state(work) == before


def test_caches_stay_and_native_changes_are_named(work, tmp_path):
    program = """
        os.makedirs("hf/hub", exist_ok=True)
        Path("hf/hub/model").write_text("download")
        Path("mine").touch()
        Path("target").touch()
        os.system("echo more >> 'runs/1/a b'; mv last.pt target")
    """
    environment = {"HF_HOME": str(work / "hf"), "XDG_CACHE_HOME": str(tmp_path)}
    done = verify(work, program, "--json", "../verdict.json", env=environment)
    (warning,) = json.loads((tmp_path / "verdict.json").read_text())["warnings"]
    assert warning.endswith(": 'last.pt', 'runs/1/a b', 'target'.") and warning in done.stderr
    assert (work / "hf/hub/model").exists() and not (work / "mine").exists()
    assert (work / "target").read_text() == "last.pt"


def test_a_new_checkpoint_gets_the_inode_of_a_file_that_native_code_has_replaced(work):
    program = """
        for n in range(10):
            os.system(f"echo new > trace.tmp; mv trace.tmp trace{n}")
            Path("shard.tmp").write_text("half trained")
            os.replace("shard.tmp", f"shard{n}")
    """
    for n in range(10):
        (work / f"trace{n}").write_text("old")
        (work / f"shard{n}").write_text("mine")
    before = state(work)
    verify(work, program)
    after = state(work)
    assert after.keys() == before.keys()
    assert all(after[path] == before[path] for path in before if "trace" not in path.name)


def test_a_file_that_native_code_has_moved_over_another_is_set_aside(work):
    done = verify(work, 'Path("best.pt").write_text("new"); os.system("mv last.pt best.pt")')
    (moved,) = work.glob("set-aside-*/best.pt")
    assert (moved.read_text(), (work / "best.pt").read_text()) == ("last.pt", "best.pt")
    assert moved.parent.name in done.stderr


@pytest.mark.slow
def test_a_script_that_resumes_and_saves_with_torch_gets_a_verdict(work):
    program = """
        import torch
        from torch.utils.checkpoint import checkpoint
        net = torch.nn.Linear(2, 2)
        net.load_state_dict(torch.load("last.pt"))
        if hasattr(torch.jit, "save"):
            torch.jit.save(torch.jit.script(net), "log")
        with torch.profiler.profile() as profile:
            net(torch.ones(2))
        profile.export_chrome_trace("runs/1/a b")
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        while True:
            checkpoint(net, torch.ones(2), use_reentrant=False).sum().backward()
            optimizer.step()
            for path in ("best.pt", Path("last.pt"), "new.pt"):
                torch.save(net.state_dict(), path)
    """
    torch.save(torch.nn.Linear(2, 2).state_dict(), work / "last.pt")
    before = state(work)
    done = verify(work, program)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stdout + done.stderr
    assert state(work) == before
