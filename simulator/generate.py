"""Write the simulator's tables and stubs from NVIDIA's headers.

Usage: generate.py OUTPUT_DIRECTORY COMPILER [-IDIRECTORY ...]

Every call that a header declares gets a weak stub that answers "not supported", and a call written
by hand replaces its stub at link time. So nothing unmodelled can succeed.
"""

import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

DRIVER_VERSIONS = (13000, 12020)
INTERNAL = "__CUDA_API_VERSION_INTERNAL"  # declares every version of every call
TWIN = re.compile(r"_pt(sz|ds)$")
WEAK = '__attribute__((weak, visibility("default")))'


class Form(NamedTuple):
    """One answer of cuGetProcAddress."""

    name: str
    version: int
    per_thread: bool
    symbol: str


def preprocess(header: str, *macros: str) -> str:
    command = [*sys.argv[2:], "-E", "-P", *(f"-D{macro}" for macro in macros), "-xc", "-"]
    return subprocess.check_output(command, input=f"#include <{header}>", text=True)


def declarations(source: str, result: str) -> dict[str, str]:
    """Map each function that returns `result` to its parameter list."""
    found = re.findall(rf"\b{result}\s+(\w+)\s*\(([^;{{}}]*)\)\s*;", source)
    return {name: " ".join(parameters.split()) for name, parameters in found}


def stubs(names: Iterable[str], error: int) -> Iterator[str]:
    for name in names:
        if not TWIN.search(name):
            yield f"{WEAK} int {name}(void) {{ return {error}; }}"


def twins(source: str, result: str, header: str) -> Iterator[str]:
    """Each _ptsz or _ptds twin is its legacy call, with stream 0 meaning the thread's own."""
    yield f'#include "{header}"'
    for name, parameters in declarations(source, result).items():
        if TWIN.search(name):
            arguments = ", ".join(re.findall(r"(\w+)\s*(?:,|$)", parameters))
            yield f"""{WEAK} {result} {name}({parameters}) {{
                per_thread_stream = true;
                {result} result_ = {TWIN.sub("", name)}({arguments});
                per_thread_stream = false;
                return result_;
            }}"""


def errors(source: str, prefix: str) -> Iterator[str]:
    """ERROR(name, description) for each distinct code, described by the words of its name."""
    names = {int(code): name for name, code in re.findall(rf"\b({prefix}\w+)\s*=\s*(\d+)", source)}
    for code, name in names.items():
        words = re.findall(r"[A-Z][a-z]+|[A-Z]+(?![a-z])", re.sub(prefix, "", name))
        yield f'ERROR({name}, "{" ".join(words).lower() if code else "no error"}")'


def driver_forms(symbols: Iterable[str]) -> list[Form]:
    """Pair the versions in cudaTypedefs.h with the exported names: the newest with the newest."""
    variants = defaultdict(list)
    for symbol in sorted(symbol for symbol in symbols if not TWIN.search(symbol)):
        variants[re.sub(r"_v\d$", "", symbol)].append(symbol)
    typedefs = preprocess("cudaTypedefs.h", INTERNAL)
    versions = defaultdict(set)
    for name, version, twin in re.findall(r"\*\s*PFN_(\w+?)_v(\d{4,})(_pt..)?\)", typedefs):
        versions[name].add((int(version), twin))

    forms = []
    for name, known in versions.items():
        legacy = sorted(version for version, twin in known if not twin)
        symbol_at = dict(zip(reversed(legacy), reversed(variants[name]), strict=False))
        for version, twin in sorted(known):
            if export := symbol_at.get(max(v for v in legacy if v <= version)):
                forms.append(Form(name, version, bool(twin), export + twin))
    return forms


def driver_table(forms: list[Form], driver_version: int) -> Iterator[str]:
    yield '#include "driver/driver.h"\n#include "driver/resolve.h"'
    yield f"const int driver_version = {driver_version};"
    yield "const struct form forms[] = {"
    for name, version, per_thread, symbol in forms:
        yield f'{{"{name}", {version}, {per_thread:d}, {symbol}}},'
    yield "{0}};"


def driver_files() -> Iterator[tuple[str, Iterable[str]]]:
    source = preprocess("cuda.h", INTERNAL)
    functions = declarations(source, "CUresult")
    forms = driver_forms(functions)
    yield "driver_stubs.c", stubs(functions, error=801)
    yield "driver_twins.c", twins(source, "CUresult", "driver/driver.h")
    yield "driver_errors.inc", errors(source, "CUDA_(?:ERROR_|(?=SUCCESS))")
    for version in DRIVER_VERSIONS:
        present = [form for form in forms if form.version <= version]
        exports = "".join(f"{symbol};\n" for symbol in sorted({form.symbol for form in present}))
        yield f"driver_{version}.c", driver_table(present, version)
        yield f"driver_{version}.map", [f"{{ global:\n{exports}local: *; }};"]


def nvml_files() -> Iterator[tuple[str, Iterable[str]]]:
    source = preprocess("nvml.h", "NVML_NO_UNVERSIONED_FUNC_DEFS")
    yield "nvml_stubs.c", stubs(declarations(source, "nvmlReturn_t"), error=3)
    yield "nvml_errors.inc", errors(source, "NVML_(?:ERROR_|(?=SUCCESS))")


def runtime_lookups() -> tuple[list[str], list[str]]:
    """The calls that NVIDIA's runtime asks the driver for, and the rows that fetch them."""
    forms = driver_forms(declarations(preprocess("cuda.h", INTERNAL), "CUresult"))
    calls, rows = {}, []
    for line in Path(__file__).with_name("cudart-lookups.tsv").read_text().splitlines()[1:]:
        name, version, flags = line.split("\t")
        fits = [f for f in forms if f.name == name and f.version <= int(version)]
        place = "UNUSED"  # graphics interop, whose headers are not read
        if fits:
            symbol = TWIN.sub("", fits[-1].symbol)
            calls[symbol], place = f"CALL({symbol})", f"AT({symbol})"
        rows.append(f'{{"{name}", {version}, {flags}, {place}}},')
    return list(calls.values()), rows


def runtime_files() -> Iterator[tuple[str, Iterable[str]]]:
    source = preprocess("cuda_runtime_api.h")
    per_thread = preprocess("cuda_runtime_api.h", "CUDA_API_PER_THREAD_DEFAULT_STREAM")
    calls, rows = runtime_lookups()
    yield "runtime_stubs.c", stubs(declarations(source, "cudaError_t"), error=801)
    yield "runtime_twins.c", twins(per_thread, "cudaError_t", "runtime/runtime.h")
    yield "runtime_errors.inc", errors(source, "cuda(?:Error(?!_)|(?=Success))")
    yield "runtime_calls.inc", calls
    yield "runtime_lookups.inc", rows


def main() -> None:
    for files in (driver_files, nvml_files, runtime_files):
        for name, lines in files():
            Path(sys.argv[1], name).write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
