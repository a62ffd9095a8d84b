"""A FLUX service on two cards, with a Ulysses degree of 2 and 40 GiB of each card.

serve run examples.flux_serve:build
curl localhost:8000 -d '{"prompt": "a lighthouse at dusk"}' -o lighthouse.png
"""

import asyncio
import io
from importlib.util import find_spec

from ray import serve
from starlette.requests import Request
from starlette.responses import Response

from rayquota.engines import launch_xdit

SIDE = 1024


class Flux:
    def __init__(self, model: str) -> None:
        self.pipeline = launch_xdit(
            model,
            gpu_memory="40GiB",
            ulysses_degree=2,
            # Left to itself, xDiT prefers cuDNN to flash-attn 2.
            attention_backend="flash" if find_spec("flash_attn") else "sdpa_flash",
            height=SIDE,
            width=SIDE,
        )
        self.pipeline.ready()

    async def __call__(self, request: Request) -> Response:
        body = await request.json()
        png = await asyncio.to_thread(self.draw, body["prompt"], body.get("seed"))
        return Response(png, media_type="image/png")

    def draw(self, prompt: str, seed: int | None) -> bytes:
        (image,) = self.pipeline.generate(
            prompt, seed=seed, height=SIDE, width=SIDE, num_inference_steps=4, guidance_scale=0
        )
        image.save(png := io.BytesIO(), "PNG")
        return png.getvalue()

    async def check_health(self) -> None:
        await asyncio.to_thread(self.pipeline.ready)


def build(arguments: dict[str, str]) -> serve.Application:
    return serve.deployment(Flux).bind(arguments.get("model", "black-forest-labs/FLUX.1-schnell"))
