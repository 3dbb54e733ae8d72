"""Try safecheckpoint on this machine's GPU, or on the CPU if it has none.

Each part runs in a process of its own, so one that fails or hangs does not stop the others.
The exit status is 1 if any did. The results go to one file, which grows as the parts end.
"""

import argparse
import contextlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SECONDS = 570  # for one part

_PYTEST = "-m pytest -q -rfEs --tb=short -p no:cacheprovider"
_TESTS = "tests/call/test_accelerator.py tests/saved/test_recipes.py tests/base/test_scope.py"
_TABLES = "-m benchmarks --offline --no-partitioner"
# The interpreter's arguments for each part: in full, and in the short form.
PARTS = {
    "tests": (
        f"{_PYTEST} -m '' {_TESTS} tests/package/test_repro.py",
        f"{_PYTEST} tests/call/test_accelerator.py",
    ),
    "llama": ("-m benchmarks.training llama", "-m benchmarks.training llama --steps 20"),
    "experts": ("-m benchmarks.training experts", "-m benchmarks.training experts --steps 20"),
    "fit": ("-m benchmarks.fit_flag", "-m benchmarks.fit_flag --length 48 --steps 2"),
    "benchmarks": (
        f"{_TABLES} --only steps --only reach --only budget --rounds 3",
        f"{_TABLES} --only budget --stack Llama --layers 2 --width 64 --rounds 1",
    ),
}
DESCRIBE = """
import platform, torch, safecheckpoint
print("safecheckpoint", safecheckpoint.__version__)
print("torch", torch.__version__)
print("Python", platform.python_version(), "on", platform.platform())
if torch.cuda.is_available():
    gpu = torch.cuda.get_device_properties(0)
    print(f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, capability {gpu.major}.{gpu.minor}")
    print("CUDA", torch.version.cuda, "and cuDNN", torch.backends.cudnn.version())
else:
    print("torch sees no CUDA device. Everything ran on the CPU, and says nothing about a GPU.")
"""


def run(arguments, seconds):
    """Run the interpreter in the checkout. Returns the verdict and all that it printed."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    settings = {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments],
            cwd=ROOT,
            env={**os.environ, **settings},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            status = process.wait(seconds)
            verdict = f"FAILED with status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            verdict = f"FAILED to end within {seconds} s"
        finally:
            if process.poll() is None:  # Its own children must let go of the GPU too.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        output.seek(0)
        # torch's profiler logs each start and stop, which would cut the tables apart.
        lines = (line for line in output if not line.startswith("USDT:"))
        return verdict, "".join(lines).rstrip()


def main(argv=None):
    parser = argparse.ArgumentParser(prog=".ci/accelerator", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; or all")
    parser.add_argument("--short", action="store_true", help="a sample that takes about a minute")
    parser.add_argument(
        "--results", type=Path, default="accelerator-results.md", help="default: %(default)s"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace that file if it exists")
    options = parser.parse_args(argv)
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}. Choose from {', '.join(PARTS)}.")
    try:
        results = options.results.open("w" if options.overwrite else "x", encoding="utf-8")
    except FileExistsError:
        parser.error(f"{options.results} exists. Name another with --results, or add --overwrite.")
    except OSError as error:
        parser.error(f"cannot write the results: {error}")

    jobs = {"machine": ["-c", DESCRIBE]}
    jobs |= {name: shlex.split(PARTS[name][options.short]) for name in options.parts or PARTS}
    failed = []
    with results:
        print("# safecheckpoint's accelerator run" + ", short" * options.short, file=results)
        for name, arguments in jobs.items():
            print(f"{name}: ", end="", flush=True)
            started = time.monotonic()
            verdict, output = run(arguments, SECONDS)
            outcome = f"{verdict} ({time.monotonic() - started:.0f} s)"
            print(f"\n## {name}: {outcome}\n\n````\n{output}\n````", file=results, flush=True)
            print(outcome, flush=True)
            if verdict != "passed":
                failed.append(name)
            if verdict != "passed" or name == "machine":
                print(*output.splitlines()[-20:], sep="\n", flush=True)
        summary = f"Failed: {', '.join(failed)}." if failed else "Every part that ran has passed."
        print(f"\n{summary}", file=results)
    print(f"{summary} The results are in {options.results}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
