"""`rayquota run` and `rayquota simulate`."""

import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import DEADLINE, GiB, eventually

LIMITED = ("run", "--gpu-memory", "4GiB")
SUPERVISED = (*LIMITED, "--restart", "2")
both_ways = pytest.mark.parametrize("run", [LIMITED, ("run", "--observe")], ids=["exec", "parent"])

DRIVER = "from rayquota.doctor.driver import Driver; cu = Driver(); cu.use()\n"


@pytest.fixture(autouse=True)
def signals_not_ignored():
    """Under nohup, or in the background of a script, commands would inherit these as ignored."""
    numbers = signal.SIGHUP, signal.SIGINT
    before = [signal.signal(number, signal.default_int_handler) for number in numbers]
    yield
    for number, handler in zip(numbers, before, strict=True):
        signal.signal(number, handler)


def python(source):
    return sys.executable, "-c", source


@pytest.mark.one_card
def test_the_command_and_its_subprocesses_are_in_the_quota(node):
    script = DRIVER + "import rayquota, sys; print(cu.memory()[1], rayquota.usage()['name'])\n"
    script += "print({'ray', 'torch'} & set(sys.modules))"
    done = node.cli(*LIMITED, "--name", "a 'b' $c", "sh", "-c", '"$@"; true', "sh", *python(script))
    assert done.stdout == f"{4 * GiB} a 'b' $c\nset()\n", done.stderr


def test_the_innermost_quota_wins(simulate):
    inner = ("rayquota", "run", "--gpu-memory", "6GiB", *python(DRIVER + "print(cu.memory()[1])"))
    assert simulate().cli(*LIMITED, *inner).stdout == f"{6 * GiB}\n"


@both_ways
@pytest.mark.parametrize(
    ("script", "status"), [("exit 7", 7), ("kill -9 $$", -9), ("kill $$", -15)]
)
def test_the_exit_status_is_the_commands(simulate, run, script, status):
    assert simulate().cli(*run, "sh", "-c", script).returncode == status


@both_ways
def test_signal_settings_arguments_and_preloads_reach_the_command_as_they_were(simulate, run):
    node = simulate()
    node.environ["LD_PRELOAD"] = "libm.so.6"
    signals = ("grep", "-E", "Sig(Blk|Ign)", "/proc/self/status")
    ours, bare = (
        done.stdout.split()[1::2] for done in (node.cli(*run, *signals), node.run(*signals))
    )
    assert [int(mask, 16) % 2**31 for mask in ours] == [int(mask, 16) % 2**31 for mask in bare]
    done = node.cli(
        *run, "sh", "-c", 'echo "$1|$2|$3|${LD_PRELOAD##*/}"', "sh", "--help", "a b", "*"
    )
    assert done.stdout == "--help|a b|*|librayquota.so:libm.so.6\n"


@pytest.mark.parametrize("run", [LIMITED, SUPERVISED])
def test_a_signal_reaches_the_command_and_causes_no_restart(simulate, run):
    script = "trap 'echo stopping; exit 3' TERM; echo ready; while :; do sleep 0.05; done"
    command = ["rayquota", *run, "sh", "-c", script]
    with subprocess.Popen(command, env=simulate().environ, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        process.terminate()
        assert (process.stdout.read(), process.wait(DEADLINE)) == (b"stopping\n", 3)


def test_the_terminal_is_the_commands_and_ctrl_c_arrives_once(simulate):
    script = """if True:
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        print("ready", flush=True)
        print("typed", input(), flush=True)
        first = signal.sigwaitinfo([signal.SIGINT])
        raise SystemExit(10 + bool(first.si_pid) + bool(signal.sigtimedwait([signal.SIGINT], 0.3)))
    """
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", "rayquota", *SUPERVISED, *python(script)]
    with subprocess.Popen(command, env=simulate().environ, stdin=theirs, stdout=theirs) as process:
        for awaited, typed in (b"ready", b"hello\n"), (b"typed hello", b"\x03"):
            seen = b""
            while awaited not in seen:
                seen += os.read(ours, 100)
            os.write(ours, typed)
        assert process.wait(DEADLINE) == 10
    os.close(ours)
    os.close(theirs)


LISTENER = """if True:
    import os, signal, sys
    if "apart" in sys.argv:
        os.setpgid(0, 0)
    numbers = [signal.SIGXCPU, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    print("ready", flush=True)
    while (number := signal.sigwait(numbers)) != signal.SIGUSR1:
        print(number.name, flush=True)
"""


@pytest.mark.parametrize("group", ["together", "apart"])
@pytest.mark.parametrize("run", [SUPERVISED, ("simulate",)], ids=["run", "simulate"])
def test_a_signal_to_the_whole_process_group_arrives_once(simulate, run, group):
    command = ["rayquota", *run, *python(LISTENER), group]
    options = {"stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(command, env=simulate().environ, **options) as process:
        assert process.stdout.readline() == b"ready\n"
        for send, name in (
            (os.kill, "XCPU"),
            (os.killpg, "TERM"),
            (os.kill, "INT"),
            (os.kill, "TERM"),
        ):
            send(process.pid, signal.Signals[f"SIG{name}"])
            assert process.stdout.readline() == f"SIG{name}\n".encode()
        os.kill(process.pid, signal.SIGUSR1)
        assert (process.stdout.read(), process.wait(DEADLINE)) == (b"", 0)


@pytest.mark.parametrize("run", [LIMITED, SUPERVISED, ("plan",)], ids=["exec", "parent", "plan"])
def test_closing_the_terminal_ends_the_command(simulate, run):
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", "rayquota", *run, "sh", "-c", "echo ready; exec sleep 600"]
    with subprocess.Popen(command, env=simulate().environ, stdin=theirs, stdout=theirs) as process:
        assert os.read(ours, 100).startswith(b"ready")
        os.close(theirs)
        os.close(ours)
        assert process.wait(DEADLINE) == -signal.SIGHUP


@both_ways
def test_an_interrupted_python_ends_by_that_signal(simulate, run):
    assert simulate().cli(*run, *python("raise KeyboardInterrupt")).returncode == -signal.SIGINT


def test_a_restart_first_ends_the_commands_own_leftovers_and_no_one_else(simulate, tmp_path):
    node = simulate()
    neighbour = node.member()
    script = f"""if True:
        import os, signal, sys
        from rayquota.doctor.driver import Driver
        def take():
            cu = Driver(); cu.use(); cu.plain(3 << 30)
        if os.path.exists({str(tmp_path / "tried")!r}):
            sys.exit(take())
        open({str(tmp_path / "tried")!r}, "w")
        ready, tell = os.pipe()
        if os.fork() == 0:
            os.setsid()
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            take()
            os.write(tell, b".")
            signal.pause()
        os.read(ready, 1)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    done = node.cli(*SUPERVISED, *python(script))
    assert (done.returncode, done.stderr) == (
        0,
        "rayquota: the command was ended by signal 9 (Killed); restart 1 of 2\n",
    )
    assert node.simulator.peak(0) == 3 * GiB
    assert neighbour("cu.memory()") == (4 * GiB, 4 * GiB)


def test_a_restart_spares_the_children_of_the_shell_that_became_it(simulate):
    script = 'sleep 600 >&- 2>&- & echo $!; exec "$@"'
    done = simulate().run("sh", "-c", script, "sh", "rayquota", *SUPERVISED, "false")
    sidecar = int(done.stdout)
    assert "restart 2 of 2" in done.stderr
    assert "State:\tS" in Path(f"/proc/{sidecar}/status").read_text()
    os.kill(sidecar, signal.SIGKILL)


@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-"])
def test_a_broken_standard_error_changes_nothing_else(simulate, redirection):
    node, shell = simulate(), ("sh", "-c", f'exec "$@" {redirection}', "sh", "rayquota")
    done = node.run(*shell, "run", "--observe", "--restart", "1", "sh", "-c", "echo try; exit 3")
    assert (done.returncode, done.stdout) == (3, "try\n" * 2)
    done = node.run(*shell, *LIMITED, "no-such-program")
    assert (done.returncode, done.stdout) == (127, "")


def test_killing_run_kills_the_command(simulate):
    command = ["rayquota", *SUPERVISED, "sh", "-c", "echo ready; exec sleep 600"]
    with subprocess.Popen(command, env=simulate().environ, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        process.kill()
        assert process.communicate(timeout=DEADLINE)[0] == b""


@pytest.mark.parametrize("run", [LIMITED, SUPERVISED, ("plan",)], ids=["exec", "parent", "plan"])
@pytest.mark.parametrize("locale", [{}, {"LC_CTYPE": "C"}], ids=["none", "C"])
def test_the_locale_is_the_callers(simulate, run, locale):
    node = simulate()
    environ = {k: v for k, v in node.environ.items() if not k.startswith(("LC_", "LANG"))}
    done = node.cli(*run, "printenv", "LC_CTYPE", env={**environ, **locale})
    assert done.stdout.split() == list(locale.values())


def test_restarts_run_out(simulate):
    done = simulate().cli(*SUPERVISED, "sh", "-c", "echo try; exit 5")
    assert (done.returncode, done.stdout) == (5, "try\n" * 3)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (("run", "true"), 2, "exactly one of"),
        (("run", "--observe", "--fractions", "true"), 2, "exactly one of"),
        (("run", "--gpu-memory", "20G", "true"), 2, "'20GiB' or '20GB'"),
        (("run", "--gpu-memory", "17GiB", "true"), 1, "largest quota that fits is 16GiB"),
        (LIMITED, 2, "Missing argument"),
        ((*LIMITED, "no-such-program"), 127, "cannot run 'no-such-program'"),
        ((*SUPERVISED, "no-such-program"), 127, "cannot run 'no-such-program'"),
        ((*LIMITED, ""), 127, "cannot run ''"),
        ((*SUPERVISED, ""), 127, "cannot run ''"),
        ((*LIMITED, "/etc/passwd"), 126, "Permission denied"),
        (("simulate", "--gpus", "two", "true"), 1, "2x48GiB"),
    ],
)
def test_mistakes_are_named(simulate, arguments, status, message):
    done = simulate().cli(*arguments)
    assert done.returncode == status
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_simulate_gives_a_command_cards_and_removes_them_afterwards():
    script = "echo $RAYQUOTA_DIR; rayquota run --gpu-memory 1GiB -- rayquota status --json"
    command = ["rayquota", "simulate", "--gpus", "24GiB,2x80GiB", "sh", "-c", script]
    folder, _, status = subprocess.check_output(command, text=True).partition("\n")
    (node,) = json.loads(status)["nodes"]
    assert [card["capacity"] for card in node["cards"]] == [24 * GiB, 80 * GiB, 80 * GiB]
    assert len(node["quotas"]) == 1
    assert not os.path.exists(folder)


def test_simulate_cleans_up_when_it_is_told_to_stop():
    command = ["rayquota", "simulate", "sh", "-c", "echo $RAYQUOTA_SIMULATOR; exec sleep 600"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        folder = process.stdout.readline().strip()
        assert os.path.isdir(folder)
        process.terminate()
        assert process.wait(DEADLINE) == -signal.SIGTERM
    eventually(lambda: not os.path.exists(folder))
