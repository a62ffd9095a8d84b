"""Other clients of the driver, each where it is installed and a real card is there to run it."""

import shutil
from importlib.util import find_spec

import pytest
from harness import REAL_GPU, GiB, MiB

pytestmark = pytest.mark.one_card


def needs(found, what):
    return pytest.mark.skipif(not (REAL_GPU and found), reason=f"needs a real card and {what}")


@needs(shutil.which("nvidia-smi"), "nvidia-smi")
def test_nvidia_smi_sees_the_quota(node):
    query = ("nvidia-smi", "-i", *node.uuids, "--query-gpu=memory.total", "--format=csv,noheader")
    assert node.cli("run", "--gpu-memory", "4GiB", *query).stdout.strip() == "4096 MiB"


@needs(find_spec("cupy"), "CuPy")
def test_cupy(node):
    member = node.member(4 * GiB, context=False)
    assert member("import cupy; held = cupy.ones(2 * GiB, 'uint8'); int(held[:9].sum())") == 9
    assert 2 * GiB < member.used() < 4 * GiB
    refused = """
        try:
            refused = cupy.empty(2 * GiB, "uint8") is None
        except cupy.cuda.memory.OutOfMemoryError:
            refused = True
        refused
    """
    assert member(refused)


@needs(find_spec("jax"), "JAX")
def test_jax_takes_its_share_of_the_quota_and_no_more(node):
    member = node.member(8 * GiB, context=False)
    assert member("import jax; int(jax.numpy.ones(9).sum()), jax.default_backend()") == (9, "gpu")
    assert 5 * GiB < member.used() <= 8 * GiB
    refused = """
        try:
            error = jax.numpy.ones((9, GiB // 4)).block_until_ready() is None
        except Exception as raised:
            error = str(raised)
        error
    """
    assert "RESOURCE_EXHAUSTED" in member(refused)


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
def test_triton_runs_a_kernel_within_the_quota(node, tmp_path):
    (tmp_path / "kernels.py").write_text(
        "import triton, triton.language as tl\n"
        "@triton.jit\n"
        "def fill(out):\n"
        "    tl.store(out + tl.arange(0, 8), 3)\n"
    )
    member = node.member(4 * GiB, context=False, TRITON_CACHE_DIR=str(tmp_path))
    values = member(
        """
        sys.path.append(folder)
        import kernels, torch
        out = torch.zeros(8, dtype=torch.int32, device="cuda")
        kernels.fill[(1,)](out)
        out.tolist()
        """,
        folder=str(tmp_path),
    )
    assert values == [3] * 8 or node.simulator, "only a real card computes"
    assert member("torch.cuda.mem_get_info()") == (4 * GiB - member.used(), 4 * GiB)
    assert member.used() > 2 * MiB
