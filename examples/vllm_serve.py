"""A vLLM engine behind Ray Serve, with a health check.

serve run examples.vllm_serve:build model=Qwen/Qwen3-4B
curl localhost:8000 -d '{"prompt": "A quota is", "max_tokens": 16}'
"""

import ray
from ray import serve
from starlette.requests import Request

from rayquota.engines import launch_vllm

RESTART_SECONDS = 600


class Completions:
    def __init__(self, model: str) -> None:
        # The replica needs no GPU. The engine and its quota end when the replica does.
        self.engine = launch_vllm(model, gpu_memory="20GiB", max_num_seqs=8)
        ray.get(self.engine.ready())

    async def __call__(self, request: Request) -> dict[str, str]:
        body = await request.json()
        output = await self.engine.generate(body["prompt"], max_tokens=body.get("max_tokens", 64))
        return {"text": output.outputs[0].text}

    async def check_health(self) -> None:
        # This waits through a restart. Once they are used up it raises, and Serve starts over.
        await self.engine.ready()


def build(arguments: dict[str, str]) -> serve.Application:
    deployment = serve.deployment(health_check_timeout_s=RESTART_SECONDS, max_ongoing_requests=64)
    return deployment(Completions).bind(arguments.get("model", "Qwen/Qwen3-4B"))
