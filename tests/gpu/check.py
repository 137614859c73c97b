"""`make gpu-check`: the CUDA tests, the drill and the GPU benchmark, on this Python's own torch.

It prints a table to paste into a bug report, and exits 1 if a part fails. A speed target may be missed.
Packages that are missing go into .venv-gpu, so this Python's environment is never changed.
"""

import os
import platform
import re
import signal
import subprocess
import sys
import sysconfig
import time
import venv
from collections import defaultdict
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[2]
LOGS, EXTRAS = ROOT / "runs/gpu-check", ROOT / ".venv-gpu"
NEEDED = ["cloudpickle", "fsspec", "lightning", "numpy", "omegaconf", "psutil", "pytest", "pytest_timeout"]
NEEDED += ["pyarrow", "rich", "safetensors", "xdist", "xxhash", "yaml"]
SECONDS = {"tests": 290, "drill": 90, "speed": 190}
DESCRIBE = """
import sys, torch
if not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} sees no GPU. Run this on a node that has one.")
nccl = "none" if "fakecuda" in sys.modules else ".".join(map(str, torch.cuda.nccl.version()))
print(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}; torch {torch.__version__}", end="")
print(f", CUDA {torch.version.cuda}, NCCL {nccl}")
"""


def python_with_all_packages():
    if find_spec("torch") is None:
        sys.exit(f"{sys.executable} has no torch. Name the right one: make gpu-check PYTHON=/path/to/python")
    if all(map(find_spec, NEEDED)):
        return sys.executable
    python = EXTRAS / "bin/python"
    venv.create(EXTRAS, symlinks=True)
    site = sysconfig.get_path("purelib", "posix_prefix", {"base": EXTRAS})
    inherited = [folder for folder in sys.path[1:] if folder.endswith("-packages")]
    Path(site, "inherited.pth").write_text(
        "".join(f"import site; site.addsitedir({f!r})\n" for f in inherited)
    )
    if subprocess.run([python, "-c", f"import {', '.join(NEEDED)}"], capture_output=True).returncode:
        print(f"Installing what this Python lacks into {EXTRAS}.", file=sys.stderr)
        pip = [python, "-m", "pip", "install", "--quiet", "--editable", f"{ROOT}[gpu-check]"]
        if subprocess.run(pip).returncode:
            sys.exit("That failed. If this node has no network, run 'make gpu-check' on a login node first.")
    return python


def run(name, *command):
    """The exit code, or None if time ran out, and the output."""
    print(f"Running the {name} part; the log is {LOGS / name}.log", file=sys.stderr, flush=True)
    with open(LOGS / f"{name}.log", "w+") as log:
        process = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log, start_new_session=True)
        code = None
        try:
            with suppress(subprocess.TimeoutExpired):
                code = process.wait(SECONDS[name])
        finally:
            for number in (signal.SIGINT, signal.SIGKILL):  # The first lets pytest end its ranks, and report.
                with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, number)
                    process.wait(5)
        log.seek(0)
        return code, log.read()


def failure(name, code, output):
    last = output.strip().rpartition("\n")[2][:200].replace("|", "/")
    return "FAILED", f"no end within {SECONDS[name]} s" if code is None else f"exit {code}: {last}"


def tests(python):
    report, workers = LOGS / "tests.xml", max(2, min(4, len(os.sched_getaffinity(0)) // 3))
    report.unlink(missing_ok=True)
    options = ["-m", "cuda and not emulated", f"--numprocesses={workers}", f"--junitxml={report}"]
    code, output = run("tests", python, "-m", "pytest", "tests/gpu", *options, *sys.argv[1:])
    by_file = defaultdict(list)
    for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
        has_passed = not any(child.tag in ("failure", "error", "skipped") for child in case)
        by_file[case.get("classname", "").rpartition("test_")[2]].append((case.get("name"), has_passed))
    for file, cases in sorted(by_file.items()):
        failed = [name for name, has_passed in cases if not has_passed]
        count = f"{len(cases) - len(failed)} of {len(cases)} passed"
        yield f"Tests: {file.replace('_', ' ')}", "FAILED" if failed else "ok", "; ".join([count, *failed])
    if code != 0:
        yield "Tests", *failure("tests", code, output)


def drill(python):
    code, output = run("drill", python, "-m", "hardy", "drill", "--nproc-per-node=2", "tests/gpu/drilled.py")
    yield "hardy drill on two ranks", *(failure("drill", code, output) if code != 0 else ("ok", "identical"))


def speed(python):
    is_emulated = "fakecuda" in sys.modules
    code, output = run(
        "speed", python, "benchmarks/gpu_speed.py", f"--folder={LOGS}", *["--tiny"] * is_emulated
    )
    for name, verdict, figures in re.findall(r"(?m)^\| (.*) \| (.*) \| (.*) \|$", output):
        yield name, *(("ran", "the emulator's timings mean nothing") if is_emulated else (verdict, figures))
    if code != 0:
        yield "Benchmark", *failure("speed", code, output)


def answer(*command):
    with suppress(OSError):
        return (
            subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.partition("\n")[0]
            or "unknown"
        )
    return "unknown"


def main():
    python = python_with_all_packages()
    began = time.monotonic()
    paths = [ROOT / "src", ROOT / "tests", os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Or asking for a GPU would spoil a later fork.
    machine = subprocess.run([python, "-c", DESCRIBE], stdout=subprocess.PIPE, text=True)
    if machine.returncode:
        return 2
    LOGS.mkdir(parents=True, exist_ok=True)
    rows = [*tests(python), *drill(python), *speed(python)]
    driver = answer("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    print(f"\n{machine.stdout.strip()}; driver {driver}; Python {platform.python_version()}")
    print(f"hardy {answer('git', 'describe', '--always', '--dirty')}; {time.monotonic() - began:.0f} s\n")
    print("| Check | Result | Details |\n|---|---|---|")
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))
    return int(any(row[1] == "FAILED" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
