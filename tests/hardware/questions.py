"""Measures what NVIDIA's documentation leaves open and the shim or the simulator assumes.

Each function's docstring is a question, and it returns this machine's answer.
"""

import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from harness import REAL_GPU, GiB, MiB, Node, compile_c

PRELUDE = """
    import pynvml
    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByUUID(uuid)
    def ours():
        "This process's MiB by NVML, or None if it isn't listed under its own PID."
        listed = pynvml.nvmlDeviceGetComputeRunningProcesses(card)
        return next(((p.usedGpuMemory or 0) / MiB for p in listed if p.pid == os.getpid()), None)
    def taken(action):
        "The MiB that an action takes from the card."
        before = cu.memory()[0]
        action()
        return (before - cu.memory()[0]) / MiB
    def exportable(size):
        return cu.get("cuMemCreate", size, struct(1, 1, 1, 0), 0)
"""


def prepared(node, process=None):
    process = process or node.process()
    process(PRELUDE, uuid=node.uuids[0])
    return process


def started(node):
    process = prepared(node)
    process("cu.use()")
    return process


def context(node):
    """What does a context cost, and does NVML list a process under its own PID?"""
    process = prepared(node)
    return process("""
        before = pynvml.nvmlDeviceGetMemoryInfo(card).free
        cu.use()
        cost = (before - pynvml.nvmlDeviceGetMemoryInfo(card).free) / MiB
        source = "/proc/driver/nvidia/version"
        modules = open(source).readline().strip() if os.path.exists(source) else "unknown"
        f"{cost} MiB of the card; own entry: {ours()} MiB; kernel modules: {modules}"
    """)


def totals(node):
    """Is CUDA's total NVML's total less the reserve, and does v2's `used` include the reserve?"""
    return started(node)("""
        m = pynvml.nvmlDeviceGetMemoryInfo(card, pynvml.nvmlMemory_v2)
        (f"CUDA's total - (total - reserved) = {cu.memory()[1] - m.total + m.reserved} B; "
         f"total - free - used = {m.total - m.free - m.used} B; reserved = {m.reserved} B")
    """)


def rounding(node):
    """How large is a page, which allocations share one, and by what step does a pool grow?"""
    return started(node)("""
        page = cu.get("cuMemGetAllocationGranularity", struct(1, 0, 1, 0), 0) / MiB
        def eight(take, size):
            return taken(lambda: [take(size) for _ in range(8)])
        plain = {size: eight(cu.plain, size) for size in (512, 256 * KiB, MiB, MiB + 1, 3 * MiB)}
        aligned = all(cu.get("cuMemAlloc_v2", 3 * MiB) % (2 * MiB) == 0 for _ in range(8))
        pitch = c_uint64()
        cu.get("cuMemAllocPitch_v2", byref(pitch), 4, 4, 4)
        (f"page {page} MiB; MiB taken by eight of each size: {plain}; large ones start on a page: "
         f"{aligned}; smallest pitch {pitch.value}; eight 64 KiB arrays take "
         f"{eight(cu.array, 64 * KiB)} MiB; pool step {taken(lambda: cu.pool(1))} MiB; graph step "
         f"{taken(lambda: cu.graph(1))} MiB")
    """)


def resolver(node):
    """Does cuGetProcAddress return the addresses that the driver exports?"""
    return started(node)("""
        forms = {"cuMemAlloc_v2": 3020, "cuMemCreate": 10020, "cuCtxCreate_v3": 11040}
        def same(symbol, version):
            found = c_uint64()
            cu.cuGetProcAddress_v2(symbol.split("_")[0].encode(), byref(found), version, 0, None)
            return found.value == ctypes.cast(getattr(cu.library, symbol), ctypes.c_void_p).value
        str({symbol: same(symbol, version) for symbol, version in forms.items()})
    """)


def spanning_unmap(node):
    """May one cuMemUnmap span several mappings?"""
    return started(node)("""
        base = cu.get("cuMemAddressReserve", 128 * MiB, 0, 0, 0)
        for offset in 0, 64 * MiB:
            cu.cuMemMap(base + offset, 64 * MiB, 0, exportable(64 * MiB), 0)
        f"it returns {code(cu.cuMemUnmap, base, 128 * MiB)}"
    """)


def after_fork(node):
    """What does the driver answer in a child forked after cuInit?"""
    return started(node)("""
        child = os.fork() or os._exit(min(code(cu.plain, MiB), 255))
        f"cuMemAlloc returns {os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])} (255: or above)"
    """)


def during_capture(node):
    """Which of the shim's own calls are safe during a global capture? (call's result, capture's)"""
    return started(node)("""
        pool = cu.get("cuDeviceGetDefaultMemPool", 0)
        cu.pool(MiB)()
        out = struct()
        calls = {
            "cuMemGetInfo": cu.memory,
            "cuMemPoolTrimTo": lambda: cu.cuMemPoolTrimTo(pool, 0),
            "cuMemPoolGetAttribute": lambda: cu.cuMemPoolGetAttribute(pool, 5, out),
            "cuDeviceGraphMemTrim": lambda: cu.cuDeviceGraphMemTrim(0),
            "cuDeviceGetGraphMemAttribute": lambda: cu.cuDeviceGetGraphMemAttribute(0, 2, out),
            "cuDevicePrimaryCtxGetState": lambda: cu.cuDevicePrimaryCtxGetState(0, out, out),
        }
        def captured(call):
            stream = cu.get("cuStreamCreate", 1)
            cu.cuStreamBeginCapture_v2(stream, 0)
            return code(call), code(cu.cuStreamEndCapture, stream, byref(c_uint64()))
        str({name: captured(call) for name, call in calls.items()})
    """)


def nvml_counts(node):
    """Does a process's NVML figure count imported memory, or managed memory that it has touched?"""
    exporter, importer = started(node), started(node)
    handle = exporter("""
        handle = ctypes.create_string_buffer(64)
        cu.cuIpcGetMemHandle(handle, cu.get("cuMemAlloc_v2", 256 * MiB))
        handle.raw
    """)
    connect = "import socket; s = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM); s.{}(address)"
    address = str(node.folder / "socket")
    importer(connect.format("bind"), address=address)
    exporter(connect.format("connect"), address=address)
    exporter("""
        fd = cu.get("cuMemExportToShareableHandle", exportable(256 * MiB), 1, 0)
        socket.send_fds(s, [b"."], [fd])
    """)
    return importer(
        """
        class Handle(ctypes.Structure):
            _fields_ = [("bytes", ctypes.c_ubyte * 64)]
        figures = {"a context": ours()}
        cu.get("cuIpcOpenMemHandle_v2", Handle.from_buffer_copy(raw), 1)
        figures["+256 MiB opened by IPC"] = ours()
        imported = cu.get("cuMemImportFromShareableHandle", socket.recv_fds(s, 1, 1)[1][0], 1)
        cu.cuMemMap(cu.get("cuMemAddressReserve", 256 * MiB, 0, 0, 0), 256 * MiB, 0, imported, 0)
        figures["+256 MiB imported and mapped"] = ours()
        cu.cuMemsetD8_v2(cu.get("cuMemAllocManaged", 256 * MiB, 1), 1, 256 * MiB)
        cu.cuCtxSynchronize()
        figures["+256 MiB managed and touched"] = ours()
        f"MiB after {figures}"
        """,
        raw=handle,
    )


def odd_device_lists(node):
    """How many cards does the driver show for an odd CUDA_VISIBLE_DEVICES? (cuInit, count)"""
    ask = "(error := code(cu.cuInit, 0)), error or cu.get('cuDeviceGetCount')"
    return str({v: node.process(CUDA_VISIBLE_DEVICES=v)(ask) for v in ("0gpu2", "0,0", "0,9,0")})


def unseen_by_hooks(node):
    """What do the runtime's private tables and cuBLAS take that no hook sees?"""
    member = node.member(8 * GiB, context=False)
    return member("""
        import rayquota, torch
        def unseen():
            torch.cuda.synchronize()
            (share,) = rayquota.usage()["members"][0]["cards"]
            hooked = share["used"] - share["overhead"] - torch.cuda.memory_reserved()
            return {"overhead": share["overhead"] / MiB, "hooked but not torch's": hooked / MiB}
        x = torch.ones(1024, 1024, device="cuda")
        first = unseen()
        x @ x, x.half() @ x.half()
        (f"MiB after one tensor {first}, after cuBLAS {unseen()}; totalGlobalMem follows the hook: "
         f"{torch.cuda.get_device_properties(0).total_memory == 8 * GiB}")
    """)


def deep_binding(node):
    """Is a library that is loaded with RTLD_DEEPBIND, or that uses dlvsym, refused?"""
    source = """
        #include <dlfcn.h>
        int take(int versioned) {
            void *driver = dlopen("libcuda.so.1", RTLD_NOW), *address;
            const char *name = "cuMemAlloc_v2";
            int (*allocate)(void **, long) =
                versioned ? dlvsym(driver, name, "libcuda.so.1") : dlsym(driver, name);
            return allocate ? allocate(&address, 3l << 30) : -1;
        }
    """
    library = str(compile_c(source, node.folder / "libdeep.so", "-shared"))
    ask = "ctypes.CDLL(library, mode).take(versioned), cu.memory()[0] // MiB"
    deep, versioned = (
        node.member(2 * GiB)(ask, library=library, mode=mode, versioned=versioned)
        for mode, versioned in ((8, 0), (0, 1))
    )
    return f"(result, MiB free afterwards): RTLD_DEEPBIND {deep}; dlvsym {versioned}, -1 if absent"


def nvidia_smi(node):
    """Which of nvidia-smi's figures follow the quota?"""
    if node.simulator or not shutil.which("nvidia-smi"):
        return "not measured: it needs a real card and nvidia-smi"
    lines = node.cli("run", "--gpu-memory", "4GiB", "nvidia-smi").stdout.splitlines()
    return "its table shows " + "; ".join(
        " ".join(line.split()) for line in lines if "MiB /" in line
    )


def beyond_one_card(node):
    """What do multicast bindings, external memory, MPS and green contexts change?"""
    support = started(node)("cu.get('cuDeviceGetAttribute', 132, 0)")
    return (
        f"not measured: multicast (supported here: {bool(support)}) needs two cards, external "
        "memory a graphics API, and MPS its daemon; isolation by green contexts concerns compute"
    )


QUESTIONS = (
    *(context, totals, rounding, resolver, spanning_unmap, after_fork, during_capture),
    *(nvml_counts, odd_device_lists, unseen_by_hooks, deep_binding, nvidia_smi, beyond_one_card),
)


def main():
    unanswered = 0
    for question in QUESTIONS:
        with tempfile.TemporaryDirectory() as folder:
            node = Node(Path(folder), None if REAL_GPU else "1x16GiB", context_cost=300 * MiB)
            try:
                answer = question(node)
            except Exception as error:  # one surprise mustn't cost the other answers
                answer, unanswered = f"FAILED: {error!r}", unanswered + 1
            finally:
                node.close()
        print(f"{question.__doc__}\n    {answer}", flush=True)
    sys.exit(unanswered)


if __name__ == "__main__":
    main()
