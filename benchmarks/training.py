"""What a quota adds to a torch training step and to a decode loop, on the first card.

Only a real card makes the figures meaningful: simulated kernels take no time.
"""

from __future__ import annotations

import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack

from benchmarks.contenders import contenders, medians

_WIDTH, _LAYERS, _STEPS, _ROUNDS = 1024, 8, 10, 25


def _loops() -> dict[str, Callable[[], object]]:
    import torch
    from torch import nn

    with torch.device("cuda"):
        layer = nn.TransformerEncoderLayer(_WIDTH, 16, 4 * _WIDTH, batch_first=True)
        model = nn.Sequential(nn.TransformerEncoder(layer, _LAYERS)).bfloat16()
        batch = torch.zeros(16, 512, _WIDTH, dtype=torch.bfloat16)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)

    def train() -> float:
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        return float(loss.item())

    def decode() -> int:
        with torch.inference_mode():
            return int(model(batch[:1, :1]).argmax().item())  # each token waits for the card

    return {"training step": train, "decoded token": decode}


def _serve() -> None:
    """For each loop named on stdin, print the seconds that one of its steps takes."""
    loops = _loops()
    for line in sys.stdin:
        start = time.perf_counter()
        for _ in range(_STEPS):
            loops[line.strip()]()
        print((time.perf_counter() - start) / _STEPS, flush=True)


def main() -> None:
    command = [sys.executable, "-c", "from benchmarks.training import _serve; _serve()"]
    pipe = subprocess.PIPE
    with contenders() as environments, ExitStack() as stack:
        servers = {
            name: stack.enter_context(
                subprocess.Popen(command, env=environ, stdin=pipe, stdout=pipe, text=True)
            )
            for name, environ in environments.items()
        }
        for loop in "training step", "decoded token":

            def step(server: subprocess.Popen[str], loop: str = loop) -> float:
                assert server.stdout
                print(loop, file=server.stdin, flush=True)
                return float(server.stdout.readline())

            bare, ours = medians(servers, step, _ROUNDS).values()
            print(
                f"{loop}: {bare * 1e3:.3f} ms bare, {ours * 1e3:.3f} ms in a quota, "
                f"{ours / bare - 1:+.2%} (target: within 0.5% on a real card)"
            )


if __name__ == "__main__":
    main()
