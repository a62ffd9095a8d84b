"""The unmodified PyTorch CUDA wheel on simulated cards."""

import ctypes

import pytest
from driver.calls import SIZE, SLACK, GiB
from driver.child import Child


def use_torch():
    import torch

    weights = torch.empty(10 * GiB, dtype=torch.uint8, device="cuda:1")
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(10 * GiB, dtype=torch.uint8, device="cuda:1")
    yield
    assert torch.arange(3.0).pin_memory().cuda().to("cuda:1").tolist() == [0, 1, 2]

    model = torch.nn.TransformerEncoderLayer(64, 4, batch_first=True, device="cuda")
    tokens = torch.randn(2, 16, 64, device="cuda")
    model(tokens).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()

    graph, query = torch.cuda.CUDAGraph(), tokens.half()[None]
    with torch.cuda.graph(graph):
        scratch = torch.zeros(GiB, dtype=torch.uint8, device="cuda")
        torch.nn.functional.scaled_dot_product_attention(query, query, query)
    graph.replay()
    graph.replay()
    del weights
    torch.cuda.synchronize(1)
    torch.cuda.empty_cache()
    yield scratch.numel()


@pytest.mark.parametrize(
    "allocator", ["backend:native", "expandable_segments:True", "backend:cudaMallocAsync"]
)
def test_torch_allocates_trains_and_replays_graphs(cards, allocator):
    sim = cards()
    with Child(sim.environment() | {"PYTORCH_CUDA_ALLOC_CONF": allocator}, use_torch) as child:
        child.step()
        assert (sim.used(0), sim.used(1)) == (0, 10 * GiB)
        scratch = child.step()
        assert scratch <= sim.used(0) < scratch + SIZE
        assert sim.used(1) < SLACK


def join_group(rank, device, store):
    import torch
    import torch.distributed as dist

    torch.cuda.set_device(device)
    dist.init_process_group("nccl", f"file://{store}", rank=rank, world_size=2, device_id=device)
    return torch, dist


def communicate(rank, store):
    torch, dist = join_group(rank, rank, store)

    def on_card(*values, dtype=torch.float32):
        return torch.tensor(values, dtype=dtype).cuda()

    for dtype in torch.float32, torch.float16, torch.bfloat16, torch.int64:
        total = on_card(rank + 1, -10, dtype=dtype)
        dist.all_reduce(total)
        assert total.tolist() == [3, -20]

    pair = on_card(0, 0)
    dist.all_gather_into_tensor(pair, on_card(rank + 5))
    assert pair.tolist() == [5, 6]
    dist.all_to_all_single(pair, on_card(rank, rank + 10))
    assert pair.tolist() == [10 * rank, 10 * rank + 1]
    dist.all_to_all([pair[:1], pair[1:]], [on_card(rank), on_card(rank + 20)])
    assert pair.tolist() == [20 * rank, 20 * rank + 1]
    dist.broadcast(pair, src=1, group=dist.new_group([0, 1]))
    assert pair.tolist() == [20, 21]
    largest = on_card(0)
    dist.reduce_scatter_tensor(largest, on_card(rank, -rank), op=dist.ReduceOp.MAX)
    assert largest.tolist() == [1 - rank]

    sent = torch.arange(200_000.0)
    message = (sent * rank).cuda()
    (dist.send if rank else dist.recv)(message, 1 - rank)
    assert message.cpu().equal(sent)
    objects = [None, None]
    dist.all_gather_object(objects, {"rank": rank})
    dist.all_reduce(torch.empty(GiB, device="cuda"))
    dist.barrier()
    dist.destroy_process_group()
    return objects


def share_a_card(rank, store):
    with pytest.raises(RuntimeError, match="Duplicate GPU"):
        join_group(rank, 0, store)


def run_two_ranks(sim, function, store):
    environment = sim.environment() | {"GLOO_SOCKET_IFNAME": "lo"}
    with (
        Child(environment, function, 0, store) as first,
        Child(environment, function, 1, store) as second,
    ):
        first.resume()
        second.resume()
        return [first.answer(), second.answer()]


def test_nccl_moves_and_reduces_small_payloads(cards, tmp_path):
    gathered = run_two_ranks(cards(), communicate, str(tmp_path / "store"))
    assert gathered == [[{"rank": 0}, {"rank": 1}]] * 2


def test_nccl_refuses_two_ranks_on_one_card(cards, tmp_path):
    assert run_two_ranks(cards(), share_a_card, str(tmp_path / "store")) == [None, None]


def copy_with_the_first_runtime_in_the_memory_map():
    import torch

    source, target = torch.arange(4.0).cuda(), torch.zeros(4)
    with open("/proc/self/maps") as maps:
        path = next(line.split(maxsplit=5)[5].strip() for line in maps if "libcudart" in line)
    addresses = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (target, source))
    default_direction = 4
    result = ctypes.CDLL(path).cudaMemcpy(*addresses, ctypes.c_size_t(16), default_direction)
    return result, target.tolist()


def test_a_program_that_looks_for_the_loaded_runtime_finds_the_simulated_one(cards):
    with Child(cards().environment(), copy_with_the_first_runtime_in_the_memory_map) as child:
        child.resume()
        assert child.answer() == (0, [0, 1, 2, 3])
