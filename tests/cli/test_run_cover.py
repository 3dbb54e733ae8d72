"""safecheckpoint run --cover, and verify on a library's own Function."""

import pytest
from helpers import python

RUN = ("-m", "safecheckpoint", "run")
STEP = """
    import sys, torch, own_checkpoints
    norm = torch.nn.BatchNorm1d(2)
    cls = own_checkpoints.named(sys.argv[1], "kit.memory")
    cls.apply(norm, torch.randn(8, 2, requires_grad=True)).sin().sum().backward()
    print(int(norm.num_batches_tracked))
"""
LAUNCHER = """
    import subprocess, sys, torch
    subprocess.run([sys.executable, *sys.argv[1:]], check=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("name", "in_child"), [("Twice", False), ("kit.memory.Twice", True)])
def test_names_reach_children_and_a_wrong_one_is_reported_once(name, in_child, write):
    launcher = [write("launch.py", LAUNCHER)] if in_child else []
    done = python(*RUN, "--cover", name, "--cover=wice", *launcher, write("step.py", STEP), "Twice")
    assert done.stdout == "1\n"
    assert done.stderr.count("matched nothing") == 1 and "--cover wice matched" in done.stderr


def test_a_name_that_no_class_can_have():
    done = python(*RUN, "--cover", "my-kit:Twice", "x.py", check=False)
    assert done.returncode == 2 and "is not the name of a class" in done.stderr


@pytest.mark.slow
def test_verify_finds_the_librarys_fault(write, tmp_path):
    command = ("-m", "safecheckpoint", "verify", write("step.py", STEP), "OwnCheckpoint")
    done = python(*command, cwd=tmp_path, check=False, timeout=300)
    assert done.returncode == 1 and "via OwnCheckpoint" in done.stdout, done.stdout
