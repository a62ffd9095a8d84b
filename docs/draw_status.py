"""Draw docs/status.svg: the real `rayquota status` of a few programs on simulated cards."""

import io
import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

from rayquota import table
from rayquota.cli.simulate import simulated_environment
from rayquota.simulator import Simulator

WIDTH = 80
RAYQUOTA = [sys.executable, "-m", "rayquota"]

# Takes a card and sizes in GiB, where "-" frees the last. Then it waits for its input to end.
TENANT = """
import contextlib, sys
from rayquota.doctor.driver import CudaError, Driver
driver, held = Driver(), []
driver.use(int(sys.argv[1]))
for size in sys.argv[2:]:
    with contextlib.suppress(CudaError):
        held.pop()() if size == "-" else held.append(driver.plain(int(float(size) * 2**30)))
print(flush=True)
sys.stdin.read()
"""
TWO_RANKS = 'exec 3<&0; for n in 0 1; do RANK=$n "$0" -c "$1" $n 23 <&3 & done; wait'


def main() -> None:
    with Simulator("2x48GiB") as simulator, ExitStack() as running:
        environ = simulated_environment(simulator)

        def start(quota: list[str], *command: str, processes: int = 1) -> None:
            run = [*RAYQUOTA, "run", "--name", quota[0], "--gpu-memory", quota[1]] if quota else []
            pipe = subprocess.PIPE
            program = subprocess.Popen([*run, *command], env=environ, stdin=pipe, stdout=pipe)
            for _ in range(processes):
                assert program.stdout and program.stdout.readline()
            running.enter_context(program)

        tenant = (sys.executable, "-c", TENANT)
        start(["flux", "24GiB"], "sh", "-c", TWO_RANKS, sys.executable, TENANT, processes=2)
        start(["embedder", "16GiB"], *tenant, "0", "6", "3.5", "-")
        start(["reranker", "8GiB"], *tenant, "1", "4.5", "6")
        start([], *tenant, "1", "7")
        status = json.loads(subprocess.check_output([*RAYQUOTA, "status", "--json"], env=environ))

    console = Console(record=True, width=WIDTH, file=io.StringIO())
    console.print(Text.from_ansi(table.render(status, WIDTH)))
    picture = console.export_svg(title="rayquota status", theme=MONOKAI, unique_id="status")
    # A picture in a README may load no web font.
    start_of_fonts, end_of_fonts = picture.index("@font-face"), picture.index(".status-matrix")
    picture = picture[:start_of_fonts] + picture[end_of_fonts:]
    Path(__file__).with_name("status.svg").write_text(picture)


if __name__ == "__main__":
    main()
