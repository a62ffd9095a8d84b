"""A vLLM plugin that stands in for the one kernel result that vLLM waits for.

On simulated cards no token is ever sampled, so a request would never end. With this, every step
samples the word "a". The rest of the request's path is vLLM's own.
"""

from engines.models import WORDS


def install():
    from vllm.v1.worker.gpu.async_utils import AsyncOutput

    original = AsyncOutput.get_output

    def get_output(self):
        output = original(self)
        output.sampled_token_ids = [[WORDS.index("a")] for _ in output.req_ids]
        return output

    AsyncOutput.get_output = get_output


def register(folder):
    """Make vLLM load the plugin in any Python that has `folder` on its path."""
    package = folder / "sampler-0.dist-info"
    package.mkdir(parents=True, exist_ok=True)
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: sampler\nVersion: 0\n")
    (package / "entry_points.txt").write_text(
        f"[vllm.general_plugins]\nsampler = {__name__}:install\n"
    )
    return folder
