"""`run --observe` and `plan`."""

import os
import signal

import pytest
from explain.answers import HOSTILE_NAME, HOSTILE_SHOWN, TORCH, explain, python, suggested, words
from harness import MiB

DRIVER = """
import os, signal, subprocess, sys
from rayquota.doctor.driver import Driver
cu, GiB = Driver(), 2**30
"""
OWN_QUOTA = ("rayquota", "run", "--gpu-memory", "4GiB", "--name", "own", "--")


def observe(node, *command, name="observed"):
    done = node.cli("run", "--observe", "--name", name, "--", *command)
    return done.returncode, words(done.stderr)


def assert_runs_unrefused(node, size, *command):
    done = node.cli("run", "--gpu-memory", size, "--name", "limited", "--", *command)
    assert done.returncode == 0, done.stderr
    assert "Nothing was refused." in explain(node, "limited")


@pytest.mark.parametrize(
    "allocator", ["backend:native", "expandable_segments:True", "backend:cudaMallocAsync"]
)
def test_the_suggested_quota_runs_torch_with_no_refusal(simulate, allocator):
    node = simulate(context_cost=700 * MiB)
    node.environ["PYTORCH_CUDA_ALLOC_CONF"] = allocator
    program = python(TORCH + "held = take(1), take(0.5, 1)\nfor gib in (0.3, 1.1, 2): take(gib)")
    status, report = observe(node, *program)
    assert status == 0
    assert "GPU 1 1." in report
    assert float(suggested(report).removesuffix("GiB")) <= 5.5
    assert_runs_unrefused(node, suggested(report), *program)


def test_the_suggested_quota_covers_processes_whose_peaks_may_meet(simulate):
    node = simulate(context_cost=300 * MiB)
    program = python(
        DRIVER
        + """
child = os.fork()
cu.use()
if not child:
    release = cu.plain(3 * GiB)
    if sys.argv[1] == "in turn":
        release()
    os.kill(os.getpid(), signal.SIGSTOP)
os.waitpid(child, os.WUNTRACED)
try:
    cu.plain(3 * GiB)
finally:
    os.kill(child, signal.SIGKILL)
"""
    )
    _, report = observe(node, *program, "in turn")
    assert "GPU 0 3.59 GiB" in report
    assert "Together they could reach 6.59 GiB" in report
    assert_runs_unrefused(node, suggested(report), *program, "together")


def test_processes_that_follow_each_other_do_not_add_up(simulate):
    step = python(DRIVER + "cu.use(); cu.plain(3 * GiB)")
    _, report = observe(simulate(), "sh", "-c", '"$@"; ("$@"; :); "$@"', "sh", *step)
    assert suggested(report) == "3.25GiB"


def test_the_suggestion_never_exceeds_the_card(simulate):
    node, program = simulate("1x10000MiB"), python(DRIVER + "cu.use(); cu.plain(9900 << 20)")
    _, report = observe(node, *program)
    assert suggested(report) == "10000MiB"
    assert_runs_unrefused(node, "10000MiB", *program)


def test_no_quota_is_suggested_for_a_run_that_the_card_cut_short(simulate):
    status, report = observe(simulate(), *python(DRIVER + "cu.use(); cu.plain(20 * GiB)"))
    assert status == 1
    assert "Short by 4 GiB" in report
    assert "No quota is suggested" in report


def test_a_command_that_uses_no_card(simulate):
    assert observe(simulate(), "sh", "-c", "exit 0", name=HOSTILE_NAME) == (
        0,
        f'rayquota: observed "{HOSTILE_SHOWN}" It used no GPU memory.',
    )


def test_observe_does_not_vouch_for_what_it_never_saw(simulate):
    node, take = simulate(), DRIVER + "cu.use(); cu.plain(GiB)\n"
    status, report = observe(node, *python(take + "sys.exit(3)"))
    assert status == 3
    assert report.startswith('rayquota: observed "observed", only up to where it exited with')
    assert "Ask for at least --gpu-memory 1.25GiB" in report

    holder = python(DRIVER + "print(os.getpid(), flush=True); signal.pause()")
    done = node.cli("run", "--observe", "sh", "-c", '("$@" 2>&1 &) | head -1', "sh", *holder)
    os.kill(int(done.stdout), signal.SIGKILL)
    assert f"It may yet need more. Still running: pid {int(done.stdout)}." in done.stderr

    _, report = observe(node, *OWN_QUOTA, *python(take))
    assert report.endswith('quota of its own is left out. These began meanwhile: "own".')


def test_plan_counts_the_quotas_that_the_command_sets_itself(simulate):
    program = python(DRIVER + "cu.use(1); cu.plain(int(sys.argv[1]) * GiB)")
    plan = ("plan", "--gpus", "2x8GiB", "--", *OWN_QUOTA, *program)
    fitting, failing = (simulate().cli(*plan, gib) for gib in (3, 6))
    assert (fitting.returncode, failing.returncode) == (0, 1)
    assert "it fits on 2x8GiB, up to its end." in fitting.stderr
    assert '"own" GPU 1 3.29 GiB 3 GiB 8 GiB' in words(fitting.stderr)
    assert "does not fit on 2x8GiB, with the quotas that it sets itself" in words(failing.stderr)
    assert 'Quota "own" (ended) on GPU 1' in failing.stderr


def test_plan_ends_a_server_and_reports_how_far_it_got(simulate):
    server = "cu.use(1); cu.plain(5 * GiB); print(os.getpid(), flush=True); signal.pause()"
    done = simulate().cli("plan", "--gpus", "2x8GiB", "--timeout", "8s", *python(DRIVER + server))
    assert done.returncode == 0
    assert "it fits on 2x8GiB, as far as it got in 8 s." in done.stderr
    assert "GPU 1 5.29 GiB 5 GiB 8 GiB" in words(done.stderr)
    assert "estimate" in done.stderr
    assert not os.path.exists(f"/proc/{int(done.stdout)}")


def test_plan_does_not_vouch_for_what_a_crashed_program_never_reached(simulate):
    done = simulate().cli("plan", *python(DRIVER + "cu.use(); cu.plain(GiB); sys.exit(7)"))
    assert done.returncode == 7
    assert "only up to where it exited with status 7" in words(done.stderr)
    assert "It is a lower bound" in words(done.stderr)


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["--timeout", "soon", "true"], 2, "write 90s, 5m or 1h"),
        (["--timeout", "0", "true"], 2, "write 90s, 5m or 1h"),
        (["--gpus", "48G", "true"], 1, "could be read two ways"),
        (["no-such-program"], 127, "cannot run 'no-such-program'"),
        (["--timeout", "1.5 min", "true"], 0, "no estimate: it touched no card"),
    ],
)
def test_plan_with_nothing_to_measure(simulate, arguments, status, said):
    done = simulate().cli("plan", *arguments)
    assert done.returncode == status
    assert said in done.stderr
