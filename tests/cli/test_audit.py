"""``run --audit``: the program's own results, and what its checkpoint did wrong."""

import json

import pytest
from helpers import ROOT, free_port, python

PROGRAMS = ROOT / "tests" / "audited_programs.py"
START = """
    import sys, torch
    from torch.utils.checkpoint import checkpoint
    torch.manual_seed(0)
    block = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Tanh())
    def step(block=block, ckpt=checkpoint):
        ckpt(block, torch.randn(8, 4), use_reentrant=False).square().sum().backward()
"""


def audit(*arguments, **options):
    return python("-m", "safecheckpoint", "run", "--audit", *arguments, **options)


@pytest.fixture(scope="module")
def audited(tmp_path_factory):
    path = tmp_path_factory.mktemp("audit") / "report.json"
    return audit("--report-json", path, PROGRAMS), json.loads(path.read_text())["audit"]


def found(audited, name, kind):
    findings = audited[1]["findings"]
    return {f["what"] for f in findings if (f["name"], f["kind"]) == (name, kind)}


def test_the_results_are_those_of_the_unpatched_run(audited):
    unpatched = python(PROGRAMS).stdout
    assert "Traceback" not in audited[0].stderr
    assert audited[0].stdout == unpatched and len(unpatched.splitlines()) == 19


@pytest.mark.parametrize("name", ["Router", "ReentrantRouter", "Composed"])
def test_state_that_is_updated_twice_is_named(audited, name):
    attributes = ("seen", "load", "history", "stats['rows']")
    assert found(audited, name, "updated_twice") == {f"{name}.{each}" for each in attributes}
    assert not found(audited, name, "other_values")


def test_buffers_are_named_and_are_no_other_values(audited):
    buffers = ("running_mean", "running_var", "num_batches_tracked")
    assert found(audited, "Normed", "updated_twice") == {f"BatchNorm1d.{b}" for b in buffers}
    assert not found(audited, "Normed", "other_values")


def test_it_says_from_which_step(audited):
    line = "  from step 3, the recompute updated this a second time: Late.count\n"
    assert line in audited[0].stderr


@pytest.mark.parametrize("name", ["Noisy", "Dropping", "Dropping via BareCheckpoint"])
def test_other_values_are_found(audited, name):
    assert found(audited, name, "other_values")


def test_lost_gradients_are_found_and_a_stored_loss_is_noted(audited):
    assert found(audited, "Frozen", "lost_gradient") == {"Linear.weight"}
    stored, hooked, returned = audited[1]["notes"]
    assert "sets Balanced.loss without a graph" in stored
    assert "a forward hook of Linear" in hooked and "returns output 1 without a graph" in returned


def test_state_below_an_attribute_and_behind_a_flag(audited):
    names = {"Deep.stats['load']", "Deep.window", "Deep.layers.keys", "Deep.mean"}
    assert found(audited, "Deep", "updated_twice") == names


def test_harmless_programs_have_no_finding(audited):
    harmless = {"SetAgain", "Stashing", "CountsAfterItsLastSave", "Recurrent", "Differentiating"}
    harmless.add("Cosine")
    assert not harmless & {finding["name"] for finding in audited[1]["findings"]}
    assert audited[1]["recomputes"] >= 15 * 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "status"), [("sys.exit(7)", 7), ("1 / 0", 1), ("raise KeyboardInterrupt", -2)]
)
def test_the_exit_status_is_the_programs_own(write, ending, status):
    done = audit(write("train.py", START, f"step()\n{ending}"), check=False)
    assert done.returncode == status and "BatchNorm1d.running_mean" in done.stderr


@pytest.mark.slow
def test_it_says_that_it_found_nothing_and_what_it_did_not_see(write):
    rest = """
        import safecheckpoint
        for _ in range(3):
            step(block[0::2])
        with safecheckpoint.patch():
            step()
        assert not safecheckpoint.is_patched() and block[1].num_batches_tracked == 1
        step(block[0::2])
        torch.compile(step, backend="aot_eager")(block[0::2])
    """
    text = audit(write("train.py", START, rest)).stderr
    assert "The audit found nothing in 4 recomputes." in text
    assert "not audited: safecheckpoint runs it" in text and "not audited: torch.compile" in text


@pytest.mark.slow
def test_each_rank_has_its_findings(write, tmp_path):
    rest = """
        torch.distributed.init_process_group("gloo")
        step(block if torch.distributed.get_rank() else block[0::2])
        torch.distributed.destroy_process_group()
    """
    launch = ("-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}")
    audit("--report-json", tmp_path / "out.json", *launch, write("train.py", START, rest))
    ranks = [json.loads((tmp_path / f"out.rank{n}.json").read_text())["audit"] for n in (0, 1)]
    assert [(len(rank["findings"]), rank["recomputes"]) for rank in ranks] == [(0, 1), (3, 1)]


@pytest.mark.slow
def test_a_forked_worker_with_a_new_optimizer_in_each_step_and_a_closed_log(write):
    rest = """
        def work(_rank):
            with open("log", "w") as sys.stderr:
                for number in range(1, 4):
                    step(block.train(number == 3))
                    torch.optim.SGD(block.parameters()).step()
        torch.multiprocessing.start_processes(work, start_method="fork")
    """
    program = write("train.py", START, rest)
    text = audit(program, cwd=program.parent).stderr
    assert "from step 3, the recompute updated this" in text and "saw no recompute" not in text


def test_options_for_our_engine_are_refused():
    done = audit("--budget", "1GiB", PROGRAMS, check=False)
    assert done.returncode == 2 and "Leave out the other options" in done.stderr
