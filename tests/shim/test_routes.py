"""Linking, dlsym and cuGetProcAddress all reach the hooks, and nothing else changes."""

import csv
import re
import subprocess

import pytest
from harness import HEADERS, OOM, ROOT, GiB, build_native, compile_c

from rayquota import shim

RESOLVE = """
    from ctypes import CFUNCTYPE, c_char_p, c_int, c_void_p
    def resolve(name, version, flags=0):
        found = c_void_p()
        cu.cuGetProcAddress_v2(name.encode(), byref(found), version, flags, None)
        return found.value
    def call(address, *arguments):
        wide = [c_uint64(a) if isinstance(a, int) else a for a in arguments]
        return CFUNCTYPE(c_int)(address)(*wide)
    def whose(address):
        "The file and the symbol at an address."
        info = (c_void_p * 4)()
        ctypes.CDLL(None).dladdr(c_void_p(address), info)
        return tuple(os.path.basename(ctypes.string_at(info[i] or b"")).decode() for i in (0, 2))
"""


def symbols(*flags):
    listing = subprocess.check_output(["nm", "-D", *flags, shim.PATH], text=True)
    return {line.split()[-1] for line in listing.splitlines()}


HOOKS = {name for name in symbols("--defined-only") if name.startswith("cu")}
HOOKED_NAMES = {name.split("_")[0] for name in HOOKS}


def bare_and_hooked(node, rows):
    """Where each lookup leads without the shim, and with it: a file and a symbol, or None."""
    for process in node.process(), node.member():
        process(RESOLVE)
        yield process(
            "[None if code(resolve, *r) else (a := resolve(*r)) and whose(a) for r in rows]",
            rows=rows,
        )


def test_a_program_linked_to_the_driver_is_limited(simulate, tmp_path):
    node = simulate()
    source = """
        #include <cuda.h>
        #include <stdio.h>
        int main(void) {
            CUcontext context;
            CUdeviceptr address;
            cuInit(0);
            cuCtxCreate(&context, NULL, 0, 0);
            for (int i = 0; i < 2; i++) printf("%d ", cuMemAlloc(&address, 3ull << 30));
        }
    """
    program = compile_c(source, tmp_path / "linked", f"-L{node.simulator.directory}/lib", "-lcuda")
    assert node.run(program).stdout == "0 0 "
    assert node.cli("run", "--gpu-memory", "4GiB", "--", program).stdout == f"0 {OOM} "


def test_a_lookup_on_the_drivers_mapped_path_is_limited(simulate):
    member = simulate().member()
    source = """
        path = next(line.split()[-1] for line in open("/proc/self/maps") if "libcuda.so" in line)
        ctypes.CDLL(path).cuMemAlloc_v2(byref(c_uint64()), c_uint64(5 * GiB))
    """
    assert member(source) == OOM


@pytest.mark.one_card
def test_the_runtimes_lookups_yield_a_hook_exactly_where_there_is_one(node):
    with (ROOT / "simulator/cudart-lookups.tsv").open() as file:
        rows = [(n, int(v), int(f)) for n, v, f in list(csv.reader(file, delimiter="\t"))[1:]]
    answers = bare_and_hooked(node, rows)

    hooked = 0
    for (name, version, flags), bare, ours in zip(rows, *answers, strict=True):
        if name not in HOOKED_NAMES or not bare:
            assert ours == bare, name
            continue
        hooked += 1
        assert ours[0] == "librayquota.so", name
        assert ours[1].split("_")[0] == name
        assert ours[1].endswith("_ptsz") == (flags == 2), name
        if node.simulator:
            assert ours[1] == bare[1], (name, version)
    assert hooked >= 49


def test_every_version_of_every_hook_resolves_to_the_drivers_own_form(simulate):
    node = simulate()
    typedefs = re.findall(r"PFN_(cu\w+?)_v(\d+)", (HEADERS / "cudaTypedefs.h").read_text())
    rows = sorted(
        (name, version, flags)
        for name, since in typedefs
        for version in (max(int(since), 3020), 12000, 13000)
        for flags in (0, 1, 2)
        if name in HOOKED_NAMES
    )
    bare, ours = bare_and_hooked(node, rows)
    assert ours == [found and ("librayquota.so", found[1]) for found in bare]
    assert {found[1] for found in ours if found} == HOOKS - {"cuCtxCreate"}  # the 32-bit form


@pytest.mark.parametrize(("version", "status"), [(11030, ()), (12000, (None,))])
def test_the_resolver_that_the_resolver_returns_is_hooked(simulate, version, status):
    member = simulate().member()
    member(RESOLVE)
    source = """
        found = c_void_p()
        call(resolve("cuGetProcAddress", version), b"cuMemAlloc", byref(found), 3020, 0, *status)
        call(found.value, byref(c_uint64()), 5 * GiB)
    """
    assert member(source, version=version, status=status) == OOM


@pytest.mark.parametrize(
    ("version", "middle"),
    [(3020, ()), (11040, (None, 0)), (12050, (None,)), (13000, (None,))],
)
def test_each_form_of_context_creation_charges_the_card_it_names(simulate, version, middle):
    member = simulate(context_cost=1 * GiB).member(context=False)
    member(RESOLVE)
    source = "cu.cuInit(0); call(resolve('cuCtxCreate', version), byref(c_uint64()), *middle, 0, 1)"
    assert member(source, version=version, middle=middle) == 0
    assert (member.used(0), member.used(1)) == (0, 1 * GiB)


@pytest.mark.parametrize("flags", [0, 2])
def test_each_twin_reaches_its_own_default_stream_and_is_limited(simulate, flags):
    member = simulate().member()
    member(RESOLVE)
    take = "call(resolve('cuMemAllocAsync', 11020, flags), byref(c_uint64()), size, None)"
    assert member(take, flags=flags, size=5 * GiB) == OOM
    # While the per-thread stream captures, only its twin's allocation goes into the graph.
    member("cu.cuStreamBeginCapture_v2_ptsz(None, 2)")
    assert (member(take) == 0) == (flags == 2)


def test_an_older_driver_is_limited_and_still_lacks_what_it_lacks(simulate):
    node = simulate(driver_version=12020)
    member = node.member()
    member(RESOLVE)
    for library in ("cu.library", "ctypes.CDLL('libcuda.so.1', ctypes.RTLD_GLOBAL)"):
        assert not member(f"hasattr({library}, 'cuCtxCreate_v4')")
    assert member("resolve('cuGreenCtxCreate', 12020), code(resolve, 'cuMemAlloc', 13000)") == (
        None,
        1,
    )
    assert member("[code(getattr(cu, f), 5 * GiB) for f in cu.FAMILIES]") == [OOM] * 8
    assert member("[getattr(cu, f)(4 * GiB)() and None for f in cu.FAMILIES]") == [None] * 8


def test_a_form_newer_than_the_shim_is_withheld_rather_than_left_unlimited(simulate, tmp_path):
    future_driver = """
        #include <string.h>
        int cuGetProcAddress(const char *name, long *found, int version, long flags) {
            *found = 1 + (version >= 14000 && strcmp(name, "cuMemAlloc") == 0);
            return 0;
        }
    """
    compile_c(future_driver, tmp_path / "libcuda.so.1", "-shared")
    process = simulate().process(preload=True, LD_LIBRARY_PATH=str(tmp_path))
    ask = "found = c_uint64(); code(cu.cuGetProcAddress, name, byref(found), 14000, 0), found.value"
    assert process(ask, name=b"cuMemAlloc") == (801, 0)
    assert "cuMemAlloc that this rayquota cannot limit" in process.stderr
    assert process(ask, name=b"cuLaunchKernel") == (0, 1)
    assert process(ask, name=b"cuMemFree")[1] > 2


@pytest.fixture(scope="module")
def unoptimised(tmp_path_factory):
    return build_native(tmp_path_factory.mktemp("O0"), "-DCMAKE_C_FLAGS=-O0") / "librayquota.so"


def test_dlsyms_other_answers_stay_as_they_were(simulate, tmp_path, unoptimised):
    node = simulate()
    compile_c("int f(void) { return 2; }", tmp_path / "libnext.so", "-shared")
    asker = """
        #include <dlfcn.h>
        #include <stdio.h>
        int f(void) { return 1; }
        int cuMemFree_v2(void) { return 7; }
        static int answer(void *handle, const char *name) {
            int (*found)(void) = dlsym(handle, name);
            return found ? found() : dlerror() ? -1 : -2;
        }
        void ask(void *self) {
            printf("%d %d %d %d %d %d", answer(RTLD_NEXT, "f"), answer(RTLD_NEXT, "f"),
                   answer(RTLD_DEFAULT, "f"), answer(RTLD_DEFAULT, "absent"),
                   answer(RTLD_DEFAULT, "cuMemAlloc_v2"), answer(self, "cuMemFree_v2"));
        }
    """
    flags = ["-shared", "-Wl,--no-as-needed", tmp_path / "libnext.so"]
    library = compile_c(asker, tmp_path / "libasker.so", *flags)
    main = """
        #include <dlfcn.h>
        int main(int count, char **paths) {
            void *library = dlopen(paths[1], RTLD_NOW | RTLD_LOCAL);
            ((void (*)(void *))dlsym(library, "ask"))(library);
        }
    """
    program = compile_c(main, tmp_path / "main")
    for preload in "", shim.PATH, str(unoptimised):
        done = node.run(program, library, env={"LD_PRELOAD": preload})
        assert (done.stdout, done.stderr) == ("2 2 1 -1 -1 7", ""), preload


def test_the_shim_exports_only_its_hooks_and_its_control_interface():
    listed = (ROOT / "shim/driver.h").read_text().partition("#define CUDA_CALLS")[0]
    control = {f"rayquota_{name}" for name in shim._SIGNATURES}
    assert symbols("--defined-only") == {"dlsym", *control, *re.findall(r" X\((\w+),", listed)}


def test_the_shim_needs_only_glibc_2_28_and_nothing_that_disturbs_a_process():
    imports = [name.partition("@") for name in symbols("--undefined-only")]
    versions = {version.removeprefix("GLIBC_") for _, _, version in imports if version}
    assert max(tuple(map(int, version.split("."))) for version in versions) <= (2, 28)
    unwelcome = {"exit", "_exit", "abort", "signal", "sigaction", "umask", "pthread_create"}
    assert not unwelcome & {name for name, _, _ in imports}


MEASURED = "what the driver takes for it can't be known beforehand, and is measured from NVML"
EXCUSES = {
    r"cu(MemAlloc|MemAllocPitch|MemFree|Array(3D)?Create)": "32-bit forms; also measured from NVML",
    r"cuMem(AllocHost|FreeHost|HostAlloc).*": "host memory",
    r"cuMemAddress(Reserve|Free)": "addresses only",
    r"cu(Module|Library)(Load|Unload).*|cuLaunch.*|cuFuncLoad": MEASURED,
    r"cu(Stream|Event|TexRef|TexObject|SurfObject|GreenCtxStream)(Create|Destroy).*": MEASURED,
    r"cu(GraphConditionalHandle|Multicast|UserObject|Link)(Create|Destroy|Re[lt]).*": MEASURED,
    r"cuGraph(Create|Destroy.*|AddMem(Alloc|Free)Node|ReleaseUserObject)": "admitted at launch",
    r"cuIpcOpen.*|cuMemPoolImport.*|cu(Import|Destroy)External.*": "another's memory",
    r"cuGraphics(Map|Unmap)Resources.*|cuGraphicsResourceSetMapFlags.*": "a graphics API's memory",
}


def test_every_call_in_the_header_that_may_take_memory_is_hooked_or_excused():
    preprocess = ["cc", "-E", "-P", "-D__CUDA_API_VERSION_INTERNAL", HEADERS / "cuda.h"]
    declared = set(
        re.findall(r"CUresult\s+(cu\w+)\(", subprocess.check_output(preprocess, text=True))
    )
    verb = (
        r"Alloc(?!ation)|Free|Create|Destroy|Release|Reserve|Retain(?!User)|Load(?!ing|ed)|Unload"
    )
    verb += r"|Launch|Upload|Instantiate|Import|Open|Trim|Reset$|Map(?!ped|Enc|Repl)|Unmap"
    suspects = {name for name in declared if re.search(verb, name) and "Get" not in name}
    assert len(suspects) > 100
    unexplained = suspects - HOOKS
    for pattern in EXCUSES:
        excused = {name for name in unexplained if re.fullmatch(pattern, name)}
        assert excused, f"{pattern} excuses nothing"
        unexplained -= excused
    assert not unexplained
