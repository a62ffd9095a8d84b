"""Packs what `make gpu-check` needs on an offline machine: bundle.py OUTPUT PYTHON_VERSION.

That is NVIDIA's headers, click, rich, hypothesis, and a trimmed Ray with its hard dependencies.
"""

import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

HEADERS = ["nvidia-cuda-runtime==13.0.*", "nvidia-cuda-crt==13.0.*", "nvidia-nvml-dev==13.0.*"]
UNUSED = ["ray/jars", "ray/dashboard/client", "ray/rllib", "nvidia/cu13/lib", "bin"]
BINARIES = ["raylet", "gcs_server", "_raylet.so", "libjemalloc.so"]


def main(output, python_version):
    with tempfile.TemporaryDirectory() as folder:
        site = Path(folder, "site")
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", site]
        pip += ["--only-binary=:all:", "--python-version", python_version]
        subprocess.run([*pip, "ray", "click", "rich", "hypothesis", *HEADERS], check=True)
        for unused in UNUSED:
            shutil.rmtree(site / unused, ignore_errors=True)
        binaries = [path for name in BINARIES for path in site.rglob(name) if path.is_file()]
        subprocess.run(["strip", *binaries], check=True)
        Path(output).parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(output, "w:xz") as archive:
            archive.add(site, ".")
    print(f"{output}: {Path(output).stat().st_size / 2**20:.0f} MiB")


if __name__ == "__main__":
    main(*sys.argv[1:])
