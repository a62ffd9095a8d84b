"""Two tensor-parallel models that share two cards. Each has 20 GiB of both.

python examples/vllm_tensor_parallel.py [MODEL MODEL]
"""

import sys

import ray

from rayquota.engines import launch_vllm

CHAT, CODE = sys.argv[1:] or ["Qwen/Qwen3-8B", "Qwen/Qwen2.5-Coder-7B-Instruct"]

with (
    launch_vllm(CHAT, gpu_memory="20GiB", tensor_parallel_size=2, max_num_seqs=8) as chat,
    launch_vllm(CODE, gpu_memory="20GiB", tensor_parallel_size=2, max_num_seqs=8) as code,
):
    calls = [chat.generate("A quota is", max_tokens=8), code.generate("def fib(", max_tokens=8)]
    for answer in ray.get(calls):
        print(answer.prompt, "...", answer.outputs[0].text)
