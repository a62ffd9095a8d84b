"""`rayquota status` on one node."""

import fcntl
import json
import os
import pty
import select
import signal
import struct
import subprocess
import sys
import termios

import pytest
from explain.answers import HOSTILE_NAME, HOSTILE_SHOWN, words
from harness import DEADLINE, OOM, GiB
from rich.cells import cell_len

STATUS = [sys.executable, "-m", "rayquota", "status"]


@pytest.fixture
def busy(simulate):
    node = simulate()
    node.first = node.member(8 * GiB, name="server")
    node.second = node.join(node.first, RANK="1")
    node.first("cu.plain(3 * GiB)(); cu.plain(1 * GiB); None")
    assert node.second("cu.plain(1 * GiB); code(cu.plain, 7 * GiB)") == OOM
    node.simulator.add_stranger(0, 4 * GiB, pid=1)
    return node


def table(node, **variables):
    done = node.cli("status", env={**node.environ, "COLUMNS": "80", **variables})
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_json(busy):
    status = json.loads(busy.cli("status", "--json").stdout)
    assert status["version"] == 1
    (node,) = status["nodes"]
    assert [card["uuid"] for card in node["cards"]] == busy.uuids
    sizes = {"capacity": 16 * GiB, "promised": 8 * GiB, "used": 2 * GiB, "unmanaged": 4 * GiB}
    assert node["cards"][0].items() >= sizes.items()
    (quota,) = node["quotas"]
    assert {member["pid"] for member in quota["members"]} == {busy.first.pid, busy.second.pid}
    figures = {"limit": 8 * GiB, "used": 2 * GiB, "peak": 3 * GiB, "refusals": 1}
    assert quota["cards"][0].items() >= figures.items()


def test_the_table_is_plain_text_when_piped(busy):
    shown = table(busy)
    assert "\x1b" not in shown
    assert f"0 {'█' * 3}{'░' * 10}{'·' * 7}{'▒' * 6} 2 GiB 8 GiB 4 GiB 16 GiB" in words(shown)
    assert "server ██░░░░░░ 0 2 GiB 8 GiB 3 GiB 1" in words(shown)
    assert f"rank 1 pid {busy.second.pid} " in shown


def test_names_stay_text_and_rows_stay_in_80_columns(simulate):
    node = simulate("2x1000.75GiB")
    for name in (HOSTILE_NAME, "模型" * 20, "x" * 120 + "-end"):
        node.member(int(333.33 * GiB), name=name)("cu.plain(1010 * MiB); None")
    assert HOSTILE_SHOWN in table(node, COLUMNS="120")
    assert node.status()["quotas"][0]["name"] == HOSTILE_NAME

    shown = table(node)
    rows = [line for line in shown.splitlines() if "333.33 GiB" in line]
    assert [cell_len(row) for row in rows] == [80, 80, 80]
    assert max(map(cell_len, shown.splitlines())) == 80
    assert "-end" in shown


def test_orphans_estimates_and_idle_quotas_are_marked(simulate):
    node = simulate(nvml_pids="host")
    node.member(2 * GiB, name="waiting", context=False)
    leader = node.member(None, name="watched")
    node.join(leader, RAYQUOTA_LEADER=str(leader.pid))
    leader.kill()
    shown = words(table(node))
    assert "waiting - idle 2 GiB" in shown
    assert "512 MiB none" in shown
    assert shown.endswith("~512 MiB orphan")


def test_a_node_with_nothing_to_show(simulate):
    assert table(simulate()).endswith("No quotas.\n")
    assert "MIG slices" in table(simulate(mig=True))


def test_a_terminal_that_lacks_the_bars_characters(busy):
    environ = {**busy.environ, "PYTHONIOENCODING": "latin-1"}
    assert "server" in busy.cli("status", env=environ, encoding="latin-1").stdout


def test_it_imports_neither_ray_nor_rich(busy):
    imports = busy.run(sys.executable, "-X", "importtime", *STATUS[1:]).stderr
    assert not {"ray", "rich"} & {line.split()[-1] for line in imports.splitlines()}


def read_until(terminal, wanted):
    seen = b""
    while wanted.encode() not in seen:
        assert select.select([terminal], [], [], DEADLINE)[0], seen
        seen += os.read(terminal, 65536)
    return seen


def test_watch_redraws_in_colour_and_gives_the_screen_back(busy):
    terminal, other_end = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    environ = {**busy.environ, "TERM": "xterm", "NO_COLOR": ""}
    with subprocess.Popen([*STATUS, "--watch"], env=environ, stdout=other_end) as watcher:
        try:
            assert b"\x1b[32m" in read_until(terminal, "server")
            busy.member(2 * GiB, name="[bold]newcomer")
            read_until(terminal, "[bold]newcomer")
        finally:
            watcher.send_signal(signal.SIGINT)
        read_until(terminal, "\x1b[?1049l")
    assert watcher.returncode == 0
    os.close(terminal)
    os.close(other_end)


def test_watching_json_prints_a_line_at_a_time(busy):
    command = [*STATUS, "--watch", "--json"]
    with subprocess.Popen(command, env=busy.environ, stdout=subprocess.PIPE) as watcher:
        lines = [watcher.stdout.readline() for _ in range(2)]
        watcher.terminate()
    assert [json.loads(line)["version"] for line in lines] == [1, 1]
