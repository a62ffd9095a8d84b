"""Unmodified PyTorch under a quota."""

import pytest
from harness import TORCH, GiB, MiB

pytestmark = pytest.mark.one_card

ALLOCATORS = ["backend:native", "expandable_segments:True", "backend:cudaMallocAsync"]


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_each_allocator_is_held_to_the_limit(node, allocator):
    member = node.member(6 * GiB, context=False, PYTORCH_CUDA_ALLOC_CONF=allocator)
    member(TORCH)
    assert member("held = take(3 * GiB); torch.cuda.mem_get_info()[1]") == 6 * GiB
    assert member("torch.cuda.get_device_properties(0).total_memory") == 6 * GiB
    assert 3 * GiB < member.used() < 4.5 * GiB

    assert member("fits(3 * GiB), fits(72 * MiB)") == (False, True)
    assert member("del held; fits(4 * GiB + 512 * MiB)"), "the cache should make way"

    member("""
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        attend = torch.nn.functional.scaled_dot_product_attention
        q = torch.zeros(2, 8, 1024, 64, device="cuda", dtype=torch.float16)
        attend(q, q, q)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = attend(q, q, q), take(GiB).zero_()
        graph.replay()
        torch.cuda.synchronize()
    """)
    assert member("fits(5 * GiB), fits(2 * GiB)") == (False, True)
    assert member.card()["peak"] <= 6 * GiB + (0 if node.simulator else 256 * MiB)
    if node.simulator:
        assert member.used() == node.simulator.used(0)
        assert node.simulator.peak(0) <= 6 * GiB
