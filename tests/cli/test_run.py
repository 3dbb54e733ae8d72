"""python -m safecheckpoint run behaves as python does, and reaches child processes."""

import os
import textwrap

import pytest
from helpers import ROOT, free_port, python

RUN = ("-m", "safecheckpoint", "run")
FACTS = """
    import sys
    main = sys.modules["__main__"]
    print(sys.argv, sys.path, __name__, __file__, __package__, main.__dict__ is globals())
    print(sys.flags, "torch" in sys.modules)
    if "fail" in sys.argv:
        raise KeyError("mine")
    sys.exit(3)
"""
STEP = """
    import torch
    from torch.utils.checkpoint import checkpoint

    def updates():
        norm = torch.nn.BatchNorm1d(2)
        checkpoint(norm, torch.randn(64, 2), use_reentrant=False).sum().backward()
        return int(norm.num_batches_tracked)
"""


@pytest.fixture
def write(tmp_path):
    def write(name, *parts):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text("".join(map(textwrap.dedent, parts)))
        return path

    return write


@pytest.mark.parametrize(
    ("flags", "command"),
    [
        ((), ("my tools/facts.py", "a b", "--report", "-m", "$(x); --budget")),
        ((), ("my tools/facts.py", "fail")),
        (("-u", "-O", "-W", "error"), ("my tools/facts.py",)),
        ((), ("-m", "package.facts", "-h")),
        ((), ("-m", "package.facts", "fail")),
        ((), ("-mpackage.facts",)),
        ((), ("missing.py",)),
        ((), ("-m", "missing")),
    ],
)
def test_it_behaves_as_python(flags, command, write, tmp_path):
    write("my tools/facts.py", FACTS)
    write("package/facts.py", FACTS)
    expected = python(*flags, *command, cwd=tmp_path, check=False)
    got = python(*flags, *RUN, *command, cwd=tmp_path, check=False)
    assert expected.returncode != 0
    assert (got.returncode, got.stdout, got.stderr) == (
        expected.returncode,
        expected.stdout,
        expected.stderr,
    )


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (RUN, "name a script"),
        ((*RUN, "-m"), "name a script"),
        ((*RUN, "--budget", "lots", "x.py"), "'lots' is not a memory size"),
        ((*RUN, "--repot", "x.py"), "unrecognized arguments: --repot"),
        (("-m", "safecheckpoint", "x.py"), "invalid choice"),
        (("-E", *RUN, "x.py"), "would switch the patch off"),
    ],
)
def test_bad_command_lines(command, message):
    done = python(*command, cwd=ROOT, check=False)
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr


def test_it_patches_from_a_checkout_and_when_the_script_imports_us_first(write):
    script = write("step.py", "import safecheckpoint\n", STEP, "print(updates())")
    assert python(*RUN, script, cwd=ROOT, env={"PYTHONPATH": ""}).stdout == "1\n"
    assert python(script).stdout == "2\n"


@pytest.mark.parametrize(("options", "recomputed"), [((), "1"), (("--budget", "1 MB"), "0")])
def test_report_and_budget(options, recomputed, write):
    done = python(*RUN, "--report", *options, write("step.py", STEP, "updates()"))
    row = done.stderr.splitlines()[-1].split()
    assert row[:5] == ["BatchNorm1d", "at", "step.py:7", "1", recomputed]


def test_the_environments_own_sitecustomize_still_runs(write):
    site = write("site/sitecustomize.py", "print('customised')").parent
    done = python(*RUN, write("empty.py"), env={"PYTHONPATH": f"{site}{os.pathsep}{ROOT}"})
    assert done.stdout.split() == ["customised"] * 2  # the launcher, then the program


def test_children_are_patched_and_pay_only_if_they_import_torch(write):
    script = write(
        "parent.py",
        STEP,
        """
        import subprocess, sys

        def child(rank):
            print(updates(), flush=True)

        if __name__ == "__main__":
            torch.multiprocessing.spawn(child, nprocs=2)
            code = "import sys; print({'torch', 'safecheckpoint'} & set(sys.modules))"
            subprocess.run([sys.executable, "-c", code], check=True)
        """,
    )
    assert python(*RUN, script).stdout.split() == ["1", "1", "set()"]


def test_torchrun(write):
    script = write("step.py", STEP, "print(f'updates={updates()};')")
    launcher = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1")
    done = python(*RUN, "--report", *launcher, f"--master-port={free_port()}", script)
    assert done.stdout.count("updates=1;") == 2 and "safecheckpoint, rank 1" in done.stderr
