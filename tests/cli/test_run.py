"""python -m safecheckpoint run behaves as python does, and reaches child processes."""

import json
import os
import re
import sys

import pytest
from helpers import ROOT, free_port, python

from safecheckpoint import _options
from safecheckpoint._cli import run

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


@pytest.mark.parametrize(
    ("flags", "command"),
    [
        ((), ("my tools/facts.py", "a b", "--report", "-m", "$(x); --budget")),
        ((), ("my tools/facts.py", "fail")),
        (("-u", "-O", "-W", "error"), ("my tools/facts.py",)),
        ((), ("-m", "package.facts", "-h")),
        ((), ("-m", "package.facts", "fail")),
        ((), ("-mpackage.facts",)),
        ((), ("-c", "import sys; print(sys.argv, sys.path); sys.exit(4)", "--strict")),
        ((), ("--", "my tools/facts.py")),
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
        ((*RUN, "--peak", "120%", "x.py"), "not a share of the memory"),
        ((*RUN, "--peak", "1g", "--budget", "1g", "x.py"), "not allowed with"),
        ((*RUN, "--repot", "x.py"), "unrecognized arguments: --repot"),
        ((*RUN, "--check", "strict", "x.py"), "default.*metadata.*exact.*none"),
        ((*RUN, "--on-mismatch=ignore", "x.py"), "raise.*warn"),
        ((*RUN, "--report-json", "no/such/folder.json", "x.py"), "existing folder"),
        ((*RUN, "missing.py"), r"\A[^\n]*'missing.py' is neither a script nor a command[^\n]*\n\Z"),
        (("-m", "safecheckpoint", "verify", "--steps", "0", "x.py"), "at least 1"),
        (("-m", "safecheckpoint", "verify", "missing.py"), "neither a script"),
        (("-m", "safecheckpoint", "selftest", "x.py"), "unrecognized arguments"),
        (("-m", "safecheckpoint", "x.py"), "invalid choice"),
        (("-E", *RUN, "-c", "pass"), "would switch the patch off"),
    ],
)
def test_bad_command_lines(command, message):
    done = python(*command, cwd=ROOT, check=False)
    assert (
        done.returncode == 2 and re.search(message, done.stderr) and "Traceback" not in done.stderr
    )


@pytest.mark.slow
def test_it_patches_from_a_checkout_and_when_the_script_imports_us_first(write):
    script = write("step.py", "import safecheckpoint\n", STEP, "print(updates())")
    assert python(*RUN, script, cwd=ROOT, env={"PYTHONPATH": ""}).stdout == "1\n"
    assert python(script).stdout == "2\n"


def first_row(done):
    return done.stderr.partition("call site")[2].splitlines()[1].split()


@pytest.mark.slow
@pytest.mark.parametrize(("options", "recomputed"), [((), "1"), (("--budget", "1 MB"), "0")])
def test_report_and_budget(options, recomputed, write):
    done = python(*RUN, "--report", *options, write("step.py", STEP, "updates()"))
    assert first_row(done)[:5] == ["BatchNorm1d", "at", "step.py:7", "1", recomputed]


@pytest.mark.slow
def test_a_peak_recomputes_only_the_first_step_if_all_fits(write):
    script = write("steps.py", STEP, "for _ in range(3): updates()")
    done = python(*RUN, "--report", "--peak", "99%", script)
    assert first_row(done)[3:5] == ["3", "1"] and "\npeak memory: " in done.stderr


def test_the_environments_own_sitecustomize_still_runs(write):
    site = write("site/sitecustomize.py", "print('customised')").parent
    done = python(*RUN, write("empty.py"), env={"PYTHONPATH": f"{site}{os.pathsep}{ROOT}"})
    assert done.stdout.split() == ["customised"] * 2  # the launcher, then the program


@pytest.mark.slow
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


@pytest.mark.slow
def test_torchrun_with_a_report_for_each_rank(write, tmp_path):
    """The launcher used to end the output by saying that no checkpointed call was made."""
    script = write("step.py", STEP, "print(f'updates={updates()};')")
    launcher = ("torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1")
    options = ("--report", "--report-json", tmp_path / "seen.json")
    done = python(*RUN, *options, *launcher, f"--master-port={free_port()}", script)
    assert done.stdout.count("updates=1;") == 2 and "safecheckpoint, rank 1" in done.stderr
    assert "no checkpointed call" not in done.stderr
    written = {path.name: json.loads(path.read_text()) for path in tmp_path.glob("*.json")}
    assert sorted(written) == ["seen.rank0.json", "seen.rank1.json"]
    assert [data["rows"][0]["recomputed"] for data in written.values()] == [1, 1]


def test_options_reach_the_program_and_the_report_is_written(write, tmp_path):
    script = write(
        "step.py",
        STEP,
        """
        import os
        from safecheckpoint._options import Options
        os.chdir("/")
        seen = Options()
        print(updates(), seen.determinism_check, seen.on_mismatch, seen.on_keep)
        """,
    )
    options = ("--check", "exact", "--on-mismatch", "warn", "--strict", "--report-json", "a b.json")
    done = python(*RUN, *options, script, cwd=tmp_path)
    data = json.loads((tmp_path / "a b.json").read_text())
    assert done.stdout.split() == ["1", "exact", "warn", "raise"]
    assert data["version"] == 1 and data["rows"][0]["calls"] == 1


@pytest.mark.slow
def test_the_programs_of_a_shell_script_do_not_overwrite_each_others_report(write, tmp_path):
    write("step.py", STEP, "import sys\nfor _ in range(int(sys.argv[1])): updates()")
    write("seen.json", "the report of an earlier run")
    script = f'for calls in 0 1 2 0; do "{sys.executable}" step.py $calls; done'
    python(*RUN, "--report-json", "seen.json", "sh", "-c", script, cwd=tmp_path)
    paths = sorted(tmp_path.glob("seen*.json"))
    assert [json.loads(path.read_text())["rows"][0]["calls"] for path in paths] == [1, 2]
    assert paths[0].name == "seen.json"


def test_the_levels_are_the_librarys():
    assert run.LEVELS == _options.LEVELS


@pytest.mark.parametrize("name", ["launch", "./tools/launch"])
def test_a_command_gets_its_arguments_as_they_are(name, write, tmp_path):
    (tmp_path / "launch").mkdir()  # A folder of the same name must not hide the command.
    command = write("tools/launch", f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    command.chmod(0o755)
    code = "import sys; print(sys.argv[1:], sys.meta_path)"
    path = {"PATH": f"{command.parent}{os.pathsep}{os.environ['PATH']}"}
    done = python(*RUN, name, "-c", code, "$HOME; *", cwd=tmp_path, env=path)
    assert done.stdout.startswith("['$HOME; *'] ") and "Patch" in done.stdout


@pytest.mark.parametrize("command", [(), ("run",), ("verify",), ("selftest",)])
def test_help_does_not_import_torch(command):
    done = python("-X", "importtime", "-m", "safecheckpoint", *command, "--help")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "usage: safecheckpoint" in done.stdout
    assert "argparse" in imported and "torch" not in imported


@pytest.mark.slow
def test_no_rewind_leaves_the_buffers_as_torch_does(write):
    program = """
        import torch
        from torch.utils.checkpoint import checkpoint
        norm, x = torch.nn.BatchNorm1d(2), torch.randn(8, 2, requires_grad=True)
        checkpoint(norm, x, use_reentrant=False).sin().sum().backward()
        print(int(norm.num_batches_tracked))
    """
    run = "-m", "safecheckpoint", "run"
    assert python(*run, "--no-rewind", write("step.py", program)).stdout == "2\n"
    assert python(*run, write("step.py", program)).stdout == "1\n"
