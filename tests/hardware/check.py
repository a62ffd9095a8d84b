"""`make gpu-check`: everything that needs a real card, with no network, in one report.

It builds rayquota into a throwaway environment on top of this Python's own packages, adding
those of the bundle if there is one. With --rehearse it runs the same steps on a simulated card.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUDGET_SECONDS = 460

ONE_CARD = "pytest -m one_card -p no:cacheprovider -q -rsf --tb=short"


def steps(on_a_card):
    """Each step's title and command, most telling first, since the time may run out."""
    return {
        "Card": f"{on_a_card} rayquota status",
        "Doctor": f"{on_a_card} rayquota doctor",
        "Open questions": "python tests/hardware/questions.py",
        "The driver's behaviour": f"{ONE_CARD} tests/driver",
        "The shim": f"{ONE_CARD} tests/shim tests/cli/test_run.py",
        "PyTorch": f"{ONE_CARD} tests/test_torch.py tests/test_generation.py",
        "Ray actors": f"{ONE_CARD} tests/cluster/test_one_card.py",
        "Other clients": f"{ONE_CARD} tests/hardware",
        "Speed": f"{on_a_card} python -m benchmarks.training",
    }


def install(folder, bundle):
    """Make the environment, and return the command that builds rayquota into it."""
    venv.create(folder)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    if bundle.exists():
        subprocess.run(["tar", "-xf", bundle, "-C", site], check=True)
    inherited = [path for path in sys.path if path.endswith("-packages")]
    (site / "inherited.pth").write_text("\n".join([str(ROOT), *inherited]))
    shutil.copy(ROOT / "rayquota/cluster/rayquota.pth", site)
    for name, module in ("rayquota", "rayquota"), ("pytest", "pytest"):
        script = folder / "bin" / name
        script.write_text(f'#!/bin/sh\nexec "{folder}/bin/python" -m {module} "$@"\n')
        script.chmod(0o755)
    options = f'-DSKBUILD_STATE=editable -DPython_EXECUTABLE="{folder}/bin/python"'
    return (
        f'cmake -S . -B "{folder}/build" -DCMAKE_BUILD_TYPE=Release {options} && '
        f'cmake --build "{folder}/build" --parallel {os.cpu_count()} > /dev/null'
    )


def run(command, environ, seconds):
    """Returns the outcome and the output. A step that overruns is ended, with its subprocesses."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            command, shell=True, cwd=ROOT, env=environ, stdout=output, stderr=output,
            start_new_session=True,
        )  # fmt: skip
        try:
            outcome = "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            outcome = "OUT OF TIME"
        output.seek(0)
        return outcome, output.read().rstrip()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bundle", type=Path, required=True)
    parser.add_argument("--report", type=Path, required=True)
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    deadline, outcomes = time.monotonic() + BUDGET_SECONDS, []

    arguments.report.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name, arguments.report.open("w") as report:
        folder = Path(name)
        environ = {
            **os.environ,
            "PATH": f"{folder}/bin:{os.environ['PATH']}",
            "RAYQUOTA_DIR": f"{folder}/ledger",
            "RAYQUOTA_TEST_REAL_GPU": "0" if arguments.rehearse else "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }
        plan = {"Build": install(folder, arguments.bundle)}
        if arguments.rehearse:
            report.write("# Rehearsal on a simulated card: it says nothing about hardware\n")
            plan |= steps("rayquota simulate --gpus 1x80GiB --")
        else:
            report.write(f"# rayquota on a real card, {time.strftime('%Y-%m-%d')}\n")
            plan |= {"Driver": "nvidia-smi && uname -a && python -V", **steps("")}

        for title, command in plan.items():
            start = time.monotonic()
            outcome, output = run(command, environ, min(max(deadline - start, 0), 180))
            outcomes.append(outcome)
            heading = f"{title}: {outcome} in {time.monotonic() - start:.0f} s"
            print(heading, *([output[-2000:]] * (outcome != "passed")), sep="\n", flush=True)
            print(f"\n## {heading}\n\n```\n{output}\n```", file=report, flush=True)
            if outcome != "passed" and title in ("Build", "Driver"):
                break
    print(f"The report is in {arguments.report}")
    sys.exit(set(outcomes) != {"passed"})


if __name__ == "__main__":
    main()
