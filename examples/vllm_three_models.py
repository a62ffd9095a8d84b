"""Three models on one card. They start together, and each sizes its KV cache to its own quota.

python examples/vllm_three_models.py [MODEL MODEL MODEL]
"""

import sys
from contextlib import ExitStack

import ray

from rayquota.engines import launch_vllm

MODELS = sys.argv[1:] or ["Qwen/Qwen3-0.6B", "Qwen/Qwen3-1.7B", "Qwen/Qwen3-4B"]
QUOTAS = ["8GiB", "12GiB", "20GiB"]

with ExitStack() as stack:
    engines = [
        stack.enter_context(launch_vllm(model, gpu_memory=quota, max_num_seqs=8))
        for model, quota in zip(MODELS, QUOTAS, strict=True)
    ]
    answers = ray.get([engine.generate("A quota is", max_tokens=8) for engine in engines])
    for engine, answer in zip(engines, answers, strict=True):
        print(engine.group, "says:", answer.outputs[0].text)
