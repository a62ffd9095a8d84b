"""`explain --log`: errors as they reach people, through loggers, terminals and clipboards."""

import bz2
import gzip
import json
import lzma
import textwrap
import tracemalloc

import pytest
from click.testing import CliRunner
from explain.answers import words
from hypothesis import given, settings
from hypothesis import strategies as st

from rayquota.cli import main
from rayquota.explain import messages

LARGE = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 33.75 GiB. GPU 0 has a total "
    "capacity of 44.40 GiB of which 26.88 GiB is free. Including non-PyTorch memory, this process "
    "has 17.52 GiB memory in use. Of the allocated memory 17.01 GiB is allocated by PyTorch, and "
    "20.50 MiB is reserved by PyTorch but unallocated."
)
ERRORS = {
    "torch": (LARGE, ["One request was larger", "33.75 GiB", "Short by 6.87 GiB", "20.5 MiB"]),
    "torch 2.1": (
        "torch.cuda.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 1 has a "
        "total capacty of 8.00 GiB of which 0 bytes is free. Of the allocated memory 4.50 GiB is "
        "allocated by PyTorch, and 3.00 GiB is reserved by PyTorch but unallocated.",
        ["fragmented", "on cuda:1", "Cached 3 GiB", "If that was set already, allocate"],
    ),
    "torch 1.13": (
        "RuntimeError: CUDA out of memory. Tried to allocate 20.00 MiB (GPU 0; 16.00 GiB total "
        "capacity; 15.00 GiB already allocated; 4.00 MiB free; 15.10 GiB reserved in total by "
        "PyTorch)",
        ["The card was full", "Short by 16 MiB"],
    ),
    "torch 1.13, shared card": (
        "RuntimeError: CUDA out of memory. Tried to allocate 1.00 GiB (GPU 0; 16.00 GiB total "
        "capacity; 2.00 GiB already allocated; 512.00 MiB free; 2.00 GiB reserved in total by "
        "PyTorch)",
        ["held outside torch's tensors", "13.5 GiB", "doesn't say whether"],
    ),
    "torch, with room": (
        LARGE.replace("33.75", "3.75"),
        ["don't show why", "Requested 3.75 GiB"],
    ),
    "no figures": ("torch.AcceleratorError: CUDA error: out of memory", ["too few figures"]),
    "torch, in a container": (
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.50 GiB. GPU 0 has a total "
        "capacity of 79.15 GiB of which 1.02 GiB is free. Process 111 has 70.00 GiB memory in use. "
        "Process 222 has 8.11 GiB memory in use. Of the allocated memory 7.50 GiB is allocated by "
        "PyTorch, and 100.00 MiB is reserved by PyTorch but unallocated.",
        ["Others held the memory", "8.11 GiB this process 70.02 GiB other processes"],
    ),
    "torch, alone in a container": (
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 896.00 MiB. GPU 3 has a "
        "total capacity of 23.64 GiB of which 320.50 MiB is free. Process 881234 has 23.32 GiB "
        "memory in use. Of the allocated memory 19.10 GiB is allocated by PyTorch, and 90.05 MiB "
        "is reserved by PyTorch but unallocated.",
        ["held outside torch's tensors", "Outside torch 4.13 GiB in this process"],
    ),
    "torch on WSL": (
        LARGE.replace("17.52", "17179869184.00"),
        ["One request was larger", "Held by 17.03 GiB torch, in this process"],
    ),
    "cudaMallocAsync": ("torch.OutOfMemoryError: Allocation on device", ["too few figures"]),
    "Triton": ("RuntimeError: Triton Error [CUDA]: out of memory", ["too few figures"]),
    "NCCL": ("NCCL WARN Failed to CUDA calloc 10485760 bytes", ["too few figures"]),
    "PyCUDA": ("pycuda._driver.MemoryError: cuMemAlloc failed: out of memory", ["too few figures"]),
    "CuPy": (
        "cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 8,000,000,000 bytes",
        ["too few figures"],
    ),
    "torch, on the host": (
        "RuntimeError: DefaultCPUAllocator: not enough memory: you tried to allocate 1000 bytes.",
        ["main memory, not GPU memory"],
    ),
    "cuBLAS": (
        "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        ["too few figures"],
    ),
    "FlashInfer 0.0": (
        "RuntimeError: Out of workspace memory in AlignedAlloactor",
        ["FlashInfer's own workspace buffer", "More GPU memory won't help"],
    ),
    "FlashInfer 0.2": (
        "RuntimeError: Failed to allocate memory for batch_prefill_tmp_v with size 268435456 and "
        "alignment 16 in AlignedAllocator",
        ["FlashInfer's own", "256 MiB for batch_prefill_tmp_v"],
    ),
    "FlashInfer": (
        "RuntimeError: Buffer overflow when allocating memory for batch_prefill_tmp_s with size "
        "268435456 and alignment 16, but only 1048576 bytes available in AlignedAllocator.",
        ["FlashInfer's own", "256 MiB for batch_prefill_tmp_s", "Left 1 MiB"],
    ),
    "vLLM workspace": (
        "AssertionError: Workspace is locked but allocation from 'moe.py:10:apply' requires "
        "512.00 MB, current size is 256.00 MB. Workspace growth is not allowed after locking.",
        ["vLLM's own workspace", "Requested 512 MiB Buffer 256 MiB"],
    ),
    "vLLM start": (
        "ValueError: Free memory on device cuda:0 (30.5/79.25 GiB) on startup is less than desired "
        "GPU memory utilization (0.9, 71.33 GiB). Decrease GPU memory utilization or reduce GPU "
        "memory used by other processes.",
        ["Wanted 71.33 GiB", "Free 30.5 GiB of 79.25 GiB", "to 0.38 or less"],
    ),
    "vLLM no cache": (
        "ValueError: No available memory for the cache blocks. Try increasing "
        "`gpu_memory_utilization` when initializing the engine.",
        ["too little for its KV cache"],
    ),
    "vLLM short cache": (
        "ValueError: To serve at least one request with the model's max seq len (131072), (16.0 "
        "GiB KV cache is needed, which is larger than the available KV cache memory (4.5 GiB). "
        "Based on the available memory, the estimated maximum model length is 36864. Try "
        "increasing `gpu_memory_utilization` when initializing the engine.",
        ["Needed 16 GiB for one request of 131072", "Left 4.5 GiB", "--max-model-len to 36864"],
    ),
    "vLLM empty cache": (
        "ValueError: To serve at least one request with the model's max seq len (131072), (16.00 "
        "GiB KV cache is needed, which is larger than the available KV cache memory (0.00 GiB). "
        "Based on the available memory, the estimated maximum model length is 0.",
        ["give vLLM 16GiB more, or use a smaller model"],
    ),
    "vLLM 0.6 short cache": (
        "ValueError: The model's max seq len (32768) is larger than the maximum number of tokens "
        "that can be stored in KV cache (26240). Try increasing `gpu_memory_utilization` or "
        "decreasing `max_model_len` when initializing the engine.",
        ["--max-model-len to 26240"],
    ),
    "vLLM profiling": (
        "AssertionError: Error in memory profiling. Initial free memory 40.0 GiB, current free "
        "memory 50.0 GiB.",
        ["Another process freed memory"],
    ),
    "Ray": (
        "ray.exceptions.OutOfMemoryError: 1 worker(s) were killed due to the node running low on "
        "memory.",
        ["main memory, not GPU memory"],
    ),
}
PREFIXES = [
    "",
    "\x1b[36m(Worker pid=4242, ip=10.0.0.7)\x1b[0m ",
    "(VLLM pid=19) \x1b[1;36m(EngineCore_DP0 pid=7)\x1b[0;0m ERROR 07-07 13:43:36 [core.py:70] ",
    "[rank3]: ",
    "engine-1  | 2025-01-02T03:04:05.678901234Z ",
    "> │ ",
]
NOISE = (
    "INFO 07-07 13:43:36 [loggers.py:12] Running: 12 reqs, GPU KV cache usage: 9.5%, memory: 12\n"
)


def answer(log, *, status=0):
    data = log.encode() if isinstance(log, str) else log
    result = CliRunner().invoke(main, ["explain", "--log", "-"], input=data, catch_exceptions=False)
    assert result.exit_code == status
    return words(result.output)


@pytest.mark.parametrize("name", ERRORS)
def test_each_wording(name):
    error, expected = ERRORS[name]
    said = answer(f"{NOISE}{error}\n{NOISE}")
    assert [phrase for phrase in expected if phrase not in said] == [], said


@pytest.mark.parametrize("name", ERRORS)
def test_a_terminal_may_wrap_it_anywhere(name):
    error = PREFIXES[1] + ERRORS[name][0]
    for width in range(50, 130):
        wrapped = "\r\n".join(error[i : i + width] for i in range(0, len(error), width))
        assert messages.parse(wrapped) == messages.parse(error) != []


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize("name", ERRORS)
def test_each_wrapped_line_may_have_a_prefix(name, prefix):
    error = ERRORS[name][0]
    for width in range(50, 130, 3):
        wrapped = textwrap.indent(textwrap.fill(error, width), prefix)
        assert messages.parse(wrapped) == messages.parse(error) != [], wrapped


@pytest.mark.parametrize(
    "saved",
    [
        LARGE.encode("utf-16"),
        LARGE.replace(" ", "\xa0").encode(),
        b"\xff\x00\xfe" + LARGE.encode("utf-8-sig"),
        json.dumps({"log": textwrap.indent(textwrap.fill(LARGE), PREFIXES[1])}).encode(),
    ],
    ids=["utf-16", "no-break spaces", "stray bytes", "json"],
)
def test_however_it_was_saved(saved):
    assert answer(saved) == answer(LARGE)


@pytest.mark.parametrize(
    "log",
    [
        "",
        NOISE,
        "[W102 CUDACachingAllocator.cpp:3934] memory allocation failed with OOM on device 0",
        '    if "CUDA out of memory" in str(error):\nexcept torch.OutOfMemoryError:\n',
        "psycopg2.errors.OutOfMemory: ERROR:  out of memory",
        "sqlite3.OperationalError: out of memory",
        "Free memory on device (70.0/79.25 GiB) on startup. Desired GPU memory utilization is",
    ],
)
def test_a_log_with_no_such_error(log):
    assert answer(log).startswith("No out-of-memory error was found in this log.")


@pytest.mark.parametrize("library", [gzip, bz2, lzma])
def test_a_compressed_log_is_not_taken_for_a_clean_one(library):
    assert "compressed" in answer(library.compress(LARGE.encode()), status=1)


def test_an_error_on_the_host_does_not_hide_one_on_the_card():
    said = answer(f"{ERRORS['Ray'][0]}\n{ERRORS['no figures'][0]}")
    assert said.index("main memory") < said.index("It ran out of GPU memory")


def test_each_sort_of_error_is_told_once_and_its_echoes_not_at_all():
    log = [ERRORS["FlashInfer"][0], *[LARGE] * 8, ERRORS["no figures"][0]]
    said = answer("\n".join(log))
    assert (said.count("FlashInfer's own"), said.count("One request")) == (1, 1)
    assert "too few figures" not in said


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.sampled_from(list(ERRORS)), st.integers(0, 400), st.integers(0, 60), st.text("09.e(<"))
def test_a_damaged_error_still_gets_an_answer(name, start, length, junk):
    error = ERRORS[name][0]
    assert answer(error[:start] + junk + error[start + length :])


@pytest.mark.parametrize("before", [1, 20, 45, 70, 200, 340])
def test_an_error_across_two_reads_is_whole(before):
    log = (NOISE * 9000)[: 2**19 - before - 1] + f"\n{LARGE}\n"
    assert answer(log) == answer(LARGE)


@pytest.mark.parametrize(
    "filler",
    [NOISE, NOISE * 30 + "CUDA error: out of memory\n", "no newline "],
    ids=["quiet", "full of other errors", "one line"],
)
def test_a_long_log_takes_little_memory(filler, tmp_path):
    path = tmp_path / "log"
    path.write_text(LARGE.join([filler * (2**24 // len(filler))] * 2))
    tracemalloc.start()
    with path.open("rb") as log:
        found = messages.scan(log)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    path.unlink()
    assert messages.most_telling(found) == messages.parse(LARGE)[0]
    assert peak < 2**23
