"""Verdicts on real torch errors, under each of its allocators."""

import pytest
from explain.answers import TORCH, explain, python, words
from harness import GiB, MiB, Node

ALLOCATORS = ["backend:native", "expandable_segments:True", "backend:cudaMallocAsync"]

HELPERS = """
def fail(gib):
    try:
        take(gib)
    except torch.OutOfMemoryError as error:
        return f"torch.OutOfMemoryError: {error}"
    raise AssertionError("it fitted")
"""


@pytest.fixture(scope="module", params=ALLOCATORS)
def shared(request, tmp_path_factory):
    node = Node(tmp_path_factory.mktemp("node"), "1x16GiB", context_cost=256 * MiB)
    member = node.member(4 * GiB, context=False, PYTORCH_CUDA_ALLOC_CONF=request.param)
    member(TORCH + HELPERS)
    # Only a fresh quota has no failure on record, so this is provoked before anything else.
    member("held = [take(0.5) for _ in range(6)]; del held[::2]; take(1.5).shape")
    member.after_recovery = explain(node), member.record()["refusals"]
    member.allocator = request.param
    yield node, member
    node.close()


@pytest.fixture
def running(shared):
    shared[1](
        """
        held = None
        torch.cuda.set_per_process_memory_fraction(1.0) if "capped" in globals() else None
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        """
    )
    return shared


def test_a_refusal_that_torch_recovered_from_is_no_failure(shared):
    answer, refusals = shared[1].after_recovery
    if shared[1].allocator.endswith("Async"):  # The driver's pool reuses the gaps by itself.
        assert "Nothing was refused." in answer
    else:
        assert len(refusals) == 1
        assert "No request failed." in answer


def test_a_large_request(running):
    node, member = running
    error = member("held = take(1); cached = take(1); del cached; fail(3.5)")
    member("take(0.01).shape")  # A smaller request that works is no recovery.

    alone = explain(node)
    assert "One request was larger than all that was free." in alone
    assert ("or more" in alone) == member.allocator.startswith("expandable")
    for answer in (
        explain(node, "test", "--log", "-", input=error),
        explain(node, "--log", "-", input=error),
    ):
        assert "One request was larger than all that was free." in answer
        assert "Requested 3.5 GiB" in answer
        assert "or more" not in answer
        assert "Free 2.7" in answer


def test_an_error_is_a_failure_even_if_the_program_then_makes_room(running):
    node, member = running
    member("held = take(2); fail(1.875); held = None; torch.cuda.empty_cache(); take(1.875).shape")
    answer = explain(node)
    assert "One request was larger than all that was free." in answer
    assert "Held by 2.2" in answer


def test_a_full_quota(running):
    node, member = running
    error = member("held = take(3.7); fail(0.125)")
    assert "The quota was full." in explain(node)
    assert "The card was full." in explain(node, "--log", "-", input=error)


def test_fragmentation(running):
    node, member = running
    error = member("held = [take(1 / 128) for _ in range(340)]; del held[::2]; fail(1.5)")
    answer = explain(node, "test", "--log", "-", input=error)
    if member.allocator.endswith("Async"):  # Its error doesn't say what is cached.
        assert "Nothing here shows its cache." in answer
        assert "Free 1.0" in answer
    else:
        assert "torch's cache was fragmented." in answer
        assert ("expandable_segments:True" in answer) == member.allocator.endswith("native")


def test_torchs_own_cap(running):
    node, member = running
    error = member("capped = torch.cuda.set_per_process_memory_fraction(0.5); fail(3)")
    answer = explain(node, "test", "--log", "-", input=error)
    assert "torch's own cap stopped the request." in answer
    assert "Cap 2 GiB" in answer
    assert "raise it to at least 0.76" in answer


def test_torchs_error_shows_another_process(simulate):
    node = simulate("1x16GiB", context_cost=256 * MiB)
    node.simulator.add_stranger(0, 13 * GiB, pid=1)
    log = node.run(*python(TORCH + "take(1); take(4)")).stderr
    answer = explain(node, "--log", "-", input=log)
    assert "Others held the memory." in answer
    assert "13 GiB other processes" in answer


MAMBA = """
import sys, torch
weights = torch.empty(int(17.52 * 2**30) - 300 * 2**20, dtype=torch.uint8, device="cuda")
state = torch.empty(27, int(sys.argv[1]), 128, 80, 128, dtype=torch.float32, device="cuda")
"""


def test_mamba_state_is_predicted_and_explained(simulate):
    """vLLM asks an L40S for the state of 256 sequences in one piece."""
    node = simulate("1x44.4GiB", context_cost=300 * MiB)
    plan = ("plan", "--gpus", "1x44.4GiB", "--", *python(MAMBA))
    predicted = node.cli(*plan, 256)
    assert predicted.returncode == 1
    assert "it does not fit on 1x44.4GiB" in predicted.stderr

    ran = node.cli("run", "--gpu-memory", "44.4GiB", "--name", "vllm", "--", *python(MAMBA), 256)
    assert "torch.OutOfMemoryError" in ran.stderr
    for answer in (words(predicted.stderr), explain(node, "vllm")):
        assert "One request was larger than all that was free." in answer
        assert "Requested 33.75 GiB" in answer
        assert "shrink that request by at least 6.87 GiB" in answer
        assert "It is not fragmentation: torch had" in answer

    smaller = node.cli(*plan, 64)
    assert smaller.returncode == 0
    assert "it fits on 1x44.4GiB, up to its end" in smaller.stderr
    assert "GPU 0 25.96 GiB 17.23 GiB" in words(smaller.stderr)


def test_a_librarys_workspace_with_nothing_refused(simulate):
    """FlashInfer's buffer overflows on four cards that are mostly empty."""
    node = simulate("4x49140MiB")
    program = TORCH + (
        "held = [take(14151 / 1024, card) for card in range(4)]\n"
        "raise RuntimeError('RuntimeError: Out of workspace memory in AlignedAlloactor')"
    )
    assert node.cli("run", "--gpu-memory", "47GiB", "--", *python(program)).returncode == 1
    answer = explain(node)
    assert "FlashInfer's own workspace buffer overflowed." in answer
    assert "Nothing was refused: neither the quota nor the card was full." in answer
    assert "More GPU memory won't help" in answer
    assert answer.count("13.82 GiB of 47 GiB") == 4
