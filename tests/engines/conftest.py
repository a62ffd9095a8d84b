"""Real vLLM and xfuser on simulated cards. `make test-engines` runs these; plain pytest doesn't."""

import json
import os
import subprocess
import sys

import harness
import pytest
from engines import sampler
from engines.models import write_llama

from rayquota.testing import loopback

CACHE = harness.ROOT / "build/engines/cache"
SETTINGS = {
    "HF_HUB_OFFLINE": "1",
    "RAY_worker_niceness": "0",  # Or a busy machine starves the ranks.
    "TORCHINDUCTOR_CACHE_DIR": str(CACHE / "inductor"),
    "TRITON_CACHE_DIR": str(CACHE / "triton"),
    "VLLM_CACHE_ROOT": str(CACHE / "vllm"),
    # FlashInfer's sampler is compiled on first use, with a CUDA toolkit.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}


@pytest.fixture(scope="session", autouse=True)
def surroundings():
    with loopback(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(harness, "DEADLINE", 900)
        path = f"{harness.ROOT / 'tests'}:{sampler.register(CACHE / 'plugins')}"
        os.environ.update(SETTINGS, PYTHONPATH=path)
        yield


@pytest.fixture(scope="session")
def llama():
    """A model's folder. Its path is part of the key of vLLM's compile cache, so it is fixed."""
    return str(write_llama(CACHE / "llama"))


@pytest.fixture(scope="session")
def flux(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "flux"
    subprocess.run([sys.executable, "-m", "engines.flux", folder], check=True)
    return str(folder)


@pytest.fixture
def report(capsys):
    """Prints a test's figures, even when it passes."""

    def show(**figures):
        with capsys.disabled():
            print(f"\n    {json.dumps(figures)}")

    return show
